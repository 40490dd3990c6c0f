"""What a rerun may take from the runs before it, and what it must not do again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from anabranch._run import record
from anabranch._run.journal import Entry, read_entries, steps_of
from anabranch._run.record import State
from anabranch._session.step import Step
from anabranch.stores import Store


class Result(NamedTuple):
    run: str
    entry: Entry


class Reusable:
    """The results that a chain of reruns has left, each to be taken at most once.

    It looks past the run that is reused, since that may have stopped short of a call, or left it
    out, which an earlier one made.

    Args:
        run: The run that is reused.
        own: What the rerun itself has recorded so far.
        redo: The tools that may be called anew.
    """

    def __init__(self, store: Store, run: str, own: Iterable[Entry], redo: Iterable[str]) -> None:
        self._run, self._redo = run, frozenset(redo)
        self._results: dict[tuple[str, bytes, bytes], dict[str, Result]] = defaultdict(dict)
        self._calls: dict[str, set[tuple[str, str]]] = defaultdict(set)
        """By tool, the run and scope of each call that was started and has not been taken."""
        self._winners: dict[str, int] = {}
        self._removed: str | None = None
        taken, seen, complete = _taken(own, run), set(), False
        earlier: str | None = run
        while earlier is not None and earlier not in seen:
            seen.add(earlier)
            if (row := store.run(earlier)) is None:
                self._removed = None if complete else earlier
                break
            state, entries = record.decode(row.data, State), read_entries(store, earlier)
            # Behind a run that is done, only what must not happen twice is worth loading.
            wanted = [e for e in entries if e.record.kind == "tool"] if complete else entries
            self._add(earlier, wanted, taken, state.retry)
            taken |= _taken(entries, state.reuse or "")
            earlier, complete = state.reuse, complete or row.status == "done"
        left = (one.entry for results in self._results.values() for one in results.values())
        self.steps: dict[str, Step] = steps_of(store, left)

    def _add(
        self, run: str, entries: list[Entry], taken: set[tuple[str, str]], retry: Iterable[str]
    ) -> None:
        failed = {*retry, *(e.key_in("") for e in entries if e.record.phase == "void")}
        for entry in entries:
            item = entry.record
            if (run, entry.key) in taken:
                self._calls[item.name].discard((run, entry.scope))
                continue
            if item.kind == "tool" and (item.phase.startswith("intent") or item.reused):
                self._calls[item.name].add((run, entry.scope))
            if item.phase or item.fault is not None or entry.key in failed:
                continue
            if item.kind == "first" and not item.info:
                self._winners.setdefault(entry.key, item.value)
            results = self._results[item.kind, item.digest, item.variant]
            results.setdefault(entry.key, Result(run, entry))

    def take(self, kind: str, digest: bytes, variant: bytes, key: str) -> tuple[str, Entry] | None:
        """A result's name and entry: the one from the same place, if the code has not moved."""
        results = self._results.get((kind, digest, variant))
        if not results:
            return None
        run, entry = results.pop(key if key in results else next(iter(results)))
        self._calls[entry.record.name].discard((run, entry.scope))
        return entry.key if run == self._run else f"{entry.key}@{run}", entry

    def winner(self, key: str) -> int | None:
        """Who won the race at this place before."""
        return self._winners.get(key)

    def objection(self, tool: str) -> str | None:
        """Why a new call to this tool may repeat an earlier one, if it may."""
        if tool in self._redo:
            return None
        if calls := self._calls.get(tool):
            return f"run {min(calls)[0]} called it"
        return self._removed and f"run {self._removed}, which may have called it, was removed"


def _taken(entries: Iterable[Entry], reused: str) -> set[tuple[str, str]]:
    """The run and key of each result that these entries took."""
    names = ((e.record.info or {})["from"].partition("@") for e in entries if e.record.reused)
    return {(run or reused, key) for key, _, run in names}
