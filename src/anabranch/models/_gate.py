"""Holding calls back: a limit that adapts to the server, and a wait for a warm prompt cache.

Both are shared by every event loop of the process, so they wait on thread-safe futures.
"""

from __future__ import annotations

import asyncio
import os
import threading
from collections import OrderedDict, deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from time import monotonic

OPEN = 1024
"""The widest that an endpoint's limit gets unasked. Many thousands of connections at once time out
before the loop gets round to them, and each holds a copy of its request."""
_CALM_SECONDS = 10
_FORGET_SECONDS = 300
_MOST_PAUSES = 5
_CACHE_SECONDS = 270
_WARMING_SECONDS = 60


class Gate:
    """How many calls may be in flight. It starts open, and shrinks to what the server accepts."""

    def __init__(self, limit: float = OPEN) -> None:
        self.answers = 0
        self._limit = self._widest = limit
        self._flying = self._pauses = 0
        self._throttled_at = self._resume_at = 0.0
        self._waiting: deque[Future[None]] = deque()
        self._warm: OrderedDict[str, tuple[float, Future[None]]] = OrderedDict()
        # Reentrant, because the collector may close an abandoned call at any moment.
        self._lock = threading.RLock()

    async def __aenter__(self) -> None:
        with self._lock:
            turn: Future[None] | None = None
            if self._flying + 1 <= self._limit and not self._waiting:
                self._flying += 1
            else:
                turn = Future()
                self._waiting.append(turn)
        try:
            if turn:
                await asyncio.wrap_future(turn)
            if self._pauses and (pause := self._resume_at - monotonic()) > 0:
                await asyncio.sleep(pause)
        except BaseException:
            if turn is None or not turn.cancel():
                self._leave()
            raise

    async def __aexit__(self, *exception: object) -> None:
        self._leave()

    def _leave(self) -> None:
        with self._lock:
            self._flying -= 1
            while self._waiting and self._flying + 1 <= self._limit:
                turn = self._waiting.popleft()
                if turn.set_running_or_notify_cancel():
                    self._flying += 1
                    turn.set_result(None)

    def allow(self, calls: int) -> None:
        """Lets the limit grow to this many calls, if it could not yet."""
        with self._lock:
            if calls > self._widest:
                self._limit = calls if self._limit == self._widest else self._limit
                self._widest = calls

    def answered(self) -> None:
        """Widens the limit: by a tenth a round at first, then doubling while all is calm."""
        with self._lock:
            self.answers += 1
            self._pauses = 0
            if self._limit < self._widest:
                calm = monotonic() - self._throttled_at
                step = 1 if calm > _CALM_SECONDS else max(0.1, 1 / self._limit)
                step = self._widest if calm > _FORGET_SECONDS else step
                self._limit = min(self._limit + step, self._widest)

    def throttled(self, delay: float) -> None:
        """The server turned this call away, so the others in flight are as many as it takes."""
        with self._lock:
            self._limit = max(1, min(self._limit, self._flying - 1))
            self._throttled_at = monotonic()
            # Nothing is getting through, so the queue waits too. But not for ever: if the
            # server never relents, each call must get to use up its tries.
            if self._flying == 1 and self._pauses < _MOST_PAUSES:
                self._pauses += 1
                self._resume_at = self._throttled_at + delay

    async def await_cache(self, key: str) -> Future[None] | None:
        """Waits until this prefix is cached. The first caller gets a future to settle instead."""
        now = monotonic()
        with self._lock:
            while self._warm and next(iter(self._warm.values()))[0] < now - _CACHE_SECONDS:
                self._warm.popitem(last=False)
            entry = self._warm.pop(key, None)
            started: Future[None] = entry[1] if entry else Future()
            self._warm[key] = now, started
            if entry is None:
                started.set_running_or_notify_cancel()  # so that no follower can cancel it
                return started
        if not started.done():
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(started), _WARMING_SECONDS)
        return None

    def release_cache(self, key: str, started: Future[None], *, warm: bool) -> None:
        """Lets the followers go. If the prefix is still cold, a later call will lead again."""
        if not started.done():
            if not warm:
                with self._lock:
                    self._warm.pop(key, None)
            with suppress(InvalidStateError):
                started.set_result(None)


_gates: dict[str, Gate] = {}


def gate_of(endpoint: str) -> Gate:
    return _gates.get(endpoint) or _gates.setdefault(endpoint, Gate())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_gates.clear)
