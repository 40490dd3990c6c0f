"""What is told of a run, by the command line, the service and the viewer alike.

`Run` reads the store afresh for each property, so two of its answers may be of different moments.
These are made from one reading of the run's row, and so fit together.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from anabranch._run.journal.trails import Entry
from anabranch._run.record import Fault, State
from anabranch._run.run import Pending, pending_of
from anabranch._run.stored import StoredRun, load_session
from anabranch._session.session import Session, node_of
from anabranch._session.usage import Usage
from anabranch.stores._protocol import Status, Store


@dataclass(frozen=True)
class Outline:
    """What a run's row says by itself, which is enough for a list."""

    id: str
    status: Status
    created: float
    usage: Usage
    state: State

    @property
    def created_at(self) -> datetime:
        return datetime.fromtimestamp(self.created, UTC)


@dataclass(frozen=True)
class Summary(Outline):
    """A run, with what it waits for. Its Sessions are read on first use, which blocks."""

    store: Store
    fault: Fault | None
    """Why it failed, or why it stays where it is although it could go on."""
    waiting: list[Entry]
    """The notes behind `pending`."""

    @property
    def error(self) -> str | None:
        return stated(self.fault)

    @property
    def pending(self) -> list[Pending]:
        return [pending_of(note, self.store) for note in self.waiting]

    @cached_property
    def input(self) -> Session:
        return load_session(self.state.input or "", store=self.store)

    @cached_property
    def result(self) -> Session | None:
        """None unless it is done."""
        if self.status != "done":
            return None
        return load_session(self.state.node or "", store=self.store)


def outline_of(run: StoredRun) -> Outline:
    return Outline(run.id, run.status, run.row.created, run.row.usage, run.state)


def summary_of(run: StoredRun) -> Summary:
    outline = outline_of(run)
    fault = outline.state.fault or outline.state.refusal
    return Summary(**vars(outline), store=run.store, fault=fault, waiting=run.waiting())


def output_of(session: Session) -> Any:
    """A Session's output as plain data, which needs none of the workflow's types."""
    return json.loads(node_of(session).output_json or "null")


def stated(fault: Fault | None) -> str | None:
    """Such as "KeyError: 'total'"."""
    if fault is None:
        return None
    name = fault.type.rpartition(":")[2]
    return f"{name}: {fault.message}"
