"""Journalled I/O, time and chance inside `forward`."""

from __future__ import annotations

import asyncio
import inspect
import json
import time
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from datetime import UTC, datetime
from functools import partial, wraps
from random import SystemRandom
from typing import Any, ParamSpec, TypeVar

from anabranch._bridge import check_may_block, inside_workflow, wait
from anabranch._flow import identity
from anabranch._flow.workflow import call_in_scope
from anabranch._run.effect import Effect, Outcome
from anabranch._run.record import fingerprint
from anabranch._run.scope import Scope, around, operation
from anabranch._session.values import Codec, dump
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
    name = getattr(function, "__name__", "step")
    code = identity.code_identity(function, identity.source_text(function))
    signature = inspect.signature(function)

    async def body(args: Any, kwargs: Any, scope: Scope) -> Any:
        codec = Codec.of(identity.hints(function).get("return", Any))

        async def live(effect: Effect) -> Outcome:
            scope.loose = True
            value = await call_in_scope(scope, function, *args, **kwargs)
            if not codec.holds(text := dump(value), value):
                raise unrecordable(name, codec)
            return Outcome(value=text)

        given = json.dumps(identity.plain(signature.bind(*args, **kwargs).arguments))
        info = {"args": given[:300], "source": fingerprint(code).hex()[:8]}
        effect = Effect(scope, "step", fingerprint(name, code, given), name=name, info=info)
        return codec.load((await effect.perform(live)).value)

    @wraps(function)
    def journalled(*args: P.args, **kwargs: P.kwargs) -> Any:
        if inspect.iscoroutinefunction(function):
            return operation(name, partial(body, args, kwargs))
        if asyncio._get_running_loop() and inside_workflow.get():
            raise UsageError(
                f"The step {name} blocks, which in async code would stop every other branch. "
                "Make it an `async def` and await it."
            )
        return wait(operation(name, partial(body, args, kwargs)))

    return journalled


async def _draw(kind: str, source: Callable[[], float], scope: Scope, waits: bool = False) -> float:
    async def live(effect: Effect) -> Outcome:
        return Outcome(value=source())

    return float((await Effect(scope, kind, waits=waits).perform(live)).value)


def _at_once(kind: str, source: Callable[[], float]) -> float:
    """Draws a value without waiting, so that async code needs no other spelling."""
    if not inside_workflow.get():
        return source()
    context = copy_context()
    context.run(around.set, ())
    work = context.run(operation, kind, partial(_draw, kind, source))
    if asyncio._get_running_loop() is None:
        return wait(work)
    try:
        work.send(None)
    except StopIteration as finished:
        return float(finished.value)
    work.close()  # it waits only where a replay is about to stop this branch
    raise asyncio.CancelledError


def now() -> datetime:
    """The time in UTC. A resume or a replay sees the time that the run saw."""
    return datetime.fromtimestamp(_at_once("now", time.time), UTC)


def random() -> float:
    """A number from 0 up to 1. A resume or a replay sees the number that the run saw."""
    return _at_once("random", SystemRandom().random)


def asleep(seconds: float) -> Coroutine[object, None, None]:
    """The async form of `sleep`."""
    if not (isinstance(seconds, int | float) and seconds >= 0):
        raise UsageError(f"sleep takes a number of seconds, zero or more, not {seconds!r}.")

    async def body(scope: Scope) -> None:
        until = await _draw("sleep", lambda: time.time() + seconds, scope, waits=True)
        if scope.dispatcher is not None:
            scope.dispatcher.hold(scope, until)
        if not scope.context.replaying:
            await asyncio.sleep(min(seconds, until - time.time()))

    return operation("sleep", body)


def sleep(seconds: float) -> None:
    """Waits. A resume waits only for what is left, and a replay not at all."""
    check_may_block("ab.asleep")
    wait(asleep(seconds))
