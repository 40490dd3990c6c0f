"""Loading a conversation from its latest summary, without the history before that.

A summary states the whole conversation, but its node does not: that, the files, the state and the
rest follow from its ancestors. A *bookmark* writes them down. The node that it gives has the same
id and attributes, and reads its parents only when something asks for them.

A bookmark is no part of any Session's id. It links to nothing, since the summary leads to all that
it names.
"""

from __future__ import annotations

from typing import Any

import msgspec

from anabranch._files.tree import Tree
from anabranch._objects import Blob, Json, Read
from anabranch._session.chunk import ChunkData
from anabranch._session.decoding import load_graph
from anabranch._session.graph import GitStash, Node, PlacedChunk, added
from anabranch._session.placement import describe_sandbox, restore_sandbox
from anabranch._session.state import NO_STATE, applied, noted
from anabranch._session.step import Encoded, encode_node, read_steps


class _Fields(msgspec.Struct, array_like=True):
    """Those of a `Node`, with ids in place of objects."""

    id: str
    root: bytes
    """Encoded, since a node does not know its root's id."""
    generation: int
    tree: str
    state: dict[str, Any]
    branch: str
    sandbox: Json
    processes: tuple[str, ...]
    output: str | None
    entries: list[tuple[str, str, str]]
    stashes: tuple[GitStash, ...] = ()


_decode = msgspec.msgpack.Decoder(_Fields).decode


def bookmark_of(summary: Node) -> Blob:
    fields = _Fields(
        summary.id,
        encode_node([], summary.root),
        summary.generation,
        summary.tree.id,
        noted(NO_STATE, summary.state).get("state", {}),
        summary.branch,
        describe_sandbox(summary.sandbox),
        summary.processes,
        None if summary.output is None else summary.output.id,
        [(chunk.id, node, block) for chunk, node, block in added(summary)],
        summary.stashes,
    )
    return Blob(msgspec.msgpack.encode(fields))


class Bookmarked(Node):
    """A summary whose ancestors stay in the store until they are used, as its files do."""

    __slots__ = ("_parent_ids", "_read")

    def __init__(self, bookmark: Blob, read: Read, home: object) -> None:
        fields = _decode(bookmark.read())
        encoded = Encoded(read([fields.id])[fields.id])
        steps = read_steps({"own": encoded, "root": Encoded(fields.root)}, read, home)
        ids = {id for id, _, _ in fields.entries} | ({fields.output} if fields.output else set())
        chunks = {id: ChunkData.stored(id, data, read, home) for id, data in read([*ids]).items()}

        self._parent_ids = encoded.parents
        self._read = read
        self.id = fields.id
        self.home = home
        self.uses = 0
        self.prompt = None
        self.step = steps["own"]
        self.root = steps["root"]
        self.generation = fields.generation
        self.tree = Tree.stored(fields.tree, read, home)
        self.state = applied(NO_STATE, fields.state) or NO_STATE
        self.branch = fields.branch
        self.sandbox = restore_sandbox(fields.sandbox)
        self.processes = fields.processes
        self.stashes = fields.stashes
        self.output = None if fields.output is None else chunks[fields.output]
        self.entries = tuple(PlacedChunk(chunks[id], *place) for id, *place in fields.entries)

    @property
    def has_siblings(self) -> bool:
        return False

    def __getattr__(self, name: str) -> tuple[Node, ...]:
        """Python asks this only for a slot that is empty."""
        if name != "parents":
            raise AttributeError(name)
        loaded = load_graph(self._parent_ids, self._read, self.home)
        self.parents = tuple([loaded[id] for id in self._parent_ids])
        return self.parents
