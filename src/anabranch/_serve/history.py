"""Which of a thread's runs lead to where it stands. The others were replaced, or forgotten.

A thread stores only its head and its latest turn. Each turn stores the Session that it followed,
so the turns are found by going back from Session to Session. Everything here blocks.
"""

from __future__ import annotations

from anabranch._run.listing import find_runs
from anabranch._run.stored import StoredRun
from anabranch._serve.users import MESSAGE
from anabranch._session.decoding import load_graph
from anabranch._session.graph import Node
from anabranch.stores._index import IndexedStore
from anabranch.stores._protocol import ThreadRow
from anabranch.stores._transfer import reader

FROM = "from"
"""The tag that names the thread that a thread was forked from."""


class History:
    def __init__(self, store: IndexedStore, thread: ThreadRow) -> None:
        self._store = store
        self._thread = thread
        self.nodes: dict[str, Node] = {}
        """Those that have been read."""

    def sources(self) -> list[str]:
        """The names of the thread, of the one that it was forked from, and so on."""
        names = []
        thread: ThreadRow | None = self._thread
        while thread is not None and thread.name not in names:
            names.append(thread.name)
            thread = self._store.thread(thread.tags[FROM]) if FROM in thread.tags else None
        return names

    def turn_of(self, message: str) -> StoredRun | None:
        for name in self.sources():
            if found := find_runs(self._store, thread=name, tags={MESSAGE: message}, limit=1):
                return found[0]
        return None

    def runs(self) -> list[StoredRun]:
        """The oldest first."""
        runs = [run for name in self.sources() for run in find_runs(self._store, thread=name)]
        ends: dict[str | None, list[StoredRun]] = {}
        for run in runs:  # of a turn that did not finish, a thread may keep the beginning
            state = run.state
            ends.setdefault(state.node or state.input, []).append(run)
        line = [run for run in runs if run.id == self._thread.turn]
        at = line[0].state.base if line else self._thread.head
        while at is not None:
            untaken = [run for run in ends.pop(at, ()) if run not in line]
            line += untaken[:1]
            at = untaken[0].state.base if untaken else self._parent_of(at)
        return line[::-1]

    def _parent_of(self, id: str) -> str | None:
        if id not in self.nodes:
            self.nodes |= load_graph([id], reader(self._store), self._store, self.nodes)
        parents = self.nodes[id].parents
        return parents[0].id if parents else None
