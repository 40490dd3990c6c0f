"""Signs of life: the owner of a lease locks the byte of a file at the lease's epoch.

Such locks end with their process, and no child inherits them. But on POSIX, closing any descriptor
of a file drops all the process's locks on it, so each file is opened here only, and once.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from anabranch._byte_locks import try_lock, unlock
from anabranch._platform import around_fork

_guard = threading.Lock()
_files: dict[tuple[int, int], int] = {}
"""Open descriptors, by device and inode."""
_held: dict[int, int] = {}
"""The descriptor through which each epoch is locked."""


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    with _guard:
        descriptor = None
        with suppress(FileNotFoundError):
            stat = os.stat(path)
            descriptor = _files.get((stat.st_dev, stat.st_ino))
        if descriptor is None:
            descriptor = os.open(path, flags, 0o666)
            stat = os.fstat(descriptor)
            _files[stat.st_dev, stat.st_ino] = descriptor
        try:
            yield descriptor
        finally:
            _close_if_idle(descriptor)


def _close_if_idle(descriptor: int) -> None:
    if descriptor not in _held.values():
        del _files[next(key for key, value in _files.items() if value == descriptor)]
        os.close(descriptor)


def hold(path: str, epoch: int) -> int:
    """Locks the first free epoch from this one on, and returns it."""
    with _opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
        while epoch in _held or not try_lock(descriptor, epoch):
            epoch += 1
        _held[epoch] = descriptor
    return epoch


def drop(epoch: int) -> None:
    with _guard:
        if (descriptor := _held.pop(epoch, None)) is not None:
            unlock(descriptor, epoch)
            _close_if_idle(descriptor)


def alive(path: str, epoch: int) -> bool:
    """Whether any process holds the epoch. Nobody takes one twice, so the probe hinders no one."""
    with suppress(FileNotFoundError), _opened(path, os.O_RDONLY) as descriptor:
        if _held.get(epoch) == descriptor or not try_lock(descriptor, epoch, shared=True):
            return True
        unlock(descriptor, epoch)
    return False


def _forget() -> None:
    global _guard
    _guard = threading.Lock()
    for descriptor in _files.values():
        with suppress(OSError):
            os.close(descriptor)
    _files.clear()
    _held.clear()


around_fork(after_in_child=_forget)
