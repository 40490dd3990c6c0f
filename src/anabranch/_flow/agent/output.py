"""Typed answers: the schema that a model is shown, and the JSON in what it says."""

from __future__ import annotations

import json
import re
from dataclasses import is_dataclass
from functools import cached_property
from typing import Any

from anabranch._flow.schema import schema_of
from anabranch._objects import canonical
from anabranch._session.values import Codec, Invalid
from anabranch.errors import UsageError

_FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*?)```", re.DOTALL)


def find_json(text: str) -> tuple[str, Any] | None:
    """The JSON in a reply, which may be fenced or have a sentence around it, and its value."""
    fenced = _FENCED.search(text)
    braced = text[text.find("{") : text.rfind("}") + 1]
    for candidate in (text, fenced[1] if fenced else "", braced):
        try:
            return candidate, json.loads(candidate)
        except (ValueError, RecursionError):
            continue
    return None


class Output:
    """What an agent must answer with."""

    def __init__(self, annotation: Any) -> None:
        record = is_dataclass(annotation) or hasattr(annotation, "model_dump")
        if isinstance(annotation, dict | list | str) or (record and not callable(annotation)):
            raise UsageError(
                f"output is a type, such as a Pydantic model, a dataclass or list[str], "
                f"not the value {annotation!r:.80}."
            )
        self.codec = Codec.of(annotation)

    @cached_property
    def _plain_schema(self) -> dict[str, Any]:
        return schema_of(self.codec)

    @cached_property
    def _wrapped(self) -> bool:
        """Providers take only an object, so anything else travels as its `value`."""
        return "properties" not in self._plain_schema

    @cached_property
    def schema(self) -> dict[str, Any]:
        if not self._wrapped:
            return self._plain_schema
        inner = dict(self._plain_schema)
        shared = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
        return {"type": "object", "properties": {"value": inner}, "required": ["value"], **shared}

    def extract(self, text: str) -> str:
        """The JSON of the value that this reply gives. Bare text counts as a string."""
        source, value = find_json(text) or (None, text.strip())
        if self._wrapped and isinstance(value, dict) and value.keys() == {"value"}:
            return _as_json(value["value"])
        return source or _as_json(value)

    def load(self, text: str) -> Any:
        """The value, from what `extract` gave. Raises `Invalid` with words for the model."""
        try:
            return self.codec.load(text)
        except Invalid as error:
            raise Invalid(
                f"{error}. Answer with only a JSON object that fits the schema."
            ) from None


def _as_json(value: object) -> str:
    return canonical(json.dumps(value, ensure_ascii=False))
