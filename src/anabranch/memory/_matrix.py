"""Vectors held in this process and searched with numpy, or slowly without it."""

from __future__ import annotations

import struct
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from heapq import nlargest
from importlib.util import find_spec
from operator import mul
from typing import Any, Protocol

from anabranch.memory._embedder import Vector

_EXACT = 25_000
_SHORTLIST = 5_000


class Matrix(Protocol):
    last: int
    """The highest key so far. Keys only grow."""

    def extend(self, rows: Sequence[tuple[int, bytes]]) -> None: ...

    def drop(self, keys: Iterable[int]) -> None: ...

    def nearest(self, vector: Vector, limit: int) -> dict[int, float]: ...


def matrix(width: int) -> Matrix:
    return _Dense(width) if find_spec("numpy") else _Plain(width)


class _Plain:
    def __init__(self, width: int) -> None:
        self.last = 0
        self._unpack = struct.Struct(f"<{width}e").unpack
        self._rows: dict[int, bytes] = {}

    def extend(self, rows: Sequence[tuple[int, bytes]]) -> None:
        self._rows.update(rows)
        self.last = rows[-1][0]

    def drop(self, keys: Iterable[int]) -> None:
        for key in keys:
            del self._rows[key]

    def nearest(self, vector: Vector, limit: int) -> dict[int, float]:
        scores = ((sum(map(mul, self._unpack(row), vector)), n) for n, row in self._rows.items())
        return {n: score for score, n in nlargest(limit, scores)}


class _Dense:
    """Exact up to `_EXACT` rows. Past that, reading them all is most of a search's time, so one
    bit for each dimension picks a shortlist, which is scored exactly."""

    def __init__(self, width: int) -> None:
        import numpy as np

        self.last = 0
        self._keys: list[int] = []
        self._dropped: list[int] = []
        self._rows = np.empty((0, width), np.float32)
        self._centre: Any = None
        self._signs: Any = None

    def extend(self, rows: Sequence[tuple[int, bytes]]) -> None:
        import numpy as np

        used = len(self._keys)
        size = used + len(rows)
        if size > len(self._rows):
            grown = np.empty((size * 3 // 2, self._rows.shape[1]), np.float32)
            grown[:used] = self._rows[:used]
            self._rows = grown
        packed = b"".join(row for _, row in rows)
        self._rows[used:size] = np.frombuffer(packed, "<f2").reshape(len(rows), -1)
        self._keys += (key for key, _ in rows)
        self.last = self._keys[-1]

    def drop(self, keys: Iterable[int]) -> None:
        self._dropped += (bisect_left(self._keys, key) for key in keys)
        self._rows[self._dropped] = 0

    def nearest(self, vector: Vector, limit: int) -> dict[int, float]:
        import numpy as np

        if (limit := min(limit, len(self._keys) - len(self._dropped))) < 1:
            return {}
        query = np.array(vector, np.float32)
        rows = self._rows[: len(self._keys)]
        places = np.arange(len(rows))
        if len(rows) > _EXACT and hasattr(np, "bitwise_count"):
            places = self._shortlist(rows, query)
            rows = rows[places]
        scores = rows @ query
        scores[np.isin(places, self._dropped)] = -np.inf
        best = np.argpartition(scores, -limit)[-limit:]
        found = zip(places[best].tolist(), scores[best].tolist(), strict=True)
        return {self._keys[at]: score for at, score in sorted(found, reverse=True)}

    def _shortlist(self, rows: Any, query: Any) -> Any:
        import numpy as np

        if self._centre is None:  # some models lean all their vectors one way
            self._centre = rows[:_EXACT].mean(axis=0)
            self._signs = self._signs_of(rows)
        if (known := self._signs.shape[1]) < len(rows):
            self._signs = np.hstack([self._signs, self._signs_of(rows[known:])])
        distances = np.bitwise_count(self._signs ^ self._signs_of(query[None])).sum(0, np.int32)
        distances[self._dropped] = len(query) + 1
        return np.argpartition(distances, _SHORTLIST)[:_SHORTLIST]

    def _signs_of(self, rows: Any) -> Any:
        """A column of 64-bit words for each row."""
        import numpy as np

        packed = np.packbits(rows > self._centre, axis=1)
        return np.pad(packed, ((0, 0), (0, -packed.shape[1] % 8))).view(np.uint64).T.copy()
