"""A run's feed as server-sent events. An event's id is its row's place in the journal."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from functools import partial

from anabranch._audit.report import to_json
from anabranch._bridge import in_thread
from anabranch._run.summary import Summary
from anabranch._serve.feed import Feed, FinishedCall, SettledItem, Update
from anabranch._web import bodies
from anabranch.errors import Error

_PING_SECONDS = 15.0


async def frames(feed: Feed, *, follow: bool) -> AsyncIterator[str]:
    sent_at = time.monotonic()
    # With the store lost or the run removed, it just ends. The client's next request says why.
    with suppress(Error):
        async with aclosing(feed.updates(follow=follow)) as batches:
            async for batch in batches:
                if batch:
                    yield "".join([await _frame_of(update) for update in batch])
                elif time.monotonic() - sent_at >= _PING_SECONDS:
                    yield ": ping\n\n"  # or a proxy takes a paused run's stream for dead
                else:
                    continue
                sent_at = time.monotonic()


async def _frame_of(update: Update) -> str:
    if isinstance(update, Summary):
        return _frame("status", await in_thread(partial(bodies.describe, update)))
    if isinstance(update, FinishedCall):
        return _frame("call", _call(update), update.place)
    if isinstance(update, SettledItem):
        word = {"id": update.id, "action": update.action, "by": update.by}
        return _frame("settled", word, update.place)
    piece: dict[str, object] = {"agent": update.agent, "scope": update.scope, "text": update.text}
    if update.name:
        piece["name"] = update.name
    if update.internal:
        piece["internal"] = True
    return _frame(update.type, piece)


def _call(call: FinishedCall) -> dict[str, object]:
    return {
        "id": call.id,
        "kind": call.kind,
        "name": call.name,
        "agent": call.agent,
        "scope": call.scope,
        "text": call.text,
        "calls": [{"tool": asked.name, "args": asked.arguments} for asked in call.calls],
        "error": call.error,
        "started": call.started,
        "seconds": call.seconds,
        "usage": call.usage,
    }


def _frame(event: str, data: object, id: int | None = None) -> str:
    # The JSON is ASCII and on one line, so nothing in it can start a field of its own.
    place = "" if id is None else f"id: {id}\n"
    return f"{place}event: {event}\ndata: {to_json(data)}\n\n"
