"""The temporary folders that commands work in."""

from __future__ import annotations

import atexit
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from functools import cache

from anabranch._files import holding

_PREFIX = "anabranch-work-"


@cache
def _root() -> str:
    """Windows removes no open file, so `lock` can be removed only once its process has ended."""
    parent = os.path.realpath(tempfile.gettempdir())
    for name in os.listdir(parent):
        if name.startswith(_PREFIX):
            with suppress(OSError):
                os.unlink(os.path.join(parent, name, "lock"))
                remove(os.path.join(parent, name))
    path = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
    atexit.register(_remove_root, path, os.open(f"{path}/lock", os.O_CREAT | os.O_RDWR))
    return path


def _remove_root(path: str, lock: int) -> None:
    from anabranch.sandboxes._pool import close_pools

    close_pools()  # A command that still ran would go on writing.
    os.close(lock)
    discard(path)


def new_folder() -> str:
    return tempfile.mkdtemp(prefix="", dir=_root())


def is_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(holding.kind_of(os.lstat(path)))
    except (FileNotFoundError, NotADirectoryError):
        return False


def remove(path: str) -> None:
    """Removes whatever is there, if anything. It follows no link."""
    if is_folder(path):
        for name in os.listdir(path):
            remove(os.path.join(path, name))
        os.rmdir(path)
    elif os.path.lexists(path):
        holding.allow_removal(path)
        os.unlink(path)


def discard(path: str) -> None:
    """Removes what it can. A virus scanner may have a file open."""
    with suppress(OSError):
        remove(path)


def make_folders(base: str, folder: str) -> None:
    """Makes each part of `folder` a real folder, in place of anything else."""
    for part in filter(None, folder.split("/")):
        base = os.path.join(base, part)
        if not is_folder(base):
            remove(base)
            os.mkdir(base)


def copy(source: str, target: str) -> None:
    if os.path.isdir(source):
        shutil.copytree(source, target, dirs_exist_ok=True, ignore_dangling_symlinks=True)
    else:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.copy2(source, target)
