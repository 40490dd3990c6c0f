"""Whether to try a request again, and how long to wait first."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

FIRST_DELAY = 0.5
LONGEST_DELAY = 8.0
LONGEST_HINT = 120.0
"""A server that asks for a longer wait is given up on, and the run can be resumed later."""

# Its own generator, so that a retry does not disturb a program that seeded `random`.
_jitter = random.Random()


def is_passing(status: int) -> bool:
    """Whether another try may not meet this HTTP status."""
    is_server_fault = status >= 500 and status != 501
    return is_server_fault or status in (408, 429)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply's headers ask us to wait."""
    readings: tuple[Callable[[], float], ...] = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    )
    for read in readings:
        with suppress(KeyError, ValueError, OverflowError):
            if 0 <= (seconds := read()) < math.inf:
                return seconds
    return None


def delay(failures: int, hint: float | None) -> float | None:
    """The seconds to wait after so many failures, or None if the server's hint is too long."""
    if hint is not None and hint > 0:
        if hint > LONGEST_HINT:
            return None
        return hint + _jitter.uniform(0, min(hint / 10, 1))
    doublings = min(max(failures - 1, 0), 16)
    longest = min(FIRST_DELAY * 2.0**doublings, LONGEST_DELAY)
    return longest * _jitter.uniform(0.75, 1)


def come_back_later(hint: float | None) -> str:
    """A sentence for an error, if it was the hint that made us give up; else nothing."""
    if hint is None or hint <= LONGEST_HINT:
        return ""
    return f" The server asks for a wait of {hint:,.0f} s. Try again then."
