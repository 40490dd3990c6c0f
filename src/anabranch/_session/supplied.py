"""Which of a Session's files the user's own code supplied, as opposed to a tool or a model."""

from __future__ import annotations

from anabranch._files.entry import Entry
from anabranch._files.tree import EMPTY, Tree
from anabranch._session import graph
from anabranch._session.graph import Node


def imported_by(tip: Node) -> Tree:
    """The files that the Session began with."""
    return tip.root.base or tip.root.tree or EMPTY


def supplied_to(tip: Node) -> Tree:
    """The imported files, with what `write`, `move` and `delete` have made of them."""
    imported = imported_by(tip)
    versions: dict[str, list[Entry | None]] = {}
    for node in graph.ancestors([tip]):
        if node.step.op == "write":
            for path, _, new in node.tree.changes(node.parents[0].tree):
                versions.setdefault(path, [imported.get(path)]).append(new)
    # A merge may have chosen another version than the latest.
    chosen = {
        path: tip.tree.get(path) if tip.tree.get(path) in written else written[-1]
        for path, written in versions.items()
    }
    supplied = imported.replace({path: None for path, entry in chosen.items() if entry is None})
    for path, entry in chosen.items():
        if entry and supplied.has_room_for(path):
            supplied = supplied.replace({path: entry})
    return supplied
