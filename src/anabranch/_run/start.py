"""Starting, resuming and replaying runs."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol, TypedDict, TypeVar, Unpack

from anabranch._bridge import in_thread, wait
from anabranch._run.budget import Budget
from anabranch._run.context import Context
from anabranch._run.events import Listener
from anabranch._run.execution import (
    Execution,
    Order,
    Runnable,
    call,
    check_flow,
    load_input,
    run_id,
)
from anabranch._run.journal import Journal, read_entries
from anabranch._run.run import Run, StoreSpec, load_run
from anabranch._run.scope import Paused, Scope, current
from anabranch._session.session import Session
from anabranch._tracebacks import shorten
from anabranch.errors import Diverged, UsageError
from anabranch.models._model import Model, restore_model
from anabranch.stores import open_store

T = TypeVar("T")


class Engine(Protocol):
    """Carries out runs elsewhere, as `anabranch.temporal.Temporal` does."""

    async def _run(self, execution: Execution) -> Run[Any]: ...


class Options(TypedDict, total=False):
    """The keyword arguments that `run` and `stream` share."""

    id: str | None
    store: StoreSpec
    model: str | Model | None
    budget: Budget | None
    deps: object
    reuse: str | None
    redo: Sequence[str]
    on_event: Listener | None


def plan(flow: Runnable[Any], session: Session | None, options: Options) -> Execution:
    check_flow(flow)
    if unknown := options.keys() - Options.__optional_keys__:
        known = ", ".join(Options.__annotations__)
        raise UsageError(f"A run has no option {min(unknown)!r}. It takes: {known}.")
    outer = current.get()
    if outer and outer.context.journal and outer.context.liveness.live and not outer.loose:
        raise UsageError(
            "A run inside a run would be outside its record and its budget. Call the workflow "
            "itself, as in flow(session), or start the run from a tool or an @ab.step."
        )
    if session is None and options.get("id") is None and options.get("reuse") is None:
        raise UsageError("Give a Session to start a run, or an id to resume one.")
    listener = options.get("on_event")
    if inspect.iscoroutinefunction(listener) or not (listener is None or callable(listener)):
        raise UsageError("on_event is a plain function. To await on each event, use ab.stream.")
    context = Context(run_id(options.get("id")), on_event=listener)
    context.deps = options.get("deps")
    order = Order(
        flow,
        session,
        open_store(options.get("store")),
        options.get("model"),
        options.get("budget"),
        options.get("reuse"),
        options.get("redo", ()),
    )
    return Execution(order, context)


async def arun(
    flow: Runnable[T],
    session: Session | None = None,
    *,
    engine: Engine | None = None,
    **options: Unpack[Options],
) -> Run[T]:
    """The async form of `run`."""
    execution = plan(flow, session, options)
    if engine is not None and not hasattr(engine, "_run"):
        raise UsageError('engine is an object, such as anabranch.temporal.Temporal("host:7233").')
    try:
        return await (execution.run() if engine is None else engine._run(execution))
    except BaseException as error:
        shorten(error)
        raise


def run(
    flow: Runnable[T],
    session: Session | None = None,
    *,
    engine: Engine | None = None,
    **options: Unpack[Options],
) -> Run[T]:
    """Starts a recorded run, or resumes the one with this id.

    It returns once the run is done, paused or cancelled. A failure is recorded, then raised.

    Args:
        flow: The workflow or agent.
        session: The input. Leave it out to resume, or to rerun on the same input.
        engine: A cluster to run it on, as `Temporal("host:7233")`; else this process.
        id: The run's name. Calling again with it resumes the run.
        store: A folder or a `postgresql://` URL; else `ANABRANCH_STORE`, else `./.anabranch`.
        model: The model of agents that name none.
        budget: Limits on tokens, requests, cost and time.
        deps: Anything that tools need, as `ctx.deps`. It is never stored.
        reuse: The id of an earlier run, whose results are taken wherever nothing changed.
        redo: With `reuse`, the tools that may be called anew although they are not repeatable.
        on_event: Called with each `ab.Event`, on the run's event loop.
    """
    return wait(arun(flow, session, engine=engine, **options), "ab.arun")


async def areplay(flow: Runnable[T], id: str, *, store: StoreSpec = None) -> Run[T]:
    """The async form of `replay`."""
    check_flow(flow)
    context = Context(id)
    stored, session = await in_thread(partial(_load, context, store))
    try:
        result = await call(context, Scope(context), flow, session)
    except Paused:
        return Run(stored._store, stored._row)
    except BaseException as error:
        shorten(error)
        raise
    if result.id != stored._state.node:
        recorded = "had another result" if stored.status == "done" else f"is {stored.status}"
        raise Diverged(
            f"run {id} {recorded}: the workflow asked for nothing new, but now returns {result.id}."
            f"\nTo keep what is unchanged and compute the rest: anabranch rerun {id}",
            session=result,
        )
    return Run(stored._store, stored._row, result)


def _load(context: Context, store: StoreSpec) -> tuple[Run, Session]:
    stored = load_run(context.id, store=store)
    context.journal = Journal(stored._store, read_entries(stored._store, context.id))
    context.model = restore_model(stored._state.model or {})
    return stored, load_input(stored._store, stored._state)


def replay(flow: Runnable[T], id: str, *, store: StoreSpec = None) -> Run[T]:
    """Executes the workflow again from its record, with no model, tool, sandbox or write.

    Raises `ab.Diverged` where the code now asks for, or returns, something else.
    """
    return wait(areplay(flow, id, store=store), "ab.areplay")
