"""Looking after a store: removing, collecting, verifying, and moving runs between stores."""

from __future__ import annotations

import os
from typing import TypeAlias

from anabranch.errors import NotFound
from anabranch.stores import _packs, open_store
from anabranch.stores._format import unknown_run
from anabranch.stores._protocol import Collected, Store

__all__ = ["gc", "pack", "remove", "unpack", "verify"]

_Path: TypeAlias = "str | os.PathLike[str]"


def remove(id: str, *, store: _Path | Store | None = None) -> None:
    """Removes a run, or lets go of a saved Session. `gc` then frees what only it used.

    Raises `RunBusy` while the run is live.
    """
    opened = open_store(store)
    if not opened.remove(id):
        raise NotFound(
            f"There is no run or saved Session {id!r} in {opened.url}. `anabranch runs` lists runs."
        )


def gc(*, store: _Path | Store | None = None) -> Collected:
    """Deletes what no run or saved Session uses. It is safe beside live runs."""
    return open_store(store).collect()


def verify(*, store: _Path | Store | None = None) -> list[str]:
    """Reads the whole store, and returns a line for each damaged or missing thing."""
    return open_store(store).verify()


def pack(id: str, file: _Path, *, store: _Path | Store | None = None) -> None:
    """Writes a run, with its journal, Sessions and files, as one portable file."""
    opened = open_store(store)
    # Rows are read after the run, so they hold all that its status promises.
    run = opened.run(id)
    if run is None:
        raise unknown_run(id, opened.url)
    _packs.write(opened, run, opened.rows(id), os.fspath(file))


def unpack(file: _Path, *, store: _Path | Store | None = None, max_bytes: int = 4 << 30) -> str:
    """Adds a packed run to a store, and returns its id. Another run of that id is never replaced.

    The whole file is checked before anything is written. `max_bytes` limits its unpacked size.
    """
    return _packs.load(open_store(store), os.fspath(file), max_bytes)
