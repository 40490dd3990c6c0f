"""Folders that commands have written to. Any link in them may lead anywhere."""

from __future__ import annotations

import atexit
import fcntl
import os
import shutil
import stat
import subprocess
import tempfile
import threading
from contextlib import suppress
from itertools import count

_PREFIX = "anabranch-work-"

_lock = threading.Lock()
_roots: dict[int, str] = {}
"""By process id, since a forked child must neither use nor remove its parent's."""
_numbers = count()


def root() -> str:
    """The private folder that holds all working directories of this process."""
    with _lock:
        # Looked for each time, since a cleaner of temporary files may have removed it.
        if os.getpid() not in _roots or not os.path.exists(f"{_roots[os.getpid()]}/lock"):
            parent = os.path.realpath(tempfile.gettempdir())
            _sweep(parent)
            path = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
            _roots[os.getpid()] = path
            # Held until the process ends, however it ends. It gets its name only once it is held.
            fcntl.flock(os.open(f"{path}/new", os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)
            os.rename(f"{path}/new", f"{path}/lock")
        return _roots[os.getpid()]


def new_folder() -> str:
    path = f"{root()}/{next(_numbers)}"
    os.mkdir(path)
    return path


def _sweep(parent: str) -> None:
    """Removes what killed processes left behind."""
    for name in os.listdir(parent):
        if name.startswith(_PREFIX):
            path = f"{parent}/{name}"
            with suppress(OSError):
                if is_folder(path) and os.lstat(path).st_uid == os.geteuid():
                    with open(f"{path}/lock", "r+b") as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        remove(path)


@atexit.register
def _remove_root() -> None:
    from anabranch.sandboxes._pool import close_pools

    close_pools()  # A command that still ran would go on writing.
    if path := _roots.pop(os.getpid(), None):
        remove(path)


def is_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def is_real(base: str, folder: str) -> bool:
    """Whether each part of `folder` is a folder, and none a link."""
    for part in filter(None, folder.split("/")):
        base = f"{base}/{part}"
        if not is_folder(base):
            return False
    return True


def remove(path: str) -> None:
    """Removes whatever is there, if anything."""
    if not is_folder(path):
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)
        return
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):  # Read-only folders, or very deep ones.
        for command in (["chmod", "-R", "u+rwx", path], ["rm", "-rf", path]):
            subprocess.run(command, env={"PATH": os.defpath}, capture_output=True, check=False)
        if os.path.lexists(path):
            raise


def move(source: str, target: str) -> None:
    try:
        os.rename(source, target)
    except PermissionError:  # Moving a folder writes to it.
        if not is_folder(source):
            raise
        os.chmod(source, 0o755)
        os.rename(source, target)


def make_folders(base: str, folder: str, *, replace: bool = True) -> bool:
    """Makes each part of `folder` a real folder. False if, without `replace`, one is in the way."""
    for part in filter(None, folder.split("/")):
        base = f"{base}/{part}"
        if not is_folder(base):
            if not replace and os.path.lexists(base):
                return False
            remove(base)
            os.mkdir(base, 0o755)
        elif not os.access(base, os.R_OK | os.W_OK | os.X_OK):
            os.chmod(base, 0o755)
    return True


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
