"""Exceptions as messages and exit codes."""

from __future__ import annotations

import errno
import os
import sysconfig
import traceback
from itertools import dropwhile

from anabranch._cli.commands import FAILED, WRONG_USAGE
from anabranch._cli.output import note
from anabranch._platform import WINDOWS
from anabranch.errors import Error, UsageError

INTERRUPTED = 130
BROKEN_PIPE = 141
"""As a shell reports SIGINT and SIGPIPE."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def report(error: BaseException) -> int:
    """Says what went wrong. Only an exception that is not ours gets a traceback."""
    if isinstance(error, KeyboardInterrupt):
        note("\nInterrupted.")
        return INTERRUPTED
    trace = traceback.TracebackException.from_exception(error)
    if not isinstance(error, Error):
        _keep_users_frames(trace)
        note("".join(trace.format()).rstrip())
        return FAILED
    lines = [f"error: {error}", *getattr(error, "__notes__", ())]
    if isinstance(error, UsageError):
        lines += [f"  at {at.filename}, line {at.lineno}" for at in _users_frames(trace)[-1:]]
    note("\n".join(lines))
    return WRONG_USAGE if isinstance(error, UsageError) else FAILED


def reader_left(error: BaseException) -> bool:
    """Whether our own output was closed, as by `| head`, rather than a pipe of the workflow."""
    origin = traceback.extract_tb(error.__traceback__)[-1].filename
    is_closed_pipe = isinstance(error, BrokenPipeError)
    if WINDOWS and isinstance(error, OSError) and error.filename is None:
        is_closed_pipe |= error.errno == errno.EINVAL
    return is_closed_pipe and origin.startswith(os.path.dirname(__file__))


def _users_frames(trace: traceback.TracebackException) -> list[traceback.FrameSummary]:
    """Those of the user's code, and of the libraries that it called."""
    frames = [at for at in trace.stack if not at.filename.startswith((_PACKAGE, "<frozen "))]
    python = sysconfig.get_path("stdlib")

    def built_in(at: traceback.FrameSummary) -> bool:
        return at.filename.startswith(python) and "-packages" not in at.filename

    return list(dropwhile(built_in, frames))


def _keep_users_frames(trace: traceback.TracebackException) -> None:
    # With none of the user's frames it is a fault of ours, and a report needs them all.
    theirs = _users_frames(trace)
    is_syntax_error = hasattr(trace, "lineno")
    if theirs or is_syntax_error:
        trace.stack = traceback.StackSummary.from_list(theirs)
    for inner in (trace.__cause__, trace.__context__, *(trace.exceptions or ())):
        if inner is not None:
            _keep_users_frames(inner)
