"""The `anabranch` command."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from anabranch._cli import failures
from anabranch._cli.commands import Commands
from anabranch._platform import WINDOWS

GROUPS = (
    "running",
    "chatting",
    "settling",
    "listing",
    "looking",
    "auditing",
    "evaluating",
    "optimising",
    "memory",
    "care",
    "cluster",
    "serving",
)
"""Modules of this package, each with a `register(commands)`. They import what is slow on use."""


def _encoding() -> str | None:
    """Windows would write to a pipe or a file in a code page that lacks most characters."""
    return "utf-8" if WINDOWS and "PYTHONIOENCODING" not in os.environ else None


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit code."""
    commands = Commands()
    for group in GROUPS:
        import_module(f"{__name__}.{group}").register(commands)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", encoding=_encoding())
    try:
        code = commands.dispatch(sys.argv[1:] if argv is None else list(argv))
        sys.stdout.flush()
        return code
    except (Exception, KeyboardInterrupt) as error:
        if failures.reader_left(error):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return failures.BROKEN_PIPE
        return failures.report(error)
