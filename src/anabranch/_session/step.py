"""What one node adds to its parents, and how a node is encoded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from anabranch import _objects
from anabranch._files.tree import Tree
from anabranch._objects import Json, Read
from anabranch._session.chunk import ChunkData
from anabranch._session.placement import Sandbox, describe_sandbox, restore_sandbox
from anabranch._session.usage import Usage

GIVES_OUTPUT = frozenset({"answer", "tool", "ask"})
"""Operations whose last chunk becomes the Session's output."""
REFUSAL = "refusal"
"""The step after an agent's last try, if that too was refused. It has no chunk."""
ENDS_OUTPUT = frozenset({"say", "merge", "delegate", "feedback"})
"""Operations after which an earlier output would be stale. All others keep it."""


class Step(msgspec.Struct, frozen=True):
    """A node without its parents, so that a recorded result can follow another history.

    `tree`, `branch` and `sandbox` are None where the first parent's hold.
    """

    op: str
    chunks: tuple[ChunkData, ...] = ()
    tree: Tree | None = None
    receipt: str = ""
    """Minted when an effect runs live and kept on replay: two equal samples are two nodes."""
    usage: Usage | None = None
    meta: dict[str, Any] | None = None
    branch: str | None = None
    sandbox: Sandbox | None = None
    base: Tree | None = None
    """In a root, the folder's content when it was imported, which `export` compares with."""


_Payload = tuple[str, int, int, bool, str, Usage | None, dict[str, Any] | None, str | None, Json]
_decode = msgspec.msgpack.Decoder(_Payload).decode


def encode_node(parents: Sequence[str], step: Step) -> bytes:
    """The links are the parents, the chunks, the tree and the base. The payload counts them."""
    links = list(parents)
    for chunk in step.chunks:
        links.append(chunk.id)
    if step.tree is not None:
        links.append(step.tree.id)
    if step.base is not None:
        links.append(step.base.id)
    fields: _Payload = (
        step.op,
        len(parents),
        len(step.chunks),
        step.tree is not None,
        step.receipt,
        step.usage,
        step.meta,
        step.branch,
        None if step.sandbox is None else describe_sandbox(step.sandbox),
    )
    return _objects.encode(_objects.NODE, links, msgspec.msgpack.encode(fields))


class Encoded:
    """A stored node, parsed far enough to know what else must be read."""

    __slots__ = ("_fields", "_trees", "chunks", "parents")

    def __init__(self, data: bytes) -> None:
        _, links, payload = _objects.decode(data)
        self._fields = _decode(payload)
        parent_count, chunk_count = self._fields[1:3]
        first_tree = parent_count + chunk_count
        self.parents = links[:parent_count]
        self.chunks = links[parent_count:first_tree]
        self._trees = links[first_tree:]

    @property
    def receipt(self) -> str:
        return self._fields[4]

    def step(self, chunks: dict[str, ChunkData], read: Read, home: object) -> Step:
        """Its step, given its chunks by id. The trees are read when they are used."""
        op, _, _, has_tree, receipt, usage, meta, branch, sandbox = self._fields
        trees = [Tree.stored(id, read, home) for id in self._trees]
        tree = trees.pop(0) if has_tree else None
        base = trees[0] if trees else None
        own_chunks = tuple([chunks[id] for id in self.chunks])
        placement = None if sandbox is None else restore_sandbox(sandbox)
        return Step(op, own_chunks, tree, receipt, usage, meta, branch, placement, base)


def read_steps(nodes: dict[str, Encoded], read: Read, home: object) -> dict[str, Step]:
    """The steps of these nodes, with all their chunks fetched at once."""
    ids = list({id for node in nodes.values() for id in node.chunks})
    chunks = {id: ChunkData.stored(id, data, read, home) for id, data in read(ids).items()}
    return {id: node.step(chunks, read, home) for id, node in nodes.items()}
