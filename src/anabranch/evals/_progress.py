"""How far an evaluation has got, on standard error."""

from __future__ import annotations

import sys

from anabranch.evals._row import Trial

_STEPS = 10
"""How many lines a log gets."""


class Progress:
    """One line that is rewritten, on a terminal or in a notebook; else a few lines, if `wanted`."""

    def __init__(self, id: str, total: int, wanted: bool | None) -> None:
        self._id = id
        self._total = total
        self._rewrites = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._is_shown = self._rewrites if wanted is None else wanted
        self._sum = 0.0
        self._errors = 0
        self.trials: dict[str, Trial] = {}
        """By their runs' ids."""

    def __enter__(self) -> Progress:
        self._show()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_shown and self._rewrites:
            print(file=sys.stderr)

    def add(self, trial: Trial) -> None:
        if trial.tried.run in self.trials:
            return
        self.trials[trial.tried.run] = trial
        self._sum += trial.marked.value
        self._errors += bool(trial.problem)
        begins_a_step = len(self.trials) * _STEPS % self._total < _STEPS
        if self._rewrites or begins_a_step:
            self._show()

    def _show(self) -> None:
        if not self._is_shown:
            return
        done = len(self.trials)
        line = f"Evaluation {self._id}: {done:,} of {self._total:,} trials"
        if done:
            line += f", mean {self._sum / done:.3f}"
        if self._errors:
            line += f", {self._errors:,} with errors"
        print(f"\r{line}" if self._rewrites else f"{line}\n", end="", file=sys.stderr, flush=True)
