"""Many branches at once: `parallel`, `map` and `race`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar, overload

from anabranch._bridge import check_may_block, wait
from anabranch._flow.together import Job, is_failure, together
from anabranch._flow.workflow import Errors, Layer, Workflow, call_in_scope, workflow
from anabranch._run import faults
from anabranch._run.context import Group
from anabranch._run.scope import Scope, active, operation
from anabranch._session.graph import MAIN
from anabranch._session.session import Session, require_session
from anabranch.errors import BudgetExceeded, OutputError, UsageError

T = TypeVar("T")
Pair = tuple[Workflow, Session]


@dataclass(frozen=True)
class Failure:
    """A branch that raised. `session` is its work so far, or else what it was given."""

    error: Exception
    session: Session


def _branches(pairs: Sequence[Pair], mapped: bool = False) -> list[tuple[str, Workflow, Session]]:
    """Each branch's name, workflow and labelled Session.

    Labels are given when a fan-out is called, since a replay does not start one that timed out.
    """
    caller = active()
    branch = caller.branch if caller else MAIN
    labels = {session.branch for _, session in pairs}
    named = mapped and len(labels) == len(pairs) and not labels & {MAIN, "fork", branch}
    branches = []
    rounds: dict[str, int] = {}
    for index, (flow, session) in enumerate(pairs):
        name, label = flow._flow_label(caller), session.branch
        if not named:
            # An earlier fan-out's label is dropped, or a loop would make labels grow without end.
            outer = branch if label.endswith("]") or label == "fork" else label
            stem = name if outer == MAIN else f"{outer}/{name}"
            if stem not in rounds:
                rounds[stem] = caller.count(("round", stem)) + 1 if caller else 1
            label = f"{stem}{f'#{rounds[stem]}' * (rounds[stem] > 1)}[{index}]"
            # Forked now, so that the first branch to ask a model knows that it has siblings.
            session = session.fork(label)
        branches.append((name, flow, session))
    return branches


def _jobs(scope: Scope, branches: list[tuple[str, Workflow, Session]], group: Group) -> list[Job]:
    """Gives every branch its scope before any of them starts."""
    return [
        (scope.child(name), partial(run_branch, flow, session, group))
        for name, flow, session in branches
    ]


async def run_branch(flow: Workflow, session: Session, group: Group, scope: Scope) -> Session:
    scope.branch = session.branch
    if scope.dispatcher is not None:
        await scope.dispatcher.place(scope, flow, session, group)
    scope.emit("branch_start")
    try:
        result = await flow._flow_call(scope, session)
    except BaseException as error:
        scope.emit("branch_end", error=faults.describe(error))
        raise
    scope.emit("branch_end")
    return result


def _pairs(session: Session, flows: Iterable[Layer[Any]]) -> list[Pair]:
    if not isinstance(flows, Iterable):
        raise UsageError("Give the Session first, and then a list of workflows.")
    if isinstance(flows, Mapping):
        raise UsageError("Give a list of workflows, or a dict's `.values()`.")
    return [(workflow(flow), session) for flow in flows]


def _uncollectable(scope: Scope, outcome: object) -> bool:
    """Whether this is the end of the run rather than the failure of one branch."""
    return is_failure(outcome) and (
        not isinstance(outcome, Exception)
        or isinstance(outcome, BudgetExceeded)
        or scope.context.fatal is not None
    )


def fan_out(
    name: str, pairs: Sequence[Pair], limit: int | None, errors: Errors
) -> Coroutine[object, None, list[Any]]:
    if errors not in ("raise", "collect"):
        raise UsageError(f'errors is "raise" or "collect", not {errors!r}.')
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise UsageError(f"limit is a whole number above zero, or None, not {limit!r}.")
    sessions = [require_session(session) for _, session in pairs]
    branches = _branches(pairs, name == "map")

    async def body(scope: Scope) -> list[Any]:
        decides = is_failure if errors == "raise" else partial(_uncollectable, scope)
        jobs = _jobs(scope, branches, Group(limit, errors == "raise"))
        outcomes, first = await together(scope, jobs, decides, limit)
        if first is not None:
            raise outcomes[first]
        return list(map(_collected, outcomes, sessions))

    return operation(name, body, sessions[0] if sessions else None)


def _collected(outcome: Session | Exception, given: Session) -> Session | Failure:
    if isinstance(outcome, Session):
        return outcome
    so_far = getattr(outcome, "session", None)
    return Failure(outcome, so_far if isinstance(so_far, Session) else given)


@overload
def aparallel(
    session: Session,
    flows: Iterable[Layer[T]],
    *,
    limit: int | None = None,
    errors: Literal["raise"] = "raise",
) -> Coroutine[object, None, list[Session[T]]]: ...
@overload
def aparallel(
    session: Session,
    flows: Iterable[Layer[T]],
    *,
    limit: int | None = None,
    errors: Literal["collect"],
) -> Coroutine[object, None, list[Session[T] | Failure]]: ...
def aparallel(
    session: Session,
    flows: Iterable[Layer[T]],
    *,
    limit: int | None = None,
    errors: Errors = "raise",
) -> Coroutine[Any, Any, Any]:
    """The async form of `parallel`."""
    return fan_out("parallel", _pairs(session, flows), limit, errors)


@overload
def parallel(
    session: Session,
    flows: Iterable[Layer[T]],
    *,
    limit: int | None = None,
    errors: Literal["raise"] = "raise",
) -> list[Session[T]]: ...
@overload
def parallel(
    session: Session,
    flows: Iterable[Layer[T]],
    *,
    limit: int | None = None,
    errors: Literal["collect"],
) -> list[Session[T] | Failure]: ...
def parallel(
    session: Session, flows: Iterable[Layer[T]], *, limit: int | None = None, errors: Any = "raise"
) -> Any:
    """Runs each workflow on its own branch of the Session, and returns the results in order.

    Args:
        session: What every branch starts from.
        flows: Workflows, agents or plain functions of a Session.
        limit: The most branches of this call that run at once.
        errors: `"raise"` stops the others at the first failure. `"collect"` lets them finish,
            and puts an `ab.Failure` in the list.
    """
    check_may_block("ab.aparallel")
    return wait(aparallel(session, flows, limit=limit, errors=errors))


def arace(
    session: Session,
    flows: Iterable[Layer[T]],
    *,
    accept: Callable[[Session[T]], bool | Awaitable[bool]] | None = None,
) -> Coroutine[object, None, Session[T]]:
    """The async form of `race`."""
    pairs = _pairs(require_session(session), flows)
    branches = _branches(pairs)

    async def judged(run: Callable[[Scope], Awaitable[Session]], scope: Scope) -> Session | None:
        result = await run(scope)
        return result if accept is None or await call_in_scope(scope, accept, result) else None

    async def body(scope: Scope) -> Session[T]:
        scope.pinned = True
        plain = _jobs(scope, branches, Group(None, False))
        jobs: list[Job] = [(child, partial(judged, run)) for child, run in plain]
        outcomes, first = await together(
            scope, jobs, lambda one: isinstance(one, Session) or _uncollectable(scope, one)
        )
        if first is not None and isinstance(outcomes[first], Session):
            return outcomes[first]  # type: ignore[no-any-return]
        failures = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        if first is not None or (failures and len(failures) == len(pairs)):
            raise outcomes[first or 0]
        raise OutputError(
            f"None of the {len(pairs)} branches of the race gave an acceptable result; "
            f"{len(failures)} failed. Catch ab.OutputError to go on without one.",
            session=session,
        ) from (failures[0] if failures else None)

    return operation("race", body, session)


def race(
    session: Session,
    flows: Iterable[Layer[T]],
    *,
    accept: Callable[[Session[T]], bool | Awaitable[bool]] | None = None,
) -> Session[T]:
    """The first result that `accept` takes. The other branches are stopped.

    If every branch fails, the first one's error is raised; if none is accepted, `ab.OutputError`.
    """
    check_may_block("ab.arace")
    return wait(arace(session, flows, accept=accept))
