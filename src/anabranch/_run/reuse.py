"""What a rerun may take from the runs before it."""

from __future__ import annotations

from collections import defaultdict
from itertools import chain
from typing import NamedTuple

from anabranch._run.family import Family, Relative
from anabranch._run.journal.trails import Trail, steps_of
from anabranch._run.record import NO_FILES, Record
from anabranch._run.states import Kind
from anabranch._session.decoding import load_graph
from anabranch._session.graph import Node
from anabranch._session.session import Session, node_of
from anabranch._session.step import Step
from anabranch.stores._protocol import Store
from anabranch.stores._transfer import reader


class Taken(NamedTuple):
    name: str
    """How the rerun's record refers to it: its key, and its run if that is not the one reused."""
    trail: Trail
    step: Step | None


class Reusable:
    """The results that a chain of reruns has left, each to be taken at most once.

    It looks past the run that is reused, since that may have stopped short of a call, or left it
    out, which an earlier one made.
    """

    def __init__(self, store: Store, family: Family) -> None:
        self._store = store
        self._family = family
        self._inputs: dict[str, Node] = {}
        self._results: dict[tuple[Kind, bytes, bytes], dict[str, tuple[str, Trail]]]
        self._results = defaultdict(dict)
        self._winners: dict[str, int] = {}
        is_behind_a_done_run = False
        for ancestor in family.ancestors:
            for trail in ancestor.trails.values():
                # Behind a run that is done, only what must not happen twice is worth loading.
                is_wanted = trail.record.kind is Kind.TOOL or not is_behind_a_done_run
                if is_wanted and self._is_on_offer(ancestor, trail):
                    self._add(ancestor.id, trail)
            is_behind_a_done_run |= ancestor.row.status == "done"
        offered = (trail for results in self._results.values() for _, trail in results.values())
        self._steps = steps_of(store, (trail.record for trail in offered))

    def _is_on_offer(self, ancestor: Relative, trail: Trail) -> bool:
        item = trail.record
        ended_the_run = trail.withdrawn or trail.key in ancestor.state.retry
        if trail.result is None or item.fault is not None or ended_the_run:
            return False
        if (ancestor.id, trail.key) in self._family.taken:
            return False
        # A carried reply is the answer to older code's request, not to the one that it is under.
        if trail.once or item.kind is Kind.ASK:
            return trail.key not in ancestor.superseded
        return not item.carried

    def _add(self, run: str, trail: Trail) -> None:
        item = trail.record
        if item.kind is Kind.FIRST and not item.info:
            self._winners.setdefault(trail.key, item.value)
        self._results[item.kind, item.digest, item.variant].setdefault(trail.key, (run, trail))

    def take(self, request: Record, key: str, session: Session | None) -> Taken | None:
        """A result for this request: the one from the same place, if the code has not moved."""
        results = self._results.get((request.kind, request.digest, request.variant), {})
        same_place = [key] if key in results else []
        for candidate in chain(same_place, results):
            if self._saw_the_same_files(results[candidate][1].record, request, session):
                return self._take(*results.pop(candidate))
        return None

    def _take(self, run: str, trail: Trail) -> Taken:
        self._family.taken.add((run, trail.key))
        is_the_reused_run = run == self._family.ancestors[0].id
        name = trail.key if is_the_reused_run else f"{trail.key}@{run}"
        return Taken(name, trail, self._steps.get(trail.record.node or ""))

    def winner(self, key: str) -> int | None:
        """Who won the race at this place before."""
        return self._winners.get(key)

    def _saw_the_same_files(self, found: Record, request: Record, session: Session | None) -> bool:
        """A tool's request holds the files that it would be given, where its digest may not."""
        if request.kind is not Kind.TOOL or NO_FILES in (request.files, found.files):
            return True
        if found.files:
            return found.files == request.files
        # Format 1 did not record whether a tool used its files, so it may have.
        assert found.input is not None and session is not None
        self._inputs |= load_graph([found.input], reader(self._store), self._store, self._inputs)
        return self._inputs[found.input].tree.id == node_of(session).tree.id
