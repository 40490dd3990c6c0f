"""A file as a result: a page of its lines, the lines that an edit changed, or an image."""

from __future__ import annotations

from anabranch._files.entry import is_binary
from anabranch._files.lines import diff
from anabranch._files.text import Text, lines_of, shown
from anabranch._session.attachment import File
from anabranch.errors import ToolError
from anabranch.tools._names import quote

PAGE = 24_000
"""Characters in one result: under the bound on what a model is shown, so that no note is cut."""
_MAX_LINE = 1_000_000
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_MAX_IMAGE = 3_750_000
"""Bytes. In base64 they are 5 MB, which is the least that any provider takes."""
_AROUND = 2
_CHANGED_ROWS = 40
_CHANGED_WIDTH = 200


def page_of(
    text: Text, path: str, start: int, stop: int | None, notes: list[str], *, numbered: bool
) -> str:
    """As many of the lines from `start` to `stop` as fit, under the notes."""
    lines = lines_of(text.content)
    starts_inside = 1 <= start <= max(len(lines), 1)
    ends_before_start = (stop or start) < start
    if ends_before_start or not starts_inside:
        raise ToolError(
            f"{quote(path)} has lines 1 to {len(lines)}. start_line must be one of them, and "
            "end_line must not be before it."
        )
    last = min(stop or len(lines), len(lines))
    rows: list[str] = []
    size = 0
    for index in range(start - 1, last):
        row = _numbered(lines, index) if numbered else lines[index]
        if rows and size + len(row) >= PAGE:
            break
        rows.append(row)
        size += len(row) + 1

    end = start - 1 + len(rows)
    body = "\n".join(rows)
    if end < len(lines) or text.content.endswith("\n"):
        body += "\n"
    notes = list(notes)
    if len(rows) < len(lines):
        more = f" Go on with start_line={end + 1}." if end < last else ""
        notes.append(f"Lines {start} to {end} of {len(lines)}.{more}")
    if len(body) > _MAX_LINE:
        notes.append(f"Line {end} is cut after {_MAX_LINE:,} of its {len(body):,} characters.")
    if not lines:
        notes.append("The file is empty.")
    return "".join(f"[{note}]\n" for note in notes) + shown(body[:_MAX_LINE])


def image_of(data: bytes, path: str) -> File | None:
    """The file as an attachment, if its first bytes are those of an image that models take."""
    # With no name to go by, the type is told from the bytes alone.
    media_type = File(data[:16]).media_type
    if media_type not in _IMAGE_TYPES or not is_binary(data):
        return None
    if len(data) > _MAX_IMAGE:
        raise ToolError(
            f"{quote(path)} is an image of {len(data):,} bytes, and at most {_MAX_IMAGE:,} can be "
            "shown. Make a smaller copy with a command, and read that."
        )
    return File(data, media_type=media_type, name=quote(path))


def changed_lines(before: str, after: str) -> str:
    """The numbered lines of `after` at and around each change."""
    lines = lines_of(after)
    if not lines:
        return "[The file is now empty.]"
    rows: list[str] = []
    next_index = 0
    for hunk in diff(lines_of(before), lines):
        first = max(hunk.new_start - _AROUND, next_index)
        if rows and first > next_index:
            rows.append("...")
        next_index = min(hunk.new_end + _AROUND, len(lines))
        for index in range(first, next_index):
            if len(rows) >= _CHANGED_ROWS:
                return "\n".join([*rows, f"[More has changed. Read on from line {index + 1}.]"])
            row = shown(_numbered(lines, index))
            cut = "..." if len(row) > _CHANGED_WIDTH else ""
            rows.append(row[:_CHANGED_WIDTH] + cut)
    return "\n".join(rows) or "[No line has changed.]"


def _numbered(lines: list[str], index: int) -> str:
    line = lines[index].removesuffix("\r")
    return f"{index + 1}\t{line}"
