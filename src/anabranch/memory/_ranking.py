"""Search over any SQL back end: words and meaning, each helped by what was stored around a fact.

Facts are numbered in the order in which they were added, so `n - 1` and `n + 1` are neighbours.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from heapq import nlargest
from math import log
from typing import NamedTuple, Protocol

NEAREST = 200
"""How many facts get a score for meaning."""

_CANDIDATES = 40
_POSTINGS = 2000
_KEYWORDS = 48
_K1 = 1.2  # BM25's usual saturation.
_B = 0.3  # BM25's weight of length, set low: a longer fact mostly says more.
_AROUND = (-2, -1, 1, 2)
_NEIGHBOUR = 0.3  # Share of the best neighbour's score. Below 1, so that it cannot overtake.
_ANSWER = 0.5  # The same for a question just before: its answer seldom repeats its words.
_NEARBY_WORD = 0.8  # Worth of a word of the query that only a neighbour has.
_SUBJECT = 1.2  # A fact's first word is mostly whom or what it is about.


class IndexedFact(NamedTuple):
    terms: list[str]
    asks: bool


class Index(Protocol):
    """The current facts of one scope."""

    size: int
    length: int
    """The number of terms in all of them."""
    last: int

    def having(self, terms: Sequence[str], limit: int) -> list[int]:
        """The newest facts that have all these terms, newest first."""

    def entries(self, facts: Collection[int]) -> dict[int, IndexedFact]: ...


def rank(
    index: Index, keywords: Sequence[str], cosines: Mapping[int, float], floor: float, k: int
) -> list[tuple[int, float]]:
    """The best `k` facts and their scores. A cosine counts as a match from `floor` up."""
    wanted = max(_CANDIDATES, k)
    if len(keywords) > _KEYWORDS:  # a long request says what it wants at its start or its end
        keywords = [*keywords[: _KEYWORDS // 2], *keywords[-_KEYWORDS // 2 :]]
    weights, found = _by_words(index, keywords, wanted)
    found.update(n for n in nlargest(wanted, cosines, cosines.__getitem__) if cosines[n] >= floor)
    entries = index.entries({n + step for n in found for step in (0, *_AROUND)})
    if not entries:
        return []

    mean = index.length / index.size or 1.0
    words = {n: _bm25(entry.terms, weights, mean) for n, entry in entries.items()}
    best = max(sum(parts.values()) for parts in words.values()) or 1.0
    meaning = _scaled(cosines, floor)
    own = {n: sum(parts.values()) / best + meaning.get(n, 0.0) for n, parts in words.items()}

    scores = []
    for n, entry in entries.items():
        # Neighbours reorder the facts that match. They never make one match.
        if not words[n] and cosines.get(n, -1.0) < floor:
            continue
        gain = 0.0
        covered = dict(words[n])
        for step in _AROUND:
            if (other := n + step) in entries:
                share = _ANSWER if step == -1 and entries[other].asks else _NEIGHBOUR
                gain = max(gain, share * own[other])
                for term, part in words[other].items():
                    covered[term] = max(covered.get(term, 0.0), _NEARBY_WORD * part)
        score = own[n] + gain + sum(covered.values()) / best
        if entry.terms and entry.terms[0] in weights:
            score *= _SUBJECT
        scores.append((round(score, 4), n))
    return [(n, score) for score, n in nlargest(k, scores)]


def _by_words(
    index: Index, keywords: Sequence[str], wanted: int
) -> tuple[dict[str, float], set[int]]:
    """Each keyword's weight, and promising facts. The work does not grow with the memory."""
    weights: dict[str, float] = {}
    totals: defaultdict[int, float] = defaultdict(float)
    cut = False
    for term in keywords:
        if not (facts := index.having([term], _POSTINGS)):
            continue
        count = float(len(facts))
        if count == _POSTINGS:
            # Taken to be as common overall as it is among the newest facts.
            cut = True
            count = max(count, index.size * count / (index.last - facts[-1] + 1))
        weight = log(1 + (index.size - count + 0.5) / (count + 0.5))
        weights[term] = weight
        for n in facts:
            totals[n] += weight
    found = set(nlargest(wanted, totals, totals.__getitem__))
    if cut:
        # An old fact may be missing from those lists, yet be the one that has the words together.
        rarest = sorted(weights, key=weights.__getitem__, reverse=True)
        for size in range(2, len(rarest) + 1):
            found.update(together := index.having(rarest[:size], wanted))
            if len(together) < wanted:
                break
    return weights, found


def _bm25(terms: list[str], weights: Mapping[str, float], mean: float) -> dict[str, float]:
    damping = _K1 * (1 - _B + _B * len(terms) / mean)
    counts = ((term, terms.count(term)) for term in sorted(weights.keys() & terms))
    return {term: weights[term] * count * (_K1 + 1) / (count + damping) for term, count in counts}


def _scaled(cosines: Mapping[int, float], floor: float) -> dict[int, float]:
    """Cosines from 0 to 1, whatever range the model uses."""
    top = max(cosines.values(), default=-1.0)
    if top < floor:
        return {}
    low = floor - (1 - floor) / 4
    if len(cosines) >= NEAREST:
        low = max(low, min(*cosines.values(), top - 0.05))
    return {n: max(0.0, cosine - low) / (top - low) for n, cosine in cosines.items()}
