"""What a run has recorded so far, indexed for the code that runs it again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from anabranch._run import record
from anabranch._run.record import Record, key_of
from anabranch._session.step import Encoded, Step, read_steps
from anabranch.stores._protocol import Store
from anabranch.stores._transfer import reader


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


def steps_of(store: Store, entries: Iterable[Entry]) -> dict[str, Step]:
    """The steps that these entries made, by the id of their Session."""
    nodes, read = {e.record.node for e in entries if e.record.node}, reader(store)
    return read_steps({id: Encoded(data) for id, data in read(list(nodes)).items()}, read, store)


class Journal:
    """The records that were there when this execution began."""

    def __init__(self, store: Store, entries: Iterable[Entry]) -> None:
        self.store = store
        self.entries = {entry.key: entry for entry in entries}
        self.void: set[str] = set()
        self.unsure: set[str] = set()
        """The scopes of calls to be tried afresh that may have taken effect all the same."""
        self.pending: dict[str, str] = {}
        """By an effect's key, the key of the latest thing that it asked of a person."""
        self._unread: dict[str, dict[str, Entry]] = defaultdict(dict)
        self._layout: dict[str, Entry] = {}
        self.steps = steps_of(store, self.entries.values())
        self._index()

    def _index(self) -> None:
        # What ran between a failure and its retry may be clean-up, which the retry will not reach.
        windows: dict[int, int] = {}
        for entry in self.entries.values():
            if entry.record.phase == "void" and (failure := self.entries.get(entry.key_in(""))):
                self.void.add(failure.key)
                windows[failure.seq] = entry.seq
                (self.unsure.add if failure.record.unsure else self.unsure.discard)(entry.scope)
            elif entry.record.phase.startswith("pending"):
                self.pending[entry.key_in("")] = entry.key
        until = 0
        for entry in self.entries.values():
            until = max(until, windows.get(entry.seq, 0))
            phase = entry.record.phase
            if phase and not phase.startswith("intent"):
                continue
            key = entry.key_in("") if phase else entry.key
            # A call whose outcome is unknown must come up again, wherever it stands.
            if key not in self.void and (entry.seq >= until or key not in self.entries):
                self._expect(key, entry)

    def _expect(self, key: str, entry: Entry) -> None:
        self._unread[entry.scope][key] = entry
        path = entry.scope
        while path:
            path, place = _place(path)
            if self._layout.setdefault(place, entry) is not entry:
                break

    def take(self, scope: str, key: str) -> Entry | None:
        """The result with this key, if there is one."""
        if scope in self._unread:
            self._unread[scope].pop(key, None)
        return self.entries.get(key)

    def reached(self, scope: str) -> bool:
        """Whether anything was recorded in this call."""
        return _place(scope)[1] in self._layout

    def instead(self, scope: str) -> Entry | None:
        """A record that stands where the code now asks for something else."""
        if unread := self._unread.get(scope):
            return next(iter(unread.values()))
        path = scope
        while path:
            parent, place = _place(path)
            if (other := self._layout.get(place)) is not None:
                return None if other.scope.startswith(path) else other
            path = parent
        return None


def _place(path: str) -> tuple[str, str]:
    """A scope's parent, and its position there without its name."""
    parent, slash, last = path[:-1].rpartition("/")
    return parent + slash, f"{parent}/{last.partition(':')[0]}"
