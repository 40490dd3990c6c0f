"""Fitting a JSON Schema to what each provider takes. Answers are checked against the original."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from anabranch.models._wire import Json

_ONE = ("items", "additionalProperties", "not", "contains", "propertyNames")
_MANY = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED = ("properties", "$defs", "definitions", "patternProperties")
_NOT_AT_ROOT = ("anyOf", "oneOf", "allOf", "not", "enum", "$ref")
_MOST_INLINED = 1000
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

    fitted: Json = {"type": "object", "properties": {}, **_rewrite(_one_object(schema), change)}
    return fitted | {"type": "object"}  # arguments are one, whatever else the schema allows


def _one_object(schema: Json) -> Json:
    """The schema with no alternatives at its root, where Anthropic and OpenAI refuse them."""
    rules = {key: schema[key] for key in _NOT_AT_ROOT if key in schema}
    if not rules:
        return schema
    options, required = _fields(schema, schema, ())
    result = {key: value for key, value in schema.items() if key not in rules}
    result["type"] = "object"
    result["properties"] = {
        name: forms[0] if len(forms) == 1 else {"anyOf": forms} for name, forms in options.items()
    }
    result["required"] = [name for name in options if name in required]
    if rules.keys() != {"$ref"}:
        told = f"The arguments must also match: {json.dumps(rules, ensure_ascii=False)}"
        result["description"] = f"{schema.get('description', '')} {told}".strip()
    return result


def _fields(node: Any, root: Json, path: tuple[str, ...]) -> tuple[dict[str, list[Any]], set[str]]:
    """Each form that each property has in some alternative, and those that all of them require."""
    if not isinstance(node, dict):
        return {}, set()
    options = {name: [form] for name, form in _keyword(node, "properties", dict).items()}
    required = set(map(str, _keyword(node, "required", list)))
    # Every group holds, by one of its members.
    groups = [_keyword(node, "anyOf", list), _keyword(node, "oneOf", list)]
    groups += [[part] for part in _keyword(node, "allOf", list)]
    if (reference := node.get("$ref")) and reference not in path:
        groups.append([_target(reference, root)])
        path = (*path, reference)
    for group in filter(None, groups):
        members = [_fields(member, root, path) for member in group]
        required |= set.intersection(*(needed for _, needed in members))
        for found, _ in members:
            for name, forms in found.items():
                known = options.setdefault(name, [])
                known += [form for form in forms if form not in known]
    return options, required


def _keyword(node: Json, name: str, kind: type) -> Any:
    """A keyword's value, or an empty one where a server wrote something of another type."""
    value = node.get(name)
    return value if isinstance(value, kind) else kind()


def _target(reference: str, root: Json) -> Json:
    node: Any = root
    for key in str(reference).split("/")[1:]:
        node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else {}
    return node if isinstance(node, dict) else {}


def inlined(schema: Json) -> Json:
    """The schema with its references written out. One that leads back to itself is any object.

    Ollama also drops `oneOf`, `allOf` and `const` without a word, so those are respelt.
    """
    left = _MOST_INLINED

    def expand(start: Json, path: tuple[str, ...]) -> Json:
        def change(node: Json, depth: int) -> Json:
            nonlocal left
            for key in ("$defs", "definitions"):
                node.pop(key, None)
            if len(_keyword(node, "allOf", list)) == 1 and isinstance(node["allOf"][0], dict):
                node = node.pop("allOf")[0] | node
            if "oneOf" in node and "anyOf" not in node:
                node["anyOf"] = node.pop("oneOf")
            if "const" in node:
                node["enum"] = [node.pop("const")]
            if not (reference := node.pop("$ref", None)):
                return node
            left -= 1
            if reference in path or left < 0:
                return {"type": "object", **node}
            return expand(_target(reference, schema), (*path, reference)) | node

        return dict(_rewrite(start, change))

    return expand(schema, ())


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
