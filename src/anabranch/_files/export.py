"""Writing a tree's changes to the user's folder.

The folder is not ours: the user may have edited it since the import, and it may hold an earlier
export of the same work. So each path is merged three ways, and the versions that the work went
through tell our earlier writing from the user's.

An export must not stop half done. So every path is checked before any is touched, and all contents
are written beside their places before any is moved there. No link in the folder is followed.
"""

from __future__ import annotations

import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from anabranch._files.entry import Entry, Side
from anabranch._files.folder import folder_path, read_entry
from anabranch._files.merge import merge_entry
from anabranch._files.tree import EMPTY, Tree
from anabranch._files.walk import walk
from anabranch.errors import ConflictError, UsageError

History = Callable[[], Iterable[tuple[str, Entry | None]]]
"""Gives the versions that files had on the way from the base to the tree, newest first."""


class _WouldDestroy(Exception):
    """The folder holds something that the export would have to destroy."""


def export(tree: Tree, base: Tree, history: History, folder: str | os.PathLike[str]) -> list[str]:
    """Gives the paths that it wrote or deleted."""
    root = folder_path(folder)
    if tree.conflicts:
        raise ConflictError(
            f"Nothing was exported: a merge left conflicts in {_listed(map(repr, tree.conflicts))}."
            " Resolve them first, by writing those files or with the resolve_conflict tool."
        )
    if os.path.exists(root) and not os.path.isdir(root):
        raise UsageError(f"Cannot export to {os.fspath(folder)!r}: it is not a folder.")
    try:
        if not os.path.exists(root) or next(walk(root), None) is None:
            base = EMPTY
        plan = _plan(tree, base, history, root)
        _carry_out(plan, root)
    except OSError as error:
        raise UsageError(
            f"Cannot export to {error.filename or root!r}: {error.strerror}. "
            "Put that right and export again."
        ) from None
    return sorted(plan)


def _plan(tree: Tree, base: Tree, history: History, root: str) -> dict[str, Entry | None]:
    """What to write at each path, or None to delete it. Raises if anything would be lost."""
    changed = {path for path, _, _ in tree.changes(base)}
    earlier: dict[str, dict[Entry | None, None]] = {}
    for path, entry in history():
        earlier.setdefault(path, {})[entry] = None

    plan: dict[str, Entry | None] = {}
    clashes: dict[str, str] = {}
    for path in changed | earlier.keys():
        found = _on_disk(root, path)
        try:
            wanted = _reconcile(base.get(path), earlier.get(path, {}), tree.get(path), found)
        except _WouldDestroy as clash:
            clashes[path] = str(clash)
        else:
            if wanted != found:
                plan[path] = wanted
    for path, entry in plan.items():
        if entry and (obstacle := next(_obstacles(root, path, plan), None)):
            clashes[path] = f"{obstacle!r} is in the way"
    if clashes:
        listed = _listed(f"{path!r} ({why})" for path, why in sorted(clashes.items()))
        raise ConflictError(
            f"Nothing was exported, because {root!r} has changes that would be lost: {listed}. "
            "Undo them, export to a new folder, or apply the diff by hand."
        )
    return plan


def _reconcile(
    old: Entry | None, earlier: Iterable[Entry | None], new: Entry | None, found: Entry | None
) -> Entry | None:
    """What a path should hold, given that it was `old`, is `new` here and `found` there."""
    if found in (old, new):
        return new
    # The folder may hold an earlier export of this work, perhaps with the user's edits on top.
    # Absence is no sign of one: a file that the user deleted stays deleted unless we changed it.
    if found and found in earlier:
        return new
    if found is None and new != old and None in earlier:
        return new
    start = _exported_before(old, earlier, found) or old
    merged = _combine(start, new, found)
    if merged and merged.conflict:
        if new == old:
            return found
        if found is None:
            raise _WouldDestroy("deleted there meanwhile")
        how = "created" if start is None else "edited"
        raise _WouldDestroy(f"{how} there meanwhile")
    return merged


def _exported_before(
    old: Entry | None, earlier: Iterable[Entry | None], found: Entry | None
) -> Entry | None:
    """The latest of our versions whose changes the folder's file has already."""
    if found is None:
        return None
    for version in earlier:
        if version and _combine(old, version, found) == found:
            return version
    return None


def _combine(old: Entry | None, ours: Entry | None, theirs: Entry | None) -> Entry | None:
    sides = [Side("", entry) for entry in (ours, theirs) if entry != old]
    return merge_entry(old, sides) if sides else old


def _parents(path: str) -> Iterator[str]:
    """Outermost first."""
    return (path[:at] for at, character in enumerate(path) if character == "/")


def _mode(path: str) -> int:
    """Of a real path, with no link followed. It is 0 if nothing is there."""
    try:
        return os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _is_file_or_link(mode: int) -> bool:
    return stat.S_ISREG(mode) or stat.S_ISLNK(mode)


def _on_disk(root: str, path: str) -> Entry | None:
    """The file or link at a path that is reached through real folders only."""
    real = f"{root}/{path}"
    is_reached = all(stat.S_ISDIR(_mode(f"{root}/{parent}")) for parent in _parents(path))
    if is_reached and _is_file_or_link(_mode(real)):
        return read_entry(real, os.lstat(real))
    return None


def _obstacles(root: str, path: str, plan: dict[str, Entry | None]) -> Iterator[str]:
    """What stands where this file or its folders must go, and is not to be deleted."""
    for parent in _parents(path):
        mode = _mode(f"{root}/{parent}")
        if not stat.S_ISDIR(mode):
            will_be_deleted = parent in plan and plan[parent] is None
            if mode and not will_be_deleted:
                yield parent
            return
    stack = [path]
    while stack:
        inner = stack.pop()
        mode = _mode(f"{root}/{inner}")
        is_planned = inner in plan and _is_file_or_link(mode)
        if stat.S_ISDIR(mode):
            stack += (f"{inner}/{name}" for name in os.listdir(f"{root}/{inner}"))
        elif mode and not is_planned:
            yield inner


def _carry_out(plan: dict[str, Entry | None], root: str) -> None:
    os.makedirs(root, exist_ok=True)
    staged: dict[str, str] = {}
    try:
        # Contents first, beside their places: a full disk or a locked folder then changes nothing.
        for path, entry in plan.items():
            if entry:
                near = _nearest_folder(root, path)
                staged[path] = os.path.join(root, near, f".anabranch-{secrets.token_hex(8)}")
                _create(staged[path], entry, _mode(f"{root}/{path}"))
        for path in plan.keys() - staged.keys():
            os.unlink(f"{root}/{path}")
            with suppress(OSError):
                for parent in reversed(list(_parents(path))):
                    os.rmdir(f"{root}/{parent}")
        for path in sorted(staged):
            _place(staged[path], root, path)
            del staged[path]
    finally:
        for leftover in staged.values():
            with suppress(OSError):
                os.unlink(leftover)


def _nearest_folder(root: str, path: str) -> str:
    """The innermost of a path's folders that exists."""
    near = ""
    for parent in _parents(path):
        if not stat.S_ISDIR(_mode(f"{root}/{parent}")):
            break
        near = parent
    return near


def _create(real: str, entry: Entry, replaced_mode: int) -> None:
    data = entry.blob.read()
    if entry.mode == "link":
        if b"\0" in data:
            raise UsageError("Nothing was exported: a symlink's target holds a NUL.")
        os.symlink(data, os.fsencode(real))
        return
    runs = entry.mode == "exec"
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(real, flags, 0o777 if runs else 0o666), "wb") as file:
        if stat.S_ISREG(replaced_mode):
            os.fchmod(file.fileno(), _permissions(replaced_mode, runs))
        file.write(data)


def _permissions(replaced_mode: int, runs: bool) -> int:
    """Those of the file that is replaced. If it is made to run, whoever may read it may run it."""
    bits = replaced_mode & 0o777
    if runs == bool(bits & stat.S_IXUSR):
        return bits
    if not runs:
        return bits & 0o666
    readers = bits & 0o444
    return bits | readers >> 2 | stat.S_IXUSR


def _place(staged: str, root: str, path: str) -> None:
    for parent in _parents(path):
        # Looked at again: where case is folded, a link that was just made may have this name.
        if not stat.S_ISDIR(_mode(f"{root}/{parent}")):
            os.mkdir(f"{root}/{parent}")
    real = f"{root}/{path}"
    if stat.S_ISDIR(_mode(real)):
        for empty, _, _ in os.walk(real, topdown=False):
            os.rmdir(empty)
    os.replace(staged, real)


def _listed(items: Iterable[str]) -> str:
    every = list(items)
    more = f" and {len(every) - 10} more" if len(every) > 10 else ""
    return ", ".join(every[:10]) + more
