"""What a score function gives, in one form."""

from __future__ import annotations

import inspect
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, SupportsFloat, TypeAlias

from anabranch._objects import canonical
from anabranch._secrets import scrub
from anabranch._session.session import Session
from anabranch.errors import UsageError
from anabranch.evals._case import Case


@dataclass(frozen=True)
class Score:
    """How good a result is, and why. Higher is better, and 1 or more is a pass.

    Args:
        value: A number or a bool.
        feedback: What was wrong, in words. Reports show it, and a search or a teacher learns by it.
    """

    value: float
    feedback: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.value, SupportsFloat):
            hint = " Is a `return` missing?" if self.value is None else ""
            raise UsageError(
                f"A score is a number, a bool or a Score, not {self.value!r:.80}.{hint}"
            )
        if not math.isfinite(self.value):
            raise UsageError(f"A score is a finite number, not {self.value}.")
        if not isinstance(self.feedback, str):
            raise UsageError(f"A score's feedback is text, not {self.feedback!r:.80}.")
        object.__setattr__(self, "value", float(self.value))

    def __float__(self) -> float:
        return self.value


Scored: TypeAlias = "float | Score | Awaitable[float | Score]"
Scorer: TypeAlias = "Callable[[Session[Any], Case], Scored]"


def as_score(given: Any) -> Score:
    """What a score function returned, as it can be stored."""
    score = given if isinstance(given, Score) else Score(given)
    return Score(score.value, scrub(canonical(score.feedback)))


def check_scorer(score: Any, *parameters: str) -> None:
    try:
        inspect.signature(score).bind(*parameters)
    except TypeError:
        raise UsageError(
            f"score is a function of ({', '.join(parameters)}), which {score!r:.80} is not."
        ) from None
    except ValueError:  # it is written in C, and does not say
        return
