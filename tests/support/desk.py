"""The airline example behind a server, a model that plays its clerks, and clients for it."""

import asyncio
import json
import os
import re
import subprocess
from contextlib import contextmanager

import httpx
from httpx_sse import connect_sse

from support import ROOT, TOOLS, need
from support.provider import Raw, Say, chunk, sse
from support.service import Service

EXAMPLE = ROOT / "examples/airline.py"
CARD = "4111 1111 1111 1111"
NEVER_SHOWN = ("BACKSTAGE", "support desk", CARD, "Traceback", "Never repeat")
"""What selectors, extraction, instructions, rejected answers and failures hold."""


class Clerks:
    """Acts on the first word that it knows in the customer's last message."""

    def __init__(self, model):
        self.model, self.is_down, self.seen = model, False, []
        model.answer = self.answer

    def answer(self, request):
        instructions, *messages = (str(one.get("content")) for one in request.body["messages"])
        if "You decide" in instructions:
            return Say(json.dumps({"reason": "BACKSTAGE", "answer": "poem" in messages[-2]}))
        if "List the facts" in instructions:
            facts = [{"text": "The user likes a window seat.", "turns": [1]}]
            return Say(json.dumps({"facts": facts * ("I like" in messages[-1]), "x": "BACKSTAGE"}))
        self.seen.append(request.body["messages"])
        if self.is_down:
            return Raw({"error": {"message": "BACKSTAGE"}}, 400)
        return self._serve(request.body, instructions, messages)

    def _serve(self, body, instructions, messages):
        name = re.search(r"customer is (\w+)", instructions)[1]
        tools = [tool["function"]["name"] for tool in body["tools"]]
        if body["messages"][-1]["role"] == "tool":
            return Say(f"{name}: {messages[-1]}")
        said = re.findall(r"Please ([^.]*)\.", " ".join(messages))[-1]
        word, _, value = said.partition(" ")
        for wish, member, tool, args in (
            ("seat", "seats", "change_seat", {"seat": value}),
            ("refund", "refunds", "refund", {"amount": int(value) if value.isdigit() else 0}),
        ):
            if word == wish and tool in tools:
                return Say("One moment.", calls=[(tool, json.dumps(args))])
            if word == wish:
                return Say(calls=[(f"transfer_to_{member}", "{}")])
        if word == "card" and "Never repeat" not in messages[-1]:
            return Say(f"It is {CARD}.")
        return Say(f"Hello {name}, you said {said}.")


class Desk(Service):
    def __init__(self, folder, store=None):
        super().__init__(folder, store)
        self.clerks = Clerks(self.model)
        self.example = folder / "airline.py"
        self.example.write_text(EXAMPLE.read_text())

    def open(self, *flags):
        signing_in = "--authenticate", f"{self.example}:sign_in"
        return self.start(*signing_in, *flags, flow=f"{self.example}:desk")

    @property
    def refunds(self):
        ledger = self.folder / "refunds.txt"
        return ledger.read_text().splitlines() if ledger.exists() else []


class Customer:
    """A client of the service's own routes. It checks all that it is sent."""

    def __init__(self, service, name):
        self._service = service
        self.headers = {"authorization": f"Bearer {name}-demo"}

    @property
    def _http(self) -> httpx.Client:
        return self._service.http

    def ask(self, method, path, body=None, **headers):
        reply = self._http.request(method, path, json=body, headers=self.headers | headers)
        return check_is_clean(reply.text) or reply

    def get(self, path):
        return self.ask("GET", path).raise_for_status().json()

    @contextmanager
    def events(self, method, path, body=None):
        with connect_sse(self._http, method, path, json=body, headers={**self.headers}) as source:
            assert source.response.status_code == 200, source.response.read()
            yield (check_is_clean(e.data) or (e.event, e.json()) for e in source.iter_sse())

    def stream(self, thread, prompt=None, **body):
        body |= {} if prompt is None else {"prompt": prompt}
        with self.events("POST", f"/threads/{thread}/turns", body) as events:
            return list(events)

    def say(self, thread, prompt=None, **body):
        """The turn at rest."""
        return self.stream(thread, prompt, **body)[-1][1]

    def follow(self, thread):
        with self.events("GET", f"/threads/{thread}/events") as events:
            return list(events)

    def rest(self, thread):
        return self.follow(thread)[-1][1]

    def settle(self, turn, action="approve", **word):
        where = f"/runs/{turn['id']}/pending/{turn['pending'][0]['id']}"
        return self.ask("POST", where, {"action": action, **word})

    def history(self, thread):
        turns = self.get(f"/threads/{thread}")["turns"]
        return [(turn["message"]["text"], *texts(turn)) for turn in turns]


def check_is_clean(text):
    assert [secret for secret in NEVER_SHOWN if secret in text] == [], text


def texts(turn):
    return [part["text"] for part in turn["parts"] if part["type"] == "text"]


def streamed(events):
    """The texts that a client holds after these events."""
    held = {}
    for name, data in events:
        if name == "text":
            held[data["id"]] = held.get(data["id"], "") + data["text"]
        elif name == "text_end" and data["void"]:
            del held[data["id"]]
    return list(held.values())


def stall(model, first="Half", second=" and whole."):
    """A reply that stops after its first piece, until `model.release()`."""

    async def pieces():
        yield sse(chunk(content=first))
        await model._gate.wait()
        model._gate = asyncio.Event()
        yield sse(*Say(second).events("chat"))

    return Raw(pieces())


@contextmanager
def npm_client(kind, service):
    """`vercel` or `agui` of `chat_clients.cjs`, as a function from a command to its state."""
    home = TOOLS / "chat-clients"
    need((home / "installed").exists(), "chat-clients")
    command = [home / "bin/node", ROOT / "tests/support/chat_clients.cjs", kind]
    env = {"NODE_PATH": str(home / "node_modules"), "PATH": os.defpath}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as node:

        def do(command, **given):
            order = {"command": command, "server": service.url, "given": given}
            print(json.dumps(order), file=node.stdin, flush=True)
            line = node.stdout.readline()
            return check_is_clean(line) or json.loads(line)

        try:
            yield do
        finally:
            node.kill()
