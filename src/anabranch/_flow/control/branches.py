"""Many workflows at once, each on a labelled branch of its own."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from anabranch._flow.control.together import Job, is_failure, together
from anabranch._flow.naming import Flow, call_flow, name_of, sketcher
from anabranch._run import faults
from anabranch._run.budget import of_a_block
from anabranch._run.calls import active, call_in_scope, operation
from anabranch._run.effect import Effect
from anabranch._run.record import fingerprint
from anabranch._run.scope import Group, Scope
from anabranch._run.states import Kind
from anabranch._run.upgrade.alignment import Sketch, Sort, item_label
from anabranch._session.graph import MAIN
from anabranch._session.session import Session, node_of, require_session
from anabranch.errors import BudgetExceeded, OutputError, UsageError

Errors: TypeAlias = Literal["raise", "collect"]
Pair: TypeAlias = tuple[Flow, Session]


@dataclass(frozen=True)
class Failure:
    """A branch that raised. `session` is its work so far, or else what it was given."""

    error: Exception
    session: Session


class _Branch(NamedTuple):
    name: str
    flow: Flow
    session: Session


def _labelled(pairs: Sequence[Pair], *, mapped: bool = False) -> list[_Branch]:
    """Labels are given at the call, since a replay does not start a fan-out that timed out."""
    caller = active()
    own_label = caller.branch if caller else MAIN
    labels = {session.branch for _, session in pairs}
    all_differ = len(labels) == len(pairs)
    if mapped and all_differ and not labels & {MAIN, "fork", own_label}:
        return [_Branch(name_of(flow, caller), flow, session) for flow, session in pairs]

    branches = []
    rounds: dict[str, int] = {}
    for index, (flow, session) in enumerate(pairs):
        name = name_of(flow, caller)
        # An earlier fan-out's label is dropped, or a loop would make labels grow without end.
        is_ours = session.branch.endswith("]") or session.branch == "fork"
        outer = own_label if is_ours else session.branch
        stem = name if outer == MAIN else f"{outer}/{name}"
        if stem not in rounds:
            rounds[stem] = caller.count(("round", stem)) + 1 if caller else 1
        suffix = f"#{rounds[stem]}" if rounds[stem] > 1 else ""
        # Forked now, so that the first branch to ask a model knows that it has siblings.
        branches.append(_Branch(name, flow, session.fork(f"{stem}{suffix}[{index}]")))
    return branches


def _jobs(
    scope: Scope, branches: list[_Branch], group: Group, items: Sequence[bytes] = ()
) -> list[Job]:
    """Gives every branch its scope before any of them starts."""
    scope.fans_out = True
    jobs = []
    item_sketch = partial(Sketch, Sort.LAYER, items=frozenset(items))
    for index, (name, flow, session) in enumerate(branches):
        sketch = partial(item_sketch, items[index]) if items else sketcher(flow, session)
        jobs.append(Job(scope.child(name, sketch), partial(run_branch, flow, session, group)))
    return jobs


def _record_items(scope: Scope, sessions: Sequence[Session]) -> list[bytes]:
    """The branches of a `map` have one name, so only their inputs tell them apart."""
    journal = scope.context.journal
    if journal is None or scope.context.writer is None or scope.loose:
        return []
    items = [item_label(node_of(session)) for session in sessions]
    effect = Effect(scope, Kind.ITEMS, fingerprint(items))
    if effect.key not in journal.trails:
        effect.put_aside(items, decisive=False)
    return items


async def run_branch(flow: Flow, session: Session, group: Group, scope: Scope) -> Session:
    scope.branch = session.branch
    if scope.dispatcher is not None:
        scope.dispatcher.place(scope, flow, session, group)
    scope.emit("branch_start")
    try:
        result = await call_flow(flow, scope, session)
    except BaseException as error:
        scope.emit("branch_end", error=faults.describe(error))
        raise
    scope.emit("branch_end")
    return result


def _ends_the_run(scope: Scope, outcome: object) -> bool:
    """Whether this is more than the failure of one branch."""
    if not is_failure(outcome):
        return False
    is_the_runs_budget = isinstance(outcome, BudgetExceeded) and not outcome.inner
    is_ordinary = isinstance(outcome, Exception) and not is_the_runs_budget
    return not is_ordinary or scope.context.fatal is not None


def _is_out_of_budget(outcome: object) -> bool:
    return isinstance(outcome, BudgetExceeded) and outcome.inner


def _stops_the_rest(outcome: object) -> bool:
    """A block's budget stops no sibling: a replay must come to the finished ones too."""
    return is_failure(outcome) and not _is_out_of_budget(outcome)


def _cut_short(results: list[Session | Failure]) -> BudgetExceeded | None:
    refusals = [result.error for result in results if isinstance(result, Failure)]
    if not refusals:
        return None
    error = of_a_block(str(refusals[0]))
    error.results = results
    # So that a resume tries them all afresh.
    error.__cause__ = ExceptionGroup("The branches that were cut short", refusals)
    return error


def fan_out(
    name: str, pairs: Sequence[Pair], limit: int | None, errors: Errors
) -> Coroutine[object, None, list[Any]]:
    """`parallel` and `map`."""
    if errors not in ("raise", "collect"):
        raise UsageError(f'errors is "raise" or "collect", not {errors!r}.')
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise UsageError(f"limit is a whole number above zero, or None, not {limit!r}.")
    sessions = [require_session(session) for _, session in pairs]
    branches = _labelled(pairs, mapped=name == "map")

    async def body(scope: Scope) -> list[Any]:
        decides = _stops_the_rest if errors == "raise" else partial(_ends_the_run, scope)
        items = _record_items(scope, sessions) if name == "map" else ()
        jobs = _jobs(scope, branches, Group(limit, stops_on_failure=errors == "raise"), items)
        outcomes, first = await together(scope, jobs, decides, limit)
        if first is not None:
            raise outcomes[first]
        results = list(map(_collected, outcomes, sessions))
        if errors == "raise" and (error := _cut_short(results)):
            raise error
        scope.handed_up = tuple(scope.setbacks)  # the caller may yet raise one of them
        return results

    return operation(name, body, sessions[0] if sessions else None)


def _collected(outcome: Session | Exception, given: Session) -> Session | Failure:
    if isinstance(outcome, Session):
        return outcome
    so_far = getattr(outcome, "session", None)
    return Failure(outcome, so_far if isinstance(so_far, Session) else given)


def first_of(
    session: Session, pairs: Sequence[Pair], accept: Callable[[Session[Any]], object] | None
) -> Coroutine[object, None, Session[Any]]:
    """`race`."""
    branches = _labelled(pairs)

    async def judged(run: Callable[[Scope], Awaitable[Session]], scope: Scope) -> Session | None:
        result = await run(scope)
        is_accepted = accept is None or await call_in_scope(scope, accept, result)
        return result if is_accepted else None

    async def body(scope: Scope) -> Session[Any]:
        def decides(outcome: object) -> bool:
            return isinstance(outcome, Session) or _ends_the_run(scope, outcome)

        scope.dispatcher = None
        plain = _jobs(scope, branches, Group(None, stops_on_failure=False))
        jobs = [Job(job.scope, partial(judged, job.body)) for job in plain]
        outcomes, first = await together(scope, jobs, decides)
        if first is None:
            raise _no_winner(session, outcomes)
        winner: Session | BaseException = outcomes[first]
        if isinstance(winner, BaseException):
            raise winner
        return winner

    return operation("race", body, session)


def _no_winner(session: Session, outcomes: Sequence[object]) -> Exception:
    failures = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    if failures and len(failures) == len(outcomes):
        return failures[0]
    error = OutputError(
        f"None of the {len(outcomes)} branches of the race gave an acceptable result; "
        f"{len(failures)} failed. Catch ab.OutputError to go on without one.",
        session=session,
    )
    error.__cause__ = failures[0] if failures else None
    return error
