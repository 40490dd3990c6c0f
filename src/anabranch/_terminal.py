"""Text from models, tools and files, made harmless for a terminal."""

from __future__ import annotations

import re

# Controls, the marks that reorder a line, and the lone surrogates that no stream can encode.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with control characters spelled out. Tabs and line breaks stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int = 100) -> str:
    """The start of the text, printable and on one line."""
    line = printable(" ".join(text[: width * 8].split()))
    return line if len(line) <= width else line[: width - 3] + "..."
