"""The worker command, and the flag that sends a run to a cluster."""

from __future__ import annotations

import argparse
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from anabranch._cli.commands import Args, Commands, add_upgrade_flag
from anabranch._cli.loading import add_deps_flag, load_deps, load_flow, load_value
from anabranch._cli.output import note
from anabranch.errors import UsageError

if TYPE_CHECKING:
    from anabranch.temporal import Temporal


def register(commands: Commands) -> None:
    summary = "work on a cluster's runs of a workflow"
    parser = commands.add("worker", worker, summary, run=False, json=False)
    parser.add_argument("flow", metavar="FLOW", help="file.py:Name or module:Name")
    add_flag(parser, required=True)
    add_deps_flag(parser)
    add_deps_for_flag(parser)
    add_upgrade_flag(parser)
    parser.add_argument("--slots", type=int, default=32, help="branches at once (default: 32)")


def add_flag(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    parser.add_argument("--temporal", metavar="HOST:PORT", required=required, help="the cluster")


def add_deps_for_flag(parser: argparse.ArgumentParser) -> None:
    meaning = "a function that takes a user's id, and gives the deps for their runs"
    parser.add_argument("--deps-for", metavar="FILE.py:NAME", help=meaning)


def load_function(spec: str | None, flag: str) -> Callable[[Any], Any] | None:
    if spec is None:
        return None
    if not callable(found := load_value(spec, flag)):
        raise UsageError(f"{flag} names a function, and {spec} is none.")
    return found


def engine_at(address: str) -> Temporal:
    from anabranch.temporal import Temporal

    return Temporal(address, **_connection())


def _connection() -> dict[str, Any]:
    """The settings that Temporal's own tools take from the environment."""
    settings: dict[str, Any] = {}
    if namespace := os.environ.get("TEMPORAL_NAMESPACE"):
        settings["namespace"] = namespace
    if key := os.environ.get("TEMPORAL_API_KEY"):
        settings["api_key"] = key
    wants_tls = os.environ.get("TEMPORAL_TLS", "").lower() in ("1", "true")
    if key or wants_tls:
        settings["tls"] = True
    return settings


def worker(args: Args) -> None:
    engine = engine_at(args.temporal)
    flow = load_flow(args.flow)
    deps = load_deps(args.deps)
    deps_for = load_function(args.deps_for, "--deps-for")
    args.store.run("")  # a store that cannot be reached should fail here, not in every task
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    note(f"Working on {args.flow} for {args.temporal}, in {args.store.url}. Ctrl-C stops.")
    with suppress(KeyboardInterrupt):
        engine.work(
            flow,
            store=args.store,
            slots=args.slots,
            deps=deps,
            deps_for=deps_for,
            upgrade=args.upgrade,
        )
