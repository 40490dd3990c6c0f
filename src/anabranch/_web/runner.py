"""Starts the service's runs, and keeps them going.

The store is the only record of what is to be done. So a restart loses nothing, it does not matter
who settles an item, and several servers can share the work: a run's lease decides among them.
"""

from __future__ import annotations

import asyncio
import logging
import os
import re
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from anabranch._bridge import in_thread, stop
from anabranch._run import faults
from anabranch._run.budget import Budget
from anabranch._run.events import Event
from anabranch._run.execution import Execution, Host
from anabranch._run.order import Order, Runnable, source_of
from anabranch._run.passes import Ending
from anabranch._run.record import State
from anabranch._run.run import Run, stored_of
from anabranch._run.start import Options, plan
from anabranch._run.stored import FINISHED, StoredRun
from anabranch._secrets import scrub
from anabranch._session.session import Session, node_of
from anabranch._text import one_line
from anabranch._web.pieces import Relay
from anabranch.errors import Error, NotFound, RunBusy, StoreError, UsageError
from anabranch.models import Model
from anabranch.stores import Lease, RunRow, Status, Store

if TYPE_CHECKING:
    from anabranch.temporal import Temporal

ENDED = (*FINISHED, "failed")
"""A run that has one of these goes no further by itself."""

_LOOK_SECONDS, _SCAN_SECONDS, _LONGEST_REST = 0.25, 3.0, 60.0
_RESTS_PER_WORK = 20
"""Looking through a large store takes no more than this share of the time."""
_POLLS_PER_SECOND = 150
"""How often all runs together ask the store whether they were cancelled."""
_DIGITS = 24

log = logging.getLogger("anabranch.serve")


class Full(Error):
    """As many runs are going as are allowed."""


class Unavailable(Error):
    """No run can be started just now."""


@dataclass(frozen=True)
class Terms:
    """All that the operator chooses about the runs, and a client cannot."""

    flow: Runnable[Any]
    store: Store
    name: str | None
    model: Model | None
    budget: Budget | None
    sandbox: str | None
    engine: Temporal | None
    max_runs: int
    upgrade: bool = False


class _Frozen(StoredRun):
    def refresh(self) -> StoredRun:
        return self


class Snapshot(Run[Any]):
    """A run as it was at one moment, so that what is said about it fits together."""

    def __init__(self, store: Store, row: RunRow) -> None:
        super().__init__(_Frozen(store, row))


class _Server(Host):
    def __init__(self, neighbours: Sized) -> None:
        self._neighbours = neighbours
        self.took_over = False
        self.refusal: BaseException | None = None

    def poll_seconds(self) -> float:
        return max(super().poll_seconds(), len(self._neighbours) / _POLLS_PER_SECOND)

    def acquire(self, order: Order, state: State, row: RunRow | None) -> Lease:
        lease = super().acquire(order, state, row)
        try:
            current = order.store.run(order.id)
            if current and (order.session is not None or current.status == "failed"):
                raise RunBusy(f"Another process has just had run {current.id}.")
        except BaseException:
            order.store.release(lease)
            raise
        return lease

    def adopt(self, state: State) -> None:
        super().adopt(state)
        self.took_over = True

    def conclude(self, ending: Ending, state: State) -> Status | None:
        outcome = ending.outcome
        # Losing the store is the server's trouble, and nobody is there to resume the run by hand.
        if isinstance(outcome, StoreError) and outcome is ending.context.fatal:
            return "interrupted"
        if isinstance(outcome, SystemExit):  # as an interruption, it would be resumed for ever
            ending.outcome = Error(f"The workflow raised {outcome!r}.")
        if isinstance(outcome, Exception) and ending.changes_nothing:
            self.refusal = outcome
        return None


@dataclass
class _Job:
    task: asyncio.Task[None] = field(init=False)
    opened: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the run is on record, or the job has ended."""
    refusal: BaseException | None = None


@dataclass
class _Watch:
    """What is remembered of an unfinished run between looks."""

    idle: RunRow | None = None
    """Its row when it last had nothing to do."""
    refusal: BaseException | None = None
    """Why this server's code cannot go on with it. Another server's may."""
    submitted: bool = False
    rest: float = 0.0
    rests_until: float = 0.0


def _name(terms: Terms) -> str:
    if terms.name is None:
        source = source_of(terms.flow) or ""
        title = re.sub(r"[^a-z0-9]+", "-", source.rpartition(":")[2].lower())[:30].strip("-")
        return f"{title or 'run'}-{sha256(os.fsencode(source)).hexdigest()[:8]}"
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", terms.name, re.ASCII):
        raise UsageError(f"--name is 1 to 64 letters, digits, - and _, not {terms.name!r}.")
    return terms.name


class Runner:
    """A run is this service's own if its id is the service's name and 24 hex digits."""

    def __init__(self, terms: Terms) -> None:
        self.terms, self.store, self.name = terms, terms.store, _name(terms)
        self.relay = Relay()
        self.stopping = False
        self._owns = re.compile(f"{self.name}-[0-9a-f]{{{_DIGITS}}}").fullmatch
        self._slots = asyncio.Semaphore(terms.max_runs)
        self._jobs: dict[str, _Job] = {}
        self._watched: dict[str, _Watch] = {}

    def load(self, id: str) -> Snapshot:
        return Snapshot(self.store, StoredRun.load(id, self.store).row)

    def status(self, run: Snapshot) -> Status:
        """A run that is about to go on by itself is running, as far as a client need know."""
        stored = stored_of(run)
        carried = (self._owns(run.id) or stored.state.engine) and self.refusal(run) is None
        is_due = run.status == "interrupted" or stored.has_news
        return "running" if carried and is_due else run.status

    def refusal(self, run: Snapshot) -> BaseException | None:
        """Why a run that could go on does not."""
        if (fault := stored_of(run).state.refusal) is not None:
            return faults.revive(fault)
        watch = self._watched.get(run.id)
        return watch.refusal if watch and run.status in ("paused", "interrupted") else None

    async def start(self, session: Session, key: str | None) -> tuple[str, bool]:
        """Returns once the run is on record: its id, and whether this call made it."""
        seed = os.urandom(16) if key is None else key.encode()
        id = f"{self.name}-{sha256(seed).hexdigest()[:_DIGITS]}"
        known = key is not None and await in_thread(partial(self.store.run, id)) is not None
        new = not known and id not in self._jobs
        if new:
            self._admit()
            self._launch(id, session)
        if not known:
            job = self._jobs[id]
            await job.opened.wait()
            if job.refusal is not None:
                await self._await_record(id, job.refusal)
                new = new and not isinstance(job.refusal, RunBusy | UsageError)
        if key is not None:
            await in_thread(partial(self._check_same, id, session))
        return id, new

    def _admit(self) -> None:
        if self.stopping:
            raise Unavailable("The server is stopping, and starts no more runs.")
        if len(self._jobs) >= self.terms.max_runs:
            raise Full(f"The server is at its limit of {self.terms.max_runs} runs at once.")

    async def _await_record(self, id: str, refusal: BaseException) -> None:
        """Another server may have the same key. And what is on record will be run regardless."""
        tries = 40 if isinstance(refusal, RunBusy) else 0 if isinstance(refusal, StoreError) else 1
        for _ in range(tries):
            if await in_thread(partial(self.store.run, id)):
                return
            await asyncio.sleep(0.05)
        raise Unavailable(f"The run was not started. {scrub(faults.describe(refusal))}")

    def _check_same(self, id: str, session: Session) -> None:
        # Not by the Sessions' ids, which cover the sandbox, and that may have changed since.
        first = self.load(id).input
        contents = {(node_of(s).tree.id, s.chunks) for s in (first, session)}
        if len(contents) > 1:
            raise Error(
                f"This Idempotency-Key started run {id} with another body. Use a new key for a "
                "new run."
            )

    def carry_on(self, id: str) -> None:
        """Resumes a run, if it is one of ours and is not going here already."""
        if self._owns(id) and id not in self._jobs and not self.stopping:
            self._launch(id, None)

    def _launch(self, id: str, session: Session | None) -> None:
        job = self._jobs[id] = _Job()
        watch = self._watched.setdefault(id, _Watch())

        def ended(_: object) -> None:
            del self._jobs[id]
            if not job.opened.is_set():
                job.refusal = job.refusal or Unavailable("The server is stopping.")
                job.opened.set()
            self.relay.wake(id)

        job.task = asyncio.create_task(self._work(id, session, job, watch), context=Context())
        job.task.add_done_callback(ended)

    async def _work(self, id: str, session: Session | None, job: _Job, watch: _Watch) -> None:
        def on_event(event: Event) -> None:
            job.opened.set()
            self.relay.hear(event)

        try:
            async with self._slots:
                if session is None and self.stopping:
                    return
                await self._execute(id, session, on_event, watch)
        except BaseException as error:  # even SystemExit, which must not take the other runs along
            if not job.opened.is_set():
                job.refusal = error
            watch.rest = min(2 * watch.rest or _LOOK_SECONDS, _LONGEST_REST)
            watch.rests_until = time.monotonic() + watch.rest
            if not isinstance(error, RunBusy | asyncio.CancelledError):
                _warn(f"Run {id} stopped", error)
        else:
            watch.rest, watch.submitted = 0.0, True
            job.opened.set()

    async def _execute(
        self, id: str, session: Session | None, on_event: Callable[[Event], None], watch: _Watch
    ) -> None:
        terms, options = self.terms, Options(id=id, store=self.store, upgrade=self.terms.upgrade)
        if session is not None:
            options.update({"model": terms.model, "budget": terms.budget})
        if terms.engine is not None:
            await terms.engine.asubmit(terms.flow, session, **options)
        else:
            order = plan(terms.flow, session, {**options, "on_event": on_event})
            host = _Server(self._jobs)
            try:
                await Execution(order, host).run()
            finally:
                watch.refusal = host.refusal
            if not host.took_over:
                raise RunBusy(f"Another process has just finished run {id}.")

    async def watch(self) -> None:
        """Resumes whatever of ours was interrupted or has been settled, until cancelled."""
        next_scan, troubled = 0.0, False
        while True:
            try:
                if (began := time.monotonic()) >= next_scan:
                    # It finds what an earlier process left, and what another server leaves.
                    for id in await in_thread(self._unfinished):
                        self._watched.setdefault(id, _Watch())
                    next_scan = time.monotonic() + _rest(began, _SCAN_SECONDS)
                began = time.monotonic()
                await self._look()
                troubled = False
            except Exception as error:
                if not troubled:
                    _warn("The store cannot be read", error)
                began, troubled = time.monotonic(), True
            await asyncio.sleep(min(_rest(began, _LOOK_SECONDS), 5.0))

    def _unfinished(self) -> list[str]:
        rows = reversed(self.store.runs())
        return [row.id for row in rows if row.status not in ENDED and self._owns(row.id)]

    async def _look(self) -> None:
        now, jobs = time.monotonic(), self._jobs
        idle = {id: w for id, w in self._watched.items() if id not in jobs and w.rests_until <= now}
        found = await in_thread(lambda: {id: self._is_due(id, w) for id, w in idle.items()})
        for id, due in found.items():
            if due:
                self.carry_on(id)
            elif due is None and id not in jobs:
                del self._watched[id]

    def _is_due(self, id: str, watch: _Watch) -> bool | None:
        """Whether a run should be resumed; None once it needs no more watching."""
        row = self.store.run(id)
        if row is None or row.status in ENDED:
            return None
        if row.status == "running" or row == watch.idle:
            return False
        if watch.refusal is not None and not row.cancel:
            return False
        run, engine = StoredRun(self.store, row), self.terms.engine
        try:
            if run.state.engine and engine is None:
                return None
            # A cluster's run has no owner while it waits. But the cluster may never have got it.
            lost = row.status == "interrupted" and not (engine and watch.submitted)
            if lost or run.has_news:
                return True
        except (StoreError, NotFound):  # one damaged run must not hold up the others
            return False
        watch.idle = row
        return False

    async def drain(self, hurry: asyncio.Event, grace: float) -> None:
        """Starts nothing more, lets runs go on for a while, and then interrupts those left."""
        self.stopping, deadline = True, time.monotonic() + grace
        while self._jobs and time.monotonic() < deadline and not hurry.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(hurry.wait(), 0.05)
        await stop({job.task for job in self._jobs.values()})
        self.relay.close()


def _rest(began: float, least: float) -> float:
    return max(least, _RESTS_PER_WORK * (time.monotonic() - began))


def _warn(what: str, error: BaseException) -> None:
    log.warning("%s: %s", what, one_line(scrub(faults.describe(error)), 500))
