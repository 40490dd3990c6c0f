"""Embeddings from any server that speaks OpenAI's `/embeddings`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from hashlib import sha256
from itertools import combinations
from operator import mul
from statistics import fmean
from urllib.parse import urlsplit

import msgspec

from anabranch._net.blocking import RequestFailed, request_json
from anabranch._secrets import public_url
from anabranch.errors import ModelError, UsageError
from anabranch.memory._embedder import Vector
from anabranch.models._model import Model
from anabranch.models._presets import PRESETS
from anabranch.models._resolving import resolve
from anabranch.models._settings import of_answer

_CHARACTERS = 2000
"""Of each text. Small embedding models refuse more than 512 tokens."""

# About nothing in common, so they show how alike this model makes unrelated texts.
_PROBES = (
    "Glaciers carve deep valleys.",
    "Invoices fall due quarterly.",
    "Her violin needs new strings.",
    "Restart that compiler, please.",
    "Octopuses have three hearts.",
    "Who won yesterday's match?",
    "purple socks",
    "tax law",
)


class _Item(msgspec.Struct):
    embedding: Vector
    index: int = 0


class _EmbeddingsReply(msgspec.Struct):
    data: list[_Item]


class RemoteEmbedder:
    """Asks the server about a few fixed phrases first, to learn its `floor` and `name`."""

    def __init__(self, model: Model) -> None:
        self._url, self._headers = _address(model)
        self._model = model
        self._width = 0
        probes = self._request(_PROBES)
        self._width = len(probes[0])
        unrelated = [sum(map(mul, a, b)) for a, b in combinations(probes, 2)]
        usual = fmean(unrelated)
        self.floor = min(0.99, max(usual + (1 - usual) / 4, *unrelated))
        # A server may put another model behind the same name. Where a vector differs most from
        # the next one tells models apart, and is steady under rounding.
        peaks = [
            max(range(self._width), key=lambda at: abs(probes[n][at] - probes[n + 1][at]))
            for n in (0, 2, 4)
        ]
        traits = msgspec.json.encode([peaks, of_answer(model.settings)])
        self.name = f"{model.spec} {self._width} {sha256(traits).hexdigest()[:12]}"

    def embed(self, texts: Sequence[str]) -> list[Vector]:
        return self._request([text[:_CHARACTERS] for text in texts])

    def _request(self, texts: Sequence[str]) -> list[Vector]:
        settings = self._model.settings
        extra = of_answer(settings)
        extra |= extra.pop("extra_body", {})
        body = {"model": self._model.spec.partition(":")[2], "input": texts, **extra}
        limits = {name: settings[name] for name in ("retries", "timeout") if name in settings}
        try:
            document = request_json("POST", self._url, self._headers, body, **limits)
            reply = msgspec.convert(document, _EmbeddingsReply)
        except (RequestFailed, msgspec.ValidationError) as fault:
            error = self._error(f"{fault}. Check the model's name, the address and the key")
            error.status = getattr(fault, "status", None)
            raise error from None
        vectors = [item.embedding for item in sorted(reply.data, key=lambda item: item.index)]
        lengths = [math.hypot(*vector) for vector in vectors]
        if len(vectors) != len(texts) or not all(0 < length < math.inf for length in lengths):
            raise self._error("it did not return one usable vector for each text")
        if {len(vector) for vector in vectors} != {self._width or len(vectors[0])}:
            raise self._error("its vectors changed size. Restart this program to index them again")
        return [[x / size for x in vector] for vector, size in zip(vectors, lengths, strict=True)]

    def _error(self, cause: str) -> ModelError:
        return ModelError(
            f"No embeddings from {self._model.spec} at {public_url(self._url)}: {cause}."
        )


def _address(model: Model) -> tuple[str, dict[str, str]]:
    """The URL for embeddings and its headers, found as for the provider's chat models."""
    prefix = model.spec.partition(":")[0]
    embedding = [name for name in PRESETS if name not in ("anthropic", "bedrock", "vertex")]
    if prefix not in embedding:
        known = ", ".join(f"{name}:NAME" for name in embedding)
        raise UsageError(f"{model.spec} gives no embeddings. Use local, or one of {known}.")
    chat = resolve(model)
    parts = urlsplit(chat.url)
    headers = dict(chat.headers)
    if chat.api == "gemini":  # which has OpenAI's protocol under a path of its own
        parts = parts._replace(path=parts.path.rpartition("/models/")[0] + "/openai", query="")
        headers["authorization"] = f"Bearer {headers.pop('x-goog-api-key', '')}"
    base = parts.path.removesuffix("/responses").removesuffix("/chat/completions")
    return parts._replace(path=f"{base}/embeddings").geturl(), headers
