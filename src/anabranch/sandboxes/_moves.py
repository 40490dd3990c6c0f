"""Finds the files that a command moved to where nothing is tracked.

`mv tools/gen.py build/` looks like a deletion if `build/` is ignored, and the only copy would go
with the scratch. As after `git mv`, the very same file stays tracked. A file that only resembles
the deleted one may be a build's copy of it, so that is reported and left alone.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from posixpath import basename, dirname
from stat import S_ISDIR, S_ISLNK, S_ISREG

from anabranch._files import limits, walk
from anabranch._files.tree import Tree
from anabranch.sandboxes._protocol import Box, Stat

_MAX_LOOKED_AT = 20_000
"""Every deletion pays for the search, and an install may have left far more files."""


def find_moved(
    box: Box, tree: Tree, deleted: Mapping[str, Stat], scratch: Sequence[str]
) -> tuple[set[str], list[str]]:
    """The untracked paths to track from now on, and notes about those that are not kept."""
    by_identity = {state[:3]: path for path, state in deleted.items()}
    by_name = {basename(path): path for path in deleted}
    moved = set()
    alike = {}
    for path, state in islice(_entries(box, scratch), _MAX_LOOKED_AT):
        if not (S_ISREG(state[0]) or S_ISLNK(state[0])):
            continue
        source = by_identity.get(state[:3])
        entry = tree.get(source) if source else None
        # A number of a deleted file is soon given to a new one, so the content must agree too.
        says_something = state[1] > 0 or basename(path) in by_name
        if source and entry and says_something and [*box.get([path])] == [entry.blob.read()]:
            if may_be_tracked(path):
                moved.add(path)
                by_name.pop(basename(source), None)
            else:
                alike[source] = path
        elif basename(path) in by_name:
            alike.setdefault(by_name[basename(path)], path)
    notes = [
        f"{source!r} is deleted, and {path!r} is ignored, so it will not be kept or exported."
        for source, path in alike.items()
        if basename(source) in by_name
    ]
    return moved, notes


def may_be_tracked(path: str) -> bool:
    """False for what no rule of the user's brings in, such as a `.env` or `node_modules`."""
    *folders, name = path.split("/")
    in_a_closed_folder = any(walk.ignored((), folder, folder, "/") for folder in folders)
    is_too_deep = len(folders) >= limits.MAX_DEPTH
    return not (in_a_closed_folder or is_too_deep or walk.ignored((), name, name, ""))


def _entries(box: Box, scratch: Sequence[str]) -> Iterator[tuple[str, Stat]]:
    """All that is in the scratch, the shallowest first."""
    listings = {folder: box.list(folder) for folder in set(map(dirname, scratch))}
    queue = deque((path, listings[dirname(path)][basename(path)]) for path in scratch)
    while queue:
        path, state = queue.popleft()
        yield path, state
        if S_ISDIR(state[0]) and path.count("/") < limits.MAX_DEPTH and len(path) < 1000:
            queue += ((f"{path}/{name}", inner) for name, inner in box.list(path).items())
