"""The difference between two lists of lines that git's default merge works from.

The shortest edit is often the wrong one to merge by. It happily pairs one section's blank lines
and braces with another's, and then the other side's change lands in the wrong section. The
histogram method anchors on a shared run that holds a rare line, and repeats on either side of it.
Which run wins a tie decides what merges, so every tie goes the way that it goes in git.

Most versions differ from their base in a few places, so no loop in Python goes over every line.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from anabranch._files.lines import Hunk, placed, shortest_edit

_COMMON = 65
"""A line that occurs this often is no anchor."""
_MAX_STEPS = 3_000_000
"""The method is quadratic at worst. After this many lines, the shortest edit does the rest."""
_MAX_SCANS = 12
"""To search the old lines this often costs about as much as to index them."""
_STRIDES = (128, 8)
"""A long run is compared so many lines at a time."""


class _Run(NamedTuple):
    """`old[start:start + length]` is also at `new_start` in the new lines."""

    start: int
    new_start: int
    length: int


class _Box(NamedTuple):
    """Compares `old[x0:x1]` with `new[y0:y1]`."""

    x0: int
    x1: int
    y0: int
    y1: int


class Base:
    """Old lines, for any number of versions to be compared with."""

    def __init__(self, lines: list[bytes]) -> None:
        self._lines = lines
        self._places: dict[bytes, list[int]] = {}
        self._is_indexed = False

    def diff(self, new: list[bytes]) -> list[Hunk]:
        """The changes that make these lines into `new`, in order."""
        old = self._lines
        gone = bytearray(len(old) + 1)
        come = bytearray(len(new) + 1)
        boxes = [_Box(0, len(old), 0, len(new))]
        steps = 0
        while boxes:
            x0, x1, y0, y1 = box = boxes.pop()
            has_both = x0 < x1 and y0 < y1
            run = self._anchor(new, box) if has_both and steps <= _MAX_STEPS else None
            steps += x1 - x0 + y1 - y0
            if run:
                x, y, length = run
                boxes += _Box(x + length, x1, y + length, y1), _Box(x0, x, y0, y)
            else:
                lost, gained = shortest_edit(old[x0:x1], new[y0:y1])
                gone[x0:x1] = lost[:-1]
                come[y0:y1] = gained[:-1]
        return placed(old, new, gone, come)

    def _anchor(self, new: list[bytes], box: _Box) -> _Run | None:
        """The shared run to split at, if any has a line that is rare enough.

        Runs are met in the order of `new`. One takes the lead if it is longer or has a rarer line.
        """
        best = None
        rarest = _COMMON
        y = box.y0
        while y < box.y1:
            following = y + 1
            covered = 0
            for x in (found := self._find(new[y], box, rarest)):
                if x < covered:
                    continue
                run = _run_through(self._lines, new, x, y, box)
                covered = run.start + run.length
                following = max(following, run.new_start + run.length)
                rarity = self._rarity(run, box, len(found))
                if rarity < rarest or run.length > (best.length if best else 1):
                    best = run
                    rarest = rarity
            y = following
        return best if rarest < _COMMON else None

    def _rarity(self, run: _Run, box: _Box, least: int) -> int:
        """How often the run's rarest line is in the box, given that one is there `least` times."""
        for x in range(run.start, run.start + run.length):
            if least == 1:
                break
            least = len(self._find(self._lines[x], box, least)) or least
        return least

    def _find(self, line: bytes, box: _Box, most: int) -> Sequence[int]:
        """Where the box has this old line, or nowhere if it has it more than `most` times."""
        places = self._places.get(line)
        if places is None:
            places = [] if self._is_indexed else self._search(line)
        if not places:
            return ()
        first = bisect_left(places, box.x0)
        stop = bisect_left(places, box.x1, first)
        return places[first:stop] if stop - first <= most else ()

    def _search(self, line: bytes) -> list[int]:
        if len(self._places) < _MAX_SCANS:
            places = self._places[line] = _places_of(line, self._lines)
            return places
        self._places = {}
        self._is_indexed = True
        for x, each in enumerate(self._lines):
            self._places.setdefault(each, []).append(x)
        return self._places.get(line, [])


def _places_of(line: bytes, lines: list[bytes]) -> list[int]:
    places = [-1]
    try:
        while True:
            places.append(lines.index(line, places[-1] + 1))
    except ValueError:
        return places[1:]


def _run_through(old: list[bytes], new: list[bytes], x: int, y: int, box: _Box) -> _Run:
    """The longest shared run in the box that pairs `old[x]` with `new[y]`."""
    shift = y - x
    start = x
    first = max(box.x0, box.y0 - shift)
    while start > first and old[start - 1] == new[start - 1 + shift]:
        start -= 1

    end = x + 1
    last = min(box.x1, box.y1 - shift)
    for stride in _STRIDES:
        stop = end + stride
        while stop <= last and old[end:stop] == new[end + shift : stop + shift]:
            end = stop
            stop += stride
    while end < last and old[end] == new[end + shift]:
        end += 1
    return _Run(start, start + shift, end - start)
