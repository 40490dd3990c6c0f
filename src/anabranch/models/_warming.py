"""Sending one branch ahead, so that the others find their shared prefix in the provider's cache.

Some providers charge for writing a cache entry, and an entry can be read only once the reply that
wrote it has begun. A hundred forks sent at once would all pay to write the same one. So the first
call with a prefix leads, and the rest wait until its reply starts. They may be on other event
loops, so they wait on a thread-safe future.
"""

from __future__ import annotations

import asyncio
import threading
from collections import OrderedDict
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from anabranch.models._protocol import Request

_CACHE_SECONDS = 270
_WARMING_SECONDS = 60
_CHARACTERS_PER_TOKEN = 4
_CHARACTERS_PER_FILE = 4000


class _Prefix(NamedTuple):
    used_at: float
    started: Future[None]


class Prefixes:
    """The prefixes that one endpoint has cached, or is about to."""

    def __init__(self) -> None:
        self._known: OrderedDict[str, _Prefix] = OrderedDict()
        """Longest unused first."""
        # Reentrant, because the collector may close an abandoned call at any moment.
        self._lock = threading.RLock()

    async def lead_or_wait(self, key: str) -> Future[None] | None:
        """Waits until this prefix is cached. The first caller gets a future to `release`."""
        now = monotonic()
        with self._lock:
            self._forget_before(now - _CACHE_SECONDS)
            known = self._known.pop(key, None)
            started: Future[None] = known.started if known else Future()
            self._known[key] = _Prefix(now, started)
            if known is None:
                started.set_running_or_notify_cancel()  # so that no follower can cancel it
                return started
        if not started.done():
            with suppress(TimeoutError):
                async with asyncio.timeout(_WARMING_SECONDS):
                    await asyncio.wrap_future(started)
        return None

    def release(self, key: str, started: Future[None], *, warm: bool) -> None:
        """Lets the followers go. If the prefix is still cold, a later call will lead again."""
        if started.done():
            return
        if not warm:
            with self._lock:
                self._known.pop(key, None)
        with suppress(InvalidStateError):
            started.set_result(None)

    def _forget_before(self, moment: float) -> None:
        while self._known and next(iter(self._known.values())).used_at < moment:
            self._known.popitem(last=False)


def shares_at_least(request: Request, tokens: int) -> bool:
    """Whether the prefix before the fork is about this many tokens long, or longer."""
    if not request.shared_key:
        return False
    missing = tokens * _CHARACTERS_PER_TOKEN - len(request.instructions) - len(str(request.tools))
    for index in range(min(request.shared, len(request.messages))):
        message = request.messages[index]
        missing -= len(message.text) + _CHARACTERS_PER_FILE * len(message.files)
        if missing <= 0:
            break
    return missing <= 0
