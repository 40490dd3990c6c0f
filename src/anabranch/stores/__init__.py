"""Where runs and Sessions are kept: a folder, PostgreSQL, or a back end of your own."""

from __future__ import annotations

import os
from collections import deque
from weakref import WeakValueDictionary

from anabranch import _plugins, _secrets
from anabranch.errors import UsageError
from anabranch.stores._protocol import (
    Batch,
    Collected,
    Lease,
    MissingObjects,
    Row,
    RunRow,
    Status,
    Store,
    links,
    object_id,
)

__all__ = [
    "Batch",
    "Collected",
    "Lease",
    "MissingObjects",
    "Row",
    "RunRow",
    "Status",
    "Store",
    "links",
    "object_id",
    "open_store",
]

_POSTGRES = "anabranch.stores._postgres:PostgresStore"
_BUILTIN = {"postgres": _POSTGRES, "postgresql": _POSTGRES}

_shared: WeakValueDictionary[str, Store] = WeakValueDictionary()
_recent: deque[Store] = deque(maxlen=8)
"""Keeps a store's connections between calls that hold no reference to it."""


def open_store(store: str | os.PathLike[str] | Store | None = None) -> Store:
    """The store at a folder or URL: by default `ANABRANCH_STORE`, else `./.anabranch`.

    Each location has one shared object. Nothing is created until something is written.
    """
    if store is None:
        store = os.environ.get("ANABRANCH_STORE") or ".anabranch"
    if not isinstance(store, str | os.PathLike):
        if not hasattr(store, "acquire") or not hasattr(store, "rows"):
            raise UsageError(f"A store is a folder, a URL or a Store, not {type(store).__name__}.")
        return store
    location = os.fsdecode(store)
    if not location or "\0" in location:
        raise UsageError(f"{location!r} names no store. Give a folder or a postgresql:// URL.")
    scheme = _secrets.URL_SCHEME.match(location)
    if not scheme:
        location = os.path.realpath(os.path.expanduser(location))
    found = _shared.get(location)
    if found is None:
        found = _shared.setdefault(location, _make(location, scheme[1] if scheme else None))
    if found not in tuple(_recent):
        _recent.append(found)
    return found


def _make(location: str, scheme: str | None) -> Store:
    if scheme is None:
        from anabranch.stores._sqlite import SqliteStore

        return SqliteStore(location)
    _secrets.hide_in_url(location)
    made: Store = _plugins.find("stores", scheme.lower(), _BUILTIN)(location)
    return made
