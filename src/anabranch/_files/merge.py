"""The merge of trees. It never fails: what it cannot combine becomes a conflict in the result.

A workflow has nobody to stop and ask. So a conflict is a value that keeps every side, and a tree
that has one can be worked on, stored and merged again. Merging again must neither nest markers nor
make a conflict vanish, which is what most of the cases here are for.

The result is part of a merge's id, so a change to these rules needs a field in `_editions`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from anabranch import _editions
from anabranch._files import limits
from anabranch._files.entry import Conflict, Entry, Kind, Mode, Side, is_binary
from anabranch._files.merge_lines import merge_lines
from anabranch._files.moves import Branch, find_moves, stays_in_place, strays
from anabranch._files.tree import Tree
from anabranch._objects import Blob


def merge_trees(base: Tree, ours: Tree, theirs: Tree, labels: tuple[str, str]) -> Tree:
    return merge_many(base, [(labels[0], ours), (labels[1], theirs)])


def merge_many(base: Tree, branches: Sequence[tuple[str, Tree]]) -> Tree:
    """Combines what each labelled tree changed since `base`."""
    changed: dict[Tree, str] = {}
    for label, tree in branches:
        if tree != base:
            changed.setdefault(tree, _clean_label(label))
    if len(changed) < 2:
        return next(iter(changed), base)

    (ours, label), *rest = changed.items()
    work = [Branch(name, tree, base) for tree, name in rest]
    if len(work) == 1 and stays_in_place(work[0], base, ours):
        return _laid_over(base, ours, label, work[0])

    work.insert(0, Branch(label, ours, base))
    if _editions.in_force.get().merges_follow_renames:
        find_moves(work)
        moved = _follow_folders(work)
        _follow_renames(base, work)
    else:
        moved = []

    sides: dict[str, list[Side]] = {}
    for branch in work:
        for path, new in branch.changes.items():
            sides.setdefault(path, []).append(Side(branch.label, new))
    entries = {path: merge_entry(base.get(path), found) for path, found in sides.items()}
    for path, label in moved:
        # Only a guess says that the file belongs here, so someone has to confirm it, as in git.
        if (file := entries.get(path)) and not file.conflict:
            entries[path] = Entry(file.blob, file.mode, Conflict("moved", (Side(label, file),)))
    _move_aside(base, entries, sides)
    return base.replace(entries)


def _laid_over(base: Tree, ours: Tree, label: str, theirs: Branch) -> Tree:
    """Our tree with their changes. It costs what they changed, however much we have."""
    entries = dict(theirs.changes)
    for path, new in theirs.changes.items():
        old = base.get(path)
        own = ours.get(path)
        if own != old:
            entries[path] = merge_entry(old, [Side(label, own), Side(theirs.label, new)])
    return ours.replace(entries)


def _follow_folders(branches: list[Branch]) -> list[tuple[str, str]]:
    """Moves new files to where their folder went. Gives each one's path and its branch's label."""
    moved = []
    sources = {branch: {new: old for old, new in branch.renames.items()} for branch in branches}
    for branch, path, target in list(strays(branches)):
        branch.changes[target] = branch.changes.pop(path)
        if source := sources[branch].get(path):
            branch.renames[source] = target
        moved.append((target, branch.label))
    return moved


def _follow_renames(base: Tree, branches: list[Branch]) -> None:
    """Merges all changes to each renamed file, and makes that the renaming branches' version."""
    changers: dict[str, list[Branch]] = {old: [] for branch in branches for old in branch.renames}
    for branch in branches:
        for path in branch.changes.keys() & changers.keys():
            changers[path].append(branch)

    for source, involved in changers.items():
        sides = [
            Side(each.label, each.changes[each.renames.get(source, source)]) for each in involved
        ]
        file = _merge_renamed(base.get(source), sides)
        names = [(each.label, each.renames[source]) for each in involved if source in each.renames]
        for branch in involved:
            branch.changes[source] = None
            if target := branch.renames.get(source):
                rivals = [label for label, name in names if name != target]
                branch.changes[target] = _disputed(file, branch.label, rivals) if rivals else file


def _merge_renamed(old: Entry | None, sides: list[Side]) -> Entry:
    """A branch that only renamed a file yields to edits, but not to its removal or replacement."""
    assert old is not None
    edited = [side for side in sides if side.entry != old]
    was_link = old.mode == "link"
    survives = any(entry and (entry.mode == "link") == was_link for _, entry in edited)
    file = merge_entry(old, edited if survives else sides)
    assert file is not None
    return file


def _disputed(file: Entry, label: str, rivals: list[str]) -> Entry:
    """A file under the name that one branch gave it, when its rivals gave it others."""
    own = file.conflict.sides if file.conflict else (Side(label, file),)
    width = file.conflict.width if file.conflict else 0
    sides = (*own, *(Side(rival, None) for rival in rivals))
    return Entry(file.blob, file.mode, Conflict("rename", sides, width))


def _clean_label(label: str) -> str:
    """A label goes on a marker's line and into a stored tree."""
    return "".join(character if character.isprintable() else " " for character in label[:100])


def merge_entry(base: Entry | None, changes: Sequence[Side]) -> Entry | None:
    """Combines the changes to one path."""
    distinct: dict[Entry | None, Side] = {}
    for change in changes:
        for side in _unmerged(base, change) if len(changes) > 1 else [change]:
            distinct.setdefault(side.entry, side)
    if len(distinct) == 1:
        return next(iter(distinct))

    sides = tuple(dict.fromkeys(_flatten(list(distinct.values()))))
    files = [(label, entry) for label, entry in distinct.values() if entry]
    if base and base.conflict and base.conflict.kind == "binary":
        base = None  # Its blob is just one side, and to keep that side is a change too.
    merged, kind, width = _merge_files(base, files)
    if None in distinct:
        kind = "delete"
    for _, entry in files:
        # Merging again does not settle a side's own conflict, though the lines may combine.
        if old := entry.conflict:
            marked = old.marked(merged.blob.read())
            if marked or old.kind != "text":
                kind = kind or old.kind
            if marked:
                width = min(width or old.width, old.width)
    return Entry(merged.blob, merged.mode, Conflict(kind, sides, width)) if kind else merged


def _unmerged(base: Entry | None, change: Side) -> Sequence[Side]:
    """An untouched conflict from the same base is merged afresh, so that markers do not nest."""
    conflict = change.entry.conflict if change.entry else None
    if conflict and merge_entry(base, conflict.sides) == change.entry:
        return conflict.sides
    return [change]


def _merge_files(
    base: Entry | None, files: list[tuple[str, Entry]]
) -> tuple[Entry, Kind | None, int]:
    """The file that tools will see, the kind of conflict if any, and its markers' width."""
    first = files[0][1]
    modes = {entry.mode for _, entry in files}
    if len(files) == 1:
        return first.plain, None, 0
    if "link" in modes:
        return first.plain, "binary", 0
    mode: Mode = "exec" if "exec" in modes else "file"
    if base and len(modes) > 1 and base.mode == "exec":
        mode = "file"

    versions: dict[str, tuple[str, Blob]] = {}
    for label, entry in files:
        if not base or entry.blob.id != base.blob.id:
            versions.setdefault(entry.blob.id, (label, entry.blob))
    if len(versions) < 2:
        blob = next((blob for _, blob in versions.values()), first.blob)
        return Entry(blob, mode), None, 0

    old = base.blob.read() if base and base.mode != "link" else b""
    texts = [(label, blob.read()) for label, blob in versions.values()]
    if is_binary(old) or any(is_binary(data) for _, data in texts):
        return first.plain, "binary", 0
    data, width = merge_lines(old, texts)
    kind: Kind | None = "text" if width else None
    return Entry(Blob(data), mode), kind, width


def _flatten(sides: list[Side]) -> Iterator[Side]:
    """A side that is itself in conflict brings its own sides along."""
    for label, entry in sides:
        if entry and entry.conflict:
            yield from entry.conflict.sides
            if any(side.entry == entry.plain for side in entry.conflict.sides):
                continue
        yield Side(label, entry and entry.plain)


def _move_aside(base: Tree, entries: dict[str, Entry | None], sides: dict[str, list[Side]]) -> None:
    """Where a file and a folder want one name, the folder keeps it, as in git."""
    folders: dict[str, str] = {}  # each with the label of a side that wrote a file in it
    for path, entry in entries.items():
        if entry is None:
            continue
        folder = path.rpartition("/")[0]
        while folder and folder not in folders:
            folders[folder] = _writer(sides[path])
            folder = folder.rpartition("/")[0]

    for path, rival in folders.items():
        file = entries.get(path)
        if file is None:
            continue
        label = _writer(sides[path])
        aside = stem = _aside_name(path, label)
        number = 1
        while aside in entries or aside in folders or base.get(aside) or base.folder(aside):
            number += 1
            aside = f"{stem}-{number}"
        own = (side for side in _flatten([Side(label, file)]) if side.entry)
        width = file.conflict.width if file.conflict else 0
        conflict = Conflict("folder", (*own, Side(rival, None)), width)
        entries[path] = None
        entries[aside] = Entry(file.blob, file.mode, conflict)


def _writer(sides: list[Side]) -> str:
    """The label of the first side that has a file."""
    return next(side.label for side in sides if side.entry)


def _aside_name(path: str, label: str) -> str:
    """`PATH~LABEL`, with room left in the name for a number."""
    suffix = re.sub(r"[^A-Za-z0-9_.-]+", "-", label)[:40]
    parent, slash, name = path.rpartition("/")
    while len(limits.raw(name)) > limits.MAX_NAME_BYTES - 50:
        name = name[:-1]
    return f"{parent}{slash}{name}~{suffix}"
