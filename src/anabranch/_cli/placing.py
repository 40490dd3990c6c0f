"""The flags that say where and how commands run."""

from __future__ import annotations

import argparse

from anabranch import _plugins
from anabranch._cli.commands import Args
from anabranch._session.placement import LOCAL, Sandbox, settings_of

_SETTINGS = ("setup", "network", "path", "inherit", "read_only")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sandbox").add_argument
    add(
        "--sandbox", help="local (the default), docker:IMAGE, local:unconfined or opensandbox:IMAGE"
    )
    add("--setup", metavar="COMMAND", help="install with this, once, for every branch")
    add("--network", action=argparse.BooleanOptionalAction, help="let commands use the network")
    add("--path", metavar="FOLDER", action="append", help="put this folder's programs on the PATH")
    add("--inherit", metavar="NAME", action="append", help="pass this variable on to commands")
    add("--read-only", metavar="FOLDER", action="append", help="let commands read this folder")


def is_given(args: Args) -> bool:
    return any(getattr(args, name) is not None for name in ("sandbox", *_SETTINGS))


def sandbox(args: Args, earlier: Sandbox = LOCAL) -> Sandbox | None:
    """None if no flag is given. Without `--sandbox`, the others are laid over the earlier one."""
    if not is_given(args):
        return None
    given = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    if args.sandbox is None:
        return Sandbox(earlier.spec, **settings_of(earlier) | given)
    from anabranch.sandboxes._pool import BUILTIN

    # A misspelt name is refused here, before a run has recorded it.
    _plugins.find("sandboxes", args.sandbox.partition(":")[0], BUILTIN)
    return Sandbox(args.sandbox, **given)
