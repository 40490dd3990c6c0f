"""A semaphore for the whole process.

A server's capacity, or a machine's room for sandboxes, is shared by every event loop that uses
it. asyncio's semaphore belongs to one loop, and threading's would hold a thread for each of
thousands of waiting tasks. So a task waits here on a thread-safe future, which any thread can
settle.
"""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from concurrent.futures import Future


class Gate:
    """Lets `width` tasks through at a time, in order of arrival."""

    def __init__(self, width: float) -> None:
        self._width = width
        """A subclass may change it, under the lock. That takes effect as tasks come and go."""
        self._inside = 0
        self._waiting: deque[Future[None]] = deque()
        # Reentrant, because the collector may close an abandoned task at any moment.
        self._lock = threading.RLock()

    async def acquire(self) -> None:
        with self._lock:
            if self._has_room() and not self._waiting:
                self._inside += 1
                return
            turn: Future[None] = Future()
            self._waiting.append(turn)
        try:
            await asyncio.wrap_future(turn)
        except BaseException:
            turn_had_come = not turn.cancel()
            if turn_had_come:
                self.release()
            raise

    def release(self) -> None:
        """Any thread may call this."""
        with self._lock:
            self._inside -= 1
            while self._waiting and self._has_room():
                turn = self._waiting.popleft()
                if turn.set_running_or_notify_cancel():
                    self._inside += 1
                    turn.set_result(None)

    def _has_room(self) -> bool:
        return self._inside + 1 <= self._width

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *exception: object) -> None:
        self.release()
