"""The Pareto front over the held-out cases, as in GEPA (arXiv 2507.19457).

Building only on the best mean would lose a candidate that alone solves some case.
"""

from __future__ import annotations

from collections.abc import Sequence
from random import Random

from anabranch.optim._history import Attempt


def covers(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether it does at least as well on every case."""
    return all(mine >= theirs for mine, theirs in zip(one, other, strict=True))


def front_of(history: Sequence[Attempt]) -> list[Attempt]:
    """The attempts that no other covers. Of equals the latest, which knows the most."""
    front: list[Attempt] = []
    for attempt in history:
        if attempt.kept:
            front = [one for one in front if not covers(attempt.scores, one.scores)]
            front.append(attempt)
    return front


def is_dominated(scores: tuple[float, ...], history: Sequence[Attempt]) -> bool:
    return any(covers(one.scores, scores) and one.scores != scores for one in front_of(history))


def pick(history: Sequence[Attempt], random: Random) -> Attempt:
    """One of the front, the likelier the more cases it wins. A shared win is split."""
    front = front_of(history)
    weights = [1e-9] * len(front)
    for scores in zip(*[attempt.scores for attempt in front], strict=True):
        winners = [index for index, score in enumerate(scores) if score == max(scores)]
        for index in winners:
            weights[index] += 1 / len(winners)
    return random.choices(front, weights)[0]
