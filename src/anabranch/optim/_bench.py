"""The cases, split in two, and candidates' trials on them.

Nothing is learned from the held-out cases. Cases that differ only in case, spacing or punctuation
go to the same side, and a trial is never shown an example that came from its case or such a twin.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from random import Random
from typing import Any

from anabranch._bridge import wait
from anabranch._flow.reach import reached_from
from anabranch._flow.workflow import Workflow
from anabranch._run.record import fingerprint
from anabranch._session.session import node_of
from anabranch.errors import UsageError
from anabranch.evals._case import Case, keys_of
from anabranch.evals._row import Trial
from anabranch.evals._trials import Sample, Trials
from anabranch.optim._turns import Turn, turns_of

Changes = Mapping[str, Any]
"""The parameters in which a candidate differs from the original."""

_NO_PART_OF_A_WORD = re.compile(r"""[\s.,;:!?'"\u2019\u3002]+""")


@lru_cache(maxsize=1 << 14)
def plain(text: str) -> str:
    """One spelling for texts that say the same."""
    return _NO_PART_OF_A_WORD.sub(" ", unicodedata.normalize("NFKC", text).casefold()).strip()


def _said(case: Case) -> str:
    return plain(" ".join(chunk.text for chunk in case.session.chunks))


def grouped(cases: Sequence[Case]) -> list[list[Sample]]:
    """The cases, with twins together. It blocks, since it imports their folders."""
    groups: dict[object, list[Sample]] = {}
    for case, key in zip(cases, keys_of(cases), strict=True):
        attached = [file for chunk in case.session.chunks for file in chunk.files]
        same = _said(case), node_of(case.session).tree.id, *attached
        groups.setdefault(same, []).append(Sample(case, key))
    if len(groups) < 2:
        raise UsageError(
            "optimize needs at least two different cases: one to learn from, and one to choose by. "
            "Twenty or more work far better."
        )
    return list(groups.values())


class Tested:
    """One trial of a candidate."""

    def __init__(self, bench: Bench, sample: Sample, trial: Trial) -> None:
        self._bench = bench
        self._trial = trial
        self.sample = sample
        self.problem = trial.problem
        self.score = bench.no_marks if trial.problem else trial.marked.value
        self.run = trial.tried.run
        self.feedback = trial.marked.feedback or trial.problem
        self.answer = trial.tried.answer
        self.score_fault = trial.marked.fault

    @cached_property
    def turns(self) -> list[Turn]:
        return turns_of(self._trial.run, self._bench.flows)


class Bench:
    """One pass's view of the cases. Until `hold_out`, only the first half may be learned from."""

    def __init__(
        self, flow: Workflow[Any], groups: Sequence[list[Sample]], trials: Trials, random: Random
    ) -> None:
        self._flow = flow
        self._trials = trials
        self._groups = random.sample(groups, len(groups))
        self._made: dict[tuple[str, str], Tested] = {}
        self._origins: dict[str, set[str]] = {}
        """By an example's input, what the cases that it came from say."""
        self.flows = reached_from(flow)
        self.original: dict[str, Any] = Workflow.parameters(flow)
        self.learning = _joined(self._groups[: (len(groups) + 1) // 2])
        self.held_out: list[Sample] = []
        self.full_marks = 1.0
        """The least score that is no failure: 1, or the best seen on a larger scale."""
        self.no_marks = 0.0
        """The score of a trial that raised: 0, or the worst seen if lower, lest raising pay."""

    def hold_out(self, wanted: int) -> None:
        """Sets about this many cases aside, but at most half."""
        taken = 0
        while len(self.held_out) < wanted and taken < len(self._groups) // 2:
            taken += 1
            self.held_out += self._groups[-taken]
        self.learning = _joined(self._groups[:-taken])

    def note_origin(self, given: str, sample: Sample) -> None:
        self._origins.setdefault(given, set()).add(_said(sample.case))

    def test(self, changes: Changes, samples: Sequence[Sample]) -> list[Tested]:
        name = fingerprint(json.dumps(changes, sort_keys=True)).hex()
        if new := [sample for sample in samples if (name, sample.key) not in self._made]:
            shared = Workflow.with_parameters(self._flow, changes)
            asked = [one._replace(flow=self._without_itself(shared, changes, one)) for one in new]
            trials = wait(self._trials.run(shared, asked, name=name))
            scores = [trial.marked.value for trial in trials]
            self.full_marks = max(self.full_marks, *scores)
            self.no_marks = min(self.no_marks, *scores)
            for sample, trial in zip(new, trials, strict=True):
                self._made[name, sample.key] = Tested(self, sample, trial)
        return [self._made[name, sample.key] for sample in samples]

    def failures(self, tested: Sequence[Tested]) -> list[Tested]:
        """The worst first. A score that raised says nothing about the workflow."""
        failed = [one for one in tested if one.score < self.full_marks and not one.score_fault]
        return sorted(failed, key=lambda one: one.score)

    def _without_itself(
        self, flow: Workflow[Any], changes: Changes, sample: Sample
    ) -> Workflow[Any] | None:
        """The candidate without this case among its examples; None if it is not among them."""
        said = _said(sample.case)
        fewer = {}
        for name, value in {**self.original, **changes}.items():
            if isinstance(value, str):
                continue
            pairs = pairs_of(value)
            others = [pair for pair in pairs if not self._came_from(pair[0], said)]
            if len(others) < len(pairs):
                fewer[name] = {**value, "pairs": others} if isinstance(value, dict) else others
        return Workflow.with_parameters(flow, fewer) if fewer else None

    def _came_from(self, given: str, said: str) -> bool:
        return plain(given) == said or said in self._origins.get(given, ())


def pairs_of(examples: Any) -> list[list[Any]]:
    pairs: list[list[Any]] = examples["pairs"] if isinstance(examples, dict) else examples
    return pairs


def total(tested: Sequence[Tested]) -> float:
    return sum(one.score for one in tested)


def _joined(groups: Sequence[list[Sample]]) -> list[Sample]:
    return [sample for group in groups for sample in group]
