"""Commands that question a stored run: why, blame, compare and the rest; and the viewer."""

from __future__ import annotations

import argparse
from functools import partial
from typing import TYPE_CHECKING

from anabranch._cli.commands import Args, Commands
from anabranch._cli.output import say
from anabranch._run.run import load_run

if TYPE_CHECKING:
    from anabranch._audit.report import Report

_QUESTIONS = {
    "why": "which branch gave the result, and what was discarded",
    "recalled": "which memories were recalled or committed",
    "dropped": "what compression and masking kept from the models",
}


def register(commands: Commands) -> None:
    for name, summary in _QUESTIONS.items():
        commands.add(name, partial(ask, name), summary)
    blamed = commands.add("blame", blame, "which tool call wrote each line of a file")
    blamed.add_argument("path", metavar="PATH")
    blamed.add_argument("--at", metavar="SESSION", help="in this Session instead of the result")
    compared = commands.add("compare", compare, "where two runs first part, and why", run=False)
    compared.add_argument("id", metavar="A", help="a run's id")
    compared.add_argument("other", metavar="B", help="the run to compare it with")
    viewer = commands.add("ui", ui, "serve the viewer on this machine", run=False, json=False)
    viewer.add_argument("--port", type=port, default=0, help="default: any free port")


def add_views(parser: argparse.ArgumentParser) -> None:
    """The further reports that `show` gives."""
    add = parser.add_argument_group("instead of the conversation").add_mutually_exclusive_group()
    add.add_argument("--spending", action="store_true", help="usage by agent and by branch")
    add.add_argument("--timeline", action="store_true", help="every call, with its id and time")
    add.add_argument("--request", metavar="CALL", help="what the model was sent in this call")
    add.add_argument("--lineage", choices=("jsonl", "mermaid"), help="the whole graph")


def show_view(args: Args) -> bool:
    """Prints the report that a flag of `add_views` asks for, if any does."""
    if args.spending or args.timeline:
        ask("spending" if args.spending else "timeline", args)
    elif args.request is not None:
        ask("request", args, args.request)
    elif args.lineage is not None:
        from anabranch import audit

        graph = audit.lineage(load_run(args.id, store=args.store))
        text = graph.to_jsonl() if args.lineage == "jsonl" else graph.to_mermaid()
        say(graph.to_json() if args.json else text.rstrip("\n"))
    else:
        return False
    return True


def ask(question: str, args: Args, *given: object, **named: str | None) -> None:
    from anabranch import audit

    report: Report = getattr(audit, question)(load_run(args.id, store=args.store), *given, **named)
    say(report.to_json() if args.json else str(report))


def blame(args: Args) -> None:
    ask("blame", args, args.path, node=args.at)


def compare(args: Args) -> None:
    ask("compare", args, load_run(args.other, store=args.store))


def port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"a port is a number from 0 to 65535, not {text!r}")
    return int(text)


def ui(args: Args) -> None:
    from anabranch._web import serve_viewer

    serve_viewer(args.store, port=args.port)
