"""Which of a Session's ancestors a folder has been given, by which `export` knows its own work."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import NamedTuple

from anabranch._files.tree import Tree
from anabranch._session import graph
from anabranch._session.ancestry import parting
from anabranch._session.graph import GitStash, Node


class NodeHistory(NamedTuple):
    """The `History` that `export` asks for."""

    tip: Node

    @property
    def id(self) -> str:
        return self.tip.id

    def warn_of_stashes(self) -> None:
        warn_of_stashes(self.tip.stashes, "the export")

    def exported(self, notes: list[tuple[str, str]]) -> Tree | None:
        from anabranch._session.merge_files import merge_files

        if not notes:
            return None
        lineage = {node.id: node for node in graph.reachable([self.tip])}
        # A detached Session stands for the one that had its files.
        detached = {node.tree.id: node for node in lineage.values() if node.step.op == "detach"}
        latest: list[Node] = []  # one for each branch that was exported
        for session_id, tree_id in notes:
            if node := lineage.get(session_id) or detached.get(tree_id):
                latest = [other for other in latest if _diverge(other, node)]
                latest.append(node)
        if not latest:
            return None
        first, *others = latest
        return merge_files(first, others) if others else first.tree


def warn_of_stashes(stashes: Iterable[GitStash], left_out_of: str) -> None:
    for stash in stashes:
        logging.getLogger("anabranch.files").warning(
            "Work in the git stash %r is not in %s. Run `git stash pop` in its Session first.",
            stash.label,
            left_out_of,
        )


def _diverge(one: Node, other: Node) -> bool:
    """Whether neither descends from the other."""
    return bool(parting(one, [other]).owners and parting(other, [one]).owners)
