"""What a run has recorded so far, indexed for the code that runs it again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from anabranch._run import record
from anabranch._run.record import Record, key_of
from anabranch._session.step import Encoded, Step, read_steps
from anabranch.stores.protocol import Store
from anabranch.stores.transfer import reader


class Entry(NamedTuple):
    key: str
    scope: str
    seq: int
    record: Record

    def key_in(self, phase: str) -> str:
        """The key of another phase of the same effect."""
        item = self.record
        return key_of(self.scope, item.kind, item.digest, item.occurrence, phase)


def read_entries(store: Store, run: str, *, after: int = 0, scope: str = "") -> list[Entry]:
    rows = store.rows(run, after=after, scope=scope)
    return [Entry(row.key, row.scope, row.seq, record.decode(row.data, Record)) for row in rows]


class Journal:
    """The records that were there when this execution began."""

    def __init__(self, store: Store, entries: Iterable[Entry]) -> None:
        self.store = store
        self.entries = {entry.key: entry for entry in entries}
        self.void: set[str] = set()
        self._unread: dict[str, dict[str, Entry]] = defaultdict(dict)
        self._layout: dict[str, Entry] = {}
        nodes = {e.record.node for e in self.entries.values() if e.record.node}
        read = reader(store)
        encoded = {id: Encoded(data) for id, data in read(list(nodes)).items()}
        self.steps: dict[str, Step] = read_steps(encoded, read, store)
        self._index()

    def _index(self) -> None:
        doubtful = []
        for entry in self.entries.values():
            if entry.record.phase == "void" and (failure := self.entries.get(entry.key_in(""))):
                self.void.add(failure.key)
                doubtful.append((failure, entry.seq))
        # What ran between a failure and its retry may be clean-up, which the retry will not reach.
        windows: dict[int, int] = {}
        for failure, end in doubtful:
            windows[failure.seq] = end
        until = 0
        for entry in self.entries.values():
            until = max(until, windows.get(entry.seq, 0))
            phase = entry.record.phase
            if entry.seq < until or (phase and not phase.startswith("intent")):
                continue
            key = entry.key_in("") if phase else entry.key
            if key not in self.void:
                self._expect(key, entry)

    def _expect(self, key: str, entry: Entry) -> None:
        self._unread[entry.scope][key] = entry
        path = entry.scope
        while path:
            parent, _, last = path[:-1].rpartition("/")
            place = f"{parent}/{last.partition(':')[0]}"
            if self._layout.setdefault(place, entry) is not entry:
                break
            path = parent and parent + "/"

    def take(self, scope: str, key: str) -> Entry | None:
        """The result with this key, if there is one."""
        if scope in self._unread:
            self._unread[scope].pop(key, None)
        return self.entries.get(key)

    def instead(self, scope: str) -> Entry | None:
        """A record that stands where the code now asks for something else."""
        if unread := self._unread.get(scope):
            return next(iter(unread.values()))
        path = scope
        while path:
            parent, _, last = path[:-1].rpartition("/")
            other = self._layout.get(f"{parent}/{last.partition(':')[0]}")
            if other is not None:
                return None if other.scope.startswith(path) else other
            path = parent and parent + "/"
        return None


class Reusable:
    """The results of an earlier run, for a rerun to take. Each is taken at most once."""

    def __init__(self, journal: Journal, taken: Iterable[str], redo: Iterable[str]) -> None:
        self.journal, self.redo = journal, frozenset(redo)
        self._results: dict[tuple[str, bytes, bytes], dict[str, Entry]] = defaultdict(dict)
        self._done: dict[str, set[str]] = defaultdict(set)
        gone = {*taken, *journal.void}
        for entry in journal.entries.values():
            item = entry.record
            if entry.key_in("") in gone:
                continue
            if not item.phase and item.fault is None:
                self._results[item.kind, item.digest, item.variant][entry.key] = entry
            if item.kind == "tool" and (item.phase.startswith("intent") or item.reused):
                self._done[item.name].add(entry.key_in(""))

    def take(self, kind: str, digest: bytes, variant: bytes, key: str) -> Entry | None:
        """A result for this request: the one from the same place, if the code has not moved."""
        results = self._results.get((kind, digest, variant))
        if not results:
            return None
        entry = results.pop(key if key in results else next(iter(results)))
        self._done[entry.record.name].discard(entry.key)
        return entry

    def would_repeat(self, tool: str) -> bool:
        """Whether the earlier run made a call to this tool that a new call may be a change of."""
        return bool(self._done.get(tool)) and tool not in self.redo
