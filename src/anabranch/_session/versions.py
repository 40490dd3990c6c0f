"""The versions that files had on the way to a Session, by which `export` knows its own work."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from anabranch._files.entry import Entry

if TYPE_CHECKING:
    from anabranch._session.session import Session


def versions(session: Session) -> Iterator[tuple[str, Entry | None]]:
    """Each change along the chain of first parents, newest first."""
    node: Session | None = session
    while node is not None:
        parent = node._parents[0] if node._parents else None
        before = node._made.base if parent is None else parent._tree
        if before is not None:
            for path, _, entry in node._tree.changes(before):
                if entry is None or entry.conflict is None:
                    yield path, entry
        node = parent
