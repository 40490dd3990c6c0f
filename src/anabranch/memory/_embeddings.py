"""Choosing what turns text into vectors."""

from __future__ import annotations

from functools import cache
from typing import TypeAlias

from anabranch.errors import MissingExtra, ModelError
from anabranch.memory._embedder import Embedder
from anabranch.models._model import Model, as_model

Embeddings: TypeAlias = "str | Model | bool | None"
"""A model; False for words only; None for the local model if it is installed; True for it."""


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
