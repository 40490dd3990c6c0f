"""Choosing what turns text into vectors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Protocol, TypeAlias

from anabranch.errors import MissingExtra, ModelError
from anabranch.models._model import Model, as_model

Embeddings: TypeAlias = "str | Model | bool | None"
"""A model; False for words only; None for the local model if it is installed; True for it."""
Vector: TypeAlias = list[float]


class Embedder(Protocol):
    name: str
    """Vectors are compared only with others made under this name."""
    floor: float
    """The cosine below which two texts count as unrelated."""

    def embed(self, texts: Sequence[str]) -> Sequence[Vector | None]:
        """Vectors of length 1, with None for a text that the model cannot read."""


def embedder(embeddings: Embeddings) -> Embedder | None:
    if embeddings is False:
        return None
    if embeddings is None:
        return _default()
    model = as_model("local" if embeddings is True else embeddings)
    if model.spec == "local":
        from anabranch.memory._minilm import shared

        return shared()
    from anabranch.memory._endpoint import RemoteEmbedder

    return RemoteEmbedder(model)


@cache
def _default() -> Embedder | None:
    try:
        return embedder("local")
    except MissingExtra:
        return None
    except ModelError as error:
        import warnings

        warnings.warn(f"{error} Until then, memory is searched by words only.", stacklevel=1)
        return None
