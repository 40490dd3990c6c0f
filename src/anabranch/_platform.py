"""What differs on Windows, for the modules that should not have to know.

Two larger differences have places of their own: what a folder can hold, in `_files/holding.py`,
and how commands run, in `sandboxes/_windows`.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence

WINDOWS = sys.platform == "win32"

_SIGNAL_POLL_SECONDS = 0.1


def around_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is a fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def acquire_interruptibly(lock: threading.Lock) -> None:
    """Windows delivers Ctrl-C only once a wait for a lock has ended."""
    while not lock.acquire(timeout=_SIGNAL_POLL_SECONDS if WINDOWS else -1):
        pass


def command_line(words: Sequence[str]) -> str:
    """A command for a person to paste into their shell."""
    if not WINDOWS:
        import shlex

        return shlex.join(words)
    import re

    # Double quotes are the only ones that cmd and PowerShell both read.
    def quoted(word: str) -> str:
        is_plain = re.fullmatch(r"[\w+=:./\\-]+", word)
        return word if is_plain else '"{}"'.format(word.replace('"', '""'))

    return " ".join(map(quoted, words))
