"""Running sibling scopes at once, until one of them decides the matter.

Which one that is, the winner of a race or the first failure, depends on scheduling. So it is
recorded, at the moment when it is known. A resume or a replay then runs that job alone, and the
others stay as stopped as they were.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anabranch._bridge import caught, stop
from anabranch._run.effect import Effect
from anabranch._run.scope import Body, Paused, Scope
from anabranch._run.states import Kind, ScopeState
from anabranch.errors import BudgetExceeded

Decides = Callable[[Any], bool]

_LOOK_SECONDS = 0.05


class Job(NamedTuple):
    scope: Scope
    body: Body[Any]


def is_failure(outcome: object) -> bool:
    return isinstance(outcome, BaseException) and not isinstance(outcome, Paused)


async def together(
    scope: Scope,
    jobs: Sequence[Job],
    decides: Decides,
    limit: int | None = None,
    *,
    chain: Sequence[int] = (),
) -> tuple[list[Any], int | None]:
    """Each job's result or exception, and the index of the one that stopped the rest, if any.

    `chain` lists the jobs that each wait for the one before them.
    """
    siblings = _Siblings(scope, jobs, decides, chain)
    first = await siblings.run(limit)
    if first is None:
        if scope.waiting:
            raise Paused
        return siblings.outcomes, None
    scope.waiting = ()  # whatever the others waited for, they are stopped
    if _is_beyond_the_jobs(scope, siblings.outcomes[first]):
        raise siblings.outcomes[first]
    await scope.context.catch_up()
    return siblings.outcomes, first


def _is_beyond_the_jobs(scope: Scope, outcome: object) -> bool:
    """Whether it is the run or the process that is ending, so that no job came first."""
    if not isinstance(outcome, BaseException):
        return False
    return not isinstance(outcome, Exception) or scope.context.fatal is not None


class _Siblings:
    def __init__(
        self, scope: Scope, jobs: Sequence[Job], decides: Decides, chain: Sequence[int]
    ) -> None:
        self._scope = scope
        self._jobs = jobs
        self._decides = decides
        self._chain = chain
        self._left = dict.fromkeys(range(len(jobs)))
        self.outcomes: list[Any] = [None] * len(jobs)

    async def run(self, limit: int | None) -> int | None:
        # A job that decided before may not do so now, if a failure in it was tried afresh.
        while True:
            effect = Effect(self._scope, Kind.FIRST)
            recorded = effect.recall()
            expected = recorded.value if recorded else self._earlier_winner(effect)
            first = await self._run_alone(expected) if expected in self._left else None
            if first is not None:
                self._decided(effect, first, is_new=recorded is None)
                return first
            if recorded is None:
                return await self._run_all(effect, limit)

    def _earlier_winner(self, effect: Effect) -> int | None:
        """In a rerun, who won this race before: trying it first spares the losers' calls."""
        reusable = self._scope.context.reusable
        return None if reusable is None else reusable.winner(effect.key)

    async def _run_alone(self, wanted: int) -> int | None:
        needed = self._chain[: self._chain.index(wanted)] if wanted in self._chain else ()
        for index in (*needed, wanted):
            if index in self._left:
                del self._left[index]
                await self._run_one(index)
            if isinstance(self.outcomes[index], asyncio.CancelledError):
                raise self.outcomes[index]
            if self._decides(self.outcomes[index]):
                return index
        return None

    async def _run_one(self, index: int) -> None:
        job = self._jobs[index]
        self.outcomes[index] = await caught(job.scope.run(job.body))

    async def _run_all(self, effect: Effect, limit: int | None) -> int | None:
        queue = iter(self._left)
        decided: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        working = min(limit or len(self._left), len(self._left))

        async def work() -> None:
            nonlocal working
            while not decided.done() and (index := next(queue, None)) is not None:
                await self._run_one(index)
                if not decided.done() and self._decides(self.outcomes[index]):
                    self._scope.mark(ScopeState.HALTING)
                    self._decided(effect, index, is_new=True)
                    decided.set_result(index)
            working -= 1
            if not working and not decided.done():
                decided.set_result(None)

        if not working:
            return None
        tasks: set[asyncio.Task[Any]] = {asyncio.create_task(work()) for _ in range(working)}
        try:
            first = await decided
            if first is not None and isinstance(self.outcomes[first], Exception):
                await self._wind_down(tasks, self.outcomes[first])
            return first
        finally:
            if working:
                self._scope.mark(ScopeState.CANCELLED)
                await stop(tasks)

    def _decided(self, effect: Effect, first: int, *, is_new: bool) -> None:
        outcome = self.outcomes[first]
        if _is_beyond_the_jobs(self._scope, outcome):
            return
        if isinstance(outcome, Exception):
            effect.record.info = {"failed": True}
            self._scope.blame(outcome, effect.culprit)
        if is_new:
            effect.put_aside(first)

    async def _wind_down(self, tasks: set[asyncio.Task[Any]], error: Exception) -> None:
        if not isinstance(error, BudgetExceeded):
            await self._scope.halt()
            return
        # The model calls in flight are paid for, so their replies are kept.
        while self._scope.context.in_flight and not all(task.done() for task in tasks):
            await asyncio.wait(tasks, timeout=_LOOK_SECONDS)
        await self._scope.halt(patience=None)
