"""The stretches of a cluster run: handing it over, then its top or a branch on a worker.

Temporal gives work out again whenever it raises, for ever. So a stretch raises only for a trouble
of the worker, which another try can mend. What the run's own code raised is recorded, and the
stretch returns a `Wait`.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Coroutine
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from anabranch._bridge import despite_cancellation, in_thread
from anabranch._cluster.catalog import Catalog
from anabranch._cluster.dispatch import Suspender
from anabranch._cluster.messages import Branch, Wait
from anabranch._flow.control.branches import run_branch
from anabranch._run import faults, record
from anabranch._run.context import Context
from anabranch._run.execution import Execution, Host, take_over
from anabranch._run.journal import paths
from anabranch._run.order import Order
from anabranch._run.ownership import Ownership
from anabranch._run.passes import Ending, Passes, under_edition
from anabranch._run.record import State
from anabranch._run.scope import Dispatcher, Group, Paused, Scope
from anabranch._run.stored import FINISHED, StoredRun
from anabranch._run.watch import Watch
from anabranch._serve.logs import warn_of_stop
from anabranch._serve.notes import Herald
from anabranch._session.decoding import load_graph
from anabranch._session.graph import Node
from anabranch._session.session import Session, session_of, with_owner
from anabranch.errors import RunBusy, StoreError
from anabranch.models._model import ITS_KEY
from anabranch.stores._protocol import Lease, RunRow, Status, Store
from anabranch.stores._transfer import reader

_PASSING = (StoreError, RunBusy, asyncio.CancelledError)
"""Troubles of this worker, not of the run. Temporal gives the work out again."""

_log = logging.getLogger("anabranch.worker")


def _count_waiting(state: State) -> None:
    if state.since is not None:
        state.seconds += max(0.0, time.time() - state.since)
        state.since = None


class _Submitter(Host):
    def __init__(self, address: str) -> None:
        self._address = address

    def acquire(self, order: Order, state: State, row: RunRow | None) -> Lease:
        return order.store.acquire(order.id)

    def adopt(self, state: State) -> None:
        state.engine = self._address
        if state.model_lacks == ITS_KEY:  # keys belong to each worker
            state.model_lacks = None


async def hand_over(order: Order, address: str) -> StoredRun:
    """Records a run as the cluster's, ready for a worker."""
    owner = Ownership(order.store)
    load = partial(StoredRun.load, order.id, order.store)
    try:
        async with owner.during(partial(take_over, order, _Submitter(address), owner)):
            pass
    except RunBusy:
        row = await in_thread(partial(order.store.run, order.id))
        if row is None or not StoredRun(order.store, row).state.engine:
            raise
    return await in_thread(load)


class Refusals:
    """The runs that this worker's code cannot go on with. It would only fail the same way again.

    An upgrade gives a run another generation, which this code may fit.
    """

    def __init__(self) -> None:
        self._generations: set[tuple[str, int]] = set()

    def add(self, id: str, state: State, error: Exception) -> None:
        if (id, state.generation) not in self._generations:
            self._generations.add((id, state.generation))
            warn_of_stop(_log, id, error)

    def cover(self, run: StoredRun) -> bool:
        """Whoever submits a run again, perhaps with `upgrade`, clears its `refusal`."""
        state = run.state
        is_still_refused = state.refusal is not None and not run.row.cancel
        return is_still_refused and (run.id, state.generation) in self._generations


class Top(Host):
    """A worker that runs the run's own workflow, as far as it gets without waiting."""

    def __init__(self, catalog: Catalog, refusals: Refusals, herald: Herald) -> None:
        self._catalog = catalog
        self._herald = herald
        self._refusals = refusals
        self._suspender: Suspender | None = None
        self._wait: Wait | None = None

    async def advance(self, order: Order) -> Wait:
        try:
            run = await Execution(order, self).run()
        except Exception as error:
            if self._wait is None or not self._wait.failed:
                raise
            warn_of_stop(_log, order.id, error)
            return self._wait
        return self._wait or Wait(person=await in_thread(lambda: run.status == "paused"))

    def acquire(self, order: Order, state: State, row: RunRow | None) -> Lease:
        # Temporal has chosen this worker. One that it gave up on may only be frozen.
        return order.store.acquire(order.id, steal=True)

    def adopt(self, state: State) -> None:
        _count_waiting(state)

    def dispatcher(self, context: Context) -> Dispatcher:
        self._herald.writer = context.writer
        self._suspender = Suspender(context, self._catalog, "")
        return self._suspender

    def conclude(self, ending: Ending, state: State) -> Status | None:
        self._herald.put_aside(ending.writer)
        outcome = ending.outcome
        if isinstance(outcome, _PASSING):
            return "interrupted"
        if isinstance(outcome, Exception):
            return self._conclude_failure(ending, outcome, state)
        if isinstance(outcome, Paused) and self._suspender is not None:
            self._wait = self._suspender.wait_for(ending.waiting)
        if self._wait is None:
            return None
        state.since = time.time()
        state.retry = ()
        return "running"

    def _conclude_failure(self, ending: Ending, error: Exception, state: State) -> Status | None:
        if not ending.changes_nothing:
            self._wait = Wait(failed=True)
            return None
        # It has no earlier status to go back to, and its submitter may be waiting to hear.
        if state.pending:  # a worker with other code may come
            state.refusal = faults.capture(error)
            self._refusals.add(ending.context.id, state, error)
            return "paused"
        state.fault = faults.capture(error)
        self._wait = Wait(failed=True)
        return "failed"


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


class Part:
    """One branch, as far as it gets without waiting."""

    def __init__(
        self, order: Order, catalog: Catalog, sessions: Sessions, branch: Branch, herald: Herald
    ) -> None:
        self._herald = herald
        self._order = order
        self._catalog = catalog
        self._sessions = sessions
        self._branch = branch
        self._owner = Ownership(order.store)
        self._suspender: Suspender | None = None

    async def advance(self) -> Wait:
        async with self._owner.during(self._open) as opened:
            return Wait() if opened is None else await self._advance(*opened)

    def _open(self) -> tuple[State, Session, Passes] | None:
        order = self._order
        path = self._branch.scope
        row = order.store.run(order.id)
        if row is None or row.cancel or row.status in FINISHED:
            return None
        self._owner.lease = order.store.acquire(order.id, path, steal=True)
        state = record.decode(row.data, State)
        state.upgrade |= order.upgrade
        _count_waiting(state)
        passes = Passes(order, state, self._owner, path)
        if Suspender(passes.load(), self._catalog, path).has_stopped(path):
            return None
        return state, self._sessions.load(self._branch.session), passes

    async def _advance(self, state: State, session: Session, passes: Passes) -> Wait:
        path = self._branch.scope
        watch = Watch(self._order.store, state.seconds)
        ending = await passes.resume(partial(self._start, state, session), watch)
        self._order.announcer.release()
        self._herald.put_aside(ending.writer)
        assert self._suspender is not None
        outcome = ending.outcome
        troubles = (one for one in (ending.context.fatal, outcome) if isinstance(one, _PASSING))
        trouble = next(troubles, None)
        wait = self._suspender.wait_for(ending.waiting) if isinstance(outcome, Paused) else None
        notes = [] if trouble or wait else [self._suspender.stop_note(path)]
        written = ending.writer.write([record.row_of(path, note) for note in notes])
        await despite_cancellation(written)
        self._owner.awaits_stragglers = trouble is not None
        if trouble is not None and not watch.cancelled:
            raise trouble
        written.result()
        return wait or Wait(failed=isinstance(outcome, Exception))

    def _start(
        self, state: State, session: Session, context: Context
    ) -> tuple[Scope, Coroutine[Any, Any, Session]]:
        branch = self._branch
        top = Scope(context, branch.group)
        self._herald.writer = context.writer
        top.internal = branch.internal
        top.depth = branch.group.count("/")
        self._suspender = Suspender(context, self._catalog, branch.scope)
        top.dispatcher = self._suspender
        scope = Scope(context, branch.scope, top, paths.split(branch.scope)[1])
        scope.find_place()
        work = partial(self._work, scope, with_owner(session, context.liveness))
        return top, under_edition(context, state.edition, work)

    async def _work(self, scope: Scope, session: Session) -> Session:
        restored = self._catalog.restore(self._branch.described, scope, session)
        if restored is None:  # this worker lacks the workflow, so the parent runs the branch
            return session
        group = Group(None, stops_on_failure=False)
        return await scope.run(partial(run_branch, *restored, group))
