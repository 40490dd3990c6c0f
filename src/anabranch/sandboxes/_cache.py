"""Folders that are dear to make and never change: what a setup installed, and git's history.

They are shared by all of the user's processes. One is built aside and then renamed, so a folder
that is there is whole. Whoever uses one holds a shared lock on it, and cleaning passes it over.
"""

from __future__ import annotations

import os
import shutil
import stat
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from typing import IO

from anabranch import _byte_locks
from anabranch.errors import SandboxError, ToolError

_UNUSED_SECONDS = 30 * 24 * 3600
_POLL_SECONDS = 0.05


class Cached:
    """A folder of the cache, which stays for as long as this object does."""

    def __init__(self, folder: str, lock: IO[bytes]) -> None:
        self.folder = folder
        weakref.finalize(self, lock.close)


def key_of(*facts: object) -> str:
    return sha256(ascii(facts).encode()).hexdigest()[:32]


def obtain(name: str, build: Callable[[str], None], stop: threading.Event) -> Cached:
    """The folder of this name. If there is none, one caller fills it while the others wait."""
    try:
        os.makedirs(_root(), 0o700, exist_ok=True)
        # Only now: Windows gives another form of a real path that appears while it is resolved.
        folder = os.path.join(_root(), name)
        lock = open(f"{folder}.lock", "ab")  # noqa: SIM115 - it is held by what is returned
    except OSError as error:
        raise SandboxError(
            f"Cannot use the cache {_root()!r}: {error.strerror}. Set XDG_CACHE_HOME to a folder "
            "that you may write to."
        ) from None
    cached = Cached(folder, lock)
    try:
        while not (_try_lock(lock, shared=True) and os.path.isdir(folder)):
            _unlock(lock)
            if stop.is_set():
                raise ToolError("The command was cancelled while its sandbox was being prepared.")
            if not _try_lock(lock, shared=False):
                time.sleep(_POLL_SECONDS)
            elif not os.path.isdir(folder):
                _fill(folder, build)
    except BaseException:
        lock.close()
        raise
    os.utime(folder)
    return cached


def _fill(folder: str, build: Callable[[str], None]) -> None:
    _clean(unused_since=time.time() - _UNUSED_SECONDS, spare=os.path.basename(folder))
    draft = tempfile.mkdtemp(prefix=f"{os.path.basename(folder)}.", dir=_root())
    try:
        build(draft)
        os.rename(draft, folder)
    finally:
        _remove(draft)


def clean_cache() -> int:
    """Deletes the cached results of `setup=` commands, except those that a branch is using.

    Returns how many went. The next command that needs one runs its setup again.
    """
    return sum(name.startswith("setup-") for name in _clean(unused_since=float("inf")))


def _clean(unused_since: float, spare: str = "") -> list[str]:
    removed = []
    names = os.listdir(_root()) if os.path.isdir(_root()) else []
    for name in names:
        path = os.path.join(_root(), name)
        owner, is_draft, _ = name.partition(".")
        if owner == spare or not os.path.isdir(path):
            continue
        # The lock's file stays: somebody may have opened it, and be about to wait on it.
        with suppress(OSError), open(os.path.join(_root(), f"{owner}.lock"), "ab") as lock:
            is_unwanted = is_draft or os.stat(path).st_mtime < unused_since
            if is_unwanted and _try_lock(lock, shared=False):
                doomed = path if is_draft else f"{path}.{os.urandom(4).hex()}"
                os.rename(path, doomed)
                _remove(doomed)
                removed += [] if is_draft else [name]
    return removed


def _root() -> str:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.realpath(os.path.join(caches, "anabranch", "sandboxes"))


def _remove(folder: str) -> None:
    """Installers leave read-only folders, and git read-only files."""
    for parent, folders, files in os.walk(folder):
        for name in folders if os.name == "posix" else files:
            path = os.path.join(parent, name)
            if not os.path.islink(path):
                os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def _try_lock(file: IO[bytes], *, shared: bool) -> bool:
    """The lock belongs to the open file, so it holds between threads too."""
    if sys.platform == "win32":
        _unlock(file)  # A second lock would be added to the first.
        return _byte_locks.try_lock(file.fileno(), 0, shared=shared)
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _unlock(file: IO[bytes]) -> None:
    if sys.platform == "win32":
        _byte_locks.unlock(file.fileno(), 0)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_UN)
