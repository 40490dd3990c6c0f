"""Never twice: what must hold before a tool that is not repeatable begins.

Its own key has no result, or we would not be here. But the same effect may have been made under
another key: by a related run, by older code, or as clean-up. Where that is plain, the effect has
already taken that result. Where it is only possible, somebody must say that this is another call.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from anabranch._bridge import despite_cancellation, in_thread
from anabranch._flow.tools.action import defined_names
from anabranch._run.divergence import unmatched
from anabranch._run.effect import Effect
from anabranch._run.family import may_repeat
from anabranch._run.states import Phase
from anabranch._text import brief
from anabranch.errors import Diverged, RunBusy


def check_is_new(effect: Effect) -> str | None:
    """Raises if the code may be repeating a call. Returns any doubt for a person to settle."""
    scope = effect.scope
    context = scope.context
    name = effect.record.name
    if context.journal is None:
        return None
    if context.translation is not None and not context.translation.admits_once():
        raise scope.hold()
    if name in context.redo:
        return None
    _check_family(effect)
    if context.translation is not None:
        return None

    begun = context.journal.leftovers.begun(scope.path)
    for leftover in begun:
        if leftover.binding and leftover.trail.record.name not in context.redo:
            raise context.refuse(unmatched(context.id, name, leftover.trail), mismatch=True)
    for leftover in begun:
        earlier = leftover.trail.record
        if not leftover.binding and may_repeat(effect.record, earlier, defined_names):
            arguments = brief((earlier.info or {}).get("args", ""), 200)
            return (
                f"This run has already called {earlier.name}({arguments}), and the code has not "
                "come to that call again. Approve only if this is another one."
            )
    return None


def _check_family(effect: Effect) -> None:
    context = effect.scope.context
    family = context.family
    item = effect.record
    if family is None or item.name in context.redo:
        return
    precedent = family.precedent(item, defined_names)
    arguments = (item.info or {})["args"][:200]
    allow = f'pass redo=["{item.name}"], or --redo {item.name}.'
    if precedent is None and family.removed is None:
        return
    if precedent is not None and not precedent.is_ancestor:
        message = (
            f"Run {context.id} would call {item.name}, with {arguments}, but it is not repeatable "
            f"and run {precedent.run}, a rerun of the same work, has called {precedent.tool}. "
            f"Go on with that run, or rerun it under this code: anabranch rerun {precedent.run}. "
            f"To call it again all the same, {allow}"
        )
    else:
        why = f"run {family.removed}, which may have called it, was removed"
        if precedent is not None:
            what = "it" if precedent.tool == item.name else f"{precedent.tool}, which may be it"
            why = f"run {precedent.run} called {what}"
        message = (
            f"This rerun would call {item.name} anew, with {arguments}, but it is not repeatable "
            f"and {why}. To allow that, {allow}"
        )
    raise context.refuse(Diverged(message, session=effect.session))


def may_have_happened(effect: Effect, attempt: int) -> bool:
    """Whether this try, counted from 0, was made before and its outcome is unknown."""
    if effect.noted(Phase.intent(attempt)) or effect.noted(Phase.pending("unknown", attempt, 0)):
        return True
    return attempt == 0 and effect.retried is not None and effect.retried.record.unsure


async def record_intent(effect: Effect, attempt: int) -> None:
    """From here on, the call counts as begun."""
    async with _family_lock(effect):
        effect.record.once = True
        await effect.note(
            Phase.intent(attempt), value=effect.idempotency_seed, info=effect.record.info
        )


@asynccontextmanager
async def _family_lock(effect: Effect) -> AsyncIterator[None]:
    """Keeps a related run from beginning the same call between our look and our intent."""
    context = effect.scope.context
    if context.family is None or not context.family.may_change:
        yield
        return
    locking = asyncio.ensure_future(in_thread(context.family.lock))
    try:
        try:
            await asyncio.shield(locking)
        except RunBusy as error:
            raise context.refuse(error) from None
        _check_family(effect)
        yield
    finally:
        await despite_cancellation(locking)
        if not locking.cancelled() and locking.exception() is None:
            await despite_cancellation(asyncio.ensure_future(in_thread(locking.result())))
