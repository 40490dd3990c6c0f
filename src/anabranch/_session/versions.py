"""The versions that files had on the way to a Session, by which `export` knows its own work."""

from __future__ import annotations

from collections.abc import Iterator

from anabranch._files.entry import Entry
from anabranch._session.graph import Node


def versions(tip: Node) -> Iterator[tuple[str, Entry | None]]:
    """Each change along the chain of first parents, newest first."""
    node: Node | None = tip
    while node is not None:
        parent = node.parents[0] if node.parents else None
        before = node.step.base if parent is None else parent.tree
        if before is not None:
            for path, _, entry in node.tree.changes(before):
                if entry is None or entry.conflict is None:
                    yield path, entry
        node = parent
