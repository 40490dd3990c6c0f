"""Typed answers: the schema that a model is shown, and the JSON in what it says."""

from __future__ import annotations

import json
import re
from dataclasses import is_dataclass
from functools import cached_property
from typing import Any

from anabranch._flow.schema import schema_of
from anabranch._objects import canonical
from anabranch._session import unvalidated
from anabranch._session.values import Codec, Invalid
from anabranch.errors import UsageError

_FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*?)```", re.DOTALL)
_BEFORE_THE_ANSWER = re.compile(r"</[\w:]+>\s*+(?:<[\w:]+>\s*+)?(?=[{\[]|```)")
_ALONE = re.compile(r"(?:```(?:json)?)?(.*?)(?:```\s*+)?(?:</[\w:]+>\s*+)?", re.DOTALL)


def find_json(text: str) -> tuple[str, Any] | None:
    """The JSON in a reply, which may be fenced or have a sentence around it, and its value."""
    fenced = _FENCED.search(text)
    braced = text[text.find("{") : text.rfind("}") + 1]
    for candidate in (text, _after_the_notes(text), fenced[1] if fenced else "", braced):
        try:
            return candidate, json.loads(candidate)
        except (ValueError, RecursionError):
            continue
    return None


def _after_the_notes(text: str) -> str:
    """What ends a reply after a block such as `<scratchpad>`, which may hold a draft."""
    starts = [found.end() for found in _BEFORE_THE_ANSWER.finditer(text)]
    alone = _ALONE.fullmatch(text, starts[-1]) if starts else None
    return alone[1] if alone else ""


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
        is_whole_object = source == text and isinstance(value, dict)
        if self._wrapped and isinstance(value, dict) and value.keys() == {"value"}:
            value = value["value"]
            source = None
        found = source or _as_json(value)
        if self._takes_text and not is_whole_object and not self._is_an_answer(found, value):
            return _as_json(text.strip())
        return found

    @cached_property
    def _takes_text(self) -> bool:
        options = self._plain_schema.get("anyOf", [self._plain_schema])
        return any(one.get("type") == "string" and "enum" not in one for one in options)

    def _is_an_answer(self, found: str, value: object) -> bool:
        """Whether JSON in a reply is meant as the answer, and is not just quoted by its prose."""
        records = self._plain_schema.get("$defs", {}).values()
        fields = {name for record in records for name in record.get("properties", ())}
        # A record whose fields all have defaults would take any object at all.
        if fields and value and isinstance(value, dict) and fields.isdisjoint(value):
            return False
        try:
            self.codec.load(found)
        except Exception as error:  # a validator's bug is raised once the reply is on record
            return not isinstance(error, Invalid)
        return True

    def reply_giving(self, value: object) -> str:
        """What a model writes to give this JSON value. Raises `Invalid` if it is not one."""
        self.codec.load(_as_json(value))
        return _as_json({"value": value} if self._wrapped else value)

    def load(self, text: str) -> Any:
        """The value, from what `extract` gave. Raises `Invalid` with words for the model."""
        try:
            if unvalidated.is_marked(text):  # which would let it past validators later
                raise Invalid("Its first key is reserved")
            return self.codec.load(text)
        except Invalid as error:
            raise Invalid(
                f"{error}. Answer with only a JSON object that fits the schema."
            ) from None

    def restore(self, text: str) -> Any:
        """As `load`, for what a final tool returned."""
        return self.codec.restore(text) if unvalidated.is_marked(text) else self.load(text)


def _as_json(value: object) -> str:
    return canonical(json.dumps(value, ensure_ascii=False))
