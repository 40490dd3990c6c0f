"""What all searches share: making scored attempts on forks, and keeping one of them.

An attempt may be thrown away, so its writes to a Memory are held back until it is chosen. Its score
is journalled as a step is, so a score may run tests or ask a model, and a replay calls it no more.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from anabranch._flow import identity
from anabranch._flow.control.branches import run_branch
from anabranch._flow.control.together import Job, is_failure, together
from anabranch._flow.layers.selector import record_decision
from anabranch._flow.memory.access import release_facts
from anabranch._flow.naming import Flow, name_of, sketcher
from anabranch._objects import canonical
from anabranch._run import faults
from anabranch._run.calls import call_in_scope, operation
from anabranch._run.effect import Effect, Outcome
from anabranch._run.record import fingerprint
from anabranch._run.scope import Group, Scope
from anabranch._run.states import Kind
from anabranch._session import graph
from anabranch._session.session import Session, apply, node_of
from anabranch._session.step import Step
from anabranch._session.usage import NOTHING, Usage
from anabranch._text import brief
from anabranch.evals._score import Score, Scored, as_score
from anabranch.evals._stops import stops_the_work
from anabranch.evals._versions import version_of

SessionScorer: TypeAlias = "Callable[[Session[Any]], Scored]"


@dataclass(frozen=True)
class Attempt:
    """One call of the workflow. It has a score, or else an error."""

    number: int
    label: str
    parent: Attempt | None
    """The one that it set out to improve."""
    session: Session[Any]
    """Its result, or its work so far."""
    score: Score | None = None
    error: Exception | None = None

    @property
    def line(self) -> list[Attempt]:
        """The attempts that led to it, and then itself."""
        line = [self]
        while (parent := line[-1].parent) is not None:
            line.append(parent)
        return line[::-1]


class Attempts:
    """Those of one call of a search, which runs in `scope`."""

    def __init__(self, scope: Scope, name: str, flow: Flow, score: SessionScorer) -> None:
        self._scope = scope
        self._name = canonical(name)
        self._flow = flow
        self._score = score
        self._code = identity.code_identity(score, identity.source_text(score))
        self._version = version_of(score).encode()[:12]
        caller = scope.parent or scope
        round = caller.count(("search", self._name)) + 1
        self._stem = self._name if round == 1 else f"{self._name}#{round}"
        self.made: list[Attempt] = []

    async def make(self, session: Session[Any], parent: Attempt | None, count: int) -> None:
        """Makes so many at once. A failure of one is its own, unless it is an outage."""
        numbers = range(len(self.made), len(self.made) + count)
        labels = [f"{self._stem}[{number}]" for number in numbers]
        # Forked now, so that the first branch to ask a model knows that it has siblings.
        forks = [session.fork(label) for label in labels]
        begun = list(map(Attempt, numbers, labels, [parent] * count, forks))
        self.made += await operation("parallel", partial(self._fan_out, begun), session)

    async def _fan_out(self, begun: list[Attempt], scope: Scope) -> list[Attempt]:
        def decides(outcome: Any) -> bool:
            if not is_failure(outcome):
                return False
            is_ordinary = isinstance(outcome, Exception) and scope.context.fatal is None
            return not is_ordinary or stops_the_work(outcome)

        scope.fans_out = True
        scope.dispatcher = None  # only this process knows what each attempt holds back
        reached = list(begun)
        jobs = [
            Job(scope.child("attempt"), partial(self._attempt, reached, position))
            for position in range(len(begun))
        ]
        outcomes, first = await together(scope, jobs, decides)
        if first is not None:
            raise outcomes[first]
        scope.handed_up = tuple(scope.setbacks)  # the search raises one of them if all fail
        return [replace(one, error=error) for one, error in zip(reached, outcomes, strict=True)]

    async def _attempt(self, reached: list[Attempt], position: int, scope: Scope) -> None:
        """Notes in `reached` how far it gets, also if it raises."""
        attempt = reached[position]
        given = attempt.session
        scope.branch = given.branch
        scope.holders += self._holders(attempt)
        work = partial(run_branch, self._flow, given, Group(None, stops_on_failure=False))
        name = name_of(self._flow, scope)
        try:
            result = await operation(name, work, given, sketcher(self._flow, given))
        except Exception as error:
            if isinstance(so_far := getattr(error, "session", None), Session):
                reached[position] = replace(attempt, session=so_far)
            raise
        reached[position] = replace(attempt, session=result)
        score = await operation("score", partial(self._scored, result))
        reached[position] = replace(attempt, session=result, score=score)

    def _holders(self, attempt: Attempt) -> tuple[str, ...]:
        place = self._scope.path.partition("/")[2]  # without the top, which an upgrade renames
        return tuple(f"{place}{one.number}" for one in attempt.line)

    async def _scored(self, result: Session[Any], scope: Scope) -> Score:
        async def live(effect: Effect) -> Outcome:
            scope.loosen()
            scope.holders += (f"{scope.path}score",)  # what a score writes is never kept
            score = as_score(await call_in_scope(scope, self._score, result))
            return Outcome(value=[score.value, score.feedback])

        digest = fingerprint("score", self._code, result.id)
        effect = Effect(scope, Kind.STEP, digest, name="score", variant=self._version)
        return Score(*(await effect.perform(live)).value)

    async def keep_the_best(self) -> Session[Any]:
        """The result with the highest score; of equals, the first."""
        ranked = sorted(self.made, key=_rank)
        best = ranked[0]
        if best.error is not None:
            raise best.error
        note = {
            "selector": self._name,
            "options": [attempt.label for attempt in self.made],
            "choice": best.label,
            "reason": _reason(ranked),
        }
        await record_decision(self._scope, best.session, note)
        await release_facts(self._scope, self._holders(best))
        discarded = _discarded(best, self.made)
        receipt = fingerprint(sorted(discarded)).hex()[:16]
        usage = sum(discarded.values(), NOTHING)
        return apply(best.session, Step("decision", receipt=receipt, usage=usage, meta=note))


def _rank(attempt: Attempt) -> tuple[bool, float]:
    return attempt.score is None, -attempt.score.value if attempt.score else 0.0


def _reason(ranked: Sequence[Attempt]) -> str:
    best, *others = ranked
    reason = f"It {_outcome(best)}"
    if best.parent is not None:
        reason += f", by improving on {best.parent.label}"
    if others:
        reason += "; " + ", ".join(f"[{one.number}] {_outcome(one)}" for one in others)
    return f"{reason}."


def _outcome(attempt: Attempt) -> str:
    if attempt.score is None:
        return f"failed ({brief(faults.describe(attempt.error or Exception()), 60)})"
    return f"scored {attempt.score.value:g}"


def _discarded(best: Attempt, made: Sequence[Attempt]) -> dict[str, Usage]:
    """By receipt, what the other attempts spent, which is in no step of the result's lineage."""
    kept = {node.step.receipt for node in graph.ancestors([node_of(best.session)])}
    steps = (node.step for node in graph.ancestors([node_of(one.session) for one in made]))
    spent = {step.receipt: step.usage for step in steps if step.usage is not None}
    return {str(receipt): spent[receipt] for receipt in sorted(spent.keys() - kept, key=str)}
