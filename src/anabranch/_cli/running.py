"""Commands that execute a workflow: run, resume, rerun and replay; and cancel."""

from __future__ import annotations

import argparse
import json
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from typing import Any

from anabranch._cli import asking, cluster, failures, inputs
from anabranch._cli.commands import DONE, FAILED, PAUSED, Args, Commands, add_upgrade_flag, spell
from anabranch._cli.loading import add_deps_flag, add_parameters_flag, flow_of, load_deps, load_flow
from anabranch._cli.output import note, say, say_json
from anabranch._cli.reports import describe_pending, report, say_report, summarise
from anabranch._flow.workflow import Workflow
from anabranch._run import start
from anabranch._run.divergence import way_on
from anabranch._run.events import Event
from anabranch._run.order import run_id, would_stop_again
from anabranch._run.record import State
from anabranch._run.run import Run, load_run
from anabranch._run.stored import FINISHED, StoredRun
from anabranch._session.session import Session, node_of
from anabranch._session.usage import Usage
from anabranch._text import count
from anabranch.errors import Diverged, Error, UsageError
from anabranch.progress import Progress

_FLOW = "file.py:Name or module:Name"


def register(commands: Commands) -> None:
    new = commands.add("run", run, "start a run", run=False)
    new.add_argument("flow", metavar="FLOW", help=_FLOW)
    resumed = commands.add("resume", resume, "go on with a run that stopped")
    replayed = commands.add("replay", replay, "execute a run again from its record, offline")
    again = commands.add("rerun", rerun, "start a new run that computes only what changed")
    for parser in (resumed, again):
        parser.add_argument(
            "--redo",
            metavar="TOOL",
            action="append",
            default=[],
            help="let this tool be called anew although it is not repeatable",
        )
    add_upgrade_flag(resumed)
    commands.add("cancel", cancel, "end a run for good")
    for parser in (new, again):
        inputs.add_input_flags(parser)
        inputs.add_tag_flag(parser, "tag the run, as in user=ada")
    for parser in (new, resumed, again):
        _add_live_flags(parser)
    for parser in (resumed, replayed, again):
        parser.add_argument("--flow", help=f"{_FLOW} (default: as the run remembers)")
    for parser in (new, resumed, replayed, again):
        add_parameters_flag(parser)


def _add_live_flags(parser: argparse.ArgumentParser) -> None:
    inputs.add_model_flags(parser)
    add_deps_flag(parser)
    cluster.add_flag(parser)
    parser.add_argument("--events", action="store_true", help="print events as lines of JSON")


def run(args: Args) -> int:
    id = run_id(args.new_id)
    is_new = args.store.run(id) is None
    with _stdout_kept(args):
        if is_new:
            flow = load_flow(args.flow, args.parameters)
        else:
            flow = flow_of(load_run(id, store=args.store), args.flow, args.parameters)
    if is_new:
        session = asking.offer_unconfined(args, inputs.new_session(args))
    elif inputs.gives_input(args):
        session = inputs.changed_session(args, load_run(id, store=args.store).input)
    else:
        session = None
    return _execute(args, flow, session, id, tags=inputs.tags(args))


def resume(args: Args) -> int:
    stored = load_run(args.id, store=args.store)
    if stored.status in FINISHED:
        return _conclude(args, stored)
    with _stdout_kept(args):
        flow = flow_of(stored, args.flow, args.parameters)
    return _execute(args, flow, None, args.id, upgrade=args.upgrade, redo=args.redo)


def rerun(args: Args) -> int:
    id = run_id(args.new_id)
    earlier = load_run(args.id, store=args.store)
    existing = _recorded(args, id)
    if existing is not None and existing.reuse != earlier.id:
        raise UsageError(f"There is already a run {id}. Give the new one another --id.")
    with _stdout_kept(args):
        flow = flow_of(earlier, args.flow, args.parameters)
    session = inputs.changed_session(args, earlier.input) if inputs.gives_input(args) else None
    tags = inputs.tags(args)
    return _execute(args, flow, session, id, reuse=earlier.id, redo=args.redo, tags=tags)


def replay(args: Args) -> int:
    stored = load_run(args.id, store=args.store)
    with _stdout_kept(args), _advice_spelled(args, args.id):
        flow = flow_of(stored, args.flow, args.parameters)
        replayed = start.replay(flow, args.id, store=args.store)
    note(f"Run {args.id} was replayed from its record, with no model or tool.")
    return _conclude(args, replayed)


def cancel(args: Args) -> int:
    stored = load_run(args.id, store=args.store)
    if stored.status == "done":
        raise Error(f"Run {stored.id} is already done, so there is nothing to cancel.")
    stored.cancel()
    if args.json:
        say_report(stored)
    else:
        how = "stopping" if stored.status == "running" else "cancelled"
        say(f"Run {stored.id} is {how}.")
    return DONE


def _recorded(args: Args, id: str) -> State | None:
    row = args.store.run(id)
    return None if row is None else StoredRun(args.store, row).state


def _stdout_kept(args: Args) -> AbstractContextManager[object]:
    """What the workflow prints must not get among JSON."""
    machine = args.json or getattr(args, "events", False)
    return redirect_stdout(sys.stderr) if machine else nullcontext()


@contextmanager
def terminated_gently() -> Iterator[None]:
    """A supervisor's SIGTERM stops child processes and is recorded, as Ctrl-C is."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def _advice_spelled(args: Args, id: str) -> Iterator[None]:
    """Makes the advice of a `Diverged` a command to copy. The library's knows none of our flags."""
    try:
        yield
    except Diverged as error:
        differences, _, advice = str(error).rpartition("\n")
        flags = _flags_given(args)
        if advice == way_on(id, finished=True):
            command = spell(args, "rerun", id, *flags)
            advice = f"To keep what is unchanged and compute the rest: {command}"
            error.args = (f"{differences}\n{advice}",)
        elif advice == way_on(id, finished=False):
            command = spell(args, "resume", id, *flags, "--upgrade")
            advice = f"To keep what has happened and go on under this code: {command}"
            error.args = (f"{differences}\n{advice}",)
        raise


def resume_command(args: Args, id: str) -> str:
    """Deps are never stored, so they must be named again."""
    deps = getattr(args, "deps", None)
    return spell(args, "resume", id, *(("--deps", deps) if deps else ()))


def _flags_given(args: Args) -> list[str]:
    """A run that diverged has recorded none of these, so they must be given again."""
    flags: list[str] = []
    for name in ("flow", "parameters", "model", "deps", "temporal"):
        if value := getattr(args, name, None):
            flags += [f"--{name}", value]
    for name, limit in getattr(args, "budget", None) or ():
        flags += ["--budget", f"{name}={'none' if limit is None else limit}"]
    return flags


class _Display:
    """Shows a run's events, as progress or as JSON."""

    def __init__(self, args: Args) -> None:
        self._prints_events = args.events
        self._stdout = sys.stdout  # as it is before the workflow's own printing is turned aside
        self._progress = Progress()
        self.has_started = False

    def shown(self) -> AbstractContextManager[object]:
        return nullcontext() if self._prints_events else self._progress

    def __call__(self, event: Event) -> None:
        self.has_started = True
        if self._prints_events:
            print(json.dumps(json.loads(event.to_json())), file=self._stdout, flush=True)
        else:
            self._progress(event)


def _execute(
    args: Args, flow: Workflow[Any], session: Session | None, id: str, **options: Any
) -> int:
    """Runs until the end, or until it waits for something that nobody settles here."""
    state = _recorded(args, id) or State()
    options["model"] = inputs.model(args)
    options["budget"] = inputs.budget(args, state.budget)
    with _stdout_kept(args):
        options["deps"] = load_deps(args.deps)
    if address := args.temporal or state.engine:
        options["engine"] = cluster.engine_at(address)
    display = _Display(args)
    postponed: set[str] = set()
    try:
        while True:
            with (
                _stdout_kept(args),
                terminated_gently(),
                _advice_spelled(args, id),
                display.shown(),
            ):
                ran = start.run(flow, session, id=id, store=args.store, on_event=display, **options)
            if not (ran.status == "paused" and asking.settle_inline(ran, postponed)):
                break
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        if not display.has_started or failures.reader_left(error):
            raise
        return _stopped(args, id, error)
    return _conclude(args, ran)


def _stopped(args: Args, id: str, error: BaseException) -> int:
    # The library's own advice knows nothing of --store.
    notes = getattr(error, "__notes__", [])
    notes[:] = [line for line in notes if not line.startswith(f"In run {id}.")]
    code = failures.report(error)
    is_refusal = isinstance(error, Diverged) or would_stop_again(id) in notes
    if not is_refusal:
        note(f"The work so far is kept. To go on: {resume_command(args, id)}")
    if args.json:
        say_report(load_run(id, store=args.store))
    return code if code == failures.INTERRUPTED else FAILED


def _conclude(args: Args, ran: Run[Any]) -> int:
    """Prints how a run stands and what can be done next, and gives the exit code."""
    run = summarise(ran)
    result = ran.result if run.status == "done" else None  # which this process may still hold
    if args.json:
        say_json(report(run))
    elif result is not None and not getattr(args, "events", False):
        say(result.text)
    sys.stdout.flush()
    note(f"Run {run.id} is {run.status}: {run.usage}.")
    if run.state.reuse is not None:
        _note_savings(run.state.reuse, run.state.reused)
    if run.status == "paused":
        for item in run.pending:
            note(describe_pending(args, run.id, item))
        note(f"Then: {resume_command(args, run.id)}")
        return PAUSED
    if result is None:
        return FAILED
    note(f"Its result is Session {result.id}.")
    if node_of(result).tree.id != node_of(run.input).tree.id:
        note(f"It changed files. See them: {spell(args, 'diff', run.id)}")
        note(f"Keep them: {spell(args, 'export', run.id, 'FOLDER')}")
    return DONE


def _note_savings(earlier: str, reused: Usage) -> None:
    calls = count(reused.requests, "model call")
    tokens = count(reused.tokens, "token")
    price = f" (${reused.cost:,.4f})" if reused.cost else ""
    note(f"It reused {calls} of {earlier}, which saved {tokens}{price}.")
