"""Everything that commands print passes through here, so that foreign text stays text."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from anabranch import _text
from anabranch._secrets import scrub
from anabranch._session.usage import Usage
from anabranch._text import one_line, printable


def say(text: str = "") -> None:
    """Prints a result."""
    print(printable(text))


def note(text: str) -> None:
    """Prints something about the work, for a person."""
    print(printable(scrub(text)), file=sys.stderr, flush=True)


def say_json(value: object) -> None:
    """Prints one line of JSON. It is all ASCII, so no terminal acts on it."""
    print(json.dumps(value, default=_plain))


def _plain(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if fields := getattr(value, "__dataclass_fields__", None):
        return {name: getattr(value, name) for name in fields if not name.startswith("_")}
    return msgspec.to_builtins(value)


def table(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    """Prints aligned columns. Those in `right` are numbers."""
    cells = [[one_line(str(cell), 200) for cell in row] for row in rows]
    for line in _text.table(cells, right):
        print(line)


def indented(text: str) -> str:
    """Set off from our own lines, so that it cannot pass for one."""
    return "\n".join(f"    {line}".rstrip() for line in printable(text).split("\n"))


def cost(usage: Usage) -> str:
    return "?" if usage.cost is None else f"${usage.cost:,.4f}"
