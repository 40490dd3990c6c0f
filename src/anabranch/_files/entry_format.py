"""A file as a stored tree describes it.

The description is words: the mode and the size. A conflict adds its kind, its markers' width, and
`LABEL:MODE:SIZE` for each side, or just the label for a side with no file. Labels are in hex.
The blobs are among the tree's links: the file's own, then those of the sides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from anabranch._files.entry import Conflict, Entry, Side
from anabranch._files.limits import raw, unraw
from anabranch._objects import Blob


def describe_entry(entry: Entry) -> str:
    text = f"{entry.mode} {entry.blob.size}"
    if entry.conflict:
        text += f" {entry.conflict.kind} {entry.conflict.width}"
        for label, file in entry.conflict.sides:
            text += f" {raw(label).hex()}"
            if file:
                text += f":{file.mode}:{file.blob.size}"
    return text


def side_blobs(conflict: Conflict) -> Iterator[Blob]:
    """In the order in which the description needs them."""
    return (side.entry.blob for side in conflict.sides if side.entry)


def parse_entry(words: list[Any], next_blob: Callable[[int], Blob]) -> Entry:
    """The inverse of `describe_entry`. `next_blob` gives the tree's next link, told its size.

    Raises:
        ValueError: The words describe no file.
    """
    mode, size, *about_conflict = words
    if mode not in ("file", "exec", "link"):
        raise ValueError(mode)
    blob = next_blob(int(size))
    if not about_conflict:
        return Entry(blob, mode)

    kind, width, *described_sides = about_conflict
    sides = []
    for described in described_sides:
        label, *file = described.split(":")
        entry = parse_entry(file, next_blob) if file else None
        sides.append(Side(unraw(bytes.fromhex(label)), entry))
    return Entry(blob, mode, Conflict(kind, tuple(sides), int(width)))
