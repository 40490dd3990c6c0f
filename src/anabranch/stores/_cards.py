"""A run's card and thread, worked out from what is stored, as a migration and a pack must.

This is the one place where the stores read into a run's state, which `_run/record.py` defines.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from anabranch import _objects
from anabranch._objects import Read
from anabranch._session.step import Encoded, read_steps
from anabranch.errors import StoreError, UsageError
from anabranch.stores._index import IndexedStore, check_thread_name, checked_tags
from anabranch.stores._protocol import Card, Status, ThreadRow

_UNREADABLE = (StoreError, UsageError, msgspec.MsgspecError, LookupError, ValueError)
"""One damaged run must not keep a whole store from being listed or migrated."""


class Heading(msgspec.Struct):
    """The fields of a run's state that say whose it is."""

    flow: str = ""
    tags: dict[str, str] = {}
    thread: str | None = None
    base: str | None = None


_decode_heading = msgspec.msgpack.Decoder(tuple[int, Heading]).decode


def heading_of(state: bytes) -> Heading:
    with suppress(*_UNREADABLE):
        heading = _decode_heading(_objects.decode(state)[2])[1]
        checked_tags(heading.tags)  # a pack may come from anyone
        if heading.thread is not None:
            check_thread_name(heading.thread)
        return heading
    return Heading()


def searchable(run: str, flow: str, prompt: str) -> str:
    return f"{run} {flow} {prompt}"


def card_of(run: str, state: bytes, read: Read) -> Card:
    heading = heading_of(state)
    prompt = ""
    with suppress(*_UNREADABLE):
        prompt = _last_text(_input_of(state), read)
    return Card(heading.tags, heading.thread, searchable(run, heading.flow, prompt))


def cards_of(states: Mapping[str, bytes], read: Read) -> dict[str, Card]:
    """By run. Most prompts are found with two requests for all of them."""
    ahead: dict[str, bytes] = {}
    with suppress(*_UNREADABLE):
        ahead |= read([_input_of(state) for state in states.values()])
        ahead |= read([chunk for data in ahead.values() for chunk in Encoded(data).chunks])

    def read_ahead(ids: Sequence[str]) -> Mapping[str, bytes]:
        return {id: ahead[id] for id in ids} if ahead.keys() >= set(ids) else read(ids)

    return {run: card_of(run, state, read_ahead) for run, state in states.items()}


def thread_after(
    store: IndexedStore, run: str, status: Status, state: bytes, updated: float
) -> ThreadRow | None:
    """A thread once this turn of it has come from another store, if the turn changes it.

    It makes the thread, or carries it forward. It never replaces a conversation that is here.
    """
    heading = heading_of(state)
    if heading.thread is None or heading.base is None:
        return None
    with suppress(*_UNREADABLE):
        head = _objects.decode(state)[1][1] if status == "done" else heading.base
        Encoded(store.read([head])[head])  # raises unless it is a Session
        thread = store.thread(heading.thread)
        if thread is None:
            return ThreadRow(heading.thread, head, run, heading.tags, 1, updated)
        last = None if thread.turn is None else store.run(thread.turn)
        is_at_rest = last is None or last.status in ("done", "failed", "cancelled")
        is_later = last is None or last.updated <= updated
        if is_at_rest and is_later and _continues(heading.base, thread.head, store.read):
            return replace(thread, head=head, turn=run, version=thread.version + 1, updated=updated)
    return None


def _continues(session: str, earlier: str, read: Read) -> bool:
    while session != earlier:
        parents = Encoded(read([session])[session]).parents
        if not parents:
            return False
        session = parents[0]
    return True


def _input_of(state: bytes) -> str:
    return _objects.decode(state)[1][0]


def _last_text(session: str, read: Read) -> str:
    """It reads only the end of a history."""
    node = Encoded(read([session])[session])
    while node.parents and not node.chunks:
        session = node.parents[0]
        node = Encoded(read([session])[session])
    chunks = read_steps({session: node}, read, None)[session].chunks
    return chunks[-1].text if chunks else ""
