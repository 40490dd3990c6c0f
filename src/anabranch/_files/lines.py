"""The difference between two lists of lines, for patches and blame, and beneath merges.

It is Myers's algorithm, with ties broken and changes placed as git does, since whether two edits
merge depends on exactly where each is said to be. There are three passes: set aside the lines that
cannot match, search for the shortest edit of the rest, and slide each change to its usual place.
All work on a flag for each line, which is 1 if the line was changed.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from io import BytesIO
from itertools import compress, count
from operator import ne
from typing import NamedTuple

_MAX_COST = 256
"""Edits to search before settling for a good split in place of the best one."""
_MAX_STEPS = 3_000_000
"""After this much search, whatever is left counts as replaced. The result is still correct."""


class Hunk(NamedTuple):
    """`old[start:end]` became `new[new_start:new_end]`."""

    start: int
    end: int
    new_start: int
    new_end: int


def split(data: bytes) -> list[bytes]:
    """Lines with their endings. Only LF ends one, as for git and most tools."""
    return BytesIO(data).readlines()


def diff(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[Hunk]:
    """The changes that make `old` into `new`, in order."""
    return placed(old, new, *shortest_edit(old, new))


def shortest_edit(old: Sequence[Hashable], new: Sequence[Hashable]) -> tuple[bytearray, bytearray]:
    """The flags of the old lines and of the new."""
    shorter = min(len(old), len(new))
    head = _first_difference(old, new, shorter)
    tail = min(_first_difference(reversed(old), reversed(new), shorter), shorter - head)
    # Each has a last flag that stays 0, and serves as the one before the first too.
    gone = bytearray(len(old) + 1)
    come = bytearray(len(new) + 1)
    old_middle = slice(head, len(old) - tail)
    new_middle = slice(head, len(new) - tail)
    if set(old[old_middle]).isdisjoint(new[new_middle]):  # nothing to search for
        gone[old_middle] = b"\1" * (len(old) - tail - head)
        come[new_middle] = b"\1" * (len(new) - tail - head)
        return gone, come
    left = _candidates(old, new, head, tail, gone)
    right = _candidates(new, old, head, tail, come)
    lost, gained = _search([old[i] for i in left], [new[i] for i in right])
    for i in lost:
        gone[left[i]] = 1
    for i in gained:
        come[right[i]] = 1
    return gone, come


def placed(
    old: Sequence[Hashable], new: Sequence[Hashable], gone: bytearray, come: bytearray
) -> list[Hunk]:
    """The changes that the flags mark, each slid to its usual place."""
    _slide(old, gone, come)
    _slide(new, come, gone)
    return _hunks(gone, come)


def _first_difference(a: Iterable[Hashable], b: Iterable[Hashable], default: int) -> int:
    # No loop in Python: most of a large file is the same in both.
    return next(compress(count(), map(ne, a, b)), default)


def _hunks(gone: bytearray, come: bytearray) -> list[Hunk]:
    """Pairs the runs of flags in the old lines with those in the new."""
    hunks: list[Hunk] = []
    end = new_end = 0
    while True:
        distances = (gone.find(1, end) - end, come.find(1, new_end) - new_end)
        ahead = [distance for distance in distances if distance >= 0]
        if not ahead:
            return hunks
        unchanged = min(ahead)
        start = end + unchanged
        new_start = new_end + unchanged
        end = gone.find(0, start)
        new_end = come.find(0, new_start)
        hunks.append(Hunk(start, end, new_start, new_end))


def _candidates(
    lines: Sequence[Hashable], others: Sequence[Hashable], head: int, tail: int, changed: bytearray
) -> list[int]:
    """Marks the lines that cannot match as changed, and gives the indexes of the rest."""
    middle = range(head, len(lines) - tail)
    matches = dict.fromkeys(lines[head : middle.stop], 0)
    for line in filter(matches.__contains__, others):
        matches[line] += 1
    # A line with this many matches is frequent: about the square root of the length.
    common = min(1 << (len(lines).bit_length() + 1) // 2, 1024)
    counts = [matches[lines[i]] for i in middle]

    def swamped(at: int) -> bool:
        # A blank line or a brace amid new text would only cut one change into several.
        unmatched = 0
        frequent = 2
        for run in (counts[max(at - 100, 0) : at][::-1], counts[at + 1 : at + 101]):
            before = unmatched
            for number in run:
                if 0 < number < common:
                    break
                if number == 0:
                    unmatched += 1
                else:
                    frequent += 1
            if unmatched == before:
                return False
        return 3 * frequent < unmatched

    kept = []
    any_unmatched = 0 in counts
    for at, number in enumerate(counts):
        if number == 0 or (number >= common and any_unmatched and swamped(at)):
            changed[head + at] = 1
        else:
            kept.append(head + at)
    return kept


def _search(a: list[Hashable], b: list[Hashable]) -> tuple[list[int], list[int]]:
    """The indexes to delete from `a` and to insert from `b`."""
    lost: list[int] = []
    gained: list[int] = []
    boxes = [(0, len(a), 0, len(b))]  # each compares a[x0:x1] with b[y0:y1]
    steps = 0
    while boxes:
        x0, x1, y0, y1 = boxes.pop()
        while x0 < x1 and y0 < y1 and a[x0] == b[y0]:
            x0 += 1
            y0 += 1
        while x0 < x1 and y0 < y1 and a[x1 - 1] == b[y1 - 1]:
            x1 -= 1
            y1 -= 1
        if x0 == x1 or y0 == y1 or steps > _MAX_STEPS:
            lost += range(x0, x1)
            gained += range(y0, y1)
        else:
            x, y, cost = _middle(a, b, x0, x1, y0, y1)
            steps += cost * cost
            boxes += (x, x1, y, y1), (x0, x, y0, y)
    return lost, gained


def _middle(
    a: list[Hashable], b: list[Hashable], x0: int, x1: int, y0: int, y1: int
) -> tuple[int, int, int]:
    """A point halfway along a shortest edit script, and the cost of reaching it."""
    # The furthest x reached on each diagonal x - y, from the start and from the end.
    ahead = {x0 - y0: x0}
    behind = {x1 - y1: x1}
    odd = (x0 - y0 - x1 + y1) % 2

    def diagonals(centre: int, cost: int) -> range:
        top = centre + cost
        if top > x1 - y0:
            top = x1 - y0 - (top - x1 + y0) % 2
        return range(top, max(centre - cost, x0 - y1) - 1, -2)

    for cost in range(1, _MAX_COST + 1):
        for k in diagonals(x0 - y0, cost):
            x = max(ahead.get(k - 1, -2) + 1, ahead.get(k + 1, -1))
            while x < x1 and x - k < y1 and a[x] == b[x - k]:
                x += 1
            ahead[k] = x
            if odd and k in behind and behind[k] <= x:
                return x, x - k, cost
        for k in diagonals(x1 - y1, cost):
            x = min(behind.get(k - 1, x1 + 1), behind.get(k + 1, x1 + 2) - 1)
            while x > x0 and x - k > y0 and a[x - 1] == b[x - k - 1]:
                x -= 1
            behind[k] = x
            if not odd and k in ahead and x <= ahead[k]:
                return x, x - k, cost
    # Too costly, so settle for the point that has got furthest from the start.
    points = [(x, x - k) for k, x in ahead.items() if x <= x1 and x - k <= y1]
    x, y = max(points, key=sum)
    return x, y, _MAX_COST


def _slide(lines: Sequence[Hashable], changed: bytearray, other: bytearray) -> None:
    """Moves each run of changes as far down as it goes, or to face a change in the other file."""
    end = other_end = 0
    while (start := changed.find(1, end)) >= 0:
        other_end = _skip(other, other_end, start - end)
        end = changed.find(0, start)
        size = -1
        while size != end - start:  # it grows when it meets another run, and then slides again
            size = end - start
            while start and lines[start - 1] == lines[end - 1]:
                start, end, other_end = _up(changed, start, end, other, other_end)
            facing = end if other[other_end - 1] else None
            while end < len(lines) and lines[start] == lines[end]:
                changed[start] = 0
                changed[end] = 1
                start += 1
                end = changed.find(0, end)
                other_end = other.find(0, other_end + 1)
                if other[other_end - 1]:
                    facing = end
        while facing is not None and end > facing:
            start, end, other_end = _up(changed, start, end, other, other_end)


def _up(
    changed: bytearray, start: int, end: int, other: bytearray, other_end: int
) -> tuple[int, int, int]:
    """Moves a run up by one line. Gives its start and end, and the end of the run that it faces."""
    changed[start - 1] = 1
    changed[end - 1] = 0
    return changed.rfind(0, 0, start) + 1, end - 1, other.rfind(0, 0, other_end)


def _skip(changed: bytearray, at: int, unchanged: int) -> int:
    """The position after so many unchanged lines, and after any changes that follow them."""
    while unchanged:
        stop = at + unchanged
        unchanged = changed.count(1, at, stop)
        at = stop
    return changed.find(0, at)
