"""Reading a real folder into a tree."""

from __future__ import annotations

import logging
import os
import stat
from collections.abc import Iterator

from anabranch._editions import in_force
from anabranch._files import git, holding, ledger, limits
from anabranch._files.spelling import Spelling
from anabranch._files.tree import EMPTY, Entry, Tree
from anabranch._files.walk import exclude_files, outer_rules, repository_top, walk
from anabranch._objects import Blob
from anabranch.errors import NotFound, UsageError


def folder_path(path: str | os.PathLike[str]) -> str:
    """The absolute path of a folder that the user named."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f'{path!r} is not the path of a folder. The current one is ".".')
    return os.path.realpath(os.path.expanduser(text))


def import_folder(path: str | os.PathLike[str]) -> Tree:
    """The files of a folder that git tracks, or that are not ignored."""
    root = folder_path(path)
    if not os.path.exists(root):
        raise NotFound(f"The folder {os.fspath(path)!r} does not exist (looked for {root!r}).")
    if not os.path.isdir(root):
        raise UsageError(
            f"{os.fspath(path)!r} is a file. Give its folder, or a mapping of path to content."
        )
    asks_git = in_force.get().imports_ask_git and repository_top(root) is not None
    exclude_files.cache_clear()
    try:
        # Sizes first, so that a folder past the limits is refused before anything is read.
        found: list[tuple[str, os.stat_result]] = []
        total = 0
        for name, status in _files(root, git.tracked(root) if asks_git else []):
            found.append((name, status))
            total += status.st_size
            limits.check_size(name, status.st_size)
            limits.check_totals(name, len(found), total)
        tree = EMPTY.replace({name: read_entry(f"{root}/{name}", s) for name, s in found})
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename or root!r}: {error.strerror}. "
            "Make it readable, or list it in .gitignore."
        ) from None
    if asks_git and (head := git.commit_named(root, "HEAD")):
        ledger.note(root, "import", tree.id, head)
    return tree


def _files(root: str, tracked: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    """What is not ignored, and then what is ignored but tracked."""
    unseen = set(tracked)
    for path, status in walk(root, rules=outer_rules(root)):
        unseen.discard(path)
        yield path, status
    spelling = Spelling(root)
    for path in sorted(unseen):
        if not _is_importable(root, path, spelling):
            continue
        status = os.lstat(f"{root}/{path}")
        if status.st_size > limits.MAX_FILE_BYTES:
            # To list it in .gitignore is the remedy for a file that is too large.
            logging.getLogger("anabranch.files").warning("%r is too large to import.", path)
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            yield path, status


def _is_importable(root: str, path: str, spelling: Spelling) -> bool:
    """Whether a tracked path is there, behind no link, and no part of a store."""
    if holding.unfit_name(path):
        return False
    folders = [f"{root}/{parent}" for parent in limits.parents(path)]
    if any(os.path.islink(each) or os.path.exists(f"{each}/anabranch.db") for each in folders):
        return False
    names = path.split("/")
    if names[-1].startswith("anabranch.db") or any(map(limits.name_fault, names)):
        return False
    # Where case is folded, git's spelling may be another name for a file that was found already.
    return os.path.lexists(f"{root}/{path}") and spelling.of(path) == path


def read_entry(path: str, status: os.stat_result) -> Entry:
    """The file or symlink at a real path, given its `lstat`."""
    if stat.S_ISLNK(holding.kind_of(status)):
        return Entry(Blob(os.fsencode(os.readlink(path).replace(os.sep, "/"))), "link")
    limits.check_size(path, status.st_size)
    with open(holding.open_regular(path), "rb", buffering=0) as file:
        blob = Blob(file.readall())
    return Entry(blob, holding.mode_of(status))
