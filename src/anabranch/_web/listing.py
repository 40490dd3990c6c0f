"""Runs as the viewer lists and heads them."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anabranch._audit.report import Spent
from anabranch._audit.trace import Trace, failure
from anabranch._run import record
from anabranch._run.record import State
from anabranch._run.run import Run
from anabranch._run.states import Topic as Kind
from anabranch._run.stored import status_of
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
    kind: Kind
    agent: str
    tool: str | None
    args: str | None
    """As JSON text, so that a browser neither rounds a number nor reorders the keys."""
    question: str | None
    schema: dict[str, Any] | None
    node: str


@dataclass(frozen=True)
class Head:
    """A run's state. `version` changes whenever any answer about it may have."""

    run: Listed
    version: str
    error: str | None
    pending: list[Waiting]
    resume: str
    """The command that makes it go on."""


def _listed(store: Store, rows: Sequence[RunRow]) -> list[Listed]:
    states = [_state(row) for row in rows]
    ids = list({state.input for state in states if state.input})
    try:
        nodes = {id: Encoded(data) for id, data in store.read(ids).items()}
        steps = read_steps(nodes, reader(store), store)
    except StoreError:  # one damaged run must not hide the others
        steps = {}
    prompts = {id: brief(s.chunks[-1].text, 200) for id, s in steps.items() if s.chunks}
    return [
        Listed(
            row.id,
            state.flow,
            row.status if state is _UNREADABLE else status_of(row),
            prompts.get(state.input or "", ""),
            row.created,
            state.seconds,
            row.usage,
        )
        for row, state in zip(rows, states, strict=True)
    ]


def _state(row: RunRow) -> State:
    try:
        return record.decode(row.data, State)
    except StoreError:  # opening the run says why
        return _UNREADABLE


def listing(store: Store, search: str, limit: int) -> Listing:
    rows, words = store.runs(), search.casefold().split()
    if not words:
        return Listing(_listed(store, rows[:limit]), len(rows))
    texts = [(r, f"{r.id} {r.flow} {r.status} {r.prompt}".casefold()) for r in _listed(store, rows)]
    found = [run for run, text in texts if all(word in text for word in words)]
    return Listing(found[:limit], len(found))


def head(trace: Trace, run: Run) -> Head:
    row = trace.row
    pending = [
        Waiting(
            item.id,
            item.kind,
            item.agent,
            item.tool,
            (item._entry.record.info or {}).get("args"),  # noqa: SLF001 - the note
            item.question,
            item.schema,
            trace.final(item._entry.record.input or ""),  # noqa: SLF001 - the note
        )
        for item in run.pending
    ]
    return Head(
        _listed(trace.store, [row])[0],
        f"{row.status} {row.updated} {len(trace.entries)} {len(pending)}",
        failure(trace.state),
        pending,
        shlex.join(["anabranch", "resume", run.id]),
    )
