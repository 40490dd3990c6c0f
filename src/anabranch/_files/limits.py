"""What a tree may hold: which paths, how large, how many."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import PurePath

from anabranch.errors import UsageError

MAX_FILE_BYTES = 100 << 20
MAX_TOTAL_BYTES = 2 << 30
MAX_FILES = 200_000
MAX_DEPTH = 64
MAX_NAME_BYTES = 255

# File systems that fold case, or skip invisible characters, take all of these for `.git`.
_SKIPPED = "[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]*"
_GIT = re.compile(_SKIPPED.join(("", r"\.", "g", "i", "t", "")), re.IGNORECASE)
_ADVICE = "List it in .gitignore, or give commands its folder with ab.Sandbox(read_only=[...])."


def raw(name: str) -> bytes:
    """A name as the file system has it, which need not be UTF-8."""
    return name.encode("utf-8", "surrogateescape")


def unraw(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def parents(path: str) -> Iterator[str]:
    """The folders that a path is in, outermost first."""
    return (path[:at] for at, character in enumerate(path) if character == "/")


def is_git(name: str) -> bool:
    return _GIT.fullmatch(name) is not None


def name_fault(name: str) -> str | None:
    """Why a tree cannot hold a file or folder of this name, if it cannot."""
    if name in ("", ".", "..") or "/" in name:
        return "it must be relative to the workspace, and stay inside it"
    if "\0" in name:
        return "it holds a NUL"
    if is_git(name):
        return ".git is never part of a workspace"
    try:
        encoded = raw(name)
    except UnicodeEncodeError:
        return "it is not valid Unicode"
    if unraw(encoded) != name:
        return "it is not valid Unicode"
    if len(encoded) > MAX_NAME_BYTES:
        return f"a name may have at most {MAX_NAME_BYTES} bytes"
    return None


def slashed(path: str | os.PathLike[str]) -> str:
    """A path object with `/` between its names, as in a tree. Text stays as it is."""
    if isinstance(path, PurePath):
        return path.as_posix()
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def clean_path(path: str | os.PathLike[str]) -> str:
    """The one spelling of a path in a tree: `./a//b` becomes `a/b`."""
    text = slashed(path)
    if not isinstance(text, str):
        raise UsageError(f"A file's path is a string, not {type(path).__name__}.")
    names = [name for name in text.split("/") if name not in ("", ".")]
    if not names or text.endswith("/"):
        fault: str | None = "it names no file"
    elif text.startswith("/"):
        fault = name_fault("/")
    elif len(names) > MAX_DEPTH:
        fault = f"it may be at most {MAX_DEPTH} folders deep"
    else:
        fault = next(filter(None, map(name_fault, names)), None)
    if fault:
        raise UsageError(f"The path {text[:300]!r} cannot be used: {fault}.")
    return "/".join(names)


def check_size(path: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UsageError(
            f"{path!r} has {size:,} bytes; the limit is {MAX_FILE_BYTES >> 20} MiB. {_ADVICE}"
        )


def check_totals(path: str, files: int, size: int) -> None:
    """Refuses a tree that has grown to `files` files and `size` bytes on reaching `path`."""
    if files > MAX_FILES or size > MAX_TOTAL_BYTES:
        limit = f"{MAX_FILES:,} files" if files > MAX_FILES else f"{MAX_TOTAL_BYTES >> 30} GiB"
        raise UsageError(f"A workspace may hold {limit}, and {path!r} is past that. {_ADVICE}")
