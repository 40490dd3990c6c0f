"""Asks Linux which folders a command changed, so that a large workspace need not be scanned.

A missed change would lose work, and show in another branch. So only the plainest story is believed,
and after any other the answer is "scan". inotify has two blind spots. It does not watch a new
folder, so any event about a folder means a scan. And it reports a write under the name that was
used, so one to a file that has another name, or may have had, means a scan too.
"""

from __future__ import annotations

import os
import struct
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from anabranch.sandboxes._local import disk
from anabranch.sandboxes._local.launcher import call

_WRITTEN = 0x2 | 0x4 | 0x8 | 0x100  # IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, IN_CREATE
_UNNAMED = 0x40 | 0x80 | 0x200  # IN_MOVED_FROM, IN_MOVED_TO, IN_DELETE
_OVERFLOW = 0x4000
_OF_A_FOLDER = 0x40000000
_NO_LINKS = 0x1000000 | 0x2000000  # IN_ONLYDIR, IN_DONT_FOLLOW
_EVENT = struct.Struct("iIII")

_MAX_FOLDERS = 20_000
"""Watches are rationed by user, and the user's editor needs some."""
_MAX_SCRATCH_FOLDERS = 500


class Watcher:
    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._folders: dict[int, str] = {}
        """By watch. Empty unless every folder of the workspace is watched."""

    def watch(self, root: str, folders: Sequence[str], scratch: Iterable[str]) -> None:
        """Starts afresh, with these folders and those in the scratch. Nothing may be running."""
        before = self._folders
        self._folders = {}
        watched = {}
        with suppress(OSError):
            if self._descriptor is None:
                self._descriptor = call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
                weakref.finalize(self, os.close, self._descriptor)
            wanted = [*folders, *_folders_in(root, scratch)]
            for folder in wanted if len(wanted) <= _MAX_FOLDERS else ():
                path = os.fsencode(f"{root}/{folder}")
                mask = _WRITTEN | _UNNAMED | _NO_LINKS
                watched[call("inotify_add_watch", self._descriptor, path, mask)] = folder
            self._folders = watched
        if self._descriptor is not None:
            for number in (before | watched).keys() - self._folders.keys():
                with suppress(OSError):
                    call("inotify_rm_watch", self._descriptor, number)
            list(self._events())

    def changed(self, root: str) -> set[str] | None:
        """The files that were made, changed or removed since it was last asked. None if unsure."""
        changed = set()
        written = set()
        is_sure = bool(self._folders)
        for number, mask, name in self._events():
            if mask & (_OVERFLOW | _OF_A_FOLDER) or not name or number not in self._folders:
                is_sure = False
                continue
            path = f"{self._folders[number]}/{name}".removeprefix("/")
            changed.add(path)
            if mask & _WRITTEN:
                written.add(path)
            elif path in written:
                is_sure = False
        is_sure = is_sure and all(_has_one_name(f"{root}/{path}") for path in written)
        return changed if is_sure else None

    def _events(self) -> Iterator[tuple[int, int, str]]:
        with suppress(BlockingIOError):
            while self._descriptor is not None:
                data = os.read(self._descriptor, 1 << 16)
                position = 0
                while position < len(data):
                    number, mask, _, size = _EVENT.unpack_from(data, position)
                    position += _EVENT.size + size
                    name = data[position - size : position].rstrip(b"\0")
                    yield number, mask, os.fsdecode(name)


def _folders_in(root: str, scratch: Iterable[str]) -> list[str]:
    found = [path for path in scratch if disk.is_folder(f"{root}/{path}")]
    for folder in found:
        if len(found) > _MAX_SCRATCH_FOLDERS:
            raise OSError("To walk them all would cost more than it saves.")
        with os.scandir(f"{root}/{folder}") as entries:
            found += [f"{folder}/{e.name}" for e in entries if e.is_dir(follow_symlinks=False)]
    return found


def _has_one_name(path: str) -> bool:
    with suppress(OSError):
        return os.lstat(path).st_nlink == 1
    return False
