"""The merge of any number of versions of one text. Of two, it gives what git gives.

Merging versions a pair at a time would nest one conflict's markers in the next. So each version is
compared with the base, and all edits that overlap or touch form one region. Where the versions
that changed a region agree, it is merged. Otherwise it is one conflict, with a side for each.

Git has two line merges. `git merge` aligns by histogram, and joins only conflicts that are near
each other. Edition 1 follows `git merge-file`, which takes the shortest edit and joins more.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from anabranch import _editions
from anabranch._files.histogram import Base
from anabranch._files.limits import raw
from anabranch._files.lines import Hunk, diff, split
from anabranch._files.splice import splice

_Diff: TypeAlias = Callable[[list[bytes]], list[Hunk]]
"""Gives the changes from some old lines to these."""
_Changed: TypeAlias = tuple[list[bytes], list[Hunk]]
"""A version's lines, and its changes since the base."""

_MARKER = re.compile(rb"(?m)^(<{7,}|>{7,})(?: |\r?$)")
_NEAR = 3
"""Conflicts this few lines apart are easier to read as one."""


class Merged(NamedTuple):
    data: bytes
    width: int
    """The width of the conflict markers, or 0 if the merge is clean."""


class _Clash(NamedTuple):
    """The lines that each labelled side has in one place."""

    labels: tuple[str, ...]
    texts: tuple[list[bytes], ...]


class _Region(NamedTuple):
    """A stretch of the base, and by index what the versions that changed it made of it."""

    start: int
    end: int
    texts: dict[int, list[bytes]]
    is_shared: bool
    """Whether several versions changed it, all in just the same place."""


class _MergedText:
    """The result so far: plain lines, and after each clash the plain lines that follow it."""

    def __init__(self, joins_freely: bool) -> None:
        self._joins_freely = joins_freely
        self._changed_since_clash = False
        self.clashes: list[_Clash] = []
        self.plain: list[list[bytes]] = [[]]

    def add(self, piece: list[bytes] | _Clash) -> None:
        between = self.plain[-1]
        if isinstance(piece, list):
            between += piece
            return
        same_sides = bool(self.clashes) and self.clashes[-1].labels == piece.labels
        if same_sides and self._is_slight(between):
            for text, more in zip(self.clashes[-1].texts, piece.texts, strict=True):
                text += between + more
            between.clear()
        else:
            self.clashes.append(piece)
            self.plain.append([])
        self._changed_since_clash = False

    def note_clean_change(self) -> None:
        self._changed_since_clash = True

    def _is_slight(self, lines: list[bytes]) -> bool:
        """Whether these lines are too little to keep two conflicts apart."""
        if self._joins_freely:
            return len(lines) <= _NEAR or not re.search(rb"[A-Za-z0-9]", b"".join(lines))
        return len(lines) <= _NEAR and not self._changed_since_clash

    def joined(self, width: int, ending: bytes) -> bytes:
        """All of it, with markers of this width and line ending around each clash."""
        parts = list(self.plain[0])
        for clash, lines in zip(self.clashes, self.plain[1:], strict=True):
            parts.append(_marked(clash, width, ending))
            parts += lines
        return b"".join(parts)


def merge_lines(base: bytes, versions: Sequence[tuple[str, bytes]]) -> Merged:
    """Combines labelled versions. Changes that overlap or touch, and differ, are a conflict."""
    old = split(base)
    labels = [label for label, _ in versions]
    contents = [data for _, data in versions]
    by_histogram = _editions.in_force.get().merges_by_histogram
    compare = _diff_from(old)
    if by_histogram and len(contents) == 2:
        ours, theirs = map(split, contents)
        edits = compare(theirs)
        if (lines := splice(old, ours, theirs, edits)) is not None:
            return Merged(b"".join(lines), 0)
        changes = iter([(ours, compare(ours)), (theirs, edits)])
    else:
        changes = ((new, compare(new)) for new in map(split, contents))

    merged = _MergedText(joins_freely=not by_histogram)
    at = 0
    for start, end, texts, is_shared in _regions(old, changes):
        merged.add(old[at:start])
        at = end
        distinct: dict[tuple[bytes, ...], str] = {}
        for index, text in sorted(texts.items()):
            distinct.setdefault(tuple(text), labels[index])
        if len(distinct) == 1 and not is_shared:
            merged.note_clean_change()
        for piece in _narrow(tuple(distinct.values()), [list(text) for text in distinct]):
            merged.add(piece)
    merged.add(old[at:])

    width = _marker_width(contents) if merged.clashes else 0
    first_line = contents[0].partition(b"\n")[0]
    ending = b"\r\n" if first_line.endswith(b"\r") else b"\n"
    return Merged(merged.joined(width, ending), width)


def _diff_from(old: list[bytes]) -> _Diff:
    by_histogram = _editions.in_force.get().merges_by_histogram
    return Base(old).diff if by_histogram else partial(diff, old)


def _marker_width(contents: list[bytes]) -> int:
    """Wider than any that the files hold already, so that ours can be told from them."""
    found = {len(marker) for data in contents for marker in _MARKER.findall(data)}
    return max(found, default=6) + 1


def _regions(old: list[bytes], changes: Iterable[_Changed]) -> Iterator[_Region]:
    """Each stretch of the base that was changed."""
    edits: list[tuple[Hunk, int, list[bytes]]] = []
    for index, (new, hunks) in enumerate(changes):
        edits += [(hunk, index, new[hunk.new_start : hunk.new_end]) for hunk in hunks]
    edits.sort(reverse=True)  # so that the next one is popped from the end
    while edits:
        start = end = edits[-1][0].start
        texts: dict[int, list[bytes]] = {}
        reached: dict[int, int] = {}  # by version, how far into the base its text has got
        places: set[tuple[int, int]] = set()
        while edits and edits[-1][0].start <= end:
            hunk, index, lines = edits.pop()
            unchanged = old[reached.get(index, start) : hunk.start]
            texts.setdefault(index, []).extend(unchanged + lines)
            reached[index] = hunk.end
            places.add((hunk.start, hunk.end))
            end = max(end, hunk.end)
        whole = {index: text + old[reached[index] : end] for index, text in texts.items()}
        yield _Region(start, end, whole, is_shared=len(texts) > 1 and len(places) == 1)


def _narrow(labels: tuple[str, ...], texts: list[list[bytes]]) -> Iterator[list[bytes] | _Clash]:
    """Leaves out of a conflict between two sides the lines that they agree on."""
    if len(texts) == 1:
        yield texts[0]
    elif len(texts) > 2:
        yield _Clash(labels, tuple(texts))
    else:
        ours, theirs = texts
        at = 0
        for start, end, new_start, new_end in _diff_from(ours)(theirs):
            yield ours[at:start]
            yield _Clash(labels, (ours[start:end], theirs[new_start:new_end]))
            at = end
        yield ours[at:]


def _marked(clash: _Clash, width: int, ending: bytes) -> bytes:
    """A side's label is on the marker above it, but the last one's is below it, as in git."""
    first, *middle, last = [b" " + raw(label) for label in clash.labels]
    rule = b"=" * width
    heads = [b"<" * width + first, *(rule + label for label in middle), rule]
    out = []
    for head, text in zip(heads, clash.texts, strict=True):
        out += [head, ending, *text]
        if text and not text[-1].endswith(b"\n"):
            out.append(ending)
    return b"".join((*out, b">" * width, last, ending))
