"""`BestOf` and `TreeSearch`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

from anabranch._flow.naming import Member, name_of
from anabranch._flow.workflow import Layer, Workflow, workflow
from anabranch._run.calls import operation
from anabranch._run.effect import Effect, Outcome
from anabranch._run.record import fingerprint
from anabranch._run.scope import Scope
from anabranch._run.states import Kind
from anabranch._session.session import Session, T_co
from anabranch.errors import BudgetExceeded, UsageError
from anabranch.evals._score import Score, check_scorer
from anabranch.search._attempts import Attempt, Attempts, SessionScorer
from anabranch.search._branching import choose_parent

MAX_ATTEMPTS = 1000


class _Search(Workflow[T_co]):
    def __init__(self, flow: Layer[T_co], score: SessionScorer) -> None:
        check_scorer(score, "session")
        self._flow = workflow(flow)
        self._score = score
        self.description = self._flow.description

    def _flow_members(self) -> Iterator[Member]:
        # Its place gives it no name, so that its turns are by the same author as without a search.
        yield Member(self._flow.name or "flow", self._flow, None)

    async def _flow_forward(
        self, scope: Scope, session: Session, /, *args: Any, **kwargs: Any
    ) -> Any:
        if args or kwargs:
            raise UsageError("A search takes only a Session. Bind the rest with functools.partial.")
        attempts = Attempts(scope, name_of(self, scope), self._flow, self._score)
        await self._flow_search(attempts, session)
        return await attempts.keep_the_best()

    async def _flow_search(self, attempts: Attempts, session: Session) -> None:
        raise NotImplementedError


class BestOf(_Search[T_co]):
    """Makes `n` attempts at once, each on its own fork, and returns the one that scores highest.

    An attempt that raises is discarded. If all do, the first one's error is raised.

    Args:
        flow: The workflow or agent.
        score: Takes a result, and gives a number, a bool or a `Score`. It may call tools.
        n: How many attempts.
    """

    def __init__(self, flow: Layer[T_co], score: SessionScorer, *, n: int) -> None:
        super().__init__(flow, score)
        self._n = _count("n", n)

    async def _flow_search(self, attempts: Attempts, session: Session) -> None:
        await attempts.make(session, None, self._n)


class TreeSearch(_Search[T_co]):
    """Makes attempts one after another, and returns the one that scores highest.

    Each is either new, or goes on from an earlier one's Session, files included, after being told
    that one's score and feedback. Which it is depends on what has paid so far.

    Args:
        flow: The workflow or agent.
        score: Takes a result, and gives a number, a bool or a `Score`. It may call tools.
        steps: The most attempts.
        enough: A score at which it stops early.
    """

    def __init__(
        self, flow: Layer[T_co], score: SessionScorer, *, steps: int, enough: float | None = None
    ) -> None:
        super().__init__(flow, score)
        if not isinstance(enough, int | float | None):
            raise UsageError(f"enough is a score, or None, not {enough!r:.80}.")
        self._steps = _count("steps", steps)
        self._enough = enough

    async def _flow_search(self, attempts: Attempts, session: Session) -> None:
        for _ in range(self._steps):
            parent = await operation("branching", partial(_choose, attempts.made))
            if parent is None or parent.score is None:
                await attempts.make(session, None, 1)
            else:
                told = parent.session.say(_feedback(parent.score), author="score")
                await attempts.make(told, parent, 1)
            if self._flow_may_stop(attempts.made[-1]):
                return

    def _flow_may_stop(self, latest: Attempt) -> bool:
        if latest.score is None:
            return isinstance(latest.error, BudgetExceeded)  # that of an `ab.budget` block
        return self._enough is not None and latest.score.value >= self._enough


async def _choose(made: list[Attempt], scope: Scope) -> Attempt | None:
    """The choice itself is recorded, so that no replay depends on how it was drawn."""
    parents = [attempt.parent.number if attempt.parent else None for attempt in made]
    scores = [attempt.score.value if attempt.score else None for attempt in made]

    async def live(effect: Effect) -> Outcome:
        return Outcome(value=choose_parent(parents, scores, Random()))

    digest = fingerprint(parents, scores)
    effect = Effect(scope, Kind.RANDOM, digest, fits=lambda old: old.digest == digest, waits=False)
    number = (await effect.perform(live)).value
    return None if number is None else made[int(number)]


def _feedback(score: Score) -> str:
    """It is part of recorded requests, so other words need another edition."""
    lines = [f"That attempt scored {score.value:g}.", score.feedback, "Make a better one."]
    return "\n".join(filter(None, lines))


def _count(name: str, value: int) -> int:
    if type(value) is not int or not 1 <= value <= MAX_ATTEMPTS:
        raise UsageError(f"{name} is a whole number from 1 to {MAX_ATTEMPTS:,}, not {value!r}.")
    return value
