"""Giving each chain a private copy of a large folder, such as `node_modules`.

Under bubblewrap nothing is copied. The chain's own folder, empty at first, is mounted over the
shared one, and takes whatever is written. Elsewhere the folder is copied. There a chain also has
paths of its own, so the files that name the place where they were installed are rewritten.
"""

from __future__ import annotations

import os
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path

import msgspec

from anabranch.errors import SandboxError
from anabranch.sandboxes._local import disk

_WORTH_A_MOUNT = 100
"""Files. A mount point cannot be removed or renamed, so a smaller folder is better copied."""
_MAX_REWRITTEN_BYTES = 1 << 24
_DOWNLOADS = (".npm", ".cache/pip", ".cache/uv", ".cache/yarn")


class Item(msgspec.Struct):
    """A file or folder that a setup left. It is kept under its position among them."""

    path: bytes
    """From the chain's folder, such as `workspace/node_modules` or `home/.cargo`."""
    is_large: bool
    naming_its_place: list[bytes]
    """What to add to its path for each file or link that holds the path of the chain's folder."""


class Saved(msgspec.Struct):
    place: bytes
    """The folder of the chain that ran the setup."""
    items: list[Item]


def save(place: str, scratch: list[str], folder: str) -> None:
    """Moves the scratch and the home folder's contents out of a chain's folder."""
    for path in _DOWNLOADS:
        if disk.is_real(place, f"home/{os.path.dirname(path)}"):
            disk.remove(f"{place}/home/{path}")
    paths = [f"workspace/{path}" for path in scratch]
    paths += [f"home/{name}" for name in os.listdir(f"{place}/home")]
    items = []
    for position, path in enumerate(paths):
        kept = f"{folder}/{position}"
        if os.stat(place).st_dev == os.stat(folder).st_dev:
            disk.move(f"{place}/{path}", kept)
        else:
            copy(f"{place}/{path}", kept)
        inside = list(_walk(kept))
        naming = [os.fsencode(each[len(kept) :]) for each in inside if _names(each, place)]
        items.append(Item(os.fsencode(path), len(inside) > _WORTH_A_MOUNT, naming))
    Path(folder, "items").write_bytes(msgspec.msgpack.encode(Saved(os.fsencode(place), items)))


def load(folder: str) -> Saved:
    return msgspec.msgpack.decode(Path(folder, "items").read_bytes(), type=Saved)


def _walk(path: str) -> Iterator[str]:
    if not disk.is_folder(path):
        yield path
        return
    for parent, folders, files in os.walk(path):
        yield from (f"{parent}/{name}" for name in (*folders, *files))


def _names(path: str, place: str) -> bool:
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return place in os.readlink(path)
    may_be_text = status.st_size <= _MAX_REWRITTEN_BYTES and not path.endswith(".pyc")
    if not (stat.S_ISREG(status.st_mode) and may_be_text and os.access(path, os.R_OK)):
        return False
    data = Path(path).read_bytes()
    return os.fsencode(place) in data and b"\0" not in data


def relocate(path: bytes, old: bytes, new: bytes) -> None:
    """Rewrites a file of a fresh copy, or points a link elsewhere."""
    mode = os.lstat(path).st_mode
    if stat.S_ISLNK(mode):
        target = os.readlink(path)
        os.unlink(path)
        os.symlink(target.replace(old, new), path)
        return
    os.chmod(path, mode | stat.S_IWUSR)
    file = Path(os.fsdecode(path))
    file.write_bytes(file.read_bytes().replace(old, new))
    os.chmod(path, mode)


def copy(source: str, target: str) -> None:
    """With `cp`, which is quick, and shares blocks where the file system can."""
    command = ["cp", "-pPR", source, target]
    done = subprocess.run(command, env={"PATH": os.defpath}, capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace")[-300:]
        raise SandboxError(f"Cannot copy {source!r} into a sandbox: {said}")


def move_in(source: str, target: str) -> None:
    """Moves what `target` lacks into it. What it has stays, and no link is followed."""
    if not os.path.lexists(target):
        disk.move(source, target)
    elif disk.is_folder(source) and disk.is_folder(target):
        for name in os.listdir(source):
            move_in(f"{source}/{name}", f"{target}/{name}")
    disk.remove(source)
