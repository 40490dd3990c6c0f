"""Text for people to read: harmless on a terminal, shortened, counted and set in columns.

Nothing here shapes what a model is sent. That wording is part of request digests, and lives in
`_session/rendering.py`.
"""

from __future__ import annotations

import re
from collections.abc import Container, Sequence

# Controls, the marks that reorder a line, and the lone surrogates that no stream can encode.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def folded(name: str) -> str:
    """One spelling for `toolCalls`, `tool_calls` and `Tool-Calls`."""
    return "".join(filter(str.isalnum, name)).lower()


def printable(text: str) -> str:
    """The text with control characters spelled out. Tabs and line breaks stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def shortened(text: str, width: int, mark: str = "...") -> str:
    """At most `width` characters, of which the last are `mark` if any were left out."""
    if len(text) <= width:
        return text
    return text[: width - len(mark)] + mark


def brief(text: str, width: int = 100) -> str:
    """The start of the text, on one line, as data: whoever shows it must still escape it."""
    return shortened(_first_words(text, width), width, mark="…")


def one_line(text: str, width: int = 100) -> str:
    """The start of the text, on one line, and printable."""
    return shortened(printable(_first_words(text, width)), width)


def quotable(text: str, width: int) -> str:
    """The start of a server's words, for an error's message, with "?" for all that is unseen."""
    line = shortened(_first_words(text, width), width)
    return "".join(char if char.isprintable() else "?" for char in line)


def _first_words(text: str, width: int) -> str:
    """More than `width` characters if the text has them, without splitting all of a long one."""
    words = text.split(maxsplit=width)[:width]
    return " ".join(words)[: width + 1]


def count(number: int, noun: str, plural: str = "") -> str:
    """Such as "1 run" or "1,200 runs"."""
    if number != 1:
        noun = plural or f"{noun}s"
    return f"{number:,} {noun}"


def unified_diff(old: str, new: str) -> str:
    """The hunks that lead from one text to the other, with no heading."""
    from difflib import unified_diff

    lines = [text.split("\n") if text else [] for text in (old, new)]
    return "\n".join(list(unified_diff(lines[0], lines[1], lineterm=""))[2:])


def table(
    rows: Sequence[Sequence[str]], right: Container[int] = (), widest: int | None = None
) -> list[str]:
    """Lines of aligned columns, from cells that are already printable and on one line.

    The columns in `right` are numbers. A cell wider than `widest` pushes only its own row aside.
    """
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    if widest is not None:
        widths = [min(width, widest) for width in widths]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if column in right else cell + gap

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in rows]
