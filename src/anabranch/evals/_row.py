"""One trial and its score: what is recorded of them, and what users are shown."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from anabranch._run import faults
from anabranch._run.record import Fault
from anabranch._run.run import Run
from anabranch._run.stored import StoredRun
from anabranch._run.summary import stated
from anabranch._session.session import Session
from anabranch._session.usage import NOTHING, Usage
from anabranch.evals._case import Case
from anabranch.stores._protocol import Store


class Tried(msgspec.Struct, frozen=True, omit_defaults=True):
    """The value of a trial's record. It is enough for a report, without reading the trial's run."""

    run: str
    key: str
    """Of its case. See `keys_of`."""
    repeat: int
    answer: str = ""
    """The start of the result's text."""
    fault: Fault | None = None
    usage: Usage = NOTHING
    reused: Usage = NOTHING


class Marked(msgspec.Struct, frozen=True, omit_defaults=True):
    """The value of a score's record."""

    run: str
    value: float = 0.0
    feedback: str = ""
    fault: Fault | None = None
    """What the score function raised."""


@dataclass
class Trial:
    """A row as the library sees it."""

    store: Store
    tried: Tried
    marked: Marked
    case: Callable[[], Case]
    opened: Run[Any] | None = None
    """Its run. One that this process made still has its result, with the output's very type."""

    @property
    def run(self) -> Run[Any]:
        if self.opened is None:
            self.opened = Run(StoredRun.load(self.tried.run, self.store), typed=True)
        return self.opened

    @property
    def problem(self) -> str:
        """What went wrong, in words; empty if nothing raised."""
        if self.marked.fault is not None:
            return f"The score raised {stated(self.marked.fault)}"
        return stated(self.tried.fault) or ""


class Row:
    """One trial of one case.

    Attributes:
        repeat: Counts from 0.
        score: 0 if the workflow failed, or the score raised.
        feedback: What the score said.
        usage: What the trial spent, without its score.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self.repeat = trial.tried.repeat
        self.score = trial.marked.value
        self.feedback = trial.marked.feedback
        self.usage = trial.tried.usage

    @cached_property
    def case(self) -> Case:
        """In a loaded report, its `expected` is plain JSON data."""
        return self._trial.case()

    @property
    def run(self) -> Run[Any]:
        """The trial, for `audit.why` and the rest."""
        return self._trial.run

    @property
    def result(self) -> Session[Any] | None:
        """What the workflow returned; None if it failed."""
        return None if self._trial.tried.fault else self.run.result

    @cached_property
    def error(self) -> BaseException | None:
        """What the workflow raised. If there is a `result` too, the score raised it."""
        fault = self._trial.tried.fault or self._trial.marked.fault
        return None if fault is None else faults.revive(fault)

    def __repr__(self) -> str:
        problem = self._trial.problem and f", {self._trial.problem[:80]!r}"
        return f"<Row {self._trial.tried.run!r}: {self.score:g}{problem}>"
