"""The difference between two lists of lines that git's default merge works from.

The shortest edit is often the wrong one to merge by. It happily pairs one section's blank lines
and braces with another's, and then the other side's change lands in the wrong section. The
histogram method anchors on a shared run that holds a rare line, and repeats on either side of it.
Which run wins a tie decides what merges, so every tie goes the way that it goes in git.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anabranch._files.lines import Hunk, placed, shortest_edit

_COMMON = 65
"""A line that occurs this often is no anchor."""
_MAX_STEPS = 3_000_000
"""The method is quadratic at worst. After this many lines, the shortest edit does the rest."""


class _Run(NamedTuple):
    """`old[start:start + length]` is also at `new_start` in the new lines."""

    start: int
    new_start: int
    length: int


def diff(old: Sequence[bytes], new: Sequence[bytes]) -> list[Hunk]:
    """The changes that make `old` into `new`, in order."""
    gone = bytearray(len(old) + 1)
    come = bytearray(len(new) + 1)
    boxes = [(0, len(old), 0, len(new))]  # each compares old[x0:x1] with new[y0:y1]
    steps = 0
    while boxes:
        x0, x1, y0, y1 = boxes.pop()
        a = old[x0:x1]
        b = new[y0:y1]
        run = _anchor(a, b) if a and b and steps <= _MAX_STEPS else None
        steps += len(a) + len(b)
        if run:
            x = x0 + run.start
            y = y0 + run.new_start
            boxes += (x + run.length, x1, y + run.length, y1), (x0, x, y0, y)
        else:
            lost, gained = shortest_edit(a, b)
            gone[x0:x1] = lost[:-1]
            come[y0:y1] = gained[:-1]
    return placed(old, new, gone, come)


def _anchor(a: Sequence[bytes], b: Sequence[bytes]) -> _Run | None:
    """The shared run to split at, if any has a line that is rare enough.

    Runs are met in the order of `b`. One takes the lead if it is longer or has a rarer line.
    """
    places: dict[bytes, list[int]] = {}
    for x, line in enumerate(a):
        places.setdefault(line, []).append(x)

    best = None
    rarest = _COMMON
    y = 0
    while y < len(b):
        found = places.get(b[y], ())
        following = y + 1
        covered = 0
        for x in found if len(found) <= rarest else ():
            if x < covered:
                continue
            run = _run_through(a, b, x, y)
            covered = run.start + run.length
            following = max(following, run.new_start + run.length)
            rarity = len(found)
            if rarity > 1:
                rarity = min(len(places[line]) for line in a[run.start : covered])
            if rarity < rarest or run.length > (best.length if best else 1):
                best = run
                rarest = rarity
        y = following
    return best if rarest < _COMMON else None


def _run_through(a: Sequence[bytes], b: Sequence[bytes], x: int, y: int) -> _Run:
    """The longest shared run that pairs `a[x]` with `b[y]`."""
    shift = y - x
    start = x
    first = max(0, -shift)
    while start > first and a[start - 1] == b[start - 1 + shift]:
        start -= 1
    end = x + 1
    last = min(len(a), len(b) - shift)
    while end < last and a[end] == b[end + shift]:
        end += 1
    return _Run(start, start + shift, end - start)
