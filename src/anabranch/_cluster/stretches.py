"""The stretches of a cluster run: handing it over, then its top or a branch on a worker."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from anabranch._bridge import despite_cancellation
from anabranch._cluster.catalog import Catalog
from anabranch._cluster.dispatch import Suspender
from anabranch._cluster.messages import Branch, Wait
from anabranch._flow.fanout import run_branch
from anabranch._run import record
from anabranch._run.context import Context, Group
from anabranch._run.execution import Execution, Order, owned, restore
from anabranch._run.record import State
from anabranch._run.run import FINISHED, Run, load_run
from anabranch._run.scope import Paused, Scope
from anabranch._run.writer import Writer
from anabranch._session.decoding import load_graph
from anabranch._session.graph import Node
from anabranch._session.session import Session, session_of
from anabranch.errors import RunBusy, StoreError
from anabranch.stores._protocol import Lease, RunRow, Status, Store
from anabranch.stores._transfer import reader

_PASSING = (StoreError, RunBusy, asyncio.CancelledError)
"""Troubles of this worker, not of the run. Temporal gives the work out again."""


def _count_waiting(state: State) -> None:
    if state.since is not None:
        state.seconds, state.since = state.seconds + max(0.0, time.time() - state.since), None


class Handover(Execution):
    """Records a run as the cluster's, ready for a worker."""

    def __init__(self, order: Order, context: Context, address: str) -> None:
        super().__init__(order, context)
        self._address = address

    async def run(self) -> Run[Any]:
        try:
            async with self._owning(self._open) as opened:
                if isinstance(opened, Run):
                    return opened
        except RunBusy:
            if not load_run(self.context.id, store=self.store)._state.engine:
                raise
        return load_run(self.context.id, store=self.store)

    def _acquire(self, state: State, row: RunRow | None) -> Lease:
        return self.store.acquire(self.context.id)

    def _adopt(self, state: State) -> None:
        state.engine = self._address

    def _restore(self, state: State, row: RunRow | None) -> None:
        pass


class Top(Execution):
    """The run's own workflow, as far as it gets without waiting."""

    def __init__(self, order: Order, context: Context, catalog: Catalog) -> None:
        super().__init__(order, context)
        self._catalog = catalog
        self._wait = Wait()

    async def advance(self) -> Wait:
        try:
            await self.run()
        except Exception:
            if not self._wait.failed:
                raise
        return self._wait

    def _acquire(self, state: State, row: RunRow | None) -> Lease:
        # Temporal has chosen this worker. One that it gave up on may only be frozen.
        return self.store.acquire(self.context.id, steal=True)

    def _adopt(self, state: State) -> None:
        _count_waiting(state)

    def _restore(self, state: State, row: RunRow | None) -> None:
        super()._restore(state, row)
        self.context.dispatcher = self._suspender = Suspender(self.context, self._catalog, "")

    async def _work(self, job: Any, state: State) -> Session | BaseException:
        outcome = await super()._work(job, state)
        await self._suspender.flush()
        return outcome

    def _conclude(self, state: State, outcome: Session | BaseException, root: Scope) -> Status:
        if isinstance(outcome, _PASSING) and self._ended_by is None:
            return "interrupted"
        if isinstance(outcome, Paused) and (wait := self._suspender.wait_for(root.waiting)):
            self._wait, state.since, state.pending = wait, time.time(), ()
            return "running"
        status = super()._conclude(state, outcome, root)
        self._wait = Wait(person=status == "paused", failed=status == "failed")
        return status


class Sessions:
    """Loads Sessions, and remembers the latest: sibling branches share nearly all their history."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: WeakValueDictionary[str, Node] = WeakValueDictionary()
        self._latest: deque[Node] = deque(maxlen=16)

    def load(self, id: str) -> Session:
        loaded = load_graph([id], reader(self._store), self._store, self._known)
        self._known.update(loaded)
        self._latest.append(loaded[id])
        return session_of(loaded[id])


class Part(Execution):
    """One branch, as far as it gets without waiting."""

    def __init__(
        self, order: Order, context: Context, catalog: Catalog, sessions: Sessions, branch: Branch
    ) -> None:
        super().__init__(order, context)
        self._catalog, self._sessions, self._branch = catalog, sessions, branch

    def _open_part(self) -> tuple[State, Session] | None:
        context, store, path = self.context, self.store, self._branch.scope
        row = store.run(context.id)
        if row is None or row.cancel or row.status in FINISHED:
            return None
        self._lease = store.acquire(context.id, path, steal=True)
        state = record.decode(row.data, State)
        _count_waiting(state)
        restore(context, store, state, row, path)
        return state, self._sessions.load(self._branch.session)

    async def advance(self) -> Wait:
        async with self._owning(self._open_part) as opened:
            return Wait() if opened is None else await self._advance(*opened)

    async def _advance(self, state: State, session: Session) -> Wait:
        context, branch = self.context, self._branch
        assert self._lease is not None
        suspender = context.dispatcher = Suspender(context, self._catalog, branch.scope)
        if suspender.has_stopped(branch.scope):
            return Wait()
        writer = context.writer = Writer(self.store, self._lease)
        parent = Scope(context, branch.group)
        parent.depth = branch.group.count("/")
        scope, session = Scope(context, branch.scope, parent), owned(session, context)
        outcome: Session | BaseException = session
        # Where this worker lacks the workflow, the branch stops at once and its parent runs it.
        if (restored := self._catalog.restore(branch.described, scope, session)) is not None:
            flow, session = restored
            body = partial(run_branch, flow, session, Group(None, False))
            outcome = await self._work(scope.enter(body), state)
        context.liveness.live = False
        await suspender.flush()
        trouble = next((e for e in (context.fatal, outcome) if isinstance(e, _PASSING)), None)
        wait = suspender.wait_for(parent.waiting) if isinstance(outcome, Paused) else None
        stopped = [] if trouble or wait else [suspender.stop_note(branch.scope)]
        written = writer.write([record.row_of(branch.scope, note) for note in stopped])
        await despite_cancellation(written)
        if trouble is not None and self._ended_by is None:
            raise trouble
        written.result()
        return wait or Wait(failed=isinstance(outcome, Exception))
