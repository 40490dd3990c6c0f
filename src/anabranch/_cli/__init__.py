"""The `anabranch` command."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from anabranch._cli import failures
from anabranch._cli.commands import Commands

GROUPS = (
    "running",
    "chatting",
    "settling",
    "listing",
    "looking",
    "auditing",
    "memory",
    "care",
    "cluster",
    "serving",
)
"""Modules of this package, each with a `register(commands)`. They import what is slow on use."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit code."""
    commands = Commands()
    for group in GROUPS:
        import_module(f"{__name__}.{group}").register(commands)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = commands.dispatch(sys.argv[1:] if argv is None else list(argv))
        sys.stdout.flush()
        return code
    except (Exception, KeyboardInterrupt) as error:
        if failures.reader_left(error):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return failures.BROKEN_PIPE
        return failures.report(error)
