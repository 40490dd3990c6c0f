"""A deadline that a replay meets at the same point."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from anabranch._run.effect import Effect
from anabranch._run.scope import Body, Scope, around
from anabranch.errors import Timeout, UsageError


class timeout:
    """A deadline for the calls in a `with` or `async with` block.

    The agent, tool, step or fan-out that is under way when it passes is stopped and raises
    `ab.Timeout`. Your own code between those calls is not interrupted.
    """

    def __init__(self, seconds: float) -> None:
        if not (isinstance(seconds, int | float) and seconds >= 0):
            raise UsageError(f"timeout takes a number of seconds, zero or more, not {seconds!r}.")
        self._seconds = seconds

    def __enter__(self) -> None:
        seconds, outer = self._seconds, around.get()
        deadline = time.monotonic() + seconds

        async def within(scope: Scope, body: Body[Any]) -> Any:
            effect = Effect(scope, "timeout", bytes([len(outer)]))
            error = Timeout(f"The {seconds:g} seconds of an ab.timeout block ran out.")
            if effect.recorded() is not None:
                scope.context.blame(effect.key, error, scope)
                raise error
            scope.pinned = True
            if scope.context.replaying:
                return await body(scope)
            left, journal = deadline - time.monotonic(), scope.context.journal
            if journal is not None and journal.reached(scope.path):
                left = seconds  # it was in time before, however slowly the resume came this far
            if left > 0:
                try:
                    async with asyncio.timeout(left) as clock:
                        return await body(scope)
                except TimeoutError:
                    if not clock.expired():
                        raise
            scope.waiting, scope.cut_short = (), False
            await effect.fail(error)
            raise error

        around.set((*outer, within))

    def __exit__(self, *exception: object) -> None:
        around.set(around.get()[:-1])

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()
