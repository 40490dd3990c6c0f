"""A run as server-sent events. An event's id is its row's place in the journal.

So any server on the store can go on with a stream, whoever executes the run.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from anabranch._audit.calls import call_id
from anabranch._audit.report import to_json
from anabranch._audit.trace import failure, spent
from anabranch._bridge import in_thread
from anabranch._run.events import Event
from anabranch._run.journal.trails import Entry, read_entries
from anabranch._run.run import stored_of
from anabranch._run.states import Kind, Stage
from anabranch._session.step import Encoded, Step, read_steps
from anabranch._web import bodies
from anabranch._web.pieces import Follower
from anabranch._web.runner import ENDED, Runner
from anabranch.errors import Error
from anabranch.stores import RunRow, Store
from anabranch.stores._transfer import reader

_POLL_SECONDS, _GATHER_SECONDS, _PING_SECONDS = 0.5, 0.03, 15.0
_POLLS_PER_SECOND = 100
"""Of all streams together. What a run does in this process wakes its streams sooner."""
_PAGE = 200


class _Stored(NamedTuple):
    ended: float
    frame: str


def _frame(event: str, data: object, id: int | None = None) -> str:
    # The JSON is ASCII and on one line, so nothing in it can start a field of its own.
    place = "" if id is None else f"id: {id}\n"
    return f"{place}event: {event}\ndata: {to_json(data)}\n\n"


def _pieces(events: Iterable[Event]) -> Iterator[str]:
    for e in events:
        yield _frame(e.type, {"agent": e.agent, "scope": e.scope, "text": e.text})


def _call(entry: Entry, step: Step | None) -> dict[str, object]:
    item, chunks = entry.record, step.chunks if step else ()
    text, refused = chunks[-1].text if chunks else "", any(c.detail.failed for c in chunks)
    return {
        "id": call_id(entry),
        "kind": item.kind,
        "name": item.name,
        "agent": item.agent,
        "scope": entry.scope,
        "text": "" if refused else text,
        "calls": [{"tool": c.name, "args": c.arguments} for k in chunks for c in k.detail.calls],
        "error": text if refused else failure(item),
        "started": item.started,
        "seconds": item.seconds,
        "usage": spent(item),
    }


def _stored(store: Store, entries: Sequence[Entry]) -> Iterator[_Stored]:
    read = reader(store)
    nodes = read(list({entry.record.node for entry in entries if entry.record.node}))
    steps = read_steps({id: Encoded(data) for id, data in nodes.items()}, read, store)
    for entry in entries:
        item = entry.record
        if entry.phase.stage is Stage.SETTLED:
            id = entry.key_in(entry.phase.at(Stage.PENDING))[:12]
            word = {"id": id, "action": item.value["action"], "by": item.value["by"]}
            yield _Stored(item.started, _frame("settled", word, entry.seq))
        elif entry.is_call and item.kind is not Kind.MCP and not item.carried:
            call = _call(entry, steps.get(item.node or ""))
            yield _Stored(item.started + item.seconds, _frame("call", call, entry.seq))


class Feed:
    """One client's place in one run."""

    def __init__(self, runner: Runner, id: str, after: int) -> None:
        self._runner, self._id, self._after = runner, id, after
        self._row: RunRow | None = None
        self._told: object = None
        self._ended = False

    def _read(self) -> tuple[list[Entry], str]:
        """The new entries, and the run's status if that is news."""
        # The run before its journal, so that no entry can come after a final status.
        run = self._runner.load(self._id)
        if stored_of(run).row == self._row and self._runner.refusal(run) is None:
            return [], ""
        state = bodies.describe(self._runner, run)
        entries = read_entries(self._runner.store, self._id, after=self._after)
        self._row, self._ended = stored_of(run).row, state.status in ENDED
        self._after = entries[-1].seq if entries else self._after
        before, self._told = (
            self._told,
            (state.status, state.error, [item.id for item in state.pending]),
        )
        return entries, "" if before == self._told else _frame("status", state)

    async def _catch_up(self, follower: Follower) -> AsyncIterator[str]:
        follower.stale, began = False, time.time()
        entries, status = await in_thread(self._read)
        for at in range(0, len(entries), _PAGE):
            page = _stored(self._runner.store, entries[at : at + _PAGE])
            frames: list[str] = []
            read: list[tuple[float, str]] = await in_thread(partial(list, page))
            for ended, frame in read:
                frames += *_pieces(follower.until(ended)), frame
            yield "".join(frames)
        # A later piece may follow an entry that this read did not see.
        yield "".join([*_pieces(follower.until(began)), status])

    async def frames(self, *, follow: bool) -> AsyncIterator[str]:
        relay, read_at, sent_at = self._runner.relay, 0.0, time.monotonic()
        # With the store lost or the run removed, it just ends. The client's next request says why.
        with relay.follow(self._id) as follower, suppress(Error):
            while True:
                follower.woken.clear()
                last, now = relay.closed or not follow, time.monotonic()
                pause = max(_POLL_SECONDS, relay.runs / _POLLS_PER_SECOND)
                if follower.stale or now - read_at >= pause:
                    read_at = now
                    async for text in self._catch_up(follower):
                        if text:
                            sent_at = now
                            yield text
                elif follower.pieces:
                    sent_at = now
                    yield "".join(_pieces(follower.until(float("inf"))))
                if last or self._ended:
                    return
                if now - sent_at >= _PING_SECONDS:
                    sent_at = now
                    yield ": ping\n\n"  # or a proxy takes a paused run's stream for dead
                await asyncio.sleep(_GATHER_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await follower.woken.wait()
