"""Keeping our own frames from burying the user's in a traceback."""

from __future__ import annotations

import sys
from asyncio import CancelledError
from types import TracebackType

from anabranch.errors import Error

_OURS = ("anabranch.", "aiohttp.", "asyncio.")
"""With what we wait in: a notebook takes seconds to colour the frames of an interrupted call."""
_PLUMBING = (
    "anabranch._bridge",
    "anabranch._flow.control.branches",
    "anabranch._flow.control.together",
    "anabranch._flow.layers.parallel",
    "anabranch._flow.naming",
    "anabranch._flow.workflow",
    "anabranch._run.calls",
    "anabranch._run.execution",
    "anabranch._run.passes",
    "anabranch._run.scope",
    "anabranch._run.start",
    "anabranch._run.turns",
    "anabranch._run.upgrading",
    "anabranch._run.watch",
)
"""Modules that only pass a call along."""


def shorten(error: BaseException) -> None:
    """Drops the frames that say nothing about this error. `python -X dev` keeps them all.

    Follow it with a bare `raise`, which adds no frame.
    """
    if sys.flags.dev_mode:
        return
    # Any other exception may be a fault of ours, whose report needs the frames that did the work.
    expected = isinstance(error, Error | CancelledError)
    hidden = _OURS if expected else _PLUMBING
    kept, at = [], error.__traceback__
    while at is not None:
        module = str(at.tb_frame.f_globals.get("__name__"))
        if not module.startswith(hidden) or not (expected or at.tb_next):
            kept.append(at)
        at = at.tb_next
    # Built anew, since several branches may be raising one exception.
    for old in reversed(kept):
        at = TracebackType(at, old.tb_frame, old.tb_lasti, old.tb_lineno)
    error.__traceback__ = at
