"""Marking what is in use and auditing it, for both SQL back ends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from anabranch.stores._format import (
    Damaged,
    links,
    name,
    open_object,
    open_row,
    open_state,
)


class Tables(Protocol):
    """A store's tables, inside a transaction."""

    def runs(self) -> Iterable[tuple[int, str, str, bytes, int]]:
        """Number, id, status, sealed state and count of rows. Numbers are never used again."""
        ...

    def rows(self, run: int, after: int) -> Iterable[tuple[int, bytes, bytes, bytes]]:
        """Seq, key, scope and sealed data, in order."""
        ...

    def pins(self) -> Iterable[bytes]:
        """The keys of the saved Sessions, and of the heads of threads."""
        ...

    def since(self, after: int) -> Iterable[tuple[int, bytes, bytes, bytes | None]]:
        """Number, key, head and body of later objects. A file, which has no links, has no body."""
        ...

    def objects(self) -> Iterable[tuple[bytes, bytes, bytes]]:
        """Key, head and body."""
        ...


class Marks:
    """Finds garbage in two passes, so that writers wait only for the second, which is short.

    Between them a writer may link to what the first took for garbage. The second reads what is
    new, and keeps whatever that leads to.
    """

    def __init__(self) -> None:
        self._unmarked: dict[bytes, bytes | None] = {}
        """Heads, or None for one whose links cannot be trusted."""
        self._marked: set[bytes] = set()
        self._last = 0
        self._rows_read: dict[int, int] = defaultdict(int)
        self._started = False

    def update(self, tables: Tables) -> list[bytes]:
        """Takes in what was written since the last call, and returns the keys of the garbage."""
        roots = list(tables.pins())
        for number, run, status, state, count in tables.runs():
            roots += links(open_state(run, status, state))
            if count != self._rows_read[number]:
                for row in tables.rows(number, self._rows_read[number]):
                    roots += links(open_row(run, *row).data)
                    self._rows_read[number] += 1
                if count != self._rows_read[number]:
                    raise Damaged(f"run {run!r} has lost rows")
        for number, key, head, body in tables.since(self._last):
            self._last = max(self._last, number)
            self._unmarked[key] = head if body is None or _sound(key, head, body) else None
            if self._started:
                # It may be an early part of a large commit, which nothing links to yet.
                roots.append(key)
        self._started = True
        while roots:
            key = roots.pop()
            if key in self._unmarked:
                self._marked.add(key)
                if (trusted := self._unmarked.pop(key)) is None:
                    raise Damaged(f"{_label(key)} has changed, so nothing was collected")
                roots += links(trusted)
            elif key not in self._marked:
                raise Damaged(f"{_label(key)} is missing, so nothing was collected")
        return list(self._unmarked)


def _sound(key: Any, head: bytes, body: bytes) -> bool:
    try:
        return isinstance(key, bytes) and bool(open_object(name(key), head, body))
    except Damaged:
        return False


def _label(key: Any) -> str:
    return f"object {name(key)}" if isinstance(key, bytes) else "an object"


def audit(tables: Tables, report: Callable[[str], None]) -> None:
    """Reports every changed byte, lost row and dangling link."""
    held: set[bytes] = set()
    wanted: dict[bytes, str] = dict.fromkeys(tables.pins(), "a saved Session or a thread")

    @contextmanager
    def reporting() -> Iterator[None]:
        try:
            yield
        except Damaged as damage:
            report(damage.what)

    def want(data: bytes, by: str) -> None:
        wanted.update((link, by) for link in links(data) if link not in held)

    for key, head, body in tables.objects():
        held.add(key)
        with reporting():
            if not isinstance(key, bytes):
                raise Damaged("an object has lost its id")
            want(open_object(name(key), head, body), _label(key))
    with reporting():
        for number, run, status, state, count in tables.runs():
            with reporting():
                want(open_state(run, status, state), f"run {run!r}")
            numbers = []
            for row in tables.rows(number, 0):
                numbers.append(row[0])
                with reporting():
                    want(open_row(run, *row).data, f"row {row[0]} of run {run!r}")
            if count != len(numbers) or numbers != list(range(1, count + 1)):
                report(f"run {run!r} has lost rows, or its count of them")
    for key, by in wanted.items():
        if key not in held:
            report(f"{_label(key)} is missing, and {by} needs it")
