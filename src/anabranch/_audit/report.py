"""What all answers share: a JSON form, and text that is safe to print."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Sequence
from dataclasses import fields
from typing import Annotated, Any, TypeAlias

import msgspec

from anabranch import _text
from anabranch._session.usage import Usage
from anabranch._text import printable

_LONGEST_LIST = 60
_WIDEST_COLUMN = 48


class _AsObject:
    """Tells pydantic, and so OpenAPI, how `to_json` writes a Usage."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: Any) -> Any:
        from typing_extensions import TypedDict

        kinds = {field.name: field.type for field in msgspec.structs.fields(Usage)}
        return handler.generate_schema(TypedDict("Usage", kinds))  # type: ignore[operator]


Spent: TypeAlias = Annotated[Usage, _AsObject]


def _as_data(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if hasattr(value, "__dict__"):
        return value.__dict__
    return {field.name: getattr(value, field.name) for field in fields(value)}


to_json = json.JSONEncoder(default=_as_data, separators=(",", ":"), check_circular=False).encode


class Report:
    """Typed data. `str` gives it for a terminal, and `to_json` for a program."""

    def to_json(self) -> str:
        """All of it, with nothing shortened."""
        return to_json(self)

    def _lines(self) -> Iterable[str]:
        raise NotImplementedError

    def __str__(self) -> str:
        # Escaped here, once, so that no field can be forgotten or start a line of its own.
        return "\n".join(escaped(line).rstrip() for line in self._lines())


def escaped(line: str) -> str:
    return printable(line).replace("\n", "\\n")


def short(id: str) -> str:
    """Enough of a Session's id to name it in a run."""
    return id[:11]


def quoted(text: str, indent: int) -> list[str]:
    """Whole text, marked so that none of its lines can pass for one of ours."""
    return [f"{' ' * indent}| {line}" for line in printable(text).rstrip("\n").split("\n")]


def money(cost: float | None) -> str:
    return "unknown" if cost is None else f"${cost:,.4f}"


def table(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> list[str]:
    """Aligned columns. Those in `right` are numbers."""
    cells = [[escaped(cell) for cell in row] for row in rows]
    return _text.table(cells, right, _WIDEST_COLUMN)


def abridged(lines: list[str]) -> list[str]:
    if len(lines) <= _LONGEST_LIST:
        return lines
    half = _LONGEST_LIST // 2
    note = f"… {len(lines) - 2 * half:,} more, which the JSON form has"
    return [*lines[:half], note, *lines[-half:]]
