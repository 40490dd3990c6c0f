"""The states of an effect and of a scope, and the rows that move them on.

A journal only grows, so nothing in it has a state of its own. An effect's state follows from which
of its rows exist: each row is in one `Phase`. This is the only module that knows how a phase is
spelled in the store. The states of a run are `stores.Status`.
"""

from __future__ import annotations

from enum import Enum, StrEnum, auto
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias, cast

Topic: TypeAlias = Literal["approval", "question", "unknown"]
"""What a person can be asked about."""


class Kind(StrEnum):
    """What a record is about."""

    MODEL = "model"
    TOOL = "tool"
    STEP = "step"
    MEMORY = "memory"
    ASK = "ask"
    SLEEP = "sleep"
    MCP = "mcp"
    """The list of a server's tools."""
    TRIAL = "trial"
    """A run of its own, which an evaluation or an optimisation made on one case."""
    SCORE = "score"
    NOW = "now"
    RANDOM = "random"
    DECISION = "decision"
    FIRST = "first"
    """Which branch of a fan-out won or failed first, and so stopped the others."""
    TIMEOUT = "timeout"
    END = "end"
    """How a call from async code ended. Their order is the order in which the caller learned it."""
    ITEMS = "items"
    """A label for each Session of a `map`, by which an upgrade tells its branches apart."""
    CLEANUP = "cleanup"
    """From which of its calls on a scope was only unwinding, after a failure or a cancellation."""
    UPGRADE = "upgrade"
    BRANCH = "branch"
    """A cluster's note about a branch."""
    SCOPE = "scope"
    """Format 1's note that a scope left calls running."""


class Stage(StrEnum):
    """What a row says about its effect."""

    PENDING = "pending"
    SETTLED = "settled"
    INTENT = "intent"
    RESULT = ""
    VOID = "void"
    SENT = "sent"
    STOPPED = "stopped"
    ABANDONED = "abandoned"


class Phase(NamedTuple):
    """A stage, and what tells its rows apart where an effect can pass through it twice."""

    stage: Stage
    detail: str = ""

    @classmethod
    def intent(cls, attempt: int) -> Phase:
        return cls(Stage.INTENT, str(attempt))

    @classmethod
    def pending(cls, topic: Topic, attempt: int, round: int) -> Phase:
        """`round` counts the answers that did not fit."""
        return cls(Stage.PENDING, f"{topic}:{attempt}.{round}")

    @property
    def topic(self) -> Topic:
        """What a pending or settled row is about."""
        return cast("Topic", self.detail.partition(":")[0])

    def at(self, stage: Stage) -> Phase:
        """From a pending phase to the one that settles it, or back."""
        return Phase(stage, self.detail)

    def __str__(self) -> str:
        return f"{self.stage}:{self.detail}" if self.detail else self.stage.value


RESULT = Phase(Stage.RESULT)
VOID = Phase(Stage.VOID)


@lru_cache(maxsize=256)
def parse_phase(text: str) -> Phase:
    stage, _, detail = text.partition(":")
    return Phase(Stage(stage), detail)


class EffectState(Enum):
    """absent -> [pending -> settled] -> [begun] -> finished -> [void]"""

    ABSENT = auto()
    PENDING = auto()
    SETTLED = auto()
    BEGUN = auto()
    """Its intent is on record and its result is not, so its outcome is unknown."""
    FINISHED = auto()
    """With a result or a fault."""
    VOID = auto()


class ScopeState(StrEnum):
    """open -> [halting -> cancelled] -> returned, failed, paused or stopped"""

    OPEN = "open"
    HALTING = "halting"
    """About to be cancelled: what is under way in it may finish, and no effect starts."""
    CANCELLED = "cancelled"
    """Unwinding. Whatever it still calls is clean-up."""
    RETURNED = "returned"
    FAILED = "failed"
    PAUSED = "paused"
    STOPPED = "stopped"
