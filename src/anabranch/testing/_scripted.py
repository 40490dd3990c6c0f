"""A model that says what a test tells it to."""

from __future__ import annotations

import asyncio
import inspect
import json
from collections.abc import Callable
from typing import Any

from anabranch._session.message import ToolCall
from anabranch._session.usage import Usage
from anabranch._session.values import dump
from anabranch.errors import ModelError, UsageError
from anabranch.models._model import Model
from anabranch.models._protocol import Emit, Reply, Request


def call(tool: str, /, **args: object) -> ToolCall:
    """A scripted call to a tool."""
    return ToolCall(tool, json.dumps(args))


class ScriptedModel(Model):
    """Gives its replies in order, or asks a function for each.

    A reply is text, a `call(...)`, a list of calls, a whole `Reply`, an exception to raise, or any
    other value, which is sent as JSON. A function, plain or async, takes the `Request` and returns
    a reply; given last, it answers every later request. A token is counted as four characters.

    Args:
        *replies: The script.
        name: Tells it from other scripted models.
        piece: Streams each reply's text in pieces of this many characters; else whole.

    Attributes:
        requests: Every request that it was sent.
    """

    def __init__(
        self,
        *replies: object | Callable[[Request], object],
        name: str = "",
        piece: int | None = None,
    ) -> None:
        if piece is not None and not (isinstance(piece, int) and piece > 0):
            raise UsageError(f"piece is a number of characters above zero, not {piece!r}.")
        super().__init__(f"scripted:{name}" if name else "scripted")
        self._replies = replies
        self._piece = piece
        self.requests: list[Request] = []

    async def complete(self, request: Request, emit: Emit | None = None) -> Reply:
        """The next reply of the script."""
        reply = await self._next_reply(request)
        if emit is not None and self._piece is not None:
            for at in range(0, len(reply.text), self._piece):
                emit("text", reply.text[at : at + self._piece])
                await asyncio.sleep(0)
        return reply

    async def _next_reply(self, request: Request) -> Reply:
        number = len(self.requests)
        self.requests.append(request)
        reply = _turn(self._replies, number)
        await asyncio.sleep(0)
        if callable(reply):
            reply = reply(request)
            reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, BaseException):
            raise reply
        if isinstance(reply, Reply):
            return reply
        text, calls = _text_and_calls(reply)
        read = len(request.instructions) + sum(_size(m.text, m.calls) for m in request.messages)
        usage = Usage(1, read // 4 + 1, 0, _size(text, calls) // 4 + 1, 0.0)
        return Reply(text, tuple(calls), usage=usage)


def _turn(replies: tuple[object, ...], number: int) -> Any:
    if number < len(replies):
        return replies[number]
    if replies and callable(replies[-1]):
        return replies[-1]
    raise ModelError(f"The script has {len(replies)} replies, and a call wants more.")


def _text_and_calls(reply: Any) -> tuple[str, list[ToolCall]]:
    if isinstance(reply, str):
        return reply, []
    items = reply if isinstance(reply, list) and reply else [reply]
    if all(isinstance(item, ToolCall) for item in items):
        return "", items
    return dump(reply), []


def _size(text: str, calls: Any) -> int:
    return len(text) + sum(len(call.name) + len(call.arguments) for call in calls)
