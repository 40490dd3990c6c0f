"""Carries a run's events from a cluster's worker to the servers, as notes in its journal.

The store is all that a worker and a server are sure to share, and Temporal must not be given a
conversation. Notes go through the pass's own writer, so they keep their order and are fenced by
its lease. They are no effects: a resume and a replay ignore them.
"""

from __future__ import annotations

import asyncio
import os
from typing import Any

import msgspec
from msgspec.structs import replace

from anabranch._run.events import Event
from anabranch._run.journal.trails import Entry
from anabranch._run.journal.writer import Writer
from anabranch._run.record import Record, row_of
from anabranch._run.states import Kind, Phase, Stage
from anabranch._serve.relay import is_for_users

_GATHER_SECONDS = 0.1
_SCOPE = "0:(events)/"
"""Where the notes are: in the first generation, which every run has."""


class Herald:
    """Listens to one stretch of a run. `writer` is that of its latest pass."""

    def __init__(self) -> None:
        self.writer: Writer | None = None
        self._events: list[Event] = []
        self._timer: asyncio.TimerHandle | None = None

    def hear(self, event: Event) -> None:
        is_in_earlier_notes = event.replayed and event.type in ("text", "usage", "tool_result")
        if is_in_earlier_notes or not is_for_users(event):
            return
        last = self._events[-1] if self._events else None
        if last and last.type == event.type == "text" and last.scope == event.scope:
            self._events[-1] = replace(last, text=last.text + event.text)
        else:
            self._events.append(replace(event, run="", usage=None))
        # A pass that is only checking the record must write nothing, and it too has a start.
        if self._timer is None and event.type != "run_start":
            self._timer = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._write)

    def _write(self) -> None:
        self._timer = None
        if self.writer is not None:
            self.put_aside(self.writer)
            # A write that fails keeps its rows for the next, and the run learns of it there.
            self.writer.write().add_done_callback(asyncio.Future.exception)

    def put_aside(self, writer: Writer) -> None:
        """Leaves what has gathered for the writer's next write."""
        self.stop()
        if self._events:
            phase = Phase(Stage.SENT, os.urandom(8).hex())
            note = Record(
                kind=Kind.BRANCH, phase=str(phase), value=msgspec.to_builtins(self._events)
            )
            writer.put_aside([row_of(_SCOPE, note)])
            self._events = []

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def events_in(entry: Entry) -> list[Event]:
    """Empty, unless it is a herald's note."""
    is_a_note = entry.scope == _SCOPE and entry.record.kind is Kind.BRANCH
    heard: Any = entry.record.value if is_a_note else []
    return msgspec.convert(heard, list[Event])
