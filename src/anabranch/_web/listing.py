"""Runs and threads as the viewer lists them, and the head of a run's page."""

from __future__ import annotations

import re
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
from anabranch._text import brief
from anabranch.errors import StoreError, UsageError
from anabranch.stores._cards import cards_of, searchable
from anabranch.stores._index import Tags, check_thread_name, checked_tags, is_indexed, terms_of
from anabranch.stores._protocol import RunRow, Status, Store, ThreadRow

PAGE = 50

_EXCERPT = 200
_BEFORE_A_HIT = 30
_UNREADABLE = State(flow="(unreadable)")


@dataclass(frozen=True)
class Listed:
    """A run in the list. `prompt` is a part of its input's last turn."""

    id: str
    flow: str
    status: Status
    prompt: str
    created: float
    seconds: float
    usage: Spent
    tags: dict[str, str]
    thread: str | None


@dataclass(frozen=True)
class RunPage:
    """The newest runs that match. `older` is the `before` of the next page, if there is one."""

    items: list[Listed]
    older: str | None


@dataclass(frozen=True)
class ListedThread:
    """A thread in the list, with its latest turn unless it was rewound since."""

    name: str
    tags: dict[str, str]
    updated: float
    turn: Listed | None


@dataclass(frozen=True)
class ThreadPage:
    """Like `RunPage`."""

    items: list[ListedThread]
    older: str | None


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


def from_hit(hit: re.Match[str]) -> str:
    """The text that was searched, without its start if that would hide the hit."""
    if hit.start() < 2 * _BEFORE_A_HIT:
        return hit.string
    return "…" + hit.string[hit.start() - _BEFORE_A_HIT :]


def _excerpt(prompt: str, search: str) -> str:
    """Its start, or the part with the first word that was searched for."""
    terms = terms_of(search)
    found = terms and re.search(rf"(?<![a-z0-9]){re.escape(terms[0])}", prompt, re.IGNORECASE)
    return brief(from_hit(found) if found else prompt, _EXCERPT)


def _listed(store: Store, rows: Sequence[RunRow], search: str = "") -> list[Listed]:
    cards = cards_of({row.id: row.data for row in rows}, store.read)

    def listed(run: Outline) -> Listed:
        card = cards[run.id]
        prompt = card.text.removeprefix(searchable(run.id, run.state.flow, ""))
        return Listed(
            id=run.id,
            flow=run.state.flow,
            status=run.status,
            prompt=_excerpt(prompt, search),
            created=run.created,
            seconds=run.state.seconds,
            usage=run.usage,
            tags=card.tags,
            thread=card.thread,
        )

    return [listed(_outline(store, row)) for row in rows]


def runs(
    store: Store, search: str, status: Status | None, tags: Tags, before: str | None
) -> RunPage:
    found = find_runs(store, search=search, status=status, tags=tags, before=before, limit=PAGE + 1)
    rows = [run.row for run in found[:PAGE]]
    older = rows[-1].id if len(found) > PAGE else None
    return RunPage(_listed(store, rows, search), older)


def threads(store: Store, tags: Tags, before: str | None) -> ThreadPage:
    if not is_indexed(store):
        return ThreadPage([], None)
    last = None if before is None else _thread_at(before)
    found = store.threads(checked_tags(tags), last, PAGE + 1)
    shown = found[:PAGE]
    rows = [row for thread in shown if thread.turn and (row := store.run(thread.turn))]
    turns = {run.thread: run for run in _listed(store, rows)}
    listed = [ListedThread(one.name, one.tags, one.updated, turns.get(one.name)) for one in shown]
    older = f"{shown[-1].updated!r} {shown[-1].name}" if len(found) > PAGE else None
    return ThreadPage(listed, older)


def _thread_at(place: str) -> ThreadRow:
    """A page goes on from where its last thread was, since a new turn moves that to the top."""
    updated, _, name = place.partition(" ")
    check_thread_name(name)
    try:
        return ThreadRow(name, "", None, {}, 0, float(updated))
    except ValueError:
        raise UsageError("That is no page of the threads. Go to the newest.") from None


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
