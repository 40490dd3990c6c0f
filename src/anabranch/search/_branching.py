"""Whether to go wider or deeper: adaptive branching (AB-MCTS-A; Inoue et al., arXiv 2503.04412).

At each point of the tree there are two moves: make a new attempt from here, or go down to one that
was made from here and choose again. Each move has a Beta belief about the score that it gives, from
the scores that it has given. One value is drawn from each belief and the highest wins (Thompson
sampling), so a move that has done well is tried more, and one that is little known is still tried.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from random import Random

_PRIOR = 0.5
"""Jeffreys's."""


def choose_parent(
    parents: Sequence[int | None], scores: Sequence[float | None], random: Random
) -> int | None:
    """The attempt to improve on, or None for a new one. One that failed has no score."""
    rewards = _rewards(scores)
    children: dict[int | None, list[int]] = defaultdict(list)
    below: dict[int | None, list[float]] = defaultdict(list)
    for number, parent in enumerate(parents):
        children[parent].append(number)
        while parent is not None:
            below[parent].append(rewards[number])
            parent = parents[parent]

    def draw(seen: Sequence[float]) -> float:
        return random.betavariate(_PRIOR + sum(seen), _PRIOR + len(seen) - sum(seen))

    here: int | None = None
    while open_ones := [child for child in children[here] if scores[child] is not None]:
        wider = [rewards[child] for child in children[here]]
        deeper = [reward for child in open_ones for reward in below[child]]
        if draw(wider) >= draw(deeper):
            break
        here = max(open_ones, key=lambda child: draw([rewards[child], *below[child]]))
    return here


def _rewards(scores: Sequence[float | None]) -> list[float]:
    """From 0 to 1. Scores on any other scale are set between the least and the greatest so far."""
    known = [score for score in scores if score is not None]
    low = min(known, default=0.0)
    high = max(known, default=1.0)
    if low >= 0 and high <= 1:
        return [score or 0.0 for score in scores]
    if low == high:
        return [0.0 if score is None else 0.5 for score in scores]
    return [0.0 if score is None else (score - low) / (high - low) for score in scores]
