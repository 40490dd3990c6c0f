"""Where the branches of a merge took files and folders, as far as the merge must know.

A rename matters only if another branch changed the same file, or added one to a folder that the
rename emptied. Most merges have neither, and then no file is read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from posixpath import basename, dirname, join

from anabranch._files.entry import Entry
from anabranch._files.renames import find_renames
from anabranch._files.tree import Tree


class Branch:
    """What one branch changed since the base."""

    def __init__(self, label: str, tree: Tree, base: Tree) -> None:
        self.label = label
        self.tree = tree
        self.changes: dict[str, Entry | None] = {}
        self.gone: dict[str, Entry] = {}
        self.come: dict[str, Entry] = {}
        for path, old, new in tree.changes(base):
            self.changes[path] = new
            if old and not new:
                self.gone[path] = old
            elif new and not old:
                self.come[path] = new
        self.renames: dict[str, str] = {}
        """A file's new path by its old one."""
        self.folders: dict[str, str] = {}
        """Likewise for each folder that it renamed and another branch added to."""


def stays_in_place(branch: Branch, base: Tree, other: Tree) -> bool:
    """Whether a merge with one other tree is sure to move no file, whatever else that changed.

    A file moves after a rename, or out of a folder's way. This looks only at the branch's paths.
    """
    for path, new in branch.changes.items():
        if new and not other.get(path) and path not in branch.come:
            return False
    for path, old in branch.gone.items():
        emptied = (folder for folder in _folders_of(path) if not branch.tree.folder(folder))
        if other.get(path) != old or any(other.folder(f) != base.folder(f) for f in emptied):
            return False
    for path in branch.come:
        is_in_the_way = other.folder(path) or any(map(other.get, _folders_of(path)))
        if is_in_the_way or (base.folder(dirname(path)) and not other.folder(dirname(path))):
            return False
    return True


def find_moves(branches: Sequence[Branch]) -> None:
    """Fills in each branch's `renames` and `folders`."""
    movers = [branch for branch in branches if branch.gone and branch.come]
    if not movers:
        return
    changers = Counter(path for branch in branches for path in branch.changes)
    grown = {dirname(path) for branch in branches for path in branch.come}
    for branch in movers:
        left = {folder for path in branch.gone for folder in _folders_of(path)}
        emptied = {folder for folder in left & grown if not branch.tree.folder(folder)}
        wanted = {
            path
            for path in branch.gone
            if changers[path] > 1 or not emptied.isdisjoint(_folders_of(path))
        }
        if wanted:
            branch.renames = find_renames(branch.gone, branch.come, wanted)
            branch.folders = _folder_renames(branch.renames, emptied)


def _folder_renames(renames: Mapping[str, str], emptied: set[str]) -> dict[str, str]:
    """A folder went where more of its files went than anywhere else."""
    votes: dict[str, Counter[str]] = {}
    for source, target in renames.items():
        old = dirname(source)
        new = dirname(target)
        if emptied.isdisjoint(_folders_of(source)):
            continue
        votes.setdefault(old, Counter())[new] += 1
        # From a/sub to b/sub is also a vote for a having become b.
        while new and dirname(old) and basename(old) == basename(new):
            old = dirname(old)
            new = dirname(new)
            if old in emptied:
                votes.setdefault(old, Counter())[new] += 1

    folders = {}
    for old, tally in votes.items():
        (new, most), *rest = tally.most_common(2)
        if not rest or rest[0][1] < most:
            folders[old] = new
    return folders


def strays(branches: Sequence[Branch]) -> Iterator[tuple[Branch, str, str]]:
    """Each file added to a folder that another branch renamed, and its path in the new folder."""
    homes: dict[str, set[str]] = {}
    for branch in branches:
        for old, new in branch.folders.items():
            homes.setdefault(old, set()).add(new)
    if not homes:
        return
    for branch in branches:
        targets: dict[str, list[str]] = {}
        for path in sorted(branch.come):
            old = next((folder for folder in _folders_of(path) if folder in homes), "")
            if len(homes.get(old, ())) == 1:
                (new,) = homes[old]
                if new not in branch.folders:
                    targets.setdefault(join(new, path[len(old) + 1 :]), []).append(path)
        for target, paths in targets.items():
            if len(paths) == 1 and _has_room(branch, target):
                yield branch, paths[0], target


def _has_room(branch: Branch, path: str) -> bool:
    """Whether a file can go to this path without displacing anything that the branch has."""
    if path in branch.changes or branch.tree.folder(path):
        return False
    return not any(map(branch.tree.get, (path, *_folders_of(path))))


def _folders_of(path: str) -> Iterator[str]:
    """The folders that hold a path, innermost first, without the root."""
    while path := dirname(path):
        yield path
