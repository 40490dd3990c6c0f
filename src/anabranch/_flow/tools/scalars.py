"""Parameters that are all text, numbers or flags, described and read without Pydantic.

Most tools have no others, and importing Pydantic is a quarter of a short program's time. Pydantic
remains the authority. The schema is the one that it would write, key for key, since request digests
cover it. Arguments that need converting, or an error, are left to it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import NoneType
from typing import Any, NamedTuple

import msgspec

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
_SCALARS = (str, int, float, bool)
_KEYWORDS = ("default", "properties")
"""Under these names Pydantic orders a schema's keys in another way."""


class _Parameter(NamedTuple):
    types: tuple[type, ...]
    default: Any
    """`...` if it has none."""

    def schema(self) -> dict[str, Any]:
        choices = [{"type": _JSON_TYPES[kind]} for kind in self.types]
        schema: dict[str, Any] = {"anyOf": choices} if len(choices) > 1 else choices[0]
        if self.default is not ...:
            schema["default"] = self.default
        return dict(sorted(schema.items()))


class Scalars:
    """A function's parameters, if all of them are of this kind."""

    def __init__(self, parameters: dict[str, _Parameter]) -> None:
        self._parameters = parameters
        self._defaults = {key: parameter.default for key, parameter in parameters.items()}

    @classmethod
    def of(cls, hints: Mapping[str, Any], defaults: Mapping[str, Any]) -> Scalars | None:
        parameters = {}
        for key, default in defaults.items():
            types = _types_of(hints.get(key))
            if not types or key in _KEYWORDS or not _is_plain_default(default, types):
                return None
            parameters[key] = _Parameter(types, default)
        return cls(parameters)

    def schema(self) -> dict[str, Any]:
        properties = {key: parameter.schema() for key, parameter in self._parameters.items()}
        schema: dict[str, Any] = {"additionalProperties": False, "properties": properties}
        if required := [key for key, default in self._defaults.items() if default is ...]:
            schema["required"] = required
        schema["type"] = "object"
        return schema

    def parse(self, text: str) -> dict[str, Any] | None:
        """The arguments, if this JSON has each in exactly its type. Else None."""
        try:
            given = msgspec.json.decode(text)
        except (ValueError, RecursionError):
            return None
        if not isinstance(given, dict) or not given.keys() <= self._defaults.keys():
            return None
        args = self._defaults | given
        all_fit = all(type(args[key]) in one.types for key, one in self._parameters.items())
        return args if all_fit else None


def _types_of(hint: Any) -> tuple[type, ...]:
    for kind in _SCALARS:
        if hint is kind:
            return (kind,)
        if hint == kind | None:
            return kind, NoneType
    return ()


def _is_plain_default(default: object, types: tuple[type, ...]) -> bool:
    if default is ...:
        return True
    if isinstance(default, float) and not math.isfinite(default):
        return False
    if isinstance(default, str) and not default.isascii():  # it may hold half a character
        return False
    return type(default) in types
