"""Exceptions as messages and exit codes."""

from __future__ import annotations

import os
import sysconfig
import traceback

from anabranch._cli.commands import FAILED, WRONG_USAGE
from anabranch._cli.output import note
from anabranch.errors import Error, UsageError

INTERRUPTED, BROKEN_PIPE = 130, 141
"""As a shell reports SIGINT and SIGPIPE."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def report(error: BaseException) -> int:
    """Says what went wrong. Only an exception that is not ours shows where it came from."""
    if isinstance(error, KeyboardInterrupt):
        note("\nInterrupted.")
        return INTERRUPTED
    if isinstance(error, Error):
        note("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]))
        return WRONG_USAGE if isinstance(error, UsageError) else FAILED
    trace = traceback.TracebackException.from_exception(error)
    _keep_users_frames(trace)
    note("".join(trace.format()).rstrip())
    return FAILED


def reader_left(error: BaseException) -> bool:
    """Whether our own output was closed, as by `| head`, rather than a pipe of the workflow."""
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, BrokenPipeError) and frames[-1].filename.startswith(_PACKAGE)


def _keep_users_frames(trace: traceback.TracebackException) -> None:
    theirs = [f for f in trace.stack if not f.filename.startswith((_PACKAGE, "<frozen "))]
    library = sysconfig.get_path("stdlib")
    while theirs and theirs[0].filename.startswith(library) and "-packages" not in theirs[0][0]:
        del theirs[0]
    # With none of the user's frames it is a fault of ours, and a report needs them all.
    if theirs or hasattr(trace, "lineno"):  # a SyntaxError names its own place
        trace.stack = traceback.StackSummary.from_list(theirs)
    for inner in (trace.__cause__, trace.__context__, *(trace.exceptions or ())):
        if inner is not None:
            _keep_users_frames(inner)
