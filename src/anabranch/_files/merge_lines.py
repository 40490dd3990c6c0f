"""The merge of any number of versions of one text. Of two, it gives what git gives."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anabranch._files.limits import raw
from anabranch._files.lines import Hunk, diff, split

_MARKER = re.compile(rb"(?m)^(<{7,}|>{7,})(?: |\r?$)")
_NEAR = 3
"""Conflicts this few lines apart are easier to read as one."""


class Merged(NamedTuple):
    data: bytes
    width: int
    """The width of the conflict markers, or 0 if the merge is clean."""


class _Clash(NamedTuple):
    labels: tuple[str, ...]
    texts: tuple[list[bytes], ...]


def merge_lines(base: bytes, versions: Sequence[tuple[str, bytes]]) -> Merged:
    """Combines labelled versions. Changes that overlap or touch, and differ, are a conflict."""
    old = split(base)
    pieces: list[list[bytes] | _Clash] = [[]]

    def add(piece: list[bytes] | _Clash) -> None:
        # `pieces` alternates between plain lines and clashes, and ends with plain lines.
        between = pieces[-1]
        assert isinstance(between, list)
        last = pieces[-2] if len(pieces) > 1 else None
        if isinstance(piece, list):
            between += piece
        elif isinstance(last, _Clash) and last.labels == piece.labels and _slight(between):
            for text, more in zip(last.texts, piece.texts, strict=True):
                text += between + more
            between.clear()
        else:
            pieces.extend((piece, []))

    at = 0
    for start, end, texts in _regions(old, [data for _, data in versions]):
        add(old[at:start])
        at = end
        distinct: dict[tuple[bytes, ...], str] = {}
        for index, text in sorted(texts.items()):
            distinct.setdefault(tuple(text), versions[index][0])
        for piece in _narrow(tuple(distinct.values()), [list(text) for text in distinct]):
            add(piece)
    add(old[at:])

    width = 0
    if len(pieces) > 1:
        # Wider than any that the files hold already, so that ours can be told from them.
        found = {len(marker) for _, data in versions for marker in _MARKER.findall(data)}
        width = max(found, default=6) + 1
    ending = b"\r\n" if versions[0][1].partition(b"\n")[0].endswith(b"\r") else b"\n"
    parts = (b"".join(p) if isinstance(p, list) else _marked(p, width, ending) for p in pieces)
    return Merged(b"".join(parts), width)


def _regions(
    old: list[bytes], versions: list[bytes]
) -> Iterator[tuple[int, int, dict[int, list[bytes]]]]:
    """Each stretch of the base that was changed, and what the versions that did made of it."""
    edits: list[tuple[Hunk, int, list[bytes]]] = []
    for index, data in enumerate(versions):
        new = split(data)
        edits += [(hunk, index, new[hunk.new_start : hunk.new_end]) for hunk in diff(old, new)]
    edits.sort(reverse=True)
    while edits:
        start = end = edits[-1][0].start
        texts: dict[int, list[bytes]] = {}
        reached: dict[int, int] = {}
        while edits and edits[-1][0].start <= end:
            hunk, index, lines = edits.pop()
            texts.setdefault(index, []).extend(old[reached.get(index, start) : hunk.start] + lines)
            reached[index] = hunk.end
            end = max(end, hunk.end)
        yield start, end, {index: text + old[reached[index] : end] for index, text in texts.items()}


def _narrow(labels: tuple[str, ...], texts: list[list[bytes]]) -> Iterator[list[bytes] | _Clash]:
    """Leaves out of a conflict between two sides the lines that they agree on."""
    if len(texts) == 1:
        yield texts[0]
    elif len(texts) > 2:
        yield _Clash(labels, tuple(texts))
    else:
        ours, theirs = texts
        at = 0
        for start, end, new_start, new_end in diff(ours, theirs):
            yield ours[at:start]
            yield _Clash(labels, (ours[start:end], theirs[new_start:new_end]))
            at = end
        yield ours[at:]


def _slight(lines: list[bytes]) -> bool:
    return len(lines) <= _NEAR or not any(re.search(rb"[A-Za-z0-9]", line) for line in lines)


def _marked(clash: _Clash, width: int, ending: bytes) -> bytes:
    labels = [b" " + raw(label) for label in clash.labels]
    heads = [b"<" * width + labels[0], *(b"=" * width + label for label in labels[1:-1])]
    out = []
    for head, text in zip([*heads, b"=" * width], clash.texts, strict=True):
        out += [head, ending, *text]
        if text and not text[-1].endswith(b"\n"):
            out.append(ending)
    return b"".join((*out, b">" * width, labels[-1], ending))
