"""Commands that look at runs and take their files: show, diff, export and commit."""

from __future__ import annotations

import sys
from typing import Any

from anabranch import _objects
from anabranch._cli import auditing
from anabranch._cli.commands import Args, Commands, spell
from anabranch._cli.output import indented, note, say, say_json, table
from anabranch._cli.reports import describe_pending, outcome, report
from anabranch._run.journal.trails import read_entries
from anabranch._run.run import load_run
from anabranch._run.stored import StoredRun, load_session
from anabranch._run.summary import Summary, summary_of
from anabranch._session import graph
from anabranch._session.chunk import ChunkData
from anabranch._session.session import Session, node_of
from anabranch._text import count, one_line, printable
from anabranch.errors import Error, UsageError
from anabranch.stores._index import spelled

_COLOURS = {"+": "32", "-": "31", "@": "36", "d": "1"}


def register(commands: Commands) -> None:
    auditing.add_views(commands.add("show", show, "show a run or a Session, and its conversation"))
    commands.add("diff", diff, "print what a run changed in its files, as a patch")
    exported = commands.add("export", export, "write a run's files to a folder")
    exported.add_argument("folder", metavar="FOLDER")
    exported.add_argument(
        "--conflicts",
        choices=("refuse", "markers"),
        default="refuse",
        help="markers: write what merges, and mark the rest (default: write nothing)",
    )
    committed = commands.add("commit", commit, "commit a run's files on a new git branch")
    committed.add_argument("--branch", required=True, metavar="NAME", help="the branch to create")
    committed.add_argument("-m", "--message", help="default: the start of the task")
    committed.add_argument(
        "--repository", metavar="FOLDER", help="default: the folder that was imported, else ."
    )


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


def show(args: Args) -> None:
    if auditing.show_view(args):
        return
    if _names_session(args):
        _show_session(args, subject(args))
    else:
        _show_run(args, summary_of(StoredRun.load(args.id, args.store)))


def _show_session(args: Args, session: Session) -> None:
    if args.json:
        _say_with_chunks({**outcome(session), "usage": session.usage}, session)
    else:
        _say_conversation({"id": session.id, "usage": session.usage}, session)


def _show_run(args: Args, run: Summary) -> None:
    facts = report(run)
    session = _latest(run) if run.result is None else run.result
    if args.json:
        _say_with_chunks(facts, session)
        return
    heading = {name: facts[name] for name in ("id", "status", "flow", "source", "model", "usage")}
    if run.state.thread:
        heading["thread"] = run.state.thread
    if run.state.tags:
        heading["tags"] = " ".join(spelled(run.state.tags))
    if run.state.reuse:
        heading["reused"] = run.state.reused
    heading["session"] = session.id
    _say_conversation(heading, session)
    if facts["error"]:
        what = "It failed" if run.state.fault else "It cannot go on"
        say(f"\n{what}:\n{indented(facts['error'])}")
    for item in run.pending:
        say(f"\n{describe_pending(args, run.id, item)}")


def _latest(run: Summary) -> Session:
    """Where a run without a result has got to."""
    for entry in reversed(read_entries(run.store, run.id)):
        if id := entry.record.node or entry.record.input:
            return load_session(id, store=run.store)
    return run.input


def _chunks(session: Session) -> list[ChunkData]:
    return [placed.chunk for placed in graph.conversation(node_of(session))]


def _say_conversation(heading: dict[str, Any], session: Session) -> None:
    heading = {**heading, "conflicts": ", ".join(session.conflicts)}
    table((name, value) for name, value in heading.items() if value)
    for chunk in _chunks(session):
        calls = [f"{call.name} {call.arguments}" for call in chunk.detail.calls]
        lines = [chunk.text, *calls] if chunk.kind == "tool_call" else [*calls, chunk.text]
        lines += [f"(attached: {file.name})" for file in chunk.files]
        lines += [f"(source: {one.title} {one.url})" for one in chunk.detail.citations]
        say(f"\n{one_line(chunk.author)} ({chunk.kind})")
        say(indented("\n".join(filter(None, lines))))


def _say_with_chunks(facts: dict[str, Any], session: Session) -> None:
    say_json({**facts, "chunks": [_chunk(chunk) for chunk in _chunks(session)]})


def _chunk(chunk: ChunkData) -> dict[str, object]:
    calls = [{"tool": call.name, "arguments": call.arguments} for call in chunk.detail.calls]
    said: dict[str, object] = {
        "id": chunk.id,
        "kind": chunk.kind,
        "author": chunk.author,
        "text": chunk.text,
    }
    if cited := chunk.detail.citations:
        said["citations"] = [{"url": one.url, "title": one.title} for one in cited]
    return {**said, "calls": calls, "files": [file.name for file in chunk.files]}


def diff(args: Args) -> None:
    new = subject(args)
    if _names_session(args):
        start = new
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


def commit(args: Args) -> None:
    session = subject(args)
    message = args.message
    if message is None:
        task = next((chunk.text for chunk in session.chunks if chunk.kind == "message"), "")
        message = one_line(task, 72) or f"Apply the work of {args.id}"
    repository = args.repository or node_of(session).folder or "."
    id = session.commit(repository, branch=args.branch, message=message)
    if args.json:
        say_json({"commit": id, "branch": args.branch})
    else:
        say(id)
    note(f"Committed on the branch {args.branch} in {repository}.")


def export(args: Args) -> None:
    if not args.folder:
        raise UsageError("FOLDER is empty. Name a folder; the current one is `.`.")
    paths = subject(args).files.export(args.folder, conflicts=args.conflicts)
    if args.json:
        say_json(paths)
    else:
        for path in paths:
            say(path.replace("\n", "\\n"))
    note(f"{count(len(paths), 'path')} changed in {args.folder}.")
