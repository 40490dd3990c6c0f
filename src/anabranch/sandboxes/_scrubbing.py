"""Keeps secrets out of the files that a tool call writes, and changes nothing else in them.

A secret may be a word that the project uses anyway: with the password "postgres", scrubbing a whole
file would break every `postgresql://` in it. So an occurrence stays if the Session had it before
the call. That leaks nothing, since it is on record already.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from anabranch._files.entry import Entry
from anabranch._files.limits import raw, unraw
from anabranch._files.tree import EMPTY, Tree
from anabranch._objects import Blob
from anabranch._secrets import MASK, find_secrets, scrub_bytes

_REACH = 200
"""How far a line is followed on either side. A minified file is one line."""


class _Occurrence(NamedTuple):
    start: int
    end: int
    surroundings: tuple[bytes, bytes, bytes]
    """Its line; its word with the character on each side; its word."""


def _occurrences(data: bytes) -> list[_Occurrence]:
    found = []
    for start, end in find_secrets(data):
        before = re.split(rb"[\r\n]", data[max(0, start - _REACH) : start])[-1]
        after = re.split(rb"[\r\n]", data[end : end + _REACH])[0]
        line = before + data[start:end] + after
        word_start = start - len(re.split(rb"\W", before)[-1])
        word_end = end + len(re.split(rb"\W", after)[0])
        framed = data[max(0, word_start - 1) : word_end + 1]
        found.append(_Occurrence(start, end, (line, framed, data[word_start:word_end])))
    return found


def _unmatched(new: list[_Occurrence], old: list[_Occurrence]) -> list[_Occurrence]:
    """Pairs each old occurrence with one new one, the most alike first, and gives the rest."""
    for likeness in range(3):
        waiting = defaultdict(list)
        for occurrence in old:
            waiting[occurrence.surroundings[likeness]].append(occurrence)
        rest = []
        for occurrence in new:
            if alike := waiting[occurrence.surroundings[likeness]]:
                alike.pop()
            else:
                rest.append(occurrence)
        new = rest
        old = [occurrence for group in waiting.values() for occurrence in group]
    return new


def _unmasked(data: bytes, old: bytes) -> bytes:
    """A model reads a file scrubbed. A line that it writes back as it saw it has not changed."""
    originals = defaultdict(list)
    for line in old.splitlines():
        originals[scrub_bytes(line)].append(line)
    lines = []
    for line in data.splitlines(keepends=True):
        text = line.rstrip(b"\r\n")
        candidates = originals.get(text)
        lines.append(candidates.pop(0) + line[len(text) :] if candidates else line)
    return b"".join(lines)


class Scrubber:
    """Scrubs what one call writes over a tree, and keeps the names of the files that it altered."""

    def __init__(self, tree: Tree, imported: Tree = EMPTY) -> None:
        self._tree = tree
        self._imported = imported
        """On record too: `git restore` or `git stash pop` may bring back what the tree lacks."""
        self._altered: dict[str, None] = {}

    @property
    def notes(self) -> list[str]:
        """What the caller must be told."""
        if not self._altered:
            return []
        names = ", ".join(map(repr, list(self._altered)[:5]))
        more = f" and {len(self._altered) - 5:,} more" if len(self._altered) > 5 else ""
        return [f"The value of a secret was replaced with {MASK} in {names}{more}."]

    def edits(self, edits: Mapping[str, Entry | None]) -> dict[str, Entry | None]:
        """The edits with no new secret in a file's content or name."""
        deleted = [path for path, entry in edits.items() if entry is None]
        clean: dict[str, Entry | None] = dict.fromkeys(deleted)
        moved_from = {path.rpartition("/")[2]: path for path in deleted}
        for given, entry in edits.items():
            if entry is None:
                continue
            path = self._path(given)
            source = moved_from.get(given.rpartition("/")[2], given)
            data = entry.blob.read()
            content = self._content(path, data, self._tree.get(given) or self._tree.get(source))
            clean[path] = entry if content == data else Entry(Blob(content), entry.mode)
        return clean

    def _path(self, path: str) -> str:
        if self._tree.get(path) or not find_secrets(raw(path)):
            return path
        names = path.split("/")
        clean = "/".join(n if n in self._names else unraw(scrub_bytes(raw(n))) for n in names)
        if any(b"/" in raw(clean)[start:end] for start, end in find_secrets(raw(clean))):
            clean = unraw(scrub_bytes(raw(clean)))
        if clean != path:
            self._altered[clean] = None
        return clean

    def _content(self, path: str, data: bytes, before: Entry | None) -> bytes:
        mask = MASK.encode()
        if mask not in data and not find_secrets(data):
            return data
        old = before.blob.read() if before else b""
        if mask in data:
            data = _unmasked(data, old)
        pieces: list[bytes] = []
        at = 0
        for occurrence in _unmatched(_occurrences(data), _occurrences(old)):
            is_copied = occurrence.surroundings[0] in self._lines
            if not is_copied:
                pieces += data[at : occurrence.start], mask
                at = occurrence.end
                self._altered[path] = None
        return b"".join([*pieces, data[at:]])

    def _on_record(self) -> Iterator[tuple[str, Entry]]:
        yield from self._tree.items()
        yield from ((path, old) for path, old, _ in self._tree.changes(self._imported) if old)

    @cached_property
    def _names(self) -> set[str]:
        return {name for path, _ in self._on_record() for name in path.split("/")}

    @cached_property
    def _lines(self) -> set[bytes]:
        """Recorded lines that hold a secret. Only a call that may have added one pays for it."""
        files = (entry.blob.read() for _, entry in self._on_record())
        return {found.surroundings[0] for data in files for found in _occurrences(data)}
