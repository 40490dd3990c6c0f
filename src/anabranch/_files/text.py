"""A file's bytes as text and back, without guessing at an encoding and without loss."""

from __future__ import annotations

import codecs
import re
from typing import NamedTuple

from anabranch._files.entry import is_binary

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_STRAY = re.compile("[\udc80-\udcff]")


class Text(NamedTuple):
    """Decoded contents. Bytes that are not UTF-8, in a file of no known encoding, are escaped."""

    content: str
    encoding: str | None = "utf-8"
    mark: bytes = b""

    @property
    def crlf(self) -> bool:
        """Whether every line ends as on Windows."""
        return 0 < self.content.count("\n") == self.content.count("\r\n")

    def encode(self, content: str) -> bytes:
        """Other contents in this file's form. Raises UnicodeError if they do not fit it."""
        if self.encoding is None:
            return content.encode("utf-8", "surrogateescape")
        return self.mark + content.encode(self.encoding)


def decode(data: bytes) -> Text | None:
    """None for a binary file."""
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    encoding = _MARKS.get(mark, "utf-8")
    if encoding == "utf-8" and is_binary(data):
        return None
    try:
        return Text(data[len(mark) :].decode(encoding), encoding, mark)
    except UnicodeDecodeError:
        if is_binary(data):
            return None
        return Text(data.decode("utf-8", "surrogateescape"), encoding=None)


def shown(text: str) -> str:
    """Text that can be printed or sent: each stray byte becomes `\\xNN`."""
    if text.isascii():
        return text
    return _STRAY.sub(lambda stray: f"\\x{ord(stray[0]) - 0xDC00:02x}", text)


def lines_of(text: str) -> list[str]:
    """Lines without their LF. Nothing else ends one, so the numbers agree with a shell's."""
    return text.removesuffix("\n").split("\n") if text else []
