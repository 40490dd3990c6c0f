"""The passes through `forward` that take a run from where it stands to where it next rests.

Usually there is one. It begins as a *check*: until the code has asked for all that is recorded, no
live work starts and nothing is written, so a resume under changed code raises and changes nothing.
If a branch wants to go live while others are still being checked, it unwinds as for a pause (to
wait could deadlock on the user's own locks), and a second pass does the work.

If the check fails and an upgrade was asked for, further passes translate the journal (see
`upgrade`), and a last one goes on from there.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

from anabranch import _editions
from anabranch._bridge import in_thread
from anabranch._run import divergence, record, retry
from anabranch._run.budget import Budget
from anabranch._run.context import Context
from anabranch._run.family import Family
from anabranch._run.journal import paths
from anabranch._run.journal.index import Journal
from anabranch._run.journal.leftovers import Leftover
from anabranch._run.journal.trails import Entry, read_entries
from anabranch._run.journal.writer import Writer
from anabranch._run.order import Order, Runnable, model_for, names_in
from anabranch._run.ownership import Ownership
from anabranch._run.record import Record, State
from anabranch._run.retry import Setback
from anabranch._run.reuse import Reusable
from anabranch._run.scope import HELD, Paused, Scope
from anabranch._run.states import Kind, Stage
from anabranch._run.upgrade.alignment import Lessons
from anabranch._run.upgrade.translation import Past, Translation
from anabranch._run.watch import Watch
from anabranch._session.session import Session, with_owner
from anabranch._session.usage import NOTHING
from anabranch.stores._protocol import Status

Start = Callable[[Context], tuple[Scope, Coroutine[Any, Any, Session]]]
"""Gives the scope at the top of a pass, and the work that is done from it."""


@dataclass
class Ending:
    """How a pass ended."""

    top: Scope
    outcome: Session | BaseException

    @property
    def context(self) -> Context:
        return self.top.context

    @property
    def writer(self) -> Writer:
        assert self.context.writer is not None
        return self.context.writer

    @property
    def waiting(self) -> tuple[str, ...]:
        return tuple(key for key in self.top.waiting if key != HELD)

    @property
    def setback(self) -> Setback | None:
        """What is to be tried afresh. Losing the store or the run says nothing about that."""
        if self.context.fatal is not None:
            return None
        return next((one for one in self.top.setbacks if one.error is self.outcome), None)

    @property
    def keys_to_retry(self) -> tuple[str, ...]:
        """A translation that failed is dropped, so its carried results go by their old keys."""
        translation = self.context.translation
        origins = translation.origins if translation else {}
        culprits = self.setback.culprits if self.setback else ()
        return tuple(origins.get(culprit.key, culprit.key) for culprit in culprits)

    @property
    def changes_nothing(self) -> bool:
        """Whether it failed for a reason that lies with the new code or the caller, not the run."""
        if self.context.refused:
            return True
        is_translating = self.context.translation is not None
        return is_translating and isinstance(self.outcome, Exception) and not self.keys_to_retry


def call_top(
    top: Scope, flow: Runnable[Any], session: Session, edition: int
) -> Coroutine[Any, Any, Session[Any]]:
    """Runs the workflow at the top of a context."""
    owned = with_owner(session, top.context.liveness)
    return under_edition(top.context, edition, partial(top.host, lambda: flow.acall(owned)))


async def under_edition(
    context: Context, edition: int, work: Callable[[], Awaitable[Session]]
) -> Session[Any]:
    """Does all the work of a context. A fatal error comes out, whatever the code made of it."""
    token = _editions.in_force.set(_editions.edition(edition))
    try:
        result = await work()
    except (Exception, Paused):
        if context.fatal is None:
            raise
    finally:
        _editions.in_force.reset(token)
        context.liveness.live = False
    if context.fatal is not None:
        raise context.fatal
    return result


def top_scope(context: Context) -> Scope:
    assert context.journal is not None
    top = Scope(context)
    top.calls = context.journal.generation
    return top


class Passes:
    """Those of one execution, of a whole run or of the branch at `part`."""

    def __init__(
        self, order: Order, state: State, owner: Ownership, part: str = "", *, is_new: bool = False
    ) -> None:
        self._order = order
        self._state = state
        self._owner = owner
        self._part = part
        self._is_new = is_new
        self._entries: list[Entry] = []
        self._voids: list[Entry] = []
        self._spent = NOTHING
        self._first: Context | None = None

    def load(self) -> Context:
        """Reads what the first pass needs. It blocks."""
        self._first = self._context(self._state.generation)
        return self._first

    async def run(self, start: Start, watch: Watch) -> Ending:
        assert self._first is not None and self._first.journal is not None
        self._first.checking = self._first.journal.places.unread > 0
        ending = await self._pass(self._first, start, watch)
        if _was_only_a_check(ending, watch):
            ending = await self._go_on(start, watch)
        if ending.context.mismatched and self._state.upgrade and not self._part:
            await ending.writer.finish_writing()
            stuck = await self._upgrade(start, watch)
            ending = stuck or await self._go_on(start, watch)
        self._order.announcer.release()
        return ending

    async def _go_on(self, start: Start, watch: Watch) -> Ending:
        context = await in_thread(partial(self._context, self._state.generation))
        return await self._pass(context, start, watch)

    async def _pass(self, context: Context, start: Start, watch: Watch) -> Ending:
        announcer = self._order.announcer
        announcer.discard()
        if context.checking or context.translation is not None:
            announcer.hold()
        top, job = start(context)
        return Ending(top, await watch.over(job, top))

    def _read(self) -> None:
        store = self._order.store
        if self._is_new:
            self._is_new = False
            return
        after = self._entries[-1].seq if self._entries else 0
        self._entries += read_entries(store, self._order.id, after=after, scope=self._part)
        self._voids = retry.voids(self._entries, self._state)
        row = store.run(self._order.id)
        self._spent = NOTHING if row is None else row.usage

    def _journal(self, generation: int, *, expects_pending: bool) -> Journal:
        entries = [*self._entries, *self._voids]
        return Journal(self._order.store, entries, generation, expects_pending=expects_pending)

    def _context(self, generation: int) -> Context:
        order = self._order
        state = self._state
        self._read()
        context = Context(order.id, order.announcer)
        # Under an upgrade, an approval must follow its call even if nothing else has changed.
        context.journal = self._journal(generation, expects_pending=state.upgrade)
        assert self._owner.lease is not None
        context.writer = Writer(order.store, self._owner.lease)
        context.writer.put_aside(record.row_of(void.scope, void.record) for void in self._voids)
        context.stragglers = self._owner.stragglers
        context.model, context.model_lacks = model_for(order, state)
        context.deps = order.deps
        context.lacks_deps = state.has_deps and order.deps is None
        context.budget = Budget(**state.budget or {})
        context.spent = self._spent
        context.redo = frozenset(state.redo)
        if state.reuse is not None or state.reruns:
            context.family = Family(order.store, order.id, state, context.journal.trails.values())
        if context.family is not None and state.reuse is not None:
            context.reusable = Reusable(order.store, context.family)
            records = (entry.record for entry in self._entries)
            saved = [item.usage for item in records if item.reused and not item.carried]
            context.reused = sum(filter(None, saved), NOTHING)
        return context

    # Upgrading

    async def _upgrade(self, start: Start, watch: Watch) -> Ending | None:
        """Moves the run to a new generation. Returns only how it was kept from that, if it was."""
        lessons = Lessons({(name, None) for name in names_in(self._order.flow)})
        may_call_once = False
        while True:
            context = await in_thread(partial(self._translating, lessons, may_call_once))
            translation = context.translation
            assert translation is not None
            ending = await self._pass(context, start, watch)
            if watch.interrupted or watch.cancelled or (context.fatal and not context.restarting):
                return ending
            if context.restarting or self._doubts_its_answers(translation, lessons, ending):
                await ending.writer.finish_writing()
                continue
            lost = [one for one in translation.remaining() if self._binds(one, translation)]
            if lost and translation.next_once is not None:
                error = divergence.unmatched(self._order.id, translation.next_once, lost[0].trail)
                return Ending(ending.top, context.refuse(error))
            if translation.wants_to_insert_once and not may_call_once:
                may_call_once = True
                await ending.writer.finish_writing()
                continue
            if ending.waiting:  # on an inserted call, so the rest is translated after its answer
                return self._with_old_pending(ending)
            if isinstance(ending.outcome, BaseException) and not isinstance(ending.outcome, Paused):
                return ending
            await self._commit(ending, translation)
            return None

    def _translating(self, lessons: Lessons, may_call_once: bool) -> Context:
        self._read()
        past = Past(self._journal(self._state.generation, expects_pending=True))
        used = [paths.generation_of(entry.scope) for entry in self._entries]
        context = self._context(max(used) + 1)
        assert context.journal is not None
        context.translation = Translation(past, lessons, context.journal.leftovers, may_call_once)
        return context

    def _doubts_its_answers(
        self, translation: Translation, lessons: Lessons, ending: Ending
    ) -> bool:
        """An answer goes to a reworded question only if all that followed it still follows."""
        guessed = translation.guesses.questions - lessons.kept
        if not guessed or ending.waiting or translation.reached_every_pause():
            return False
        lessons.kept |= guessed
        return True

    def _binds(self, leftover: Leftover, translation: Translation) -> bool:
        allowed = {leftover.trail.record.name, translation.next_once} & {*self._state.redo}
        return leftover.binding and not allowed

    def _with_old_pending(self, ending: Ending) -> Ending:
        """What the run waited for before can still be settled meanwhile."""
        keys = {entry.key for entry in self._entries}
        listed = set(self._state.pending) - set(ending.waiting)
        for entry in self._entries:
            if entry.key in listed and entry.key_in(entry.phase.at(Stage.SETTLED)) not in keys:
                ending.top.waiting += (entry.key,)
        return ending

    async def _commit(self, ending: Ending, translation: Translation) -> None:
        state = self._state
        assert ending.context.journal is not None
        generation = ending.context.journal.generation
        leftovers = [(one.trail.key, one.home, one.binding) for one in translation.remaining()]
        switch = Record(kind=Kind.UPGRADE, started=time.time(), value={"leftovers": leftovers})
        rows = [record.row_of(paths.child_path("", generation, "upgrade"), switch)]
        state.generation = generation
        state.upgrade = False
        state.format = record.FORMAT
        state.retry = ()
        running: tuple[Status, bytes] = "running", record.encode(state)
        await ending.writer.write(
            [*rows, *translation.rows], translation.roots, state=running, sync=True
        )


def _was_only_a_check(ending: Ending, watch: Watch) -> bool:
    context = ending.context
    if watch.interrupted or watch.cancelled:
        return False
    return context.held and (context.fatal is None or context.restarting)
