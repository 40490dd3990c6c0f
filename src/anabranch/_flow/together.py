"""Running sibling scopes at once, until one of them decides the matter."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from anabranch._bridge import stop
from anabranch._run.effect import Effect, Outcome
from anabranch._run.scope import Body, Paused, Scope, caught
from anabranch.errors import BudgetExceeded

Job = tuple[Scope, Body[Any]]
Decides = Callable[[Any], bool]

GRACE_SECONDS = 2.0
"""How long a tool that is not repeatable may go on after a sibling failed. Cutting it off would
leave its outcome unknown."""
_LOOK_SECONDS = 0.05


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

    Which one that is depends on scheduling, so it is journalled. Where it is on record, that job
    runs first and alone, but for those before it in `chain`, whose jobs each wait for the last.
    """
    outcomes: list[Any] = [None] * len(jobs)
    left = dict.fromkeys(range(len(jobs)))
    while True:
        effect = Effect(scope, "first")
        recorded = effect.recorded()
        first = recorded.value if recorded else _earlier_winner(effect)
        if first in left:
            needed = chain[: chain.index(first)] if first in chain else ()
            for index in (*needed, first):
                if index in left:
                    del left[index]
                    outcomes[index] = await caught(jobs[index][0].enter(jobs[index][1]))
                if isinstance(outcomes[index], asyncio.CancelledError):
                    raise outcomes[index]
                if decides(outcomes[index]):
                    break
            if decides(outcomes[first := index]):
                break
        if recorded is None:
            first = await _run(scope, jobs, list(left), outcomes, decides, limit)
            break
    if first is None:
        if scope.waiting:
            raise Paused
        return outcomes, None
    scope.waiting, scope.cut_short = (), False
    outcome = outcomes[first]
    if isinstance(outcome, BaseException):
        if not isinstance(outcome, Exception) or scope.context.fatal is not None:
            raise outcome
        # What failed beside it was never dealt with either, and shares its fate.
        for key in (effect.key, *scope.context.to_retry(outcome, within=scope.path)):
            scope.context.blame(key, outcome, scope)
    if recorded is None:
        effect.record.info = {"failed": True} if isinstance(outcome, Exception) else None
        await effect.finish(Outcome(value=first))
    return outcomes, first


def _earlier_winner(effect: Effect) -> int | None:
    """In a rerun, who won this race before: trying it first spares the losers' calls."""
    reusable = effect.scope.context.reusable
    return None if reusable is None else reusable.winner(effect.key)


async def _run(
    scope: Scope,
    jobs: Sequence[Job],
    indexes: list[int],
    outcomes: list[Any],
    decides: Decides,
    limit: int | None,
) -> int | None:
    queue = iter(indexes)
    done: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
    working = min(limit or len(indexes), len(indexes))

    async def work() -> None:
        nonlocal working
        while not done.done() and (index := next(queue, None)) is not None:
            outcomes[index] = await caught(jobs[index][0].enter(jobs[index][1]))
            if not done.done() and decides(outcomes[index]):
                done.set_result(index)
        working -= 1
        if not working and not done.done():
            done.set_result(None)

    if not working:
        return None
    tasks: set[asyncio.Task[Any]] = {asyncio.create_task(work()) for _ in range(working)}
    try:
        first = await done
        if first is not None and isinstance(outcomes[first], Exception):
            await _wind_down(scope, tasks, outcomes[first])
        return first
    finally:
        await stop(tasks)


async def _wind_down(scope: Scope, tasks: set[asyncio.Task[Any]], error: Exception) -> None:
    scope.stopping = True
    spent = isinstance(error, BudgetExceeded)
    while spent and scope.context.in_flight and not all(task.done() for task in tasks):
        await asyncio.wait(tasks, timeout=_LOOK_SECONDS)  # the calls in flight are paid for
    if unsafe := [f for s, f in scope.context.unsafe.items() if s.path.startswith(scope.path)]:
        await asyncio.wait(unsafe, timeout=None if spent else GRACE_SECONDS)
    scope.stopping = False
