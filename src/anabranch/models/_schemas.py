"""Fitting a JSON Schema to what each provider takes. Answers are checked against the original."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anabranch.models._wire import Json

_ONE = ("items", "additionalProperties", "not", "contains", "propertyNames")
_MANY = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED = ("properties", "$defs", "definitions", "patternProperties")
_STRICT_KEYS = {"type", "description", "enum", "const", "anyOf", "$ref", "$defs", "items"}
_STRICT_KEYS |= {"properties", "required", "additionalProperties"}
_NOT_GEMINI = {"$schema", "discriminator", "examples", "title"}
_NOT_GEMINI |= {"exclusiveMinimum", "exclusiveMaximum"}


class _Unfit(Exception):
    """No strict schema means the same as this one."""


def _rewrite(schema: Any, change: Callable[[Json, int], Json], depth: int = 0) -> Any:
    """Applies `change` to every schema within, and never to property names or example values."""
    if not isinstance(schema, dict):
        return schema
    result = change(dict(schema), depth)
    for key, value in result.items():
        if key in _ONE:
            result[key] = _rewrite(value, change, depth + 1)
        elif key in _MANY and isinstance(value, list):
            result[key] = [_rewrite(item, change, depth) for item in value]
        elif key in _NAMED and isinstance(value, dict):
            result[key] = {name: _rewrite(item, change, depth + 1) for name, item in value.items()}
    return result


def for_tool(schema: Json) -> Json:
    """Adds what JSON Schema leaves optional and providers do not."""

    def change(node: Json, depth: int) -> Json:
        return {"items": {}, **node} if node.get("type") == "array" else node

    return {"type": "object", "properties": {}, **_rewrite(schema, change)}


def for_gemini(schema: Json) -> Json:
    def change(node: Json, depth: int) -> Json:
        if "const" in node:
            node["enum"] = [node.pop("const")]
        return {key: value for key, value in node.items() if key not in _NOT_GEMINI}

    return dict(_rewrite(schema, change))


def strict(schema: Json, *, unions: int = 5000, recursion: bool = True) -> Json | None:
    """The schema with closed objects and every property required, or None if that cannot be.

    Bounds and patterns are left out, since providers support different ones.
    """
    seen = {"unions": 0, "properties": 0}

    def change(node: Json, depth: int) -> Json:
        if "oneOf" in node:
            node["anyOf"] = node.pop("oneOf")
        if "$ref" in node:
            if not str(node["$ref"]).startswith("#/$defs/") or not depth:
                raise _Unfit
            return {"$ref": node["$ref"]}
        kinds = node.get("type") if isinstance(node.get("type"), list) else [node.get("type")]
        typed = node.keys() & {"type", "anyOf"}
        if not typed or depth >= 10 or node.keys() & {"allOf", "prefixItems", "patternProperties"}:
            raise _Unfit
        if "array" in (kinds or ()) and not isinstance(node.get("items"), dict):
            raise _Unfit
        if "object" in (kinds or ()):
            if node.get("additionalProperties") or "properties" not in node:
                raise _Unfit  # a free-form map
            node |= {"required": list(node["properties"]), "additionalProperties": False}
            seen["properties"] += len(node["properties"])
        seen["unions"] += "anyOf" in node or len(kinds or ()) > 1
        return {key: value for key, value in node.items() if key in _STRICT_KEYS}

    try:
        result: Json = _rewrite(schema, change)
    except _Unfit:
        return None
    too_large = seen["unions"] > unions or seen["properties"] > 5000
    if too_large or result.get("type") != "object" or (not recursion and _is_recursive(result)):
        return None
    return result


def _is_recursive(schema: Json) -> bool:
    def references(definition: Json) -> set[str]:
        found = set()

        def note(node: Json, depth: int) -> Json:
            found.add(node.get("$ref", "").removeprefix("#/$defs/"))
            return node

        _rewrite(definition, note)
        return found

    left = {name: references(item) for name, item in schema.get("$defs", {}).items()}
    while leaves := [name for name, needs in left.items() if not needs & left.keys()]:
        for name in leaves:
            del left[name]
    return bool(left)


def for_openai(schema: Json) -> Json:
    """A named output format, which is strict where the schema allows."""
    closed = strict(schema)
    return {"name": "answer", "schema": closed or schema, "strict": closed is not None}
