"""The output schema by which a request says that it is a Selector's.

A Selector builds it here and the embedded model recognises it here, so the two cannot drift apart.
It is part of request digests, the order of its keys included.
"""

from __future__ import annotations

from typing import Any

NONE = "none"
"""The option that says that nothing more needs to be done."""


def selection_schema(field: str, allowed: list[Any]) -> dict[str, Any]:
    """A reason, then a "choice" among names, or an "answer" of yes or no."""
    kind = {"type": "boolean"} if field == "answer" else {"type": "string", "enum": allowed}
    return {
        "title": "Selection",
        "type": "object",
        "properties": {"reason": {"type": "string"}, field: kind},
        "required": ["reason", field],
        "additionalProperties": False,
    }


def choices(schema: dict[str, Any] | None) -> list[str]:
    """The names to choose among, if this is exactly such a schema; else none."""
    match schema:
        case {"properties": {"choice": {"enum": list(names)}}}:
            return names if schema == selection_schema("choice", names) else []
    return []
