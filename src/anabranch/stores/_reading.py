"""Reading objects, and reading ahead along a history."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from anabranch.stores._format import name, open_object, raw_ids

Found: TypeAlias = Iterable[tuple[bytes, bytes, bytes]]
"""Key, head and body."""

_FEW = 4
_MIN_WINDOW = 8
_MAX_WINDOW = 4096
_FRESH_SECONDS = 1.0


class ReadAhead:
    """A history is loaded one ancestor at a time, and a query for each would be most of the cost.

    Ancestors were written just before their descendants. So with a node come the nodes among the
    `window` objects before it, and the window grows for as long as they are asked for.
    """

    def __init__(
        self, exactly: Callable[[list[bytes]], Found], around: Callable[[bytes, int], Found]
    ) -> None:
        self._exactly = exactly
        self._around = around
        self._ahead: dict[str, tuple[bytes, bytes]] = {}
        self._fetched = 0
        self._window = _MIN_WINDOW
        self._until = 0.0

    def forget(self) -> None:
        self._ahead = {}
        self._fetched = 0

    def read(self, ids: Sequence[str]) -> dict[str, bytes]:
        # What was read ahead may have been collected since, by any process.
        if time.monotonic() > self._until:
            self.forget()
        found = {}
        wanted = []
        for id in ids:
            if stored := self._ahead.pop(id, None):
                found[id] = open_object(id, *stored)
            else:
                wanted.append(id)
        if not wanted:
            return found
        keys = raw_ids(wanted)
        if len(ids) <= _FEW and len(keys) == 1:
            used = self._fetched - len(self._ahead)
            paid = used * 8 > self._fetched
            self._window = min(self._window * 4, _MAX_WINDOW) if paid else _MIN_WINDOW
            ahead = {
                name(key): (head, body) for key, head, body in self._around(keys[0], self._window)
            }
            if stored := ahead.pop(id := name(keys[0]), None):
                found[id] = open_object(id, *stored)
            self._ahead = ahead
            self._fetched = len(ahead)
            self._until = time.monotonic() + _FRESH_SECONDS
            return found
        # In the order of the index, which then stays in the cache.
        for key, head, body in self._exactly(sorted(keys)):
            id = name(key)
            found[id] = open_object(id, head, body)
        return found
