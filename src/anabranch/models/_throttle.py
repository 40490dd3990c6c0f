"""How many calls an endpoint is sent at once.

Servers do not say how many they take, and a fixed guess is either slow or refused. So the limit
starts open. A refusal shrinks it to the number of calls that the server is serving, and answers
widen it again: warily just after a refusal, and faster the longer all is calm.
"""

from __future__ import annotations

import asyncio
from time import monotonic

from anabranch._net.gate import Gate
from anabranch._platform import around_fork
from anabranch.models._warming import Prefixes

OPEN = 1024
"""The widest that an endpoint's limit gets unasked. Many thousands of connections at once time out
before the loop gets round to them, and each holds a copy of its request."""
_CALM_SECONDS = 10
_FORGET_SECONDS = 300
_MOST_PAUSES = 5


class Throttle(Gate):
    """The gate of one model at one address, for the whole process."""

    def __init__(self) -> None:
        super().__init__(OPEN)
        self.answers = 0
        self.prefixes = Prefixes()
        self.failures = 0
        """The tries that met a passing fault since the last answer."""
        self.down_until = 0.0
        """Until when calls that have a fallback go straight to it. 0 while the endpoint is up."""
        self._widest: float = OPEN
        self._pauses = 0
        """How often the whole queue has waited since the last answer."""
        self._refused_at = 0.0
        self._resume_at = 0.0

    async def acquire(self) -> None:
        await super().acquire()
        if self._pauses and (pause := self._resume_at - monotonic()) > 0:
            try:
                await asyncio.sleep(pause)
            except BaseException:
                self.release()
                raise

    def allow(self, calls: int) -> None:
        """Lets the limit grow to this many calls, if it could not yet."""
        with self._lock:
            if calls > self._widest:
                if self._width == self._widest:
                    self._width = calls
                self._widest = calls

    def answered(self) -> None:
        with self._lock:
            self.answers += 1
            self._pauses = 0
            self.failures = 0
            self.down_until = 0.0
            if self._width < self._widest:
                self._width = min(self._width + self._growth(), self._widest)

    def _growth(self) -> float:
        """What one answer adds. A round has as many answers as the gate is wide."""
        calm = monotonic() - self._refused_at
        if calm > _FORGET_SECONDS:
            return self._widest
        if calm > _CALM_SECONDS:
            return 1  # doubles it in a round
        return max(0.1, 1 / self._width)  # a tenth in a round, and at least one call

    def refused(self, delay: float) -> None:
        """The server turned this call away, so the others in flight are as many as it takes."""
        with self._lock:
            others = self._inside - 1
            self._width = max(1, min(self._width, others))
            self._refused_at = monotonic()
            # Nothing is getting through, so the queue waits too. But not for ever: if the
            # server never relents, each call must get to use up its tries.
            if not others and self._pauses < _MOST_PAUSES:
                self._pauses += 1
                self._resume_at = self._refused_at + delay


_throttles: dict[str, Throttle] = {}


def throttle_of(endpoint: str) -> Throttle:
    return _throttles.get(endpoint) or _throttles.setdefault(endpoint, Throttle())


around_fork(after_in_child=_throttles.clear)
