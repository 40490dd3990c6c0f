"""Walks over the graph of Sessions. None recurses: a history may be 100,000 nodes deep."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from anabranch._session.chunk import Chunk

if TYPE_CHECKING:
    from anabranch._session.session import Session

RESETS = frozenset({"summary", "delegate"})
"""Nodes that state their whole conversation, rather than add to their parent's."""


class Entry(NamedTuple):
    """A chunk's place in a conversation."""

    chunk: Chunk
    node: str
    """The id of the Session that added it."""
    block: str = ""
    """The label of the branch that a merge brought it from."""


def ancestors(tips: Iterable[Session]) -> list[Session]:
    """The tips and all that they descend from, each once, parents before children."""
    seen: dict[str, Session] = {}
    stack = list(tips)[::-1]
    while stack:
        node = stack.pop()
        if node.id not in seen:
            seen[node.id] = node
            stack.extend(reversed(node._parents))
    return sorted(seen.values(), key=lambda node: node._generation)


def added(node: Session) -> Sequence[Entry]:
    """What this node adds to the conversation."""
    if node._entries is not None:
        return node._entries
    return [Entry(chunk, node.id) for chunk in node._made.chunks]


def before(node: Session) -> Session | None:
    """The node whose conversation this one continues."""
    return node._parents[0] if node._parents and node._made.op not in RESETS else None


def conversation(tip: Session) -> list[Entry]:
    entries: list[Entry] = []
    node: Session | None = tip
    while node is not None:
        entries.extend(reversed(added(node)))
        node = before(node)
    return entries[::-1]


def first_reacher(tips: Sequence[Session]) -> dict[str, int]:
    """For each node that the first tip does not reach, the index of the first tip that does.

    It stops at shared history, so the cost is that of what is new.
    """
    owner: dict[str, int] = {}
    queue: list[tuple[int, str, Session]] = []
    new = 0

    def reach(node: Session, index: int) -> None:
        nonlocal new
        known = owner.get(node.id)
        if known is None:
            heapq.heappush(queue, (-node._generation, node.id, node))
            owner[node.id] = index
            new += index > 0
        elif index < known:
            owner[node.id] = index
            new -= index == 0

    for index, tip in enumerate(tips):
        reach(tip, index)
    while new:
        _, id, node = heapq.heappop(queue)
        new -= owner[id] > 0
        for parent in node._parents:
            reach(parent, owner[id])
    return {id: index for id, index in owner.items() if index}


def labels(receiver: Session, branches: Sequence[Session]) -> list[str]:
    """A distinct name for each merged branch."""
    taken = {receiver._branch}
    names = []
    for index, branch in enumerate(branches, 1):
        name = branch._branch if branch._branch not in taken else f"{branch._branch}#{index}"
        taken.add(name)
        names.append(name)
    return names


def merged_entries(parents: Sequence[Session], only_answers: bool) -> list[Entry]:
    """What a merge adds to its receiver: each branch's own chunks, as a labelled block."""
    owner = first_reacher(parents)
    merged: list[Entry] = []
    for index, label in enumerate(labels(parents[0], parents[1:]), 1):
        block: list[Entry] = []
        node: Session | None = parents[index]
        while node is not None and owner.get(node.id) == index:
            block.extend(entry for entry in reversed(added(node)) if owner.get(entry.node) == index)
            node = before(node)
        if only_answers:
            block = ([entry for entry in block if entry.chunk.kind == "answer"] or block)[:1]
        merged.extend(Entry(chunk, id, inner or label) for chunk, id, inner in reversed(block))
    return merged


def replaced(summary: Session) -> list[Entry]:
    """The entries that a summary node stands for."""
    entries, meta = conversation(summary._parents[0]), summary._meta
    return entries[meta["start"] : meta["end"]]


def special_entries(node: Session) -> tuple[Entry, ...] | None:
    """The entries of a node that adds something other than just its own chunks."""
    step, meta = node._made, node._meta
    if step.op == "merge":
        return tuple(merged_entries(node._parents, meta.get("chunks") == "answers"))
    if step.op == "detach":
        pairs = zip(step.chunks, meta["blocks"], strict=True)
        return tuple(Entry(chunk, node.id, block) for chunk, block in pairs)
    if step.op == "summary":
        old = conversation(node._parents[0])
        return (*old[: meta["start"]], Entry(step.chunks[0], node.id), *old[meta["end"] :])
    return None
