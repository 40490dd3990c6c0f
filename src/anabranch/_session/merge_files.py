"""The files of a merge: finding what the branches started from, and combining their changes.

A three-way merge needs a base, and the graph may offer none, one or several. Mostly it is the
latest ancestor that a branch shares with those before it. Branches that merged each other have
several such ancestors, and the merge of those serves as their base, as in git. Sessions with no
common ancestor may still have begun with the same files.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from itertools import groupby
from typing import TypeAlias

from anabranch._files.merge import merge_many
from anabranch._files.tree import EMPTY, Tree
from anabranch._session import graph
from anabranch._session.ancestry import parting
from anabranch._session.graph import Node

_Nodes: TypeAlias = tuple[Node, ...]


def merge_files(receiver: Node, branches: Sequence[Node]) -> Tree:
    """The tree that has every branch's changes, with conflicts where they clash."""
    # Bases are merged before those whose bases they are. A long debate nests that deeply.
    tips = (receiver, *branches)
    merged: dict[_Nodes, Tree] = {}
    bases: dict[_Nodes, list[_Nodes]] = {}
    stack = [tips]
    while stack:
        nodes = stack[-1]
        if nodes in merged:
            stack.pop()
        elif all(node.tree == nodes[0].tree for node in nodes):
            merged[nodes] = nodes[0].tree
        elif nodes not in bases:
            bases[nodes] = merge_bases(nodes)
            stack += filter(None, dict.fromkeys(bases[nodes]))
        else:
            merged[nodes] = _fold(nodes, [merged.get(found) for found in bases[nodes]])
    return merged[tips]


def _fold(nodes: _Nodes, bases: list[Tree | None]) -> Tree:
    """Merges the other nodes' files into the first's. Each has a base, or None if unrelated."""
    first, *others = nodes
    behind: set[Tree] = set()
    if None in bases:
        behind = {node.tree for node in graph.ancestors([first])}
    pairs = zip(bases, others, strict=True)
    known = [base or _common_start(first, behind, other) for base, other in pairs]
    tree = first.tree
    rows = zip(known, graph.labels(first, others), others, strict=True)
    # Siblings go in together, so a file that they all changed is read and compared only once each.
    for base, group in groupby(rows, key=lambda row: row[0]):
        siblings = [(label, node.tree) for _, label, node in group]
        tree = merge_many(base, [(first.branch, tree), *siblings])
    return tree


def _common_start(first: Node, behind: set[Tree], other: Node) -> Tree:
    """The base of unrelated Sessions: the files that one began with, if the other had them too.

    That is so after `detach`, and when two roots import one folder.
    """
    if (start := other.root.tree) and start in behind:
        return start
    start = first.root.tree
    if start and any(node.tree == start for node in graph.ancestors([other])):
        return start
    return EMPTY


def merge_bases(tips: _Nodes) -> list[_Nodes]:
    """For each tip but the first, the latest ancestors that it shares with the tips before it.

    One walk serves them all, newest first, with a bit for each tip. It stops at shared history.
    """
    reached: dict[str, int] = {}  # by node, the tips that descend from it
    settled: dict[str, int] = {}  # by node, the tips that found a base among its descendants
    queue: list[tuple[int, str, Node]] = []
    searching: set[str] = set()

    def paint(node: Node, by: int, done: int) -> None:
        if node.id not in reached:
            heapq.heappush(queue, (-node.generation, node.id, node))
        reached[node.id] = reached.get(node.id, 0) | by
        settled[node.id] = settled.get(node.id, 0) | done
        unsettled = reached[node.id] & ~settled[node.id]
        if unsettled > 1:  # the lowest bit is the first tip, which needs no base
            searching.add(node.id)
        else:
            searching.discard(node.id)

    # The first tip's own history may be long, and matters only from where the others come to it.
    for node in parting(tips[0], tips[1:]).shared:
        paint(node, 1, 0)
    for index, tip in enumerate(tips[1:], 1):
        paint(tip, 1 << index, 0)
    found: list[list[Node]] = [[] for _ in tips]
    while searching:
        _, id, node = heapq.heappop(queue)
        searching.discard(id)
        shared = reached[id] & (reached[id] - 1)  # all the tips but the earliest
        fresh = shared & ~settled[id]
        while fresh:
            index = fresh.bit_length() - 1
            found[index].append(node)
            fresh ^= 1 << index
        for parent in node.parents:
            paint(parent, reached[id], shared)
    return [tuple(nodes) for nodes in found[1:]]
