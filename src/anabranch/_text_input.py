"""Reading text that a person saved, in whichever editor."""

from __future__ import annotations

import codecs
import os
from typing import IO

from anabranch.errors import NotFound, UsageError

MAX_BYTES = 16 << 20
# UTF-32 first: its little-endian mark starts with that of UTF-16.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def read_file(path: str | os.PathLike[str]) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return read_stream(file, os.fspath(path))
    except OSError as error:
        raise NotFound(f"Cannot read {os.fspath(path)}: {error.strerror}.") from None


def read_stream(stream: IO[bytes], name: str) -> str:
    """The text, with plain line ends. An encoding that it does not declare is not guessed."""
    data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name} is over the limit of {MAX_BYTES >> 20} MB for text.")
    encoding = next((kind for marks, kind in _MARKS.items() if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UsageError(
            f"{name} is not {encoding.upper()}: line {line} has the byte "
            f"{data[error.start]:#04x}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise UsageError(f"{name} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
