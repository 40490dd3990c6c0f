"""A run as a client follows it: finished calls, settled items, pieces of text, and its status.

Calls and settlements are read from the journal, and carry their place in it. So any server on the
store can go on where a client left off, whoever executes the run. Pieces are not stored, and come
from this process's `Relay`. The two are merged by time, so that a call follows its own pieces. Only
on a cluster are pieces in the journal too, as `notes.py` describes.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias

from anabranch._audit.trace import spent
from anabranch._bridge import in_thread
from anabranch._run.events import Event
from anabranch._run.journal.trails import Entry, read_entries, steps_of
from anabranch._run.states import Kind, Stage
from anabranch._run.stored import short_id
from anabranch._run.summary import Summary, stated
from anabranch._serve.lookout import ENDED
from anabranch._serve.notes import events_in
from anabranch._serve.relay import PIECES, Follower
from anabranch._serve.supervisor import Supervisor
from anabranch._session.message import ToolCall
from anabranch._session.step import Step
from anabranch._session.usage import Usage
from anabranch.stores import RunRow, Store

_POLL_SECONDS = 0.5
_CLUSTER_POLL_SECONDS = 0.1
_POLLS_PER_SECOND = 100
"""Of all feeds together. What a run does in this process wakes its feeds sooner."""
GATHER_SECONDS = 0.03
"""How long pieces are left to gather, so that they go out several at a time."""
_PAGE = 200


class FinishedCall(NamedTuple):
    """`place` is its row's in the journal, and `calls` are those that a model asked for."""

    place: int
    id: str
    kind: Kind
    name: str
    agent: str
    scope: str
    text: str
    calls: list[ToolCall]
    error: str | None
    started: float
    seconds: float
    usage: Usage

    @property
    def ended(self) -> float:
        return self.started + self.seconds


class SettledItem(NamedTuple):
    """A person's word on the pending item `id`."""

    place: int
    id: str
    action: str
    by: str | None
    ended: float


_Recorded: TypeAlias = FinishedCall | SettledItem | Event
Update: TypeAlias = _Recorded | Summary
"""An `Event` is a piece. A `Summary` comes at the start, and whenever its gist changes."""


def poll_seconds(supervisor: Supervisor) -> float:
    least = _POLL_SECONDS if supervisor.terms.cluster is None else _CLUSTER_POLL_SECONDS
    return max(least, supervisor.relay.runs / _POLLS_PER_SECOND)


class Feed:
    """One client's place in one run. `after` is the last `place` that it has had."""

    def __init__(self, supervisor: Supervisor, id: str, after: int) -> None:
        self._supervisor = supervisor
        self._id = id
        self._after = after
        self._row: RunRow | None = None
        self._told: object = None
        self._has_ended = False

    async def updates(self, *, follow: bool) -> AsyncGenerator[list[Update], None]:
        """Batches, until the run has ended or the server stops. Without `follow`, what there is.

        While nothing happens, an empty batch comes now and then, to keep a connection alive by.
        It raises if the store is lost or the run is removed.
        """
        relay = self._supervisor.relay
        read_at = 0.0
        with relay.follow(self._id) as follower:
            while True:
                follower.woken.clear()
                is_last = relay.closed or not follow
                pause = poll_seconds(self._supervisor)
                if follower.stale or time.monotonic() - read_at >= pause:
                    read_at = time.monotonic()
                    async for batch in self._catch_up(follower):
                        yield batch
                else:
                    yield [*follower.until(math.inf)]
                if is_last or self._has_ended:
                    return
                await asyncio.sleep(GATHER_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await follower.woken.wait()

    async def _catch_up(self, follower: Follower) -> AsyncIterator[list[Update]]:
        follower.stale = False
        began = time.time()
        entries, news = await in_thread(self._read)
        batch: list[Update]
        for at in range(0, len(entries), _PAGE):
            page = entries[at : at + _PAGE]
            batch = []
            for update in await in_thread(partial(_updates_in, self._supervisor.store, page)):
                if not isinstance(update, Event):
                    batch += follower.until(update.ended)
                batch.append(update)
            yield batch
        # A later piece may follow an entry that this read did not see.
        batch = [*follower.until(began)]
        if news is not None:
            batch.append(news)
        yield batch

    def _read(self) -> tuple[list[Entry], Summary | None]:
        """The new entries, and how the run stands if that is news."""
        # The run before its journal, so that no entry can come after a final status.
        run = self._supervisor.load(self._id)
        if run.row == self._row and not self._supervisor.has_refused(run):
            return [], None
        summary = self._supervisor.summarise(run)
        entries = read_entries(run.store, self._id, after=self._after)
        self._row = run.row
        self._has_ended = summary.status in ENDED
        if entries:
            self._after = entries[-1].seq
        gist = summary.status, summary.error, [note.key for note in summary.waiting]
        is_news = gist != self._told
        self._told = gist
        return entries, summary if is_news else None


def _updates_in(store: Store, entries: Sequence[Entry]) -> list[_Recorded]:
    steps = steps_of(store, (entry.record for entry in entries))
    updates: list[_Recorded] = []
    for entry in entries:
        if entry.phase.stage is Stage.SETTLED:
            updates.append(_settled(entry))
        elif _is_told(entry):
            updates.append(_finished(entry, steps.get(entry.record.node or "")))
        else:
            updates += [one for one in events_in(entry) if one.type in PIECES and not one.replayed]
    return updates


def _is_told(entry: Entry) -> bool:
    """A client hears of each call once, and not of what the library looks up for itself."""
    item = entry.record
    lists_tools = item.kind is Kind.MCP
    finds_related_facts = item.kind is Kind.MEMORY and item.name == "related"
    return entry.is_call and not (item.carried or lists_tools or finds_related_facts)


def _settled(note: Entry) -> SettledItem:
    asked = note._replace(key=note.key_in(note.phase.at(Stage.PENDING)))
    verdict = note.record.value
    return SettledItem(
        note.seq, short_id(asked), verdict["action"], verdict["by"], note.record.started
    )


def _finished(entry: Entry, step: Step | None) -> FinishedCall:
    item = entry.record
    chunks = step.chunks if step else ()
    text = chunks[-1].text if chunks else ""
    error = stated(item.fault)
    if any(chunk.detail.failed for chunk in chunks):  # a failure that the agent was told of
        error = text
        text = ""
    return FinishedCall(
        place=entry.seq,
        id=short_id(entry),
        kind=item.kind,
        name=item.name,
        agent=item.agent,
        scope=entry.scope,
        text=text,
        calls=[call for chunk in chunks for call in chunk.detail.calls],
        error=error,
        started=item.started,
        seconds=item.seconds,
        usage=spent(item),
    )
