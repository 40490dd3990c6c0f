"""From a request to its reply. Every live call of a model passes through `reply_to`."""

from __future__ import annotations

from typing import Any

from anabranch._flow.agent.intercept import Interception
from anabranch._objects import canonical
from anabranch._run import allowance, faults
from anabranch._run.record import Record
from anabranch._run.scope import Scope
from anabranch._secrets import Scrubber, scrub
from anabranch.errors import Error
from anabranch.models._model import Model
from anabranch.models._protocol import Reply, Request


async def reply_to(scope: Scope, model: Model, request: Request, record: Record) -> Reply:
    """Asks the model within the run's budget, and tells the listeners as it goes."""
    context = scope.context
    if context.announcer.ready is not None:
        await context.announcer.ready()
    allowance.admit(scope)

    pieces = _Pieces(scope)
    scope.emit("request", name=model.spec)
    emit = pieces.emit if context.announcer.listeners else None
    allowance.count_in_flight(scope, 1)
    try:
        if scope.wrappings:
            reply = await Interception(scope, model, request, record, emit).reply()
        else:
            reply = await model.complete(request, emit)
    except BaseException as error:
        usage = getattr(error, "usage", None) if isinstance(error, Error) else None
        scope.emit("usage", name=model.spec, usage=usage, error=faults.describe(error))
        raise
    finally:
        allowance.count_in_flight(scope, -1)
    if reply.text and not pieces.has_text and context.announcer.listeners:
        pieces.emit("text", reply.text)
    pieces.finish()
    return reply


class _Pieces:
    """Turns the pieces of one reply into events."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.has_text = False
        self._scrubbers: dict[Any, Scrubber] = {}

    def emit(self, kind: Any, text: str) -> None:
        if kind in ("text", "retry"):  # a retry voids the pieces so far
            self.has_text = kind == "text"
        if kind == "retry":
            self._scrubbers.clear()
            self._scope.emit(kind, text=scrub(canonical(text)))
            return
        if kind == "text" and text:
            self._flush("reasoning")
        safe = self._scrubbers.setdefault(kind, Scrubber()).feed(canonical(text))
        if safe or not text:
            self._scope.emit(kind, text=safe)

    def finish(self) -> None:
        """Emits what was kept back because a secret might have begun there."""
        self._flush("reasoning")
        self._flush("text")

    def _flush(self, kind: Any) -> None:
        scrubber = self._scrubbers.pop(kind, None)
        if scrubber is not None and (rest := scrubber.rest()):
            self._scope.emit(kind, text=rest)
