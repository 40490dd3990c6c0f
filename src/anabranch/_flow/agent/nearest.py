"""Which of some texts are most like a query.

By meaning where the local embedding model is installed and can read both; else by shared words.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from heapq import nlargest
from typing import Any

from anabranch.memory._embeddings import embedder
from anabranch.memory._terms import terms


class Neighbours:
    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = texts

    def nearest(self, query: str, k: int) -> list[int]:
        """Positions, the nearest first. It blocks."""
        likeness = self._by_meaning(query) or self._by_words(query)
        return nlargest(k, range(len(self._texts)), key=likeness.__getitem__)

    def _by_meaning(self, query: str) -> list[float] | None:
        if (asked := _vector(query)) is None:
            return None
        vectors = [_vector(text) for text in self._texts]
        if all(vector is None for vector in vectors):
            return None
        return [0.0 if vector is None else float(vector @ asked) for vector in vectors]

    def _by_words(self, query: str) -> list[float]:
        """The cosine of TF-IDF vectors, but for the query's length, which is the same for all."""
        likeness = [0.0] * len(self._texts)
        for term in dict.fromkeys(terms(query)):
            for position, weight in self._postings.get(term, ()):
                likeness[position] += weight
        return likeness

    @cached_property
    def _postings(self) -> dict[str, list[tuple[int, float]]]:
        documents = [sorted(set(terms(text))) for text in self._texts]
        counts = Counter(term for document in documents for term in document)
        rarity = {term: math.log(1 + len(documents) / count) for term, count in counts.items()}
        postings = defaultdict(list)
        for position, document in enumerate(documents):
            length = math.hypot(*[rarity[term] for term in document])
            for term in document:
                postings[term].append((position, rarity[term] ** 2 / length))
        return postings


@lru_cache(maxsize=20_000)
def _vector(text: str) -> Any:
    """Kept by text, since an optimiser's candidates share most of their examples."""
    model = embedder(None)
    if model is None or (vector := model.embed([text])[0]) is None:
        return None
    import numpy as np

    return np.array(vector, np.float32)
