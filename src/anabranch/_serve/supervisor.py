"""Starts a service's runs, keeps them going, and says how they stand."""

from __future__ import annotations

import asyncio
import time
from contextvars import Context
from dataclasses import dataclass, field, replace
from functools import partial

from anabranch._bridge import in_thread, stop
from anabranch._run import faults
from anabranch._run.events import Event
from anabranch._run.execution import Execution
from anabranch._run.order import Order
from anabranch._run.start import Options, plan
from anabranch._run.stored import StoredRun
from anabranch._run.summary import Summary, summary_of
from anabranch._run.threads import Sending
from anabranch._secrets import scrub
from anabranch._serve.host import ServerHost
from anabranch._serve.logs import log, warn_of_stop
from anabranch._serve.lookout import ENDED, Lookout, Watched
from anabranch._serve.private import warn_of_unknown_tools
from anabranch._serve.refusals import Busy, Full, KeyReused, Unavailable
from anabranch._serve.relay import Relay
from anabranch._serve.terms import RunIds, Terms
from anabranch._serve.users import SERVICE, USER, User, call
from anabranch._session.session import Session, node_of
from anabranch.errors import Error, RunBusy, StoreError, UsageError

_TICK_SECONDS = 0.05
_LOOKS_FOR_A_RIVALS_RECORD = 40
_LAST_MOMENTS = 5.0
"""How long a stint may take to end once it has recorded a failure."""


@dataclass(frozen=True)
class _New:
    """A run that is yet to be recorded. Of a turn, `session` is the message alone."""

    session: Session
    user: User | None
    tags: dict[str, str]
    sending: Sending | None = None


@dataclass
class _Stint:
    """One time that this server works on a run."""

    new: _New | None = None
    is_a_retry: bool = False
    task: asyncio.Task[None] = field(init=False)
    opened: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the run is on record, or the stint has ended."""
    obstacle: BaseException | None = None
    """What ended it before the run was known to be on record."""


class Supervisor:
    """It belongs to one event loop. `load` and `summarise` block, and may be called anywhere."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.store = terms.store
        self.ids = RunIds(terms)
        self.relay = Relay()
        self.stopping = False
        self._slots = asyncio.Semaphore(terms.max_runs)
        self._stints: dict[str, _Stint] = {}
        self._lookout = Lookout(terms, own=self.ids, busy=self._stints)
        warn_of_unknown_tools(terms.flow, terms.private_tools)

    def open(self) -> None:
        """Makes it the running loop's. It has nothing under way on another."""
        self.stopping = False
        self.relay.closed = False
        self._slots = asyncio.Semaphore(self.terms.max_runs)

    # Reading

    def load(self, id: str) -> StoredRun:
        return StoredRun.load(id, self.store)

    def summarise(self, run: StoredRun) -> Summary:
        """A run that is about to go on by itself is running, as far as a client need know."""
        # The items before the news, or one that is settled in between leaves it paused for nothing.
        summary = summary_of(run)
        if (fault := summary.fault or self._lookout.refusal_at(run.row)) is not None:
            return replace(summary, fault=fault)
        is_looked_after = run.id in self.ids or summary.state.engine is not None
        is_due = summary.status == "interrupted" or run.has_news
        return replace(summary, status="running") if is_looked_after and is_due else summary

    def has_refused(self, run: StoredRun) -> bool:
        """Whether this server's code could not go on with it, which its row does not show."""
        return self._lookout.refusal_at(run.row) is not None

    async def unreachable(self) -> str | None:
        """The part that runs need and that does not answer: `store` or `cluster`."""
        try:
            await in_thread(partial(self.store.run, "-"))
        except Exception:
            return "store"
        try:
            if self.terms.cluster is not None:
                await self.terms.cluster.check_health()
        except Exception:
            return "cluster"
        return None

    # Starting

    def tags_for(self, user: User | None) -> dict[str, str]:
        return {SERVICE: self.ids.name} | ({} if user is None else {USER: user.id})

    async def start(self, session: Session, key: str | None, user: User | None) -> tuple[str, bool]:
        """Returns once the run is on record: its id, and whether this call made it.

        A key that is given again gets the same run, from any server of this name.
        """
        id = self.ids.make(key, user)
        is_recorded = key is not None and await self._is_recorded(id)
        new = _New(session, user, self.tags_for(user))
        is_new = not is_recorded and await self._record(id, new, is_keyed=key is not None)
        if key is not None:
            await in_thread(partial(self._check_same_input, id, session))
        return id, is_new

    async def send(
        self, id: str, sending: Sending, user: User | None, tags: dict[str, str], *, is_keyed: bool
    ) -> None:
        """Like `start`, for a thread's turn."""
        message = sending.after(Session())
        if not (is_keyed and await self._is_recorded(id)):
            new = _New(message, user, self.tags_for(user) | tags, sending)
            await self._record(id, new, is_keyed=is_keyed)
        if is_keyed:
            first = await in_thread(lambda: summary_of(self.load(id)).input)
            if node_of(first).step.chunks != node_of(message).step.chunks:
                raise KeyReused(id)

    async def _is_recorded(self, id: str) -> bool:
        return await in_thread(partial(self.store.run, id)) is not None

    async def _record(self, id: str, new: _New, *, is_keyed: bool) -> bool:
        """Waits until the run is on record, and says whether that was this call's doing."""
        is_first = id not in self._stints
        if is_first:
            self._admit()
            self._launch(id, _Stint(new))
        stint = self._stints[id]
        await stint.opened.wait()
        if stint.obstacle is not None:
            await self._await_record(id, new, stint.obstacle, is_keyed=is_keyed)
        had_a_rival = isinstance(stint.obstacle, RunBusy | UsageError)
        return is_first and not had_a_rival

    def _admit(self) -> None:
        if self.stopping:
            raise Unavailable("The server is stopping, and starts no more runs.")
        if len(self._stints) >= self.terms.max_runs:
            raise Full(f"The server is at its limit of {self.terms.max_runs} runs at once.")

    async def _await_record(
        self, id: str, new: _New, obstacle: BaseException, *, is_keyed: bool
    ) -> None:
        """Another server may have the same key. And what is on record will be run regardless."""
        if not isinstance(obstacle, StoreError):
            may_have_a_rival = is_keyed and isinstance(obstacle, RunBusy)
            looks = _LOOKS_FOR_A_RIVALS_RECORD if may_have_a_rival else 1
            for _ in range(looks):
                if await self._is_recorded(id):
                    return
                await asyncio.sleep(_TICK_SECONDS)
        if isinstance(obstacle, RunBusy) and new.sending is not None:
            raise Busy
        raise _not_started(obstacle)

    def _check_same_input(self, id: str, session: Session) -> None:
        # Not by the Sessions' ids, which cover the sandbox, and that may have changed since.
        first = summary_of(self.load(id)).input
        has_same_files = node_of(first).tree.id == node_of(session).tree.id
        if not (has_same_files and first.chunks == session.chunks):
            raise KeyReused(id)

    # Steering

    def carry_on(self, id: str) -> None:
        """Acts at once on something that was settled, which the next look would also find."""
        self._resume(id)
        self.relay.wake(id)

    def lend(self, run: StoredRun, deps: object) -> None:
        """Keeps a user's deps for their run, which goes on if it waited for them."""
        if deps is None or run.status in ENDED:
            return
        watched = self._lookout.watch(run.id)
        watched.deps = deps
        if watched.lacks_deps:
            watched.lacks_deps = False
            watched.idle = None
            self._resume(run.id)

    async def retry(self, id: str, deps: object) -> None:
        """Returns once a failed run is going again. `deps` are its user's, if they ask."""
        if (ending := self._stints.get(id)) is not None and not ending.is_a_retry:
            await asyncio.wait([ending.task], timeout=_LAST_MOMENTS)
        watched = self._lookout.watch(id)
        if id not in self._stints:
            self._admit()
            watched.deps = deps
            self._launch(id, _Stint(is_a_retry=True))
        stint = self._stints[id]
        await stint.opened.wait()
        if watched.lacks_deps:
            raise Error(f"Run {id} needs its user's deps. Let them resume it, or give deps_for.")
        if stint.obstacle is not None and not isinstance(stint.obstacle, RunBusy):
            raise _not_started(stint.obstacle)

    async def cancel(self, id: str) -> None:
        run = await in_thread(partial(self.load, id))
        await in_thread(run.cancel)
        await in_thread(run.refresh)
        if run.status == "done":
            raise Error(f"Run {id} is already done, so there is nothing to cancel.")
        self.relay.wake(id)

    async def watch(self) -> None:
        """Resumes whatever of ours was interrupted or has been settled, until cancelled."""
        await self._lookout.keep(self._resume)

    async def drain(self, hurry: asyncio.Event, grace: float) -> None:
        """Starts nothing more, lets runs go on for a while, and then interrupts those left."""
        self.stopping = True
        deadline = time.monotonic() + grace
        while self._stints and time.monotonic() < deadline and not hurry.is_set():
            await asyncio.sleep(_TICK_SECONDS)
        await stop({stint.task for stint in self._stints.values()})
        self.relay.close()

    # Executing

    def _resume(self, id: str) -> None:
        if id in self.ids and id not in self._stints and not self.stopping:
            self._launch(id, _Stint())

    def _launch(self, id: str, stint: _Stint) -> None:
        self._stints[id] = stint

        def ended(_: object) -> None:
            del self._stints[id]
            self.relay.turns.pop(id, None)
            if not stint.opened.is_set():
                stint.obstacle = stint.obstacle or Unavailable("The server is stopping.")
                stint.opened.set()
            self.relay.wake(id)

        work = self._work(id, stint, self._lookout.watch(id))
        # A context of its own, so that the run inherits nothing from the client's request.
        stint.task = asyncio.create_task(work, context=Context())
        stint.task.add_done_callback(ended)

    async def _work(self, id: str, stint: _Stint, watched: Watched) -> None:
        def on_event(event: Event) -> None:
            stint.opened.set()
            self.relay.hear(event)

        earlier_refusal = watched.refusal
        options = Options(id=id, store=self.store, upgrade=self.terms.upgrade, on_event=on_event)
        try:
            async with self._slots:
                if stint.new is not None:
                    await self._begin(id, stint.new, options, watched)
                elif not self.stopping:
                    await self._go_on(id, stint, options, watched)
        except BaseException as error:  # even SystemExit, which must not take the other runs along
            if not stint.opened.is_set():
                stint.obstacle = error
            watched.back_off()
            is_no_fault = isinstance(error, RunBusy | asyncio.CancelledError)
            was_logged = earlier_refusal is not None and watched.refusal == earlier_refusal
            if not (is_no_fault or was_logged):
                warn_of_stop(log, id, error)
        else:
            watched.rest = 0.0
            stint.opened.set()

    async def _begin(self, id: str, new: _New, options: Options, watched: Watched) -> None:
        terms = self.terms
        watched.deps = new.user and new.user.deps
        options["deps"] = await self._deps(new.tags, watched)
        options["tags"] = new.tags
        options["model"] = terms.model  # a run keeps these two as it started with them
        options["budget"] = terms.budget
        order = plan(terms.flow, new.session, options)
        order.sending = new.sending
        await self._advance(order, watched, is_a_turn=new.sending is not None)

    async def _go_on(self, id: str, stint: _Stint, options: Options, watched: Watched) -> None:
        state = (await in_thread(partial(self.load, id))).state
        options["deps"] = await self._deps(state.tags, watched)
        needs_users_deps = state.has_deps and USER in state.tags and self.terms.cluster is None
        watched.lacks_deps = needs_users_deps and options["deps"] is None
        if watched.lacks_deps:
            log.warning("Run %s waits for its user to bring deps, as there is no deps_for.", id)
            return
        if state.model_lacks is not None:  # such as its key, which no record holds
            options["model"] = self.terms.model
        order = plan(self.terms.flow, None, options)
        is_a_turn = state.thread is not None
        await self._advance(order, watched, is_a_turn=is_a_turn, is_a_retry=stint.is_a_retry)

    async def _deps(self, tags: dict[str, str], watched: Watched) -> object:
        terms = self.terms
        if terms.cluster is not None:
            return None
        if USER not in tags:
            return terms.deps
        if watched.deps is None and terms.deps_for is not None:
            return await call(terms.deps_for, tags[USER])
        return watched.deps

    async def _advance(
        self, order: Order, watched: Watched, *, is_a_turn: bool, is_a_retry: bool = False
    ) -> None:
        if self.terms.cluster is not None:
            await self.terms.cluster.submit(order)
            watched.submitted = True
            return
        if is_a_turn:
            self.relay.turns[order.id] = []
        host = ServerHost(self._stints, is_a_retry=is_a_retry)
        try:
            await Execution(order, host).run()
        finally:
            watched.refusal = host.refusal
        if not host.took_over:
            raise RunBusy(f"Another process has just finished run {order.id}.")


def _not_started(obstacle: BaseException) -> Unavailable:
    return Unavailable(f"The run was not started. {scrub(faults.describe(obstacle))}")
