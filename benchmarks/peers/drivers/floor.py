"""No framework: the standard library, doing the least that passes the checks."""

import json
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

from benchkit import LOOP_PROMPT, SYSTEM_PROMPT, Job

Message = dict[str, Any]

SYSTEM = {"role": "system", "content": SYSTEM_PROMPT}
PARAMETERS = {"type": "object", "properties": {"step": {"type": "integer"}}, "required": ["step"]}
TOOLS = [{"type": "function", "function": {"name": "lookup", "parameters": PARAMETERS}}]


class Log:
    """Messages in SQLite, each stored once and pointing at the one before it."""

    def __init__(self, job: Job) -> None:
        import sqlite3

        self.db = sqlite3.connect(f"{job.data_dir}/log.db")
        self.db.execute("PRAGMA journal_mode = WAL")
        self.db.execute("CREATE TABLE IF NOT EXISTS log (id INTEGER PRIMARY KEY, parent, body)")

    def append(self, head: int | None, *messages: Message) -> int | None:
        with self.db:
            for message in messages:
                row = (head, json.dumps(message))
                head = self.db.execute("INSERT INTO log VALUES (NULL, ?, ?)", row).lastrowid
        return head

    def read(self, head: int | None) -> list[Message]:
        messages = []
        while head:
            head, body = self.db.execute(
                "SELECT parent, body FROM log WHERE id = ?", [head]
            ).fetchone()
            messages.append(json.loads(body))
        return messages[::-1]


def read_stream(response: Any) -> Message:
    text, calls = "", []
    for line in response:
        if line.startswith(b"data: {"):
            for choice in json.loads(line[6:])["choices"]:
                text += choice["delta"].get("content") or ""
                for call in choice["delta"].get("tool_calls", ()):
                    if "id" in call:
                        calls.append(call)
                    else:
                        calls[-1]["function"]["arguments"] += call["function"]["arguments"]
    return {"role": "assistant", "content": text, "tool_calls": calls}


def loop(job: Job) -> str:
    url = urlsplit(job.base_url)
    connection = HTTPConnection(url.netloc)
    log, head = Log(job) if job.data_dir else None, None
    messages: list[Message] = [SYSTEM]

    def append(message: Message) -> None:
        nonlocal head
        messages.append(message)
        if log:
            head = log.append(head, message)

    with job.timed():
        append({"role": "user", "content": LOOP_PROMPT})
        while messages[-1]["role"] != "assistant":
            options = {"model": job.model, "tools": TOOLS, "stream": job.stream}
            body = json.dumps({"messages": messages, **options})
            connection.request("POST", f"{url.path}/chat/completions", body.encode())
            got = connection.getresponse()
            reply = read_stream(got) if job.stream else json.load(got)["choices"][0]["message"]
            append(reply)
            for call in reply.get("tool_calls", ()):
                result = job.lookup(**json.loads(call["function"]["arguments"]))
                append({"role": "tool", "tool_call_id": call["id"], "content": result})
    if log:
        log.db.close()
    return str(reply["content"])


async def fanout(job: Job) -> list[str]:
    import asyncio

    url, history = urlsplit(job.base_url), job.history()

    async def ask(prompt: str) -> str:
        messages = [SYSTEM, *history, {"role": "user", "content": prompt}]
        body = json.dumps({"model": job.model, "messages": messages})
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        writer.write(
            f"POST {url.path}/chat/completions HTTP/1.1\r\nHost: {url.netloc}\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        reply = await reader.readexactly(int(head.split(b"Content-Length:")[1].split()[0]))
        writer.close()
        return str(json.loads(reply)["choices"][0]["message"]["content"])

    with job.timed():
        return await asyncio.gather(*map(ask, job.prompts()))


def fork(job: Job) -> list[list[str]]:
    history = job.history()
    if not job.data_dir:
        with job.timed():
            forks = [[*history, {"role": "user", "content": prompt}] for prompt in job.prompts()]
        return [[message["content"] for message in forks[i]] for i in job.sample]

    log = Log(job)
    base = log.append(None, *history)
    with job.timed():
        heads = [log.append(base, {"role": "user", "content": prompt}) for prompt in job.prompts()]
    sample = [[message["content"] for message in log.read(heads[i])] for i in job.sample]
    log.db.close()
    return sample


def chat(job: Job) -> list[str]:
    url = urlsplit(job.base_url)
    connection, db, answers = HTTPConnection(url.netloc), Log(job).db, []
    db.execute("CREATE INDEX by_thread ON log (parent)")
    with job.timed():
        for thread, prompt in job.messages():
            rows = db.execute("SELECT body FROM log WHERE parent = ? ORDER BY id", [thread])
            asked = {"role": "user", "content": prompt}
            messages = [SYSTEM, *(json.loads(body) for (body,) in rows), asked]
            body = json.dumps({"model": job.model, "messages": messages})
            connection.request("POST", f"{url.path}/chat/completions", body.encode())
            reply = json.load(connection.getresponse())["choices"][0]["message"]
            with db:
                new = [(thread, json.dumps(message)) for message in (asked, reply)]
                db.executemany("INSERT INTO log VALUES (NULL, ?, ?)", new)
            answers.append(reply["content"])
    db.close()
    return answers
