"""What a rerun or a trial may take from the runs before it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from anabranch._run.family import Family, Relative, taken_by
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


Offer = tuple[str, Trail]
"""A result, and the run that has it."""


class Reusable:
    """The results that earlier runs have left, each to be taken at most once. Making one blocks.

    Args:
        offers: Of two for the same request and place, the first is taken first.
        reused: The run that this one names as the one that it reuses, if any.
        taken: Is told the run and key of each result that is taken.
    """

    def __init__(
        self, store: Store, offers: Sequence[Offer], reused: str, taken: set[tuple[str, str]]
    ) -> None:
        self._store = store
        self._reused = reused
        self._taken = taken
        self._inputs: dict[str, Node] = {}
        self._results: dict[tuple[Kind, bytes, bytes], dict[tuple[str, bytes], Offer]]
        self._results = defaultdict(dict)
        self._winners: dict[str, int] = {}
        for run, trail in offers:
            self._add(run, trail)
        offered = (trail for results in self._results.values() for _, trail in results.values())
        self._steps = steps_of(store, (trail.record for trail in offered))

    @classmethod
    def of_a_rerun(cls, store: Store, family: Family) -> Reusable:
        """What a chain of reruns has left.

        It looks past the run that is reused, since that may have stopped short of a call, or left
        it out, which an earlier one made.
        """
        offers = []
        is_behind_a_done_run = False
        for ancestor in family.ancestors:
            for trail in ancestor.trails.values():
                # Behind a run that is done, only what must not happen twice is worth loading.
                is_wanted = trail.record.kind is Kind.TOOL or not is_behind_a_done_run
                is_taken = (ancestor.id, trail.key) in family.taken
                if is_wanted and not is_taken and _is_for_a_rerun(ancestor, trail):
                    offers.append((ancestor.id, trail))
            is_behind_a_done_run |= ancestor.row.status == "done"
        reused = family.ancestors[0].id if family.ancestors else ""
        return cls(store, offers, reused, family.taken)

    @classmethod
    def of_a_trial(cls, store: Store, earlier: Sequence[str], own: Iterable[Trail]) -> Reusable:
        """What all the earlier trials of one case and repeat have left."""
        rows = filter(None, map(store.run, earlier))
        trials = {row.id: Relative(store, row) for row in rows}
        taken = set(taken_by(own, ""))
        offers = []
        for trial in trials.values():
            for trail in trial.trails.values():
                is_a_copy = any(run in trials for run, _ in taken_by([trail], ""))
                is_taken = (trial.id, trail.key) in taken
                if not is_a_copy and not is_taken and _is_for_a_trial(trail):
                    offers.append((trial.id, trail))
        return cls(store, offers, "", taken)

    def _add(self, run: str, trail: Trail) -> None:
        item = trail.record
        if item.kind is Kind.FIRST and not item.info:
            self._winners.setdefault(trail.key, item.value)
        results = self._results[item.kind, item.digest, item.variant]
        results.setdefault((trail.key, item.files), (run, trail))

    def take(self, request: Record, key: str, session: Session | None) -> Taken | None:
        """A result for this request: the one from the same place, if the code has not moved."""
        results = self._results.get((request.kind, request.digest, request.variant), {})
        places = ((key, files) for files in (request.files, NO_FILES, b""))
        same_place = [place for place in places if place in results]
        for candidate in chain(same_place, results):
            if self._saw_the_same_files(results[candidate][1].record, request, session):
                return self._take(*results.pop(candidate))
        return None

    def _take(self, run: str, trail: Trail) -> Taken:
        self._taken.add((run, trail.key))
        name = trail.key if run == self._reused else f"{trail.key}@{run}"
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


def _is_for_a_rerun(ancestor: Relative, trail: Trail) -> bool:
    item = trail.record
    ended_the_run = trail.withdrawn or trail.key in ancestor.state.retry
    if trail.result is None or item.fault is not None or ended_the_run:
        return False
    # A carried reply is the answer to older code's request, not to the one that it is under.
    if trail.once or item.kind is Kind.ASK:
        return trail.key not in ancestor.superseded
    return not item.carried


def _is_for_a_trial(trail: Trail) -> bool:
    """A reply that failed the trial is on offer too: to draw only the bad ones again is a bias."""
    item = trail.record
    if trail.result is None or item.fault is not None or trail.withdrawn or item.carried:
        return False
    # What a person was asked is for the case to say, which may have changed its word.
    return not trail.once and trail.waits_on is None
