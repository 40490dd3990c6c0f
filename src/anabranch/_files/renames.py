"""Which of the files that appeared are files that disappeared, under another name.

Nothing records a rename, since a command makes it out of our sight. So it is told from the content,
by git's measure: the bytes in lines that two files share, as a part of the larger file. Identical
files pair first, then close ones that kept their name in another folder, and then the most alike.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from posixpath import basename
from typing import TypeAlias

from anabranch._files.entry import Entry, is_binary
from anabranch._files.tree import Change
from anabranch._objects import Blob

_Files: TypeAlias = Mapping[str, Entry]

_ALIKE = 0.5
_CLOSE = 0.75
_MAX_PAIRS = 1_000_000
"""With more pairs than this left to compare, only the first two kinds of rename are found."""
_PIECE = re.compile(rb"[^\n]{0,63}\n|[^\n]{1,64}")
"""A line, or 64 bytes of a long one."""


def find_renames(gone: _Files, come: _Files, wanted: Collection[str]) -> dict[str, str]:
    """The new path by the old one. Only the `wanted` old paths are worth reading files for."""
    renames = _identical(gone, come)

    def unpaired() -> tuple[_Files, _Files]:
        taken = set(renames.values())
        return _comparable(gone, renames), _comparable(come, taken)

    old, new = unpaired()
    for source, target in _namesakes(old, new):
        if source in wanted:
            renames |= _most_alike({source: old[source]}, {target: new[target]}, _CLOSE)

    old, new = unpaired()
    old = {path: entry for path, entry in old.items() if path in wanted}
    if len(old) * len(new) <= _MAX_PAIRS:
        renames |= _most_alike(old, new, _ALIKE)
    return renames


def renames_among(changes: Sequence[Change], wanted: Collection[str]) -> dict[str, str]:
    """The same, given all that differs between two trees."""
    gone = {path: old for path, old, new in changes if old and not new}
    come = {path: new for path, old, new in changes if new and not old}
    renames = find_renames(gone, come, wanted) if wanted else {}
    return {source: target for source, target in renames.items() if source in wanted}


def _comparable(files: _Files, taken: Collection[str]) -> _Files:
    return {
        path: entry
        for path, entry in files.items()
        if path not in taken and entry.mode != "link" and entry.blob.size
    }


def _identical(gone: _Files, come: _Files) -> dict[str, str]:
    """Pairs equal files, of one name if there is a choice. Empty files say nothing of a rename."""
    sources: dict[tuple[str, bool, str | None], deque[str]] = {}
    for path, entry in sorted(gone.items()):
        if entry.blob.size:
            for name in (basename(path), None):
                key = entry.blob.id, entry.mode == "link", name
                sources.setdefault(key, deque()).append(path)

    renames: dict[str, str] = {}
    for path, entry in sorted(come.items()):
        for name in (basename(path), None):
            waiting = sources.get((entry.blob.id, entry.mode == "link", name))
            while waiting and waiting[0] in renames:
                waiting.popleft()
            if waiting:
                renames[waiting[0]] = path
                break
    return renames


def _namesakes(old: Iterable[str], new: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The pairs of paths that end in a name which no other has."""
    targets = _by_name(new)
    for name, sources in _by_name(old).items():
        if len(sources) == len(targets.get(name, ())) == 1:
            yield sources[0], targets[name][0]


def _by_name(paths: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path in paths:
        found.setdefault(basename(path), []).append(path)
    return found


def _most_alike(old: _Files, new: _Files, least: float) -> dict[str, str]:
    """Pairs files that are at least so alike, the best pair first."""
    ranked = sorted(
        (-likeness, basename(source) != basename(target), target, source)
        for source, target, likeness in _likenesses(old, new)
        if likeness >= least
    )
    renames: dict[str, str] = {}
    taken: set[str] = set()
    for _, _, target, source in ranked:
        if source not in renames and target not in taken:
            renames[source] = target
            taken.add(target)
    return renames


def _likenesses(old: _Files, new: _Files) -> Iterator[tuple[str, str, float]]:
    """How alike each pair is that shares anything. No file is read that its size rules out."""
    sources = _within_reach(_versions(old), _versions(new))
    holders: dict[bytes, list[tuple[int, int]]] = {}  # by piece: a source's index, and its bytes
    for index, (_, blob) in enumerate(sources):
        for piece, size in _pieces(blob).items():
            holders.setdefault(piece, []).append((index, size))

    for target, blob in _within_reach(_versions(new), sources):
        shared: Counter[int] = Counter()
        for piece, size in _pieces(blob).items():
            for index, held in holders.get(piece, ()):
                shared[index] += min(size, held)
        for index, size in shared.items():
            source, original = sources[index]
            yield source, target, size / max(blob.size, original.size)


def _versions(files: _Files) -> list[tuple[str, Blob]]:
    """A file in conflict counts as each of its sides too, since markers make it look unlike."""
    versions = []
    for path, entry in files.items():
        sides = entry.conflict.sides if entry.conflict else ()
        versions.append((path, entry.blob))
        versions += [(path, side.entry.blob) for side in sides if side.entry]
    return versions


def _within_reach(
    files: list[tuple[str, Blob]], others: list[tuple[str, Blob]]
) -> list[tuple[str, Blob]]:
    """The files that are near enough in size to any of the others to be alike."""
    sizes = sorted(blob.size for _, blob in others)
    near = []
    for path, blob in files:
        at = bisect_left(sizes, blob.size * _ALIKE)
        if at < len(sizes) and sizes[at] * _ALIKE <= blob.size:
            near.append((path, blob))
    return near


def _pieces(blob: Blob) -> dict[bytes, int]:
    """How many of a file's bytes each distinct piece makes up."""
    data = blob.read()
    if not is_binary(data):
        data = data.replace(b"\r\n", b"\n")
    return {piece: len(piece) * times for piece, times in Counter(_PIECE.findall(data)).items()}
