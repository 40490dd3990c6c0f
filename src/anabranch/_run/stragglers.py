"""Plain tools that run on after their call was cancelled, since a thread cannot be stopped.

While such a tool runs, its outcome is not unknown, only late. A person who was asked about it now
would see no payment, approve, and get two. So the run stays owned until the tool ends, and the
tool's own thread records its result: by then the run's event loop may be gone.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from anabranch.errors import Error


class Stragglers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._afterwards: Callable[[], None] | None = None
        self.none_left = threading.Event()
        self.none_left.set()

    def add(self, work: Future[Any], record: Callable[[], None]) -> None:
        """Has the thread call `record` when its work is done."""

        def finish(_: object) -> None:
            try:
                with suppress(Error):  # the run has gone on without it, or the store is lost
                    record()
            finally:
                self._ended()

        with self._lock:
            self._running += 1
            self.none_left.clear()
        work.add_done_callback(finish)

    def defer(self, action: Callable[[], None]) -> bool:
        """Leaves an action to the last of them. False if there is none to leave it to."""
        with self._lock:
            self._afterwards = action if self._running else None
            return self._running > 0

    def _ended(self) -> None:
        with self._lock:
            self._running -= 1
            if self._running:
                return
            action = self._afterwards
        try:
            if action is not None:
                action()
        finally:
            self.none_left.set()
