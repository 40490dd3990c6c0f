"""A run's card, worked out from what is stored: for a migration, a pack or a store with no index.

This is the one place where the stores read into a run's state, which `_run/record.py` defines.
"""

from __future__ import annotations

from contextlib import suppress

import msgspec

from anabranch import _objects
from anabranch._objects import Read
from anabranch._session.step import Encoded, read_steps
from anabranch.errors import StoreError
from anabranch.stores._protocol import Card

_UNREADABLE = (StoreError, msgspec.MsgspecError, LookupError, ValueError)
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
        return _decode_heading(_objects.decode(state)[2])[1]
    return Heading()


def searchable(run: str, flow: str, prompt: str) -> str:
    return f"{run} {flow} {prompt}"


def card_of(run: str, state: bytes, read: Read) -> Card:
    heading = heading_of(state)
    prompt = ""
    with suppress(*_UNREADABLE):
        prompt = _last_text(_objects.decode(state)[1][0], read)
    return Card(heading.tags, heading.thread, searchable(run, heading.flow, prompt))


def _last_text(session: str, read: Read) -> str:
    """It reads only the end of a history."""
    node = Encoded(read([session])[session])
    while node.parents and not node.chunks:
        session = node.parents[0]
        node = Encoded(read([session])[session])
    chunks = read_steps({session: node}, read, None)[session].chunks
    return chunks[-1].text if chunks else ""
