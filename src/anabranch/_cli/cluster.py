"""The worker command, and the flag that sends a run to a cluster."""

from __future__ import annotations

import argparse
import os
import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from anabranch._cli.commands import Args, Commands, add_upgrade_flag
from anabranch._cli.loading import load_flow
from anabranch._cli.output import note

if TYPE_CHECKING:
    from anabranch.temporal import Temporal


def register(commands: Commands) -> None:
    summary = "work on a cluster's runs of a workflow"
    parser = commands.add("worker", worker, summary, run=False, json=False)
    parser.add_argument("flow", metavar="FLOW", help="file.py:Name or module:Name")
    add_flag(parser, required=True)
    add_upgrade_flag(parser)
    parser.add_argument("--slots", type=int, default=32, help="branches at once (default: 32)")


def add_flag(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    parser.add_argument("--temporal", metavar="HOST:PORT", required=required, help="the cluster")


def engine_at(address: str) -> Temporal:
    """The cluster, with the settings that Temporal's own tools take from the environment."""
    from anabranch.temporal import Temporal

    names = {"namespace": "TEMPORAL_NAMESPACE", "api_key": "TEMPORAL_API_KEY"}
    settings: dict[str, Any] = {k: os.environ[v] for k, v in names.items() if os.environ.get(v)}
    if "api_key" in settings or os.environ.get("TEMPORAL_TLS", "").lower() in ("1", "true"):
        settings["tls"] = True
    return Temporal(address, **settings)


def worker(args: Args) -> None:
    engine, flow = engine_at(args.temporal), load_flow(args.flow)
    args.store.run("")  # a store that cannot be reached should fail here, not in every task
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    note(f"Working on {args.flow} for {args.temporal}, in {args.store.url}. Ctrl-C stops.")
    with suppress(KeyboardInterrupt):
        engine.work(flow, store=args.store, slots=args.slots, upgrade=args.upgrade)
