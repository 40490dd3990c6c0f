"""What passes through Temporal: ids and names, never a conversation or a file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar


@dataclass
class Branch:
    scope: str
    session: str
    described: dict[str, Any]
    group: str
    limit: int | None
    stops_on_failure: bool
    internal: bool = False
    """Whether it is work behind the scenes."""


@dataclass
class Wait:
    """Why a stretch of work ended. With nothing set, there is no more to do."""

    MOST: ClassVar[int] = 500
    """Branches in one round, which keeps a payload and a history within Temporal's limits."""

    branches: list[Branch] = field(default_factory=list)
    seconds: float = 0.0
    person: bool = False
    failed: bool = False


@dataclass
class Assignment:
    """A run, or one branch of it."""

    run: str
    heartbeat: float
    branch: Branch | None = None
    wait: Wait | None = None
    """What it already waits for."""
    if_settled: bool = False
    """Whether this is only a look at a paused run, to be dropped if nobody has answered."""
