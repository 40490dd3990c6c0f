"""What memory needs of a model that turns text into vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeAlias

Vector: TypeAlias = list[float]


class Embedder(Protocol):
    name: str
    """Vectors are compared only with others made under this name."""
    floor: float
    """The cosine below which two texts count as unrelated."""

    def embed(self, texts: Sequence[str]) -> Sequence[Vector | None]:
        """Vectors of length 1, with None for a text that the model cannot read."""
