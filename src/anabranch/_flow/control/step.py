"""Journalled I/O, time and chance inside `forward`."""

from __future__ import annotations

import asyncio
import inspect
import json
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from functools import partial, wraps
from random import SystemRandom
from typing import Any, ParamSpec, TypeVar

from anabranch._bridge import check_may_block, inside_workflow, running_loop, wait
from anabranch._flow import identity
from anabranch._run.calls import active, call_in_scope, operation
from anabranch._run.effect import Effect, Outcome
from anabranch._run.record import Record, fingerprint, label_of, normal_arguments
from anabranch._run.scope import Scope
from anabranch._run.states import Kind
from anabranch._run.upgrade.alignment import Sketch, Sort
from anabranch._session.session import Session
from anabranch._session.values import Codec, Invalid, dump
from anabranch.errors import UsageError

P = ParamSpec("P")
R = TypeVar("R")


def unrecordable(name: str, codec: Codec) -> UsageError:
    return UsageError(
        f"{name} returned a value that does not come back from JSON as the same {codec.name}, so "
        "a replay would get something else. Annotate its exact return type, or return plain data."
    )


def step(function: Callable[P, R]) -> Callable[P, R]:
    """Journals a function's result, so that a resume or a replay does not call it again.

    Use it for I/O inside `forward`. It adds nothing to the conversation. A crash while it runs
    makes it run again; for something that must not happen twice, use a tool.
    """
    journalled = _JournalledFunction(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        if inspect.iscoroutinefunction(function):
            return journalled.operation(args, kwargs)
        if running_loop() and inside_workflow.get():
            raise UsageError(
                f"The step {journalled.name} blocks, which in async code would stop every other "
                "branch. Make it an `async def` and await it."
            )
        return wait(journalled.operation(args, kwargs))

    return call


class _JournalledFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name = getattr(function, "__name__", "step")
        self._code = identity.code_identity(function, identity.source_text(function))
        try:
            self._signature = inspect.signature(function)
        except ValueError:  # it is written in C, and does not say
            self._signature = inspect.signature(lambda *args, **kwargs: None)

    def operation(self, args: Any, kwargs: Any) -> Coroutine[Any, Any, Any]:
        def sketch() -> Sketch:
            return Sketch(Sort.CALL, self._label(args, kwargs))

        return operation(self.name, partial(self._perform, args, kwargs), sketch=sketch)

    def _as_json(self, args: Any, kwargs: Any) -> str:
        return json.dumps(identity.plain(self._signature.bind(*args, **kwargs).arguments))

    def _label(self, args: Any, kwargs: Any) -> bytes:
        """Sessions are left out, since an upgrade gives every one of them another id."""
        given = self._signature.bind(*args, **kwargs).arguments
        others = {name: one for name, one in given.items() if not isinstance(one, Session)}
        return label_of(normal_arguments(json.dumps(identity.plain(others))))

    async def _perform(self, args: Any, kwargs: Any, scope: Scope) -> Any:
        codec = Codec.of(identity.hints(self._function).get("return", Any))

        async def live(effect: Effect) -> Outcome:
            scope.loosen()
            value = await call_in_scope(scope, self._function, *args, **kwargs)
            text = codec.kept(dump(value), value)
            if text is None:
                raise unrecordable(self.name, codec)
            return Outcome(value=text)

        given = self._as_json(args, kwargs)
        effect = Effect(
            scope,
            Kind.STEP,
            fingerprint(self.name, self._code, given),
            name=self.name,
            info={"args": given[:300], "source": fingerprint(self._code).hex()[:8]},
            label=self._label(args, kwargs),
            fits=partial(_is_of_type, codec),
        )
        return codec.restore((await effect.perform(live)).value)


def _is_of_type(codec: Codec, old: Record) -> bool:
    try:
        if old.fault is None:
            codec.restore(old.value)
    except Invalid:
        return False
    return True


async def _draw(
    kind: Kind, source: Callable[[], float], scope: Scope, waits: bool = False
) -> float:
    async def live(effect: Effect) -> Outcome:
        return Outcome(value=source())

    return float((await Effect(scope, kind, waits=waits).perform(live)).value)


def _at_once(kind: Kind, source: Callable[[], float]) -> float:
    """Draws a value without waiting, so that async code needs no other spelling."""
    caller = active()
    if caller is None:
        return source()
    work = caller.child(kind).run(partial(_draw, kind, source))
    if running_loop() is None:
        return wait(work)
    try:
        work.send(None)
    except StopIteration as finished:
        return float(finished.value)
    work.close()  # it waits only where the replay of an old run is about to stop this branch
    raise asyncio.CancelledError


def now() -> datetime:
    """The time in UTC. A resume or a replay sees the time that the run saw."""
    return datetime.fromtimestamp(_at_once(Kind.NOW, time.time), UTC)


def random() -> float:
    """A number from 0 up to 1. A resume or a replay sees the number that the run saw."""
    return _at_once(Kind.RANDOM, SystemRandom().random)


def asleep(seconds: float) -> Coroutine[object, None, None]:
    """The async form of `sleep`."""
    if not (isinstance(seconds, int | float) and seconds >= 0):
        raise UsageError(f"sleep takes a number of seconds, zero or more, not {seconds!r}.")

    async def body(scope: Scope) -> None:
        until = await _draw(Kind.SLEEP, lambda: time.time() + seconds, scope, waits=True)
        left = min(seconds, until - time.time())
        if scope.context.replaying or scope.ended_before:
            return
        if left > 0:
            scope.check_may_go_live()
        if scope.dispatcher is not None:
            scope.dispatcher.hold(scope, until)
        await asyncio.sleep(left)

    return operation("sleep", body)


def sleep(seconds: float) -> None:
    """Waits. A resume waits only for what is left, and a replay not at all."""
    check_may_block("ab.asleep")
    wait(asleep(seconds))
