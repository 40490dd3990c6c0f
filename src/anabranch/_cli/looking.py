"""Commands that look at runs and take their files: runs, show, diff and export."""

from __future__ import annotations

import sys
from typing import Any, get_args

from anabranch import _objects
from anabranch._cli import auditing, output
from anabranch._cli.commands import Args, Commands, spell
from anabranch._cli.output import indented, note, say, say_json, table
from anabranch._cli.reports import describe_pending, listing, outcome, summary
from anabranch._run.run import Run, list_runs, load_run, stored_of
from anabranch._run.stored import load_session, status_of
from anabranch._session import graph
from anabranch._session.chunk import ChunkData
from anabranch._session.session import Session, node_of
from anabranch._text import count, one_line, printable
from anabranch.errors import Error, UsageError
from anabranch.stores._protocol import Status

_COLOURS = {"+": "32", "-": "31", "@": "36", "d": "1"}


def register(commands: Commands) -> None:
    listed = commands.add("runs", runs, "list runs, newest first", run=False)
    listed.add_argument("--status", choices=get_args(Status), help="only runs in this state")
    auditing.add_views(commands.add("show", show, "show a run or a Session, and its conversation"))
    commands.add("diff", diff, "print what a run changed in its files, as a patch")
    exported = commands.add("export", export, "write a run's files to a folder")
    exported.add_argument("folder", metavar="FOLDER")


def _names_session(args: Args) -> bool:
    return _objects.is_id(args.id) and args.store.run(args.id) is None


def subject(args: Args) -> Session[Any]:
    """The Session that ID names: a run's result, or any stored Session."""
    if _names_session(args):
        return load_session(args.id, store=args.store)
    run = load_run(args.id, store=args.store)
    if run.status != "done":
        way = spell(args, "show", run.id)
        raise Error(f"Run {run.id} is {run.status}, so it has no result. See: {way}")
    return run.result


def runs(args: Args) -> None:
    found = list_runs(store=args.store, status=args.status)
    if args.json:
        say_json([listing(run) for run in found])
    elif found:
        table([("ID", "STATUS", "FLOW", "STARTED", "TOKENS", "COST"), *map(_row, found)], (4, 5))
    else:
        note(f"There are no {args.status + ' ' if args.status else ''}runs in {args.store.url}.")


def _row(run: Run[Any]) -> tuple[str, ...]:
    row, started = stored_of(run).row, f"{run.created.astimezone():%Y-%m-%d %H:%M}"
    return (
        run.id,
        status_of(row),
        run.flow,
        started,
        f"{row.usage.tokens:,}",
        output.cost(row.usage),
    )


def show(args: Args) -> None:
    if auditing.show_view(args):
        return
    run = None if _names_session(args) else load_run(args.id, store=args.store)
    if run is None:
        session = subject(args)
        facts = {**outcome(session), "usage": session.usage}
    else:
        facts = summary(run)
        session = run.result if facts["result"] else _latest(run)
    chunks = [entry.chunk for entry in graph.conversation(node_of(session))]
    if args.json:
        say_json({**facts, "chunks": [_chunk(chunk) for chunk in chunks]})
        return
    shown = {name: facts.get(name) for name in ("id", "status", "flow", "source", "model")}
    shown |= {"usage": facts["usage"], "reused": facts.get("reuse") and facts["reused"]}
    shown |= {"session": run and session.id, "conflicts": ", ".join(session.conflicts)}
    table((name, value) for name, value in shown.items() if value)
    for chunk in chunks:
        calls = [f"{call.name} {call.arguments}" for call in chunk.detail.calls]
        lines = [chunk.text, *calls] if chunk.kind == "tool_call" else [*calls, chunk.text]
        lines += [f"(attached: {file.name})" for file in chunk.files]
        say(f"\n{one_line(chunk.author)} ({chunk.kind})")
        say(indented("\n".join(filter(None, lines))))
    if run is not None:
        if facts["error"]:
            say(f"\nIt failed:\n{indented(facts['error'])}")
        for item in facts["pending"]:
            say(f"\n{describe_pending(args, run, item)}")


def _latest(run: Run[Any]) -> Session[Any]:
    """Where a run without a result has got to."""
    from anabranch._run.journal.trails import read_entries

    records = (entry.record for entry in reversed(read_entries(stored_of(run).store, run.id)))
    id = next(filter(None, (item.node or item.input for item in records)), None)
    return run.input if id is None else load_session(id, store=stored_of(run).store)


def _chunk(chunk: ChunkData) -> dict[str, object]:
    calls = [{"tool": call.name, "arguments": call.arguments} for call in chunk.detail.calls]
    said = {"id": chunk.id, "kind": chunk.kind, "author": chunk.author, "text": chunk.text}
    return {**said, "calls": calls, "files": [file.name for file in chunk.files]}


def diff(args: Args) -> None:
    start = new = subject(args)
    if _names_session(args):
        while start.parents:
            start = start.parents[0]
    else:
        start = load_run(args.id, store=args.store).input
    patch = new.files.diff(start.files)
    if args.json:
        say_json({"from": start.id, "to": new.id, "patch": patch})
    elif sys.stdout.isatty():
        _show_patch(patch)
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(patch.encode("utf-8", "surrogateescape"))


def _show_patch(patch: str) -> None:
    from rich.console import Console

    console = Console()
    coloured = console.color_system is not None and not console.no_color
    for line in patch.split("\n")[:-1]:
        colour = coloured and _COLOURS.get(line[:1])
        print(f"\x1b[{colour}m{printable(line)}\x1b[0m" if colour else printable(line))


def export(args: Args) -> None:
    if not args.folder:
        raise UsageError("FOLDER is empty. Name a folder; the current one is `.`.")
    paths = subject(args).files.export(args.folder)
    if args.json:
        say_json(paths)
    else:
        for path in paths:
            say(path.replace("\n", "\\n"))
    note(f"{count(len(paths), 'path')} changed in {args.folder}.")
