"""A chat-completions server on loopback whose behaviour is chosen by the model name.

    loop-N    call the tool `lookup` until the request holds N tool results, then say "done"
    sleep-MS  answer the last message after MS milliseconds
    chat      answer the last message at once
    warmup    say "done", and count nothing

It streams when asked to: text and arguments come two characters to an event.
It prints "ready" once listening. When stdin closes it prints its counters as JSON and exits.
"""

from __future__ import annotations

import asyncio
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

import benchkit

Json = dict[str, Any]

history_text = cache(benchkit.history_text)
chat_prompt = cache(benchkit.chat_prompt)
tool_result = cache(benchkit.tool_result)


@dataclass
class Counters:
    requests: int = 0
    request_bytes: int = 0
    rejected: int = 0
    streamed: int = 0
    connections: int = 0
    peak_in_flight: int = 0
    tool_results: int = 0
    """Intact tool results, in the right order, summed over all requests."""
    history_messages: int = 0
    """Intact history messages, in the right order, summed over all requests."""


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def pieces(text: str) -> list[str]:
    return [text[at : at + 2] for at in range(0, len(text), 2)]


def events(reply: Json) -> Iterator[str]:
    """A whole reply as the data of server-sent events."""
    (choice,) = reply["choices"]
    deltas: list[Json] = [{"role": "assistant", "content": ""}]
    deltas += [{"content": piece} for piece in pieces(choice["message"]["content"] or "")]
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        parts = [call | {"function": call["function"] | {"arguments": ""}}]
        parts += [{"function": {"arguments": p}} for p in pieces(call["function"]["arguments"])]
        deltas += [{"tool_calls": [{"index": index, **part}]} for part in parts]
    choices = [{"delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"delta": {}, "finish_reason": choice["finish_reason"]})
    chunk = reply | {"object": "chat.completion.chunk", "choices": []}
    for one in choices:
        yield json.dumps(chunk | {"choices": [{"index": 0, **one}], "usage": None})
    yield json.dumps(chunk)
    yield "[DONE]"


class MockModel:
    def __init__(self) -> None:
        self.counters = Counters()
        self._in_flight = 0

    def loop(self, steps: int, request: Json) -> Json:
        if not any(tool["function"]["name"] == "lookup" for tool in request["tools"]):
            raise ValueError("the tool `lookup` was not offered")
        results = [text_of(m) for m in request["messages"] if m["role"] == "tool"]
        # `in`, not `==`: some systems quote or wrap what a tool returns.
        self.counters.tool_results += sum(tool_result(i) in text for i, text in enumerate(results))
        step = len(results)
        if step >= steps:
            return {"content": benchkit.LOOP_ANSWER}
        function = {"name": "lookup", "arguments": json.dumps({"step": step})}
        call = {"id": f"call_{step}", "type": "function", "function": function}
        return {"content": None, "tool_calls": [call]}

    async def sleep(self, milliseconds: int, request: Json) -> Json:
        turns = (m for m in request["messages"] if m["role"] in ("user", "assistant"))
        *history, prompt = map(text_of, turns)
        self.counters.history_messages += sum(t == history_text(i) for i, t in enumerate(history))
        await asyncio.sleep(milliseconds / 1000)
        return {"content": benchkit.answer_to(prompt)}

    def chat(self, request: Json) -> Json:
        turns = (m for m in request["messages"] if m["role"] in ("user", "assistant"))
        *history, prompt = map(text_of, turns)
        for index, text in enumerate(history):
            asked = chat_prompt(prompt.partition(" ")[0], index // 2)
            expected = benchkit.answer_to(asked) if index % 2 else asked
            self.counters.history_messages += text == expected
        return {"content": benchkit.answer_to(prompt)}

    async def complete(self, body: bytes) -> Json | Iterator[str]:
        request = json.loads(body)
        self.counters.streamed += bool(request.get("stream"))
        match request["model"].split("-"):
            case [benchkit.WARM_UP_MODEL]:
                message, self.counters = {"content": benchkit.LOOP_ANSWER}, Counters()
            case ["loop", steps]:
                message = self.loop(int(steps), request)
            case ["sleep", milliseconds]:
                message = await self.sleep(int(milliseconds), request)
            case ["chat"]:
                message = self.chat(request)
            case _:
                raise ValueError(f"unknown model {request['model']!r}")
        choice = {
            "index": 0,
            "message": {"role": "assistant", **message},
            "finish_reason": "tool_calls" if "tool_calls" in message else "stop",
        }
        reply = {
            "id": f"chatcmpl-{time.monotonic_ns()}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request["model"],
            "choices": [choice],
            "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
        }
        return events(reply) if request.get("stream") else reply

    async def respond(self, request_line: str, body: bytes) -> tuple[str, Json | Iterator[str]]:
        self.counters.requests += 1
        self.counters.request_bytes += len(body)
        self._in_flight += 1
        self.counters.peak_in_flight = max(self.counters.peak_in_flight, self._in_flight)
        try:
            if not request_line.startswith("POST /v1/chat/completions "):
                raise ValueError(f"unknown route {request_line!r}")
            return "200 OK", await self.complete(body)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            self.counters.rejected += 1
            return "400 Bad Request", {"error": {"message": repr(error)}}
        finally:
            self._in_flight -= 1

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one keep-alive HTTP/1.1 connection. Bodies need a Content-Length."""
        self.counters.connections += 1
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1")
                request_line, *lines = head.rstrip().split("\r\n")
                headers = dict(line.lower().split(":", 1) for line in lines)
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                status, reply = await self.respond(request_line, body)
                if not isinstance(reply, dict):
                    writer.write(
                        b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
                        b"Transfer-Encoding: chunked\r\n\r\n"
                    )
                    for event in (*(f"data: {data}\n\n" for data in reply), ""):
                        writer.write(f"{len(event):x}\r\n{event}\r\n".encode())
                    continue
                payload = json.dumps(reply)
                writer.write(
                    f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\n"
                    f"Content-Length: {len(payload)}\r\n\r\n{payload}".encode()
                )
        except (asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            pass
        finally:
            writer.close()


async def main(port: int) -> None:
    model = MockModel()
    server = await asyncio.start_server(model.serve, "127.0.0.1", port, backlog=4096, limit=2**22)
    cpu = time.process_time()
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    server.close()
    print(json.dumps({**asdict(model.counters), "cpu_s": time.process_time() - cpu}), flush=True)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
