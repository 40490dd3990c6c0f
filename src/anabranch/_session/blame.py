"""Who wrote each line of a file.

Nothing records that as files are written, since a command changes them out of our sight. So each
line is followed back through the graph, by diffs, until a node has it and none of its parents do.

Nodes are taken newest first. So all the lines that reach a node, by whatever path, have arrived
before it is looked at, and each version of the file is compared once.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from anabranch._files import text
from anabranch._files.entry import Entry
from anabranch._files.limits import clean_path
from anabranch._files.lines import Hunk, diff
from anabranch._files.renames import find_renames
from anabranch._session.graph import Node
from anabranch._session.message import ToolCall
from anabranch.errors import NotFound

_Wanted: TypeAlias = list[tuple[int, int]]
"""Lines still to explain: the index in the version at hand, and the index in the final file."""

_FEW = 32
"""So many lines are looked for in a file more quickly than two versions are compared."""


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


class _Version(NamedTuple):
    """A file as one node has it."""

    node: Node
    path: str
    entry: Entry


def blame(tip: Node, path: str) -> list[Line]:
    path = clean_path(path)
    entry = tip.tree.get(path)
    if entry is None:
        raise NotFound(f"The Session has no file {path!r}. list(session.files) names them all.")
    search = _LineSearch()
    final = search.read(entry)
    search.send(tip, path, [(index, index) for index in range(len(final))])

    lines: dict[int, Line] = {}
    for node, written in search.writers():
        author, tool, arguments = _maker(node)
        for _, at in written:
            shown = text.shown(final[at]).removesuffix("\r")
            lines[at] = Line(shown, author, tool, node.branch, node.id, arguments)
    return [lines[at] for at in range(len(final))]


class _LineSearch:
    """The lines that are on their way back, by the node and path where they have got to."""

    def __init__(self) -> None:
        self.read = lru_cache(maxsize=8)(_lines)
        self._waiting: dict[tuple[str, str], _Wanted] = {}
        self._queue: list[tuple[int, str, str, Node]] = []

    def send(self, node: Node, path: str, wanted: _Wanted) -> None:
        """Notes that these lines are to be explained from this node on."""
        if not wanted:
            return
        if (node.id, path) not in self._waiting:
            heapq.heappush(self._queue, (-node.generation, node.id, path, node))
        self._waiting.setdefault((node.id, path), []).extend(wanted)

    def writers(self) -> Iterator[tuple[Node, _Wanted]]:
        """Each node that wrote any of the lines, with those that it wrote."""
        while self._queue:
            _, id, path, node = heapq.heappop(self._queue)
            wanted = self._waiting.pop((id, path))
            entry = node.tree.get(path)
            assert entry is not None
            version = _Version(node, path, entry)
            earlier = self._skip_unchanged(version)
            if earlier is not node:
                self.send(earlier, path, wanted)
            elif written := self._pass_to_parents(version, wanted):
                yield node, written

    def _skip_unchanged(self, version: _Version) -> Node:
        """Goes back while the file stays the same, as far as a merge or other waiting lines."""
        node, path, entry = version
        while len(node.parents) == 1 and _same(node, node.parents[0], path, entry):
            node = node.parents[0]
            if (node.id, path) in self._waiting:
                break
        return node

    def _pass_to_parents(self, version: _Version, wanted: _Wanted) -> _Wanted:
        """Sends on the lines that a parent had, and gives the rest."""
        sources = _sources(version)
        new = self.read(version.entry)
        if not sources:
            return wanted
        first = self.read(sources[0].entry)
        hunks = diff(first, new)
        kept, wanted = _sift(sorted(wanted), hunks)
        self.send(sources[0].node, sources[0].path, kept)

        is_merge = version.node.step.op == "merge"
        if is_merge and len(sources) == 2:
            other = self.read(sources[1].entry)
            if (found := _only_places(wanted, new, other, first)) is not None:
                self.send(sources[1].node, sources[1].path, found)
                return []
        matches = _matches(first, hunks, (self.read(each.entry) for each in sources[1:]), new)
        for source in sources[1:]:
            if not wanted:
                break
            if origins := next(matches):
                kept = [(origins[i], at) for i, at in wanted if i in origins]
                self.send(source.node, source.path, kept)
                wanted = [(i, at) for i, at in wanted if i not in origins]
        if not is_merge:
            return wanted

        # A merge writes nothing but markers. Any other line is a parent's, though it moved.
        for source in sources:
            if not wanted:
                break
            places = {line: i for i, line in enumerate(self.read(source.entry))}
            moved = [(places[new[i]], at) for i, at in wanted if new[i] in places]
            self.send(source.node, source.path, moved)
            wanted = [(i, at) for i, at in wanted if new[i] not in places]
        return wanted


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


def _sources(version: _Version) -> list[_Version]:
    """The parents' versions of a file, the likeliest source first. A rename is followed."""
    node, path, entry = version
    parents = sorted(node.parents, key=lambda parent: parent.tree != node.tree)
    in_place = [parent.tree.get(path) for parent in parents]
    for parent, old in zip(parents, in_place, strict=True):
        if old and old.blob.id == entry.blob.id:
            return [_Version(parent, path, old)]

    by_blob: dict[str, _Version] = {}
    for parent, old in zip(parents, in_place, strict=True):
        if source := _Version(parent, path, old) if old else _before_rename(version, parent):
            by_blob.setdefault(source.entry.blob.id, source)
    if entry.blob.id in by_blob:
        return [by_blob[entry.blob.id]]
    return list(by_blob.values())


def _before_rename(version: _Version, parent: Node) -> _Version | None:
    """The file as a parent has it under another name."""
    changes = version.node.tree.changes(parent.tree)
    gone = {path: old for path, old, new in changes if old and not new}
    for path in find_renames(gone, {version.path: version.entry}, wanted=gone):
        return _Version(parent, path, gone[path])
    return None


def _sift(wanted: _Wanted, hunks: list[Hunk]) -> tuple[_Wanted, _Wanted]:
    """Of lines in order: those that were kept, each by its old index, and those that are new."""
    kept: _Wanted = []
    rest: _Wanted = []
    done = shift = 0
    for hunk in hunks:
        low = bisect_left(wanted, (hunk.new_start,), done)
        kept += _shifted(wanted[done:low], shift)
        done = bisect_left(wanted, (hunk.new_end,), low)
        rest += wanted[low:done]
        shift = hunk.end - hunk.new_end
    return kept + _shifted(wanted[done:], shift), rest


def _shifted(wanted: _Wanted, shift: int) -> _Wanted:
    return [(i + shift, at) for i, at in wanted] if shift else wanted


def _only_places(
    wanted: _Wanted, new: list[str], other: list[str], first: list[str]
) -> _Wanted | None:
    """Where a merge's second parent has a few lines, if each can have come from nowhere else.

    That spares comparing the parents, which differ more with each branch that is merged.
    """
    if len(wanted) > _FEW:
        return None
    if any(other.count(new[i]) != 1 or new[i] in first for i, _ in wanted):
        return None
    return [(other.index(new[i]), at) for i, at in wanted]


def _matches(
    first: list[str], hunks: list[Hunk], versions: Iterator[list[str]], new: list[str]
) -> Iterator[dict[int, int]]:
    """`_origins` for each later parent's version, which offers only what the first lacks.

    So each of a thousand branches is compared with its own part of the merge, not with all of it.
    """
    kept = _origins(hunks, len(first), len(new))
    in_first = list(kept.values())
    in_new = [-1, *kept, len(new)]
    for old in versions:
        origins: dict[int, int] = {}
        for start, end, old_start, old_end in diff(first, old):
            # The stretch of `new` between the kept lines on either side of this change.
            low = in_new[bisect_left(in_first, start)] + 1
            high = in_new[bisect_left(in_first, end) + 1]
            changes = diff(old[old_start:old_end], new[low:high])
            for at, was in _origins(changes, old_end - old_start, max(high - low, 0)).items():
                origins[low + at] = old_start + was
        yield origins


def _origins(hunks: list[Hunk], old_length: int, new_length: int) -> dict[int, int]:
    """The old index of each line that was kept, by its new one."""
    origins: dict[int, int] = {}
    at = new_at = 0
    past_the_end = Hunk(old_length, old_length, new_length, new_length)
    for hunk in [*hunks, past_the_end]:
        origins.update(zip(range(new_at, hunk.new_start), range(at, hunk.start), strict=True))
        at = hunk.end
        new_at = hunk.new_end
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
    calls = detail.calls if detail.index is None else _latest_calls(node)[detail.index :]
    arguments = calls[0].arguments if calls else None
    arguments = node.meta.get("args", arguments)  # as a person changed them
    return chunk.author, detail.tool or None, arguments


def _latest_calls(node: Node) -> tuple[ToolCall, ...]:
    """The calls of the turn that a tool's result answers."""
    while node.parents and not any(chunk.kind == "tool_call" for chunk in node.step.chunks):
        node = node.parents[0]
    return tuple(call for chunk in node.step.chunks for call in chunk.detail.calls)
