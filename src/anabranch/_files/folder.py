"""Reading a real folder into a tree."""

from __future__ import annotations

import os
import stat

from anabranch._files import limits
from anabranch._files.tree import EMPTY, Entry, Tree
from anabranch._files.walk import outer_rules, walk
from anabranch._objects import Blob
from anabranch.errors import NotFound, UsageError


def folder_path(path: str | os.PathLike[str]) -> str:
    """The absolute path of a folder that the user named."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f'{path!r} is not the path of a folder. The current one is ".".')
    return os.path.realpath(os.path.expanduser(text))


def import_folder(path: str | os.PathLike[str]) -> Tree:
    """The files of a folder that are not ignored."""
    root = folder_path(path)
    if not os.path.exists(root):
        raise NotFound(f"The folder {os.fspath(path)!r} does not exist (looked for {root!r}).")
    if not os.path.isdir(root):
        raise UsageError(
            f"{os.fspath(path)!r} is a file. Give its folder, or a mapping of path to content."
        )
    try:
        # Sizes first, so that a folder past the limits is refused before anything is read.
        found: list[tuple[str, os.stat_result]] = []
        total = 0
        for name, status in walk(root, rules=outer_rules(root)):
            found.append((name, status))
            total += status.st_size
            limits.check_size(name, status.st_size)
            limits.check_totals(name, len(found), total)
        return EMPTY.replace({name: read_entry(f"{root}/{name}", s) for name, s in found})
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename or root!r}: {error.strerror}. "
            "Make it readable, or list it in .gitignore."
        ) from None


def read_entry(path: str, status: os.stat_result) -> Entry:
    """The file or symlink at a real path, given its `lstat`."""
    if stat.S_ISLNK(status.st_mode):
        return Entry(Blob(os.fsencode(os.readlink(path))), "link")
    limits.check_size(path, status.st_size)
    # It may have become a link or a pipe since it was looked at.
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    with open(descriptor, "rb", buffering=0) as file:
        blob = Blob(file.readall())
    return Entry(blob, "exec" if status.st_mode & stat.S_IXUSR else "file")
