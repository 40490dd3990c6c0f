"""Runs as the viewer lists and heads them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anabranch._audit.report import Spent
from anabranch._audit.trace import Trace
from anabranch._audit.why import Failure, failure_of
from anabranch._platform import command_line
from anabranch._run.journal.trails import Entry
from anabranch._run.listing import find_runs
from anabranch._run.record import State
from anabranch._run.run import pending_of
from anabranch._run.states import Topic
from anabranch._run.stored import StoredRun
from anabranch._run.summary import Outline, outline_of, summary_of
from anabranch._session.session import node_of
from anabranch._session.step import Encoded, read_steps
from anabranch._text import brief
from anabranch.errors import StoreError
from anabranch.stores._protocol import RunRow, Status, Store
from anabranch.stores._transfer import reader

_UNREADABLE = State(flow="(unreadable)")


@dataclass(frozen=True)
class Listed:
    """A run in the list. `prompt` is the start of its input's last turn."""

    id: str
    flow: str
    status: Status
    prompt: str
    created: float
    seconds: float
    usage: Spent


@dataclass(frozen=True)
class Listing:
    """The newest runs that match, and how many match in all."""

    runs: list[Listed]
    total: int


@dataclass(frozen=True)
class Waiting:
    """A pending item, and the Session at which it waits."""

    id: str
    kind: Topic
    agent: str
    tool: str | None
    args: str | None
    """As JSON text, so that a browser neither rounds a number nor reorders the keys."""
    question: str | None
    schema: dict[str, Any] | None
    node: str
    branch: str


@dataclass(frozen=True)
class Settled:
    """What became of a pending item, such as "approved by ada". None if nobody settled it."""

    outcome: str | None


@dataclass(frozen=True)
class Head:
    """A run's state. `version` changes whenever any answer about it may have."""

    run: Listed
    version: str
    error: str | None
    failure: Failure | None
    pending: list[Waiting]
    resume: str
    """The command that makes it go on."""


def _outline(store: Store, row: RunRow) -> Outline:
    try:
        return outline_of(StoredRun(store, row))
    except StoreError:  # opening the run says why
        return Outline(row.id, row.status, row.created, row.usage, _UNREADABLE)


def _prompts(store: Store, runs: Sequence[Outline]) -> dict[str | None, str]:
    """By the id of the input."""
    ids = list({run.state.input for run in runs if run.state.input})
    try:
        nodes = {id: Encoded(data) for id, data in store.read(ids).items()}
        steps = read_steps(nodes, reader(store), store)
    except StoreError:  # one damaged run must not hide the others
        return {}
    return {id: brief(step.chunks[-1].text, 200) for id, step in steps.items() if step.chunks}


def _listed(store: Store, rows: Sequence[RunRow]) -> list[Listed]:
    runs = [_outline(store, row) for row in rows]
    prompts = _prompts(store, runs)
    return [
        Listed(
            id=run.id,
            flow=run.state.flow,
            status=run.status,
            prompt=prompts.get(run.state.input, ""),
            created=run.created,
            seconds=run.state.seconds,
            usage=run.usage,
        )
        for run in runs
    ]


def listing(store: Store, search: str, limit: int) -> Listing:
    rows = [run.row for run in find_runs(store)]
    words = search.casefold().split()
    if not words:
        return Listing(_listed(store, rows[:limit]), len(rows))
    found = [run for run in _listed(store, rows) if _mentions(run, words)]
    return Listing(found[:limit], len(found))


def _mentions(run: Listed, words: list[str]) -> bool:
    text = f"{run.id} {run.flow} {run.status} {run.prompt}".casefold()
    return all(word in text for word in words)


def head(trace: Trace, run: StoredRun) -> Head:
    """`run` may be newer than the trace, so that what was just settled is gone at once."""
    summary = summary_of(run)
    row = trace.row
    return Head(
        run=_listed(trace.store, [row])[0],
        version=f"{row.status} {row.updated} {len(trace.entries)} {len(summary.waiting)}",
        error=summary.error,
        failure=failure_of(trace),
        pending=[_waiting(trace, note) for note in summary.waiting],
        resume=command_line(["anabranch", "resume", run.id, "--store", trace.store.url]),
    )


def _waiting(trace: Trace, note: Entry) -> Waiting:
    item = pending_of(note, trace.store)
    known = trace.sessions.get(note.record.input or "")
    return Waiting(
        id=item.id,
        kind=item.kind,
        agent=item.agent,
        tool=item.tool,
        args=(note.record.info or {}).get("args"),
        question=item.question,
        schema=item.schema,
        node=trace.final(note.record.input or ""),
        branch=(known or node_of(item.session)).branch,
    )
