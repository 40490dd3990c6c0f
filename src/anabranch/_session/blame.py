"""Who wrote each line of a file: found by following the line back until a step made it."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from anabranch._files import text
from anabranch._files.entry import Entry
from anabranch._files.limits import clean_path
from anabranch._files.lines import diff
from anabranch._session.graph import Node
from anabranch.errors import NotFound

_Wanted: TypeAlias = list[tuple[int, int]]
"""Lines still to explain: the index in the version at hand, and the index in the final file."""


@dataclass(frozen=True, slots=True)
class Line:
    """One line of a file, and where it came from."""

    text: str
    """Without its line ending. A binary file has one line, which gives its size."""
    author: str
    """The agent or workflow; `user` for imported and written files; else `merge` or `detach`."""
    tool: str | None
    branch: str
    node: str
    """The id of the Session that first had the line."""
    arguments: str | None = None
    """The tool call's arguments as JSON, such as a shell's command."""


def blame(session: Node, path: str) -> list[Line]:
    path = clean_path(path)
    entry = session.tree.get(path)
    if entry is None:
        raise NotFound(f"The Session has no file {path!r}. list(session.files) names them all.")
    read = lru_cache(maxsize=8)(_lines)
    final = read(entry)
    lines: dict[int, Line] = {}
    waiting: dict[tuple[str, str], _Wanted] = {}
    queue: list[tuple[int, str, str, Node]] = []

    def send(node: Node, path: str, wanted: _Wanted) -> None:
        if wanted and (node.id, path) not in waiting:
            heapq.heappush(queue, (-node.generation, node.id, path, node))
        if wanted:
            waiting.setdefault((node.id, path), []).extend(wanted)

    send(session, path, [(index, index) for index in range(len(final))])
    while queue:
        _, id, path, node = heapq.heappop(queue)
        wanted = waiting.pop((id, path))
        entry = node.tree.get(path)
        assert entry is not None
        while len(node.parents) == 1 and _same(node, node.parents[0], path, entry):
            node = node.parents[0]
            if (node.id, path) in waiting:
                break
        if node.id != id:
            send(node, path, wanted)
            continue

        sources = list(_sources(node, path, entry))
        matches = _matches((read(old) for _, _, old in sources), read(entry))
        for (parent, old_path, _), origins in zip(sources, matches, strict=True):
            if origins:
                send(parent, old_path, [(origins[i], at) for i, at in wanted if i in origins])
                wanted = [(i, at) for i, at in wanted if i not in origins]
        # A merge writes nothing but markers. Any other line is a parent's, though it moved.
        for parent, old_path, old in sources if node.step.op == "merge" else ():
            if wanted:
                new, places = read(entry), {line: i for i, line in enumerate(read(old))}
                moved = [(places[new[i]], at) for i, at in wanted if new[i] in places]
                send(parent, old_path, moved)
                wanted = [(i, at) for i, at in wanted if new[i] not in places]
        if wanted:
            author, tool, arguments = _maker(node)
            for _, at in wanted:
                shown = text.shown(final[at]).removesuffix("\r")
                lines[at] = Line(shown, author, tool, node.branch, node.id, arguments)
    return [lines[at] for at in range(len(final))]


def _lines(entry: Entry) -> list[str]:
    decoded = text.decode(entry.blob.read())
    if decoded is None:
        return [f"(binary, {entry.blob.size:,} bytes, {entry.blob.id})"]
    return text.lines_of(decoded.content)


def _same(node: Node, parent: Node, path: str, entry: Entry) -> bool:
    if parent.tree is node.tree:
        return True
    old = parent.tree.get(path)
    return old is not None and old.blob.id == entry.blob.id


def _sources(node: Node, path: str, entry: Entry) -> Iterator[tuple[Node, str, Entry]]:
    """The parents' versions of a file, the likeliest source first. A move is followed."""
    versions: dict[str, tuple[Node, str, Entry]] = {}
    for parent in sorted(node.parents, key=lambda parent: parent.tree != node.tree):
        if old := parent.tree.get(path):
            versions.setdefault(old.blob.id, (parent, path, old))
    for parent in () if versions else node.parents:
        for old_path, old, new in node.tree.changes(parent.tree):
            if old and not new and old.blob.id == entry.blob.id:
                versions.setdefault(old.blob.id, (parent, old_path, old))
    if entry.blob.id in versions:
        yield versions[entry.blob.id]
    else:
        yield from versions.values()


def _matches(versions: Iterator[list[str]], new: list[str]) -> Iterator[dict[int, int]]:
    """`_origins` for each parent's version. Later ones offer only what the first lacks.

    So each of a thousand branches is compared with its own part of the merge, not with all of it.
    """
    if (first := next(versions, None)) is None:
        return
    yield (kept := _origins(first, new))
    in_first, in_new = list(kept.values()), [-1, *kept, len(new)]
    for old in versions:
        origins: dict[int, int] = {}
        for start, end, old_start, old_end in diff(first, old):
            low = in_new[bisect_left(in_first, start)] + 1
            high = in_new[bisect_left(in_first, end) + 1]
            for at, was in _origins(old[old_start:old_end], new[low:high]).items():
                origins[low + at] = old_start + was
        yield origins


def _origins(old: list[str], new: list[str]) -> dict[int, int]:
    """The old index of each line that was kept, by its new one."""
    origins: dict[int, int] = {}
    at = new_at = 0
    for start, end, new_start, new_end in [*diff(old, new), (len(old), 0, len(new), 0)]:
        origins.update(zip(range(new_at, new_start), range(at, start), strict=True))
        at, new_at = end, new_end
    return origins


def _maker(node: Node) -> tuple[str, str | None, str | None]:
    """The author, tool and arguments of the step that made a node."""
    step = node.step
    if step.op in ("merge", "detach"):
        return step.op, None, None
    if not node.parents or not step.chunks:
        return "user", None, None
    chunk = step.chunks[-1]
    detail = chunk.detail
    calls = detail.calls
    if detail.index is not None:
        turn = node
        while turn.parents and not any(c.kind == "tool_call" for c in turn.step.chunks):
            turn = turn.parents[0]
        calls = tuple(call for c in turn.step.chunks for call in c.detail.calls)[detail.index :]
    return chunk.author, detail.tool or None, calls[0].arguments if calls else None
