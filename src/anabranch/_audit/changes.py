"""The files in which two trees differ."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from anabranch._files.entry import Entry
from anabranch._files.patch import patch
from anabranch._files.tree import EMPTY

MOST_FILES = 200
"""How many get a patch."""
_MAX_PATCHED = 1 << 20


@dataclass(frozen=True)
class Change:
    """A changed file. `patch` is None if it is too much to show."""

    path: str
    status: Literal["added", "changed", "deleted"]
    patch: str | None


def change_of(path: str, old: Entry | None, new: Entry | None, with_patch: bool = True) -> Change:
    text = None
    if with_patch and all(entry.blob.size <= _MAX_PATCHED for entry in (old, new) if entry):
        text = patch(EMPTY.replace({path: old}), EMPTY.replace({path: new}))
    if old and new:
        return Change(path, "changed", text)
    return Change(path, "deleted" if old else "added", text)
