"""What a real folder can hold of a tree. On Windows that is less than all of it.

Windows has no executable bit, and makes links only for privileged users. As git does there, we
write a link as a file that holds its target, and take neither difference for a change. Some names
it refuses, and others it takes for something else: `a\\..\\b` is a path, `nul.txt` a device, `a:b`
a hidden part of the file `a`, and `GIT~1` the folder `.git`. So those are never opened.
"""

from __future__ import annotations

import os
import re
import stat
import sys

from anabranch._files.entry import Entry, Mode
from anabranch._platform import WINDOWS

_FORBIDDEN = r'[<>:"\\|?*\x00-\x1f]'
_DEVICE = r"(?i)(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\..*)?"
_GIT_FOR_SHORT = r"(?i)git~\d"
_MAX_PATH = 259


def unfit_name(path: str) -> str | None:
    """Why no folder of this machine can have a file at this path of a tree, if none can."""
    for name in path.split("/") if WINDOWS else ():
        if found := re.search(_FORBIDDEN, name):
            return f"Windows allows no {found[0]!r} in a name"
        if name.endswith((".", " ")):
            return "Windows allows no dot or space at the end of a name"
        if re.fullmatch(_DEVICE, name) or re.fullmatch(_GIT_FOR_SHORT, name):
            return f"{name!r} is a reserved name on Windows"
    return None


def unfit_path(root: str, path: str) -> str | None:
    """As `unfit_name`, for one folder."""
    if sys.platform == "win32" and len(f"{root}/{path}") > _MAX_PATH:
        import ctypes

        are_long_paths_on = getattr(ctypes.windll.ntdll, "RtlAreLongPathsEnabled", lambda: 1)
        if not are_long_paths_on() & 0xFF:
            return f"the whole path is over {_MAX_PATH} characters, and long paths are not enabled"
    return unfit_name(path)


def as_held(entry: Entry | None) -> Entry | None:
    """The file as it would be read back from a folder."""
    if entry is None:
        return None
    return Entry(entry.blob) if WINDOWS else entry.plain


def kind_of(status: os.stat_result) -> int:
    """The `st_mode`, in which a junction is a link: it leads elsewhere, and looks like a folder."""
    if sys.platform == "win32" and status.st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT:
        return stat.S_IFLNK
    return status.st_mode


def is_real_folder(entry: os.DirEntry[str]) -> bool:
    if WINDOWS:  # where the listing has the status already
        return stat.S_ISDIR(kind_of(entry.stat(follow_symlinks=False)))
    return entry.is_dir(follow_symlinks=False)


def mode_of(status: os.stat_result) -> Mode:
    """Of a regular file. On Windows, Python would go by the extension."""
    return "exec" if status.st_mode & stat.S_IXUSR and not WINDOWS else "file"


def open_regular(path: str) -> int:
    """For reading. It may have become a link or a pipe since it was looked at."""
    if sys.platform == "win32":
        return os.open(path, os.O_RDONLY | os.O_BINARY)
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def check_not_in_use(path: str) -> None:
    """Windows will not replace or delete a file that a program has open, nor rename it."""
    if WINDOWS and os.path.lexists(path):
        os.rename(path, path)


def allow_removal(path: str) -> None:
    """Windows will not replace or delete a read-only file either."""
    if WINDOWS and os.path.isfile(path) and not os.path.islink(path):
        os.chmod(path, stat.S_IWRITE)
