"""Starting, resuming and replaying runs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypedDict, TypeVar, Unpack

from anabranch._bridge import in_thread, wait
from anabranch._run import divergence
from anabranch._run.budget import Budget
from anabranch._run.context import Context
from anabranch._run.events import Announcer, Listener, check_no_veto
from anabranch._run.execution import Execution
from anabranch._run.journal.index import Journal
from anabranch._run.journal.trails import read_entries
from anabranch._run.order import Order, check_flow, run_id
from anabranch._run.passes import call_top, top_scope
from anabranch._run.record import TrialTerms
from anabranch._run.run import Run, require_id
from anabranch._run.runnable import Runnable
from anabranch._run.scope import Paused, current
from anabranch._run.stored import FINISHED, StoredRun, StoreSpec, load_input
from anabranch._session.session import Session
from anabranch._tracebacks import shorten
from anabranch.errors import Diverged, UsageError
from anabranch.models._model import Model, restore_model
from anabranch.stores import open_store
from anabranch.stores._index import checked_tags

T = TypeVar("T")


class Engine(Protocol):
    """Carries out runs elsewhere, as `anabranch.temporal.Temporal` does."""

    async def _run(self, order: Order) -> Run[Any]: ...


class TurnOptions(TypedDict, total=False):
    """The keyword arguments of a run that a thread's turn takes too."""

    id: str | None
    tags: Mapping[str, str] | None
    model: str | Model | None
    budget: Budget | None
    deps: object
    reuse: str | None
    redo: Sequence[str]
    upgrade: bool
    on_event: Listener | None


class Options(TurnOptions, total=False):
    """The keyword arguments that `run` and `stream` share."""

    store: StoreSpec


def plan(flow: Runnable[Any], session: Session | None, options: Options) -> Order:
    check_no_veto()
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
    # A run that a tool starts must be no way out of a trial, or of a search's attempt.
    trial = outer.context.trial if outer else None
    return Order(
        flow,
        session,
        run_id(options.get("id")),
        open_store(options.get("store")),
        model=options.get("model"),
        budget=options.get("budget"),
        deps=options.get("deps"),
        reuse=options.get("reuse"),
        redo=options.get("redo", ()),
        upgrade=options.get("upgrade", False),
        announcer=Announcer(listener),
        tags=checked_tags(options.get("tags")),
        trial=trial and TrialTerms(trial.of, trial.allow),
        held_by=outer if outer and outer.is_held_back else None,
    )


async def arun(
    flow: Runnable[T],
    session: Session | None = None,
    *,
    engine: Engine | None = None,
    **options: Unpack[Options],
) -> Run[T]:
    """The async form of `run`."""
    return await carry_out(plan(flow, session, options), engine)


async def carry_out(order: Order, engine: Engine | None) -> Run[Any]:
    if engine is not None and not hasattr(engine, "_run"):
        raise UsageError('engine is an object, such as anabranch.temporal.Temporal("host:7233").')
    try:
        if engine is None:
            return await Execution(order).run()
        return await engine._run(order)  # noqa: SLF001 - the protocol is no promise to users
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
        tags: What it is found and erased by, such as `{"user": "ada"}`. They never change.
        store: A folder or a `postgresql://` URL; else `ANABRANCH_STORE`, else `./.anabranch`.
        model: The model of agents that name none.
        budget: Limits on tokens, requests, cost and time.
        deps: Anything that tools need, as `ctx.deps`. It is never stored, so a resume needs it
            again.
        reuse: The id of an earlier run, whose results are taken wherever nothing changed.
        redo: The tools that a rerun or an upgrade may call anew although they are not repeatable.
        upgrade: Go on with an unfinished run although its code has changed. What happened stays as
            it happened, and the new code governs the rest.
        on_event: Called with each `ab.Event`, on the run's event loop.
    """
    return wait(arun(flow, session, engine=engine, **options), "ab.arun")


async def areplay(flow: Runnable[T], id: str, *, store: StoreSpec = None) -> Run[T]:
    """The async form of `replay`."""
    check_flow(flow)
    context = Context(require_id(id))
    stored, session = await in_thread(partial(_load, context, store))
    try:
        result = await call_top(top_scope(context), flow, session, stored.state.edition)
    except Paused:
        return Run(stored)
    except BaseException as error:
        shorten(error)
        raise
    if result.id != stored.state.node:
        recorded = "had another result" if stored.status == "done" else f"is {stored.status}"
        raise Diverged(
            f"run {id} {recorded}: the workflow asked for nothing new, but now returns {result.id}."
            f"\n{divergence.way_on(id, finished=context.finished)}",
            session=result,
        )
    return Run(stored, result)


def _load(context: Context, store: StoreSpec) -> tuple[StoredRun, Session]:
    stored = StoredRun.load(context.id, store)
    state = stored.state
    entries = read_entries(stored.store, stored.id)
    context.journal = Journal(stored.store, entries, state.generation, replaying=True)
    context.trial = state.trial
    context.finished = stored.status in FINISHED
    context.model = restore_model(state.model or {})
    return stored, load_input(stored.store, state)


def replay(flow: Runnable[T], id: str, *, store: StoreSpec = None) -> Run[T]:
    """Executes the workflow again from its record, with no model, tool, sandbox or write.

    Raises `ab.Diverged` where the code now asks for, or returns, something else.
    """
    return wait(areplay(flow, id, store=store), "ab.areplay")
