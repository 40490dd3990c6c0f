"""Writing a tree's changes to the user's folder.

The folder is not ours: the user may have edited it since the import, and it may hold an earlier
export of the same work. So each path is merged three ways, from what the folder was last given.
The ledger says what that was, and so tells our earlier writing from the user's.

An export must not stop half done. So every path is checked before any is touched, and all contents
are written beside their places before any is moved there. No link in the folder is followed.
"""

from __future__ import annotations

import logging
import os
import secrets
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal, Protocol

from anabranch._files import holding, ledger
from anabranch._files.entry import Entry, Side
from anabranch._files.folder import folder_path, read_entry
from anabranch._files.holding import as_held
from anabranch._files.limits import parents
from anabranch._files.merge import merge_entry
from anabranch._files.renames import renames_among
from anabranch._files.spelling import Spelling, fold
from anabranch._files.tree import EMPTY, Change, Tree
from anabranch._files.walk import walk
from anabranch.errors import ConflictError, UsageError

_log = logging.getLogger("anabranch.files")
_ASIDE = "~session"
"""Ends the name of the work's version, where the folder's must stay and markers cannot be used."""


class History(Protocol):
    """Where a tree came from."""

    @property
    def id(self) -> str:
        """That of the Session."""

    def warn_of_stashes(self) -> None:
        """Tells the user of work that was put aside with git, and so is in no file."""

    def exported(self, notes: list[tuple[str, str]]) -> Tree | None:
        """What a folder has of this work, given the ids of the Sessions and trees that it got."""


def export(
    tree: Tree,
    base: Tree,
    history: History | None,
    folder: str | os.PathLike[str],
    conflicts: Literal["refuse", "markers"],
) -> list[str]:
    """Gives the paths that it wrote or deleted."""
    root = folder_path(folder)
    if conflicts not in ("refuse", "markers"):
        raise UsageError(f'conflicts is "refuse" or "markers", not {conflicts!r}.')
    if tree.conflicts and conflicts == "refuse":
        raise ConflictError(
            f"Nothing was exported: a merge left conflicts in {listed(map(repr, tree.conflicts))}."
            " Resolve them first, by writing those files or with the resolve_conflict tool, or "
            'export with conflicts="markers".'
        )
    if os.path.exists(root) and not os.path.isdir(root):
        raise UsageError(f"Cannot export to {os.fspath(folder)!r}: it is not a folder.")
    try:
        given = None
        if not os.path.exists(root) or next(walk(root), None) is None:
            base = EMPTY
        elif history is not None:
            given = history.exported(ledger.read(root, "export"))
        plan = _Plan(root, tree, base, base if given is None else given)
        if plan.clashes and conflicts == "refuse":
            raise plan.refusal()
        plan.move_aside()
        _carry_out(plan.edits, root)
    except OSError as error:
        raise UsageError(
            f"Cannot export to {error.filename or root!r}: {error.strerror}. "
            "Put that right and export again."
        ) from None
    if history is not None and (plan.edits or plan.clashes):
        ledger.note(root, "export", history.id, tree.id)
    if history is not None:
        history.warn_of_stashes()
    unsettled = dict.fromkeys(tree.conflicts, "left by a merge") | plan.clashes
    if unsettled:
        _log.warning("Conflicts to resolve in %r: %s.", root, _explained(unsettled))
    if links := [path for path, entry in plan.edits.items() if _stands_for_link(tree, path, entry)]:
        _log.warning("Links written as files that hold their target: %s.", listed(map(repr, links)))
    if plan.undone:
        undone = listed(map(repr, plan.undone))
        _log.warning("Not exported again, since %r has undone it: %s.", root, undone)
    return sorted(plan.edits)


def _stands_for_link(tree: Tree, path: str, written: Entry | None) -> bool:
    entry = tree.get(path)
    return bool(entry and entry.mode == "link" and written and written.mode != "link")


class _Plan:
    """What an export would do. Making it changes nothing."""

    def __init__(self, root: str, tree: Tree, base: Tree, given: Tree) -> None:
        self._root = root
        self._tree = tree
        self._base = base
        self._given = given
        self._spelling = Spelling(root)
        self.edits: dict[str, Entry | None] = {}
        """What to write at each path, or None to delete it."""
        self.clashes: dict[str, str] = {}
        """The paths at which the folder has something else, and why."""
        self.undone: list[str] = []
        """Exported earlier, and put back by the user since."""
        self._displaced: dict[str, str] = {}
        """Files that cannot have their place, each with the part of its path that is taken."""

        earlier = {path: as_held(old) for path, old, _ in given.changes(base)}
        # With nothing of the earlier exports left, as after `git stash`, this is a first one.
        is_afresh = all(self._found(path) == old for path, old in earlier.items())
        start = base if is_afresh else given
        changes = list(tree.changes(start))
        self._check_names([path for path, _, new in changes if new])
        self.edits = self._edits_along_renames(changes, start)
        for path, old, new in changes:
            if path not in self.edits:
                self._merge(path, as_held(old), as_held(new))
        if not is_afresh:
            untouched = (path for path in earlier if tree.get(path) == given.get(path))
            self.undone = sorted(p for p in untouched if self._found(p) == earlier[p])
        for path, entry in list(self.edits.items()):
            if entry and (obstacle := next(self._obstacles(path), None)):
                self.clashes[path] = f"{obstacle!r} is in the way"
                self._displaced[path] = obstacle if path.startswith(f"{obstacle}/") else path
                del self.edits[path]

    def _check_names(self, paths: list[str]) -> None:
        if unfit := {path: why for path in paths if (why := holding.unfit_path(self._root, path))}:
            raise UsageError(
                f"Nothing was exported, because {self._root!r} cannot hold {_explained(unfit)}. "
                "Rename that with session.move, or leave it out with session.delete."
            )

    def _edits_along_renames(self, changes: list[Change], start: Tree) -> dict[str, Entry | None]:
        """Takes the user's edit of a file to where the work moved it, if nothing clashes."""
        found = {path: self._found(path) for path, _, new in changes if new is None}
        edited = {p for p, entry in found.items() if entry and entry != as_held(start.get(p))}
        edits: dict[str, Entry | None] = {}
        for source, target in renames_among(changes, edited).items():
            old = as_held(start.get(source))
            merged = combine(old, as_held(self._tree.get(target)), found[source])
            if merged and not merged.conflict and not any(self._obstacles(target)):
                edits |= {source: None, target: merged}
        return edits

    def _merge(self, path: str, old: Entry | None, new: Entry | None) -> None:
        found = self._found(path)
        merged = combine(old, new, found)
        if merged and merged.conflict:
            how = "deleted" if found is None else "created" if old is None else "edited"
            self.clashes[path] = f"{how} there meanwhile"
            if merged.conflict.kind == "binary":
                self._displaced[path] = path
                return
            merged = merged.plain
        if merged != found:
            self.edits[path] = merged

    def refusal(self) -> ConflictError:
        return ConflictError(
            f"Nothing was exported, because {self._root!r} has changes that would be lost: "
            f"{_explained(self.clashes)}. Undo them, export to a new folder, or export with "
            'conflicts="markers".'
        )

    def move_aside(self) -> None:
        """Gives each displaced file a place beside its own."""
        for path, taken in self._displaced.items():
            entry = self._tree.get(path)
            assert entry is not None
            aside = taken + _ASIDE + path.removeprefix(taken)
            if self._found(aside) != as_held(entry):
                if self._tree.get(aside) or next(self._obstacles(aside), None):
                    raise ConflictError(
                        f"Nothing was exported: {path!r} clashes with the folder, and {aside!r}, "
                        "where it would go instead, is taken. Move that away."
                    )
                self.edits[aside] = as_held(entry)
            self.clashes[path] += f"; the Session's is {aside!r}"

    def _found(self, path: str) -> Entry | None:
        """The file or link at a path that is reached through real folders only."""
        if holding.unfit_name(path):
            return None
        real = f"{self._root}/{path}"
        is_reached = all(stat.S_ISDIR(_mode(f"{self._root}/{p}")) for p in parents(path))
        if not (is_reached and _is_file_or_link(_mode(real))):
            return None
        # Where case is folded, `Button.tsx` also opens `button.tsx`, which is another of our files.
        spelled = self._spelling.of(path)
        trees = (self._tree, self._given, self._base)
        if spelled != path and any(tree.get(spelled) for tree in trees):
            return None
        return as_held(read_entry(real, os.lstat(real)))

    def _will_be_deleted(self, path: str) -> bool:
        spelled = self._spelling.of(path)
        return spelled in self.edits and self.edits[spelled] is None

    def _obstacles(self, path: str) -> Iterator[str]:
        """What stands where this file or its folders must go, and is not to be deleted."""
        root = self._root
        for parent in parents(path):
            mode = _mode(f"{root}/{parent}")
            if not stat.S_ISDIR(mode):
                if mode and not self._will_be_deleted(parent):
                    yield parent
                return
        if path in self.edits and self._found(path):
            return
        stack = [path]
        while stack:
            inner = stack.pop()
            mode = _mode(f"{root}/{inner}")
            if stat.S_ISDIR(mode):
                stack += (f"{inner}/{name}" for name in os.listdir(f"{root}/{inner}"))
            elif mode and not self._will_be_deleted(inner):
                yield self._spelling.of(inner)


def combine(old: Entry | None, ours: Entry | None, theirs: Entry | None) -> Entry | None:
    """The work's change to a file, together with the user's."""
    both = Side("session", ours), Side("folder", theirs)
    sides = [side for side in both if side.entry != old]
    return merge_entry(old, sides) if sides else old


def _mode(path: str) -> int:
    """Of a real path, with no link followed. It is 0 if nothing is there."""
    try:
        return holding.kind_of(os.lstat(path))
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _is_file_or_link(mode: int) -> bool:
    return stat.S_ISREG(mode) or stat.S_ISLNK(mode)


def _carry_out(plan: dict[str, Entry | None], root: str) -> None:
    os.makedirs(root, exist_ok=True)
    spelling = Spelling(root)
    staged: dict[str, str] = {}
    try:
        # Contents first, beside their places: a full disk or a locked folder then changes nothing.
        for path, entry in plan.items():
            if entry:
                near = _nearest_folder(root, path, spelling)
                staged[path] = os.path.join(root, near, f".anabranch-{secrets.token_hex(8)}")
                _create(staged[path], entry, _mode(f"{root}/{path}"))
        _check_names_differ(staged)
        for path in plan:
            holding.check_not_in_use(f"{root}/{path}")
        for path in plan:
            holding.allow_removal(f"{root}/{path}")
        for path in plan.keys() - staged.keys():
            os.unlink(f"{root}/{path}")
            with suppress(OSError):
                for parent in reversed(list(parents(path))):
                    os.rmdir(f"{root}/{parent}")
        for path in sorted(staged):
            _place(staged[path], root, path)
            del staged[path]
    finally:
        for leftover in staged.values():
            with suppress(OSError):
                holding.allow_removal(leftover)
                os.unlink(leftover)


def _check_names_differ(staged: dict[str, str]) -> None:
    """Refuses to write one new file over another. A staged file shows whether case is folded."""
    folders = {fold(parent): parent for path in staged for parent in parents(path)}
    files: dict[str, str] = {}
    for path, real in staged.items():
        twin = folders.get(fold(path)) or files.setdefault(fold(path), path)
        folder, name = os.path.split(real)
        if twin != path and _mode(os.path.join(folder, name.upper())):
            raise ConflictError(
                f"Nothing was exported: {twin!r} and {path!r} are one name on this file system. "
                "Rename one of them with session.move."
            )


def _nearest_folder(root: str, path: str, spelling: Spelling) -> str:
    """The innermost of a path's folders that exists. One in another case may be about to go."""
    near = ""
    for parent in parents(path):
        if not stat.S_ISDIR(_mode(f"{root}/{parent}")) or spelling.of(parent) != parent:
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
        if stat.S_ISREG(replaced_mode) and sys.platform != "win32":
            os.fchmod(file.fileno(), _permissions(replaced_mode, runs))
        file.write(data)
    if stat.S_ISREG(replaced_mode) and sys.platform == "win32":
        os.chmod(real, replaced_mode)  # whether it is read-only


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
    for parent in parents(path):
        # Looked at again: where case is folded, a link that was just made may have this name.
        if not stat.S_ISDIR(_mode(f"{root}/{parent}")):
            os.mkdir(f"{root}/{parent}")
    real = f"{root}/{path}"
    if stat.S_ISDIR(_mode(real)):
        for empty, _, _ in os.walk(real, topdown=False):
            os.rmdir(empty)
    os.replace(staged, real)


def _explained(reasons: dict[str, str]) -> str:
    return listed(f"{path!r} ({why})" for path, why in sorted(reasons.items()))


def listed(items: Iterable[str]) -> str:
    every = list(items)
    more = f" and {len(every) - 10} more" if len(every) > 10 else ""
    return ", ".join(every[:10]) + more
