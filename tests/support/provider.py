"""A model provider on loopback that speaks every protocol, and misbehaves on request."""

import asyncio
import inspect
import json
import struct
import threading
import zlib
from dataclasses import dataclass, field

import pytest

from anabranch.models import Message, Model, Request

APIS = ("chat", "responses", "messages", "gemini")
_SPECS = {
    "chat": "openai:some-model",
    "responses": "azure:gpt-5",
    "messages": "anthropic:claude-sonnet-4-5",
    "gemini": "google:gemini-3-flash-preview",
    "converse": "bedrock:us.anthropic.claude-sonnet-4-6",
}
_ROUTES = {
    "/chat/completions": "chat",
    "/responses": "responses",
    "/messages": "messages",
    "Predict": "messages",
    "Content": "gemini",
    "/converse": "converse",
}


def asking(text="Hello", instructions="Be brief.", **fields):
    return Request(instructions, [Message("user", text)], **fields)


@dataclass
class Received:
    path: str
    headers: dict
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)

    @property
    def api(self):
        return next(api for route, api in _ROUTES.items() if route in self.path)


@dataclass
class Raw:
    """A reply as bytes. Its body is JSON, text, bytes, or an async generator of pieces."""

    body: object = ""
    status: int = 200
    headers: dict = field(default_factory=dict)
    broken: bool = False
    """Whether the connection drops before the body ends."""


DROP = object()
"""Closes the connection without a reply."""


def sse(*events):
    def frame(event):
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n"

    return "".join(map(frame, events))


def frames(*events):
    """AWS's event stream, from pairs of a name and a body."""

    def frame(name, body):
        kind = "exception" if name.endswith("Exception") else "event"
        headers = b"".join(
            struct.pack(f"!B{len(key)}sBH", len(key), key.encode(), 7, len(value)) + value.encode()
            for key, value in {":message-type": kind, f":{kind}-type": name}.items()
        )
        rest = headers + json.dumps(body).encode()
        start = struct.pack("!II", len(rest) + 16, len(headers))
        start += struct.pack("!I", zlib.crc32(start)) + rest
        return start + struct.pack("!I", zlib.crc32(start))

    return b"".join(frame(*event) for event in events)


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


@dataclass
class Say:
    """A good reply, in whichever protocol asks: 100 tokens in and 10 out.

    `thought` comes with the signature "signed" + thought. Calls are (name, arguments as text).
    """

    text: str = ""
    calls: tuple = ()
    thought: str = ""

    def events(self, api):
        return getattr(self, f"_{api}")(f"signed{self.thought}")

    def _chat(self, signature):
        events = [chunk(reasoning_content=self.thought)] * bool(self.thought)
        events += [chunk(content=piece) for piece in (self.text[:2], self.text[2:])]
        for index, (name, arguments) in enumerate(self.calls):
            function = {"name": name, "arguments": arguments}
            events.append(
                chunk(tool_calls=[{"index": index, "id": "call_0", "function": function}])
            )
        usage = {"prompt_tokens": 100, "completion_tokens": 10}
        return [*events, chunk("stop"), {"choices": [], "usage": usage}, "[DONE]"]

    def _responses(self, signature):
        events, items = [], []
        if self.thought:
            events.append({"type": "response.reasoning_summary_text.delta", "delta": self.thought})
            summary = [{"type": "summary_text", "text": self.thought}]
            items.append({"type": "reasoning", "summary": summary, "encrypted_content": signature})
        if self.text:
            events.append({"type": "response.output_text.delta", "delta": self.text})
            content = [{"type": "output_text", "text": self.text}]
            items.append({"type": "message", "content": content, "phase": "commentary"})
        for name, arguments in self.calls:
            call = {"call_id": "call_0", "name": name, "arguments": arguments}
            items.append({"type": "function_call", **call})
        items = [{"id": f"item{self.thought}{i}", **item} for i, item in enumerate(items)]
        response = {"output": items, "usage": {"input_tokens": 100, "output_tokens": 10}}
        return [*events, {"type": "response.completed", "response": response}]

    def _messages(self, signature):
        blocks = []
        if self.thought:
            thinking = {"type": "thinking_delta", "thinking": self.thought}
            signed = {"type": "signature_delta", "signature": signature}
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, thinking, signed))
        blocks.append(({"type": "text", "text": ""}, {"type": "text_delta", "text": self.text}))
        for name, arguments in self.calls:
            start = {"type": "tool_use", "id": "toolu_0", "name": name, "input": {}}
            blocks.append((start, {"type": "input_json_delta", "partial_json": arguments}))
        events = [{"type": "message_start", "message": {"usage": {"input_tokens": 100}}}]
        for index, (start, *deltas) in enumerate(blocks):
            events.append({"type": "content_block_start", "index": index, "content_block": start})
            events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        stop = {"stop_reason": "tool_use" if self.calls else "end_turn"}
        events.append({"type": "message_delta", "delta": stop, "usage": {"output_tokens": 10}})
        return [*events, {"type": "message_stop"}]

    def _converse(self, signature):
        thought = [{"reasoningContent": {"text": self.thought}}]
        thought.append({"reasoningContent": {"signature": signature}})
        blocks = [(None, thought)] * bool(self.thought) + [(None, [{"text": self.text}])]
        for name, arguments in self.calls:
            start = {"toolUse": {"toolUseId": "tooluse_0", "name": name}}
            blocks.append((start, [{"toolUse": {"input": arguments}}]))
        events = [("messageStart", {"role": "assistant"})]
        for index, (start, deltas) in enumerate(blocks):
            place = {"contentBlockIndex": index}
            events += [("contentBlockStart", {**place, "start": start})] * bool(start)
            events += [("contentBlockDelta", {**place, "delta": delta}) for delta in deltas]
            events.append(("contentBlockStop", place))
        events.append(("messageStop", {"stopReason": "tool_use" if self.calls else "end_turn"}))
        return [*events, ("metadata", {"usage": {"inputTokens": 100, "outputTokens": 10}})]

    def _gemini(self, signature):
        parts = [{"text": self.text}] * bool(self.text)
        for name, arguments in self.calls:
            valid = arguments.endswith("}")
            parts.append(
                {"functionCall": {"name": name, "args": json.loads(arguments) if valid else {}}}
            )
        if self.thought:
            if not self.calls:
                parts.append({"text": ""})
            parts[-max(len(self.calls), 1)]["thoughtSignature"] = signature
            parts.insert(0, {"text": self.thought, "thought": True})
        usage = {"promptTokenCount": 100, "candidatesTokenCount": 10}
        last = {"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage}
        return [*({"candidates": [{"content": {"parts": [part]}}]} for part in parts), last]


class Provider:
    """Answers from `script` in order, then with `answer(request)`, which may be async."""

    def __init__(self, tls=None):
        self.script, self.requests = [], []
        self.answer = lambda request: Say("Fine.")
        self.connections = 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        starting = asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=2048, ssl=tls)
        self._server = asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"

    def model(self, api_or_spec="chat", **settings):
        spec = _SPECS.get(api_or_spec, api_or_spec)
        place = "/v1/projects/p/locations/global" if spec.startswith("vertex:") else ""
        return Model(spec, **{"base_url": self.url + place, "api_key": "k", **settings})

    @property
    def last(self):
        return self.requests[-1].body

    def close(self):
        async def stop():
            self._server.close()
            if tasks := [t for t in asyncio.all_tasks() - {asyncio.current_task()} if t.cancel()]:
                await asyncio.wait(tasks)
            await asyncio.sleep(0)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _serve(self, reader, writer):
        self.connections += 1
        try:
            while await self._exchange(reader, writer):
                pass
        except (asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            pass
        finally:
            writer.close()

    async def _exchange(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
        body = await reader.readexactly(int(headers.get("content-length", 0)))
        self.requests.append(request := Received(first.split()[1], headers, body))
        reply = self.script.pop(0) if self.script else self.answer(request)
        if inspect.isawaitable(reply):
            reply = await reply
        if reply is DROP:
            return False
        if isinstance(reply, Say):
            framed = frames if request.api == "converse" else sse
            reply = Raw(framed(*reply.events(request.api)))
        head = {"transfer-encoding": "chunked", **reply.headers}
        fields = "".join(f"{name}: {value}\r\n" for name, value in head.items())
        writer.write(f"HTTP/1.1 {reply.status} X\r\n{fields}\r\n".encode())

        def send(piece):
            text = piece if isinstance(piece, str | bytes) else json.dumps(piece)
            if data := text if isinstance(text, bytes) else text.encode():
                writer.write(b"%x\r\n%b\r\n" % (len(data), data))

        if inspect.isasyncgen(reply.body):
            async for piece in reply.body:
                send(piece)
        else:
            send(reply.body)
        if not reply.broken:
            writer.write(b"0\r\n\r\n")
        return not reply.broken


@pytest.fixture
def provider(monkeypatch):
    """A Provider. Back-off is made short, and no limit is left from a server on the same port."""
    monkeypatch.setattr("anabranch._net.backoff.FIRST_DELAY", 0.002)
    monkeypatch.setattr("anabranch.models._throttle._throttles", {})
    server = Provider()
    yield server
    server.close()
