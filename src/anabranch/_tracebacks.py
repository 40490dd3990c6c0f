"""Keeping our own frames from burying the user's in a traceback."""

from __future__ import annotations

import os
import sys
import traceback
from asyncio import CancelledError
from types import TracebackType

from anabranch._secrets import scrub
from anabranch._text import shortened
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
_MOST_FRAMES = 20
_MOST_CAUSES = 5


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


def users_part(error: BaseException) -> str:
    """The user's frames of an exception and then of its causes, each with the innermost last."""
    lines = _users_lines(error)
    for _ in range(_MOST_CAUSES):
        cause = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
        if cause is None:
            break
        if inner := _users_lines(cause):
            lines += [f"Caused by {type(cause).__name__}:", *inner]
        error = cause
    return "\n".join(lines)


def _users_lines(error: BaseException) -> list[str]:
    frames = []
    for frame, number in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package != "anabranch" and package not in sys.stdlib_module_names:
            code = frame.f_code
            frames.append(traceback.FrameSummary(code.co_filename, number, code.co_name))
    # Libraries are left out, unless the user's own code is installed among them.
    own = [at for at in frames if "-packages" not in at.filename] or frames
    lines = []
    for at in own[-_MOST_FRAMES:]:
        lines.append(f'File "{_from_here(at.filename)}", line {at.lineno}, in {at.name}')
        if at.line:
            lines.append(f"  {shortened(scrub(at.line), 200)}")
    return lines


def _from_here(path: str) -> str:
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except OSError:  # the working directory was removed
        return path
