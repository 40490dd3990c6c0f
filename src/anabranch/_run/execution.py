"""One stretch of a recorded run: take it over, run the workflow, record how that ended."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

import msgspec

from anabranch._bridge import despite_cancellation, in_thread, stop
from anabranch._objects import canonical
from anabranch._run import budget, faults, record
from anabranch._run.budget import Budget
from anabranch._run.context import Context
from anabranch._run.journal import Journal, read_entries
from anabranch._run.record import State
from anabranch._run.reuse import Reusable
from anabranch._run.run import FINISHED, Run, load_run, load_session
from anabranch._run.scope import Paused, Scope, caught
from anabranch._run.writer import Writer
from anabranch._session.graph import MAIN
from anabranch._session.session import (
    Session,
    local_of,
    node_of,
    require_session,
    with_decoder,
    with_owner,
)
from anabranch._session.usage import NOTHING
from anabranch._session.values import decoder, type_key
from anabranch.errors import NotFound, RunBusy, StoreError, UsageError
from anabranch.models._model import Model, as_model, describe_model, restore_model
from anabranch.stores._protocol import Batch, Lease, RunRow, Status, Store
from anabranch.stores._transfer import commit

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_POLL_SECONDS = 0.2
_MAX_ID = 200

_models: WeakValueDictionary[tuple[str, str], Model] = WeakValueDictionary()
"""The models that recent runs were given. These have their keys; a record does not."""
_MAX_MODELS = 1000
_models_lock = threading.Lock()


class Runnable(Protocol[T_co]):
    """What a run needs of a workflow."""

    def acall(self, session: Session, /) -> Coroutine[Any, Any, Session[T_co]]: ...

    def _flow_title(self) -> str: ...

    def _flow_source(self) -> str | None: ...


@dataclass
class Order:
    """What the caller asked for. None means: as recorded, or the default."""

    flow: Runnable[Any]
    session: Session | None
    store: Store
    model: str | Model | None = None
    budget: Budget | None = None
    reuse: str | None = None
    redo: Sequence[str] = ()


def check_flow(flow: object) -> None:
    if isinstance(flow, type) or not hasattr(flow, "_flow_source"):
        hint = "Make an instance of it." if isinstance(flow, type) else "Use @ab.workflow."
        raise UsageError(f"A run needs a Workflow or an Agent, not {flow!r:.80}. {hint}")


def run_id(id: str | None) -> str:
    if id is None:
        return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(4).hex()}"
    if not (isinstance(id, str) and 0 < len(id) <= _MAX_ID and id.isprintable()):
        raise UsageError(f"A run's id is 1 to {_MAX_ID} printable characters, not {id!r:.80}.")
    return id


def _remember(store: Store, id: str, model: Model) -> None:
    with _models_lock:
        _models.pop((store.url, id), None)
        if model is not restore_model({"spec": model.spec}):  # a name alone needs no keeping
            _models[store.url, id] = model
        if len(_models) > _MAX_MODELS:
            _models.pop(next(iter(_models), ("", "")), None)


def prepare(order: Order, id: str, row: RunRow | None) -> tuple[State, Session]:
    """The state to go on from and the input, with what the caller gave laid over the record."""
    session = order.session
    if row is not None:
        state = record.decode(row.data, State)
        if session is not None and require_session(session).id != state.input:
            raise UsageError(
                f"Run {id} was started with another input. Leave out the Session to resume it, "
                f"or start a new run with another id and reuse={id!r}."
            )
    elif session is None and order.reuse is None:
        raise NotFound(f"There is no run {id!r} in {order.store.url}. To start it, give a Session.")
    else:
        state = State(
            format=record.FORMAT, flow=canonical(order.flow._flow_title()), reuse=order.reuse
        )
        if order.reuse is not None:
            earlier = load_run(order.reuse, store=order.store)._state
            state.input, state.model = earlier.input, earlier.model
            state.input_type = earlier.input_type
        if session is not None:
            state.input, state.input_type = (
                require_session(session).id,
                type_key(local_of(session).decode),
            )
    if order.model is not None or state.model is None:
        model = as_model(order.model)
        state.model = describe_model(model)
        _remember(order.store, id, model)
    elif row is None and (known := _models.get((order.store.url, order.reuse or ""))):
        _remember(order.store, id, known)
    if order.budget is not None:
        if not isinstance(order.budget, Budget):
            raise UsageError(f"budget is an ab.Budget, not {order.budget!r:.80}.")
        state.budget = msgspec.to_builtins(order.budget)
    source = order.flow._flow_source()
    state.source = canonical(source) if source else state.source
    redo = [order.redo] if isinstance(order.redo, str) else order.redo
    state.redo = tuple(sorted({*state.redo, *redo}))
    if session is None:
        session = load_input(order.store, state)
    return state, session


def load_input(store: Store, state: State) -> Session:
    """A run's input, whose output has the type that it had when the run was started."""
    session = load_session(state.input or "", store=store)
    return with_decoder(session, decoder(state.input_type))


def restore(
    context: Context, store: Store, state: State, row: RunRow | None, part: str = ""
) -> None:
    """Gives a context the journal, model and budget of a stored run."""
    entries = read_entries(store, context.id, scope=part) if row else []
    context.journal = Journal(store, entries)
    assert state.model is not None
    context.model = _models.get((store.url, context.id)) or restore_model(state.model)
    context.budget = Budget(**state.budget or {})
    context.spent = row.usage if row else NOTHING
    if state.reuse is not None:
        reused = [entry.record for entry in entries if entry.record.reused]
        context.reused = sum((item.usage for item in reused if item.usage), NOTHING)
        context.reusable = Reusable(store, state.reuse, entries, state.redo)


def how_to_resume(id: str, state: State) -> str:
    way = f"anabranch resume {id}" if state.source else f"ab.run(flow, id={id!r})"
    return f"In run {id}. To go on: {way}"


def owned(session: Session, context: Context) -> Session:
    """A copy that is marked as this run's, which leaves the original free for other uses."""
    return with_owner(session, context.liveness)


async def call(
    context: Context, root: Scope, flow: Runnable[Any], session: Session
) -> Session[Any]:
    """Runs the workflow at the top of a context."""
    marked = owned(session, context)
    try:
        result = await root.host(lambda: flow.acall(marked))
    except (Exception, Paused):
        if context.fatal is None:
            raise
    finally:
        context.liveness.live = False
    if context.fatal is not None:
        raise context.fatal
    return result


class Execution:
    """Runs in this process. A cluster's stretches are subclasses."""

    def __init__(self, order: Order, context: Context) -> None:
        self.order, self.context, self.store = order, context, order.store
        self._lease: Lease | None = None
        self._ended_by: Status | None = None

    async def run(self) -> Run[Any]:
        async with self._owning(self._open) as opened:
            run = opened if isinstance(opened, Run) else await self._go(*opened)
        if run._last.cancel and run._last.status == "paused":  # asked for since the last look
            await run.acancel()
        run._typed = True
        return run

    @asynccontextmanager
    async def _owning(self, open: Callable[[], T]) -> AsyncIterator[T]:
        """Calls a function that may take the lease, and gives that back whatever happens."""
        opening = asyncio.ensure_future(in_thread(open))
        try:
            yield await asyncio.shield(opening)
        finally:
            await despite_cancellation(opening)
            if self._lease is not None:
                release = in_thread(partial(self.store.release, self._lease))
                await despite_cancellation(asyncio.ensure_future(release))

    def _open(self) -> Run[Any] | tuple[State, Session]:
        id, store = self.context.id, self.store
        row = store.run(id)
        state, session = prepare(self.order, id, row)
        if row is None or row.status not in FINISHED:
            self._lease = self._acquire(state, row)
            if (current := store.run(id)) != row:
                row = current
                state, session = prepare(self.order, id, row)
        if row is not None and row.status in FINISHED:
            return Run(store, row)
        self._ended_by = "cancelled" if row and row.cancel else None
        failed = {e.key: e for e in read_entries(store, id)} if state.retry else {}
        entries = [failed[key] for key in state.retry if key in failed]
        rows = [record.row_of(e.scope, record.note_on(e.record, "void")) for e in entries]
        state.fault, state.retry = None, ()
        self._adopt(state)
        running: tuple[Status, bytes] = "running", record.encode(state)
        commit(
            store, Batch(run=id, lease=self._lease, rows=rows, state=running), [node_of(session)]
        )
        self._restore(state, row)
        return state, session

    def _acquire(self, state: State, row: RunRow | None) -> Lease:
        if state.engine and row is not None and row.status != "failed":
            raise RunBusy(
                f"Run {row.id} belongs to the cluster at {state.engine}, which carries it on by "
                f"itself. To wait for it: anabranch resume {row.id}"
            )
        return self.store.acquire(self.context.id)

    def _adopt(self, state: State) -> None:
        state.engine = state.since = None

    def _restore(self, state: State, row: RunRow | None) -> None:
        restore(self.context, self.store, state, row)
        if self.order.model is not None:  # however many runs have started meanwhile
            self.context.model = as_model(self.order.model)

    async def _go(self, state: State, session: Session) -> Run[Any]:
        context, began = self.context, time.monotonic()
        assert self._lease is not None
        writer = context.writer = Writer(self.store, self._lease)
        root = Scope(context)
        context.emit("run_start", state.flow, MAIN, "")
        outcome = await self._work(call(context, root, self.order.flow, session), state)
        status = self._conclude(state, outcome, root)
        state.seconds += time.monotonic() - began
        result = outcome if isinstance(outcome, Session) else None
        roots = [] if result is None else [node_of(result)]
        written = writer.write([], roots, state=(status, record.encode(state)))
        await despite_cancellation(written)
        if (problem := written.exception()) and status != "failed":
            status, outcome = "failed", problem
        error = faults.describe(outcome) if status == "failed" else ""  # type: ignore[arg-type]
        context.emit("run_end", state.flow, MAIN, "", name=status, error=error, usage=context.spent)
        if isinstance(outcome, BaseException) and status in ("failed", "interrupted"):
            outcome.add_note(how_to_resume(context.id, state))
            raise outcome
        row = await in_thread(partial(self.store.run, context.id))
        assert row is not None
        return Run(self.store, row, result)

    async def _work(
        self, job: Coroutine[Any, Any, Session], state: State
    ) -> Session | BaseException:
        """The job's result, or why there is none. The job has ended either way."""
        work = asyncio.ensure_future(caught(job))
        try:
            return await self._supervise(work, state)
        except asyncio.CancelledError as interruption:
            return interruption
        finally:
            work.cancel()
            await despite_cancellation(work)
            job.close()

    async def _supervise(
        self, work: asyncio.Task[Session | BaseException], state: State
    ) -> Session | BaseException:
        """Waits for the workflow, while watching for a cancellation and for the time to run out."""
        limit = self.context.budget.seconds
        deadline = float("inf") if limit is None else time.monotonic() + limit - state.seconds
        while self._ended_by is None:
            if (left := deadline - time.monotonic()) <= 0:
                await stop({work})
                return budget.exceeded("seconds", limit or 0)
            if (await asyncio.wait([work], timeout=min(left, self._poll_seconds())))[0]:
                return asyncio.CancelledError() if work.cancelled() else work.result()
            with suppress(StoreError):  # the next write will report it
                if row := await in_thread(partial(self.store.run, self.context.id)):
                    self._notice(row)
        return asyncio.CancelledError()

    def _poll_seconds(self) -> float:
        return _POLL_SECONDS

    def _notice(self, row: RunRow) -> None:
        self._ended_by = "cancelled" if row.cancel else None
        if row.usage.requests > self.context.spent.requests:  # other workers' calls
            self.context.spent = row.usage

    def _conclude(self, state: State, outcome: Session | BaseException, root: Scope) -> Status:
        state.reused, state.pending = self.context.reused, ()
        if isinstance(outcome, Session):
            state.node, state.result_type = outcome.id, type_key(local_of(outcome).decode)
            return "done"
        if isinstance(outcome, Paused):
            state.pending = root.waiting
            return "paused"
        if not isinstance(outcome, Exception):
            return self._ended_by or "interrupted"
        faults.scrub_messages(outcome)
        state.fault = faults.capture(outcome)
        # Losing the store or the run, or changing the code, says nothing about the failures so far.
        if outcome is not self.context.fatal and not isinstance(outcome, RunBusy):
            state.retry = self.context.to_retry(outcome)
        return "failed"
