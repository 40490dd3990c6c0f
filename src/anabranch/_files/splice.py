"""The merge of a few edits into a version that has many, without finding those.

When branches are merged one at a time, the receiver differs from the base in more and more places,
and to compare the two would cost more with every merge. But all that a small edit needs to know is
that the comparison would leave its surroundings alone, and that can be shown without making it.

Take a *window* of the base around the edit, which the other version has too, and which at each end
has a line that occurs once in either, or else the file's own end. The histogram method pairs that
window with its copy, unless it first anchors on a shared run that is at least as long and is out
of step with it. Such a run cannot overlap the window, since it would hold one of its ends. So it
is before the window in one version and after it in the other, and that is quick to rule out. No
change slides past an end either, since only repeated lines let it slide.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from anabranch._files.lines import Hunk

_MAX_EDITS = 8
_REACH = 8
"""How many lines a window may have on either side of its edit. A longer one has fewer rivals."""


def splice(
    old: list[bytes], ours: list[bytes], theirs: list[bytes], edits: Sequence[Hunk]
) -> list[bytes] | None:
    """Our lines with their edits of `old`. None unless they are certain to merge cleanly."""
    if len(edits) > _MAX_EDITS:
        return None
    merged: list[bytes] = []
    at = 0
    for edit in edits:
        shift = _shift(old, ours, edit)
        if shift is None:
            return None
        merged += ours[at : edit.start + shift]
        merged += theirs[edit.new_start : edit.new_end]
        at = edit.end + shift
    return merged + ours[at:]


def _shift(old: list[bytes], ours: list[bytes], edit: Hunk) -> int | None:
    """How much further down we have the window around an edit, if it has one."""
    above = range(edit.start - 1, max(edit.start - _REACH, 0) - 1, -1)
    below = range(edit.end, min(edit.end + _REACH, len(old)))
    known = next(_landmarks(old, ours, [*above, *below]), None)
    if known is None:
        return None
    shift = ours.index(old[known]) - known

    def is_kept(x: int) -> bool:
        return 0 <= x + shift < len(ours) and old[x] == ours[x + shift]

    if not all(map(is_kept, range(edit.start, edit.end))):
        return None
    first = edit.start - next((n for n, x in enumerate(above) if not is_kept(x)), len(above))
    stop = edit.end + next((n for n, x in enumerate(below) if not is_kept(x)), len(below))
    start: int | None
    end: int | None
    if first == 0 and shift == 0:
        start = 0
    else:
        start = next(_landmarks(old, ours, range(first, edit.start)), None)
    if stop == len(old) and stop + shift == len(ours):
        end = stop
    else:
        end = next((x + 1 for x in _landmarks(old, ours, range(stop - 1, edit.end - 1, -1))), None)
    if start is None or end is None or not start <= known < end:
        return None

    length = min(end - start, 2 * _REACH)
    moved_down = _share_a_run(old[:start], ours[end + shift :], length)
    if moved_down or _share_a_run(old[end:], ours[: start + shift], length):
        return None
    return shift


def _landmarks(old: list[bytes], ours: list[bytes], places: Sequence[int]) -> Iterator[int]:
    """Those of these places in `old` whose line occurs once in each version."""
    return (x for x in places if ours.count(old[x]) == 1 and old.count(old[x]) == 1)


def _share_a_run(a: list[bytes], b: list[bytes], length: int) -> bool:
    if len(b) < len(a):
        a, b = b, a
    return not set(a).isdisjoint(b) and not set(_runs(a, length)).isdisjoint(_runs(b, length))


def _runs(lines: list[bytes], length: int) -> Iterator[tuple[bytes, ...]]:
    return zip(*[islice(lines, skipped, None) for skipped in range(length)], strict=False)
