"""One model call through middleware, and the note of what the model was really sent.

A record holds no prompt, since the audit projects the Session again. So only what middleware
changed is noted: `info["sent"]` has each changed field, and in `messages` each run of unchanged
ones is a pair of positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from anabranch._flow.middleware import Call, through
from anabranch._objects import canonical
from anabranch._run import allowance
from anabranch._run.record import Record
from anabranch._run.scope import Scope
from anabranch._secrets import scrub, scrub_json
from anabranch._session.message import Message, ToolCall
from anabranch._session.usage import NOTHING, Usage
from anabranch.errors import UsageError
from anabranch.models._model import Model
from anabranch.models._protocol import Emit, Reply, Request

NO_MODEL = "middleware"
"""Stands for the model in the record of a call that middleware answered by itself."""


class Interception:
    """The caller has admitted one request to the budget. Each further one is admitted here."""

    def __init__(
        self, scope: Scope, model: Model, request: Request, record: Record, emit: Emit | None
    ) -> None:
        self._scope = scope
        self._model = model
        self._request = request
        self._record = record
        self._emit = emit
        self._tries = 0
        self._spent = NOTHING
        self._answerer = NO_MODEL
        self._streamed = ""

    async def reply(self) -> Reply:
        """The reply that middleware gives, with the usage of every request that it made."""
        scope = self._scope
        # Messages are shared with other requests, so middleware gets copies.
        request = replace(self._request, messages=[replace(m) for m in self._request.messages])
        call = Call("model", scope.agent, self._model.spec, request, self._model)
        try:
            reply = _as_reply(await through(scope, call, self._send))
        except Exception as error:
            if self._spent != NOTHING:
                with suppress(AttributeError):  # a frozen exception
                    error.usage = self._spent  # type: ignore[attr-defined]
            raise
        finally:
            allowance.count_in_flight(scope, -max(0, self._tries - 1))
        if scope.context.is_refused:
            scope.check_may_go_on()  # middleware may have swallowed the refusal
        if reply.text != self._streamed:
            self._void_pieces("Middleware changed the reply.")
        return replace(reply, usage=self._spent, model=self._answerer)

    async def _send(self, call: Call) -> Reply:
        assert call.request is not None and call.model is not None
        request = self._as_sent(call.request)
        if self._tries:
            allowance.admit(self._scope, self._spent)
            allowance.count_in_flight(self._scope, 1)
            self._void_pieces("Middleware asked again.")
        self._tries += 1
        self._record.name = call.model.spec
        try:
            reply = await call.model.complete(request, self._emit and self._pass_on)
        except Exception as error:
            if isinstance(usage := getattr(error, "usage", None), Usage):
                self._spent += usage
            raise
        self._spent += reply.usage
        self._answerer = reply.model or call.model.spec
        return reply

    def _pass_on(self, kind: Any, text: str) -> None:
        assert self._emit is not None
        if kind == "text":
            self._streamed += text
        elif kind == "retry":
            self._streamed = ""
        self._emit(kind, text)

    def _void_pieces(self, cause: str) -> None:
        if self._streamed:
            self._pass_on("retry", cause)

    def _as_sent(self, request: Request) -> Request:
        """Unchanged messages are the originals again, and changed ones lose the encoded bytes."""
        if not request.messages or not all(isinstance(m, Message) for m in request.messages):
            raise UsageError("A request's messages are one or more anabranch.models.Message.")
        originals = self._request.messages
        positions = {id(message.wire): index for index, message in enumerate(originals)}
        messages: list[Message] = []
        noted: list[Any] = []
        for message in request.messages:
            index = positions.get(id(message.wire))
            if index is None or astuple(message) != astuple(originals[index]):
                messages.append(replace(message, wire={}))
                noted.append(described(message))
                continue
            messages.append(originals[index])
            if noted and isinstance(noted[-1], list) and noted[-1][1] == index:
                noted[-1][1] += 1
            else:
                noted.append([index, index + 1])
        self._note(request, noted)
        return replace(request, messages=messages)

    def _note(self, request: Request, messages: Sequence[object]) -> None:
        sent: dict[str, Any] = {}
        for name in ("instructions", "tools", "output"):
            if getattr(request, name) != getattr(self._request, name):
                sent[name] = _storable(getattr(request, name))
        if messages != [[0, len(self._request.messages)]]:
            sent["messages"] = [_storable(one) for one in messages]
        info = {key: value for key, value in (self._record.info or {}).items() if key != "sent"}
        self._record.info = {**info, "sent": sent} if sent else info or None


def described(message: Message) -> dict[str, Any]:
    """A message as plain data, as the audit shows it."""
    return {
        "role": message.role,
        "text": message.text,
        "files": [f"{file.name} ({file.media_type})" for file in message.files],
        "calls": [{"id": c.id, "name": c.name, "arguments": c.arguments} for c in message.calls],
        "answers": message.call.id if message.call else None,
        "failed": message.failed,
        "reasoning": message.reasoning.text if message.reasoning else None,
    }


def _storable(value: object) -> Any:
    if isinstance(value, str):
        return scrub(canonical(value))
    return scrub_json(msgspec.to_builtins(value))


def _as_reply(answer: object) -> Reply:
    if isinstance(answer, Reply):
        return answer
    if isinstance(answer, str):
        return Reply(answer)
    if isinstance(answer, ToolCall):
        return Reply(calls=(answer,))
    hint = " Is a `return` missing?" if answer is None else ""
    raise UsageError(
        f"Middleware answers a model call with a Reply, text or a ToolCall, not {answer!r:.80}."
        f"{hint}"
    )
