"""What all the scopes of one execution share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from anabranch._run import events, faults
from anabranch._run.budget import Budget
from anabranch._run.events import Event, EventType, Listener
from anabranch._session.usage import NOTHING
from anabranch.models._model import Model

if TYPE_CHECKING:
    from anabranch._run.journal import Journal
    from anabranch._run.reuse import Reusable
    from anabranch._run.scope import Scope
    from anabranch._run.writer import Writer

MAX_TOOL_THREADS = 256


class Liveness:
    """Whether a run is still going. Its Sessions hold this, so they do not keep the run alive."""

    __slots__ = ("live",)

    def __init__(self) -> None:
        self.live = True


class Dispatcher(Protocol):
    """Lets work wait, or happen, outside this process. Both methods may raise `Paused`."""

    async def place(self, scope: Scope, flow: Any, session: Any, group: Group) -> None:
        """Returns if this branch is to run here."""

    def hold(self, scope: Scope, until: float) -> None:
        """Returns if this wait is to be spent here."""


class Group(NamedTuple):
    """What the branches of one fan-out have in common."""

    limit: int | None
    stops_on_failure: bool


class Context:
    """One execution of a workflow. A bare call has neither a journal nor a writer."""

    def __init__(self, id: str = "", *, on_event: Listener | None = None) -> None:
        self.id = id
        self.journal: Journal | None = None
        self.writer: Writer | None = None
        self.reusable: Reusable | None = None
        self.model: Model | None = None
        self.dispatcher: Dispatcher | None = None
        self.budget = Budget()
        self.deps: Any = None
        self.listeners = [*events.everywhere, *([on_event] if on_event else [])]
        self.ready: Callable[[], Awaitable[object]] | None = None
        """Awaited before live work starts, so that a run does not outpace its stream."""
        self.liveness = Liveness()
        self.spent = self.reused = NOTHING
        self.in_flight = 0
        self.fatal: BaseException | None = None
        """An error that ends the run even if the workflow catches it."""
        self.unsafe: dict[Scope, asyncio.Future[None]] = {}
        """Calls under way to tools that are not repeatable."""
        self.threads = asyncio.Semaphore(MAX_TOOL_THREADS)
        self.clock = 0
        self._failures: list[tuple[str, BaseException, Scope, int]] = []
        self._seq = 0

    @property
    def replaying(self) -> bool:
        return self.journal is not None and self.writer is None

    def emit(self, type: EventType, agent: str, branch: str, scope: str, **fields: Any) -> None:
        event = Event(type, self._seq, self.id, agent, branch, scope, **fields)
        self._seq += 1
        for listener in self.listeners:
            try:
                listener(event)
            except Exception as error:
                # Not raised here, where it would pass for the failure of a model or a tool.
                self.fatal = self.fatal or error

    def blame(self, key: str, error: BaseException, scope: Scope) -> None:
        """Notes that the record with this key is the cause of an exception."""
        if self.journal is not None:
            self._failures.append((key, error, scope, self.clock))

    def to_retry(self, error: BaseException, within: str = "") -> tuple[str, ...]:
        """The failures that the workflow did not deal with before it ended with this error."""
        chain = {id(cause) for cause in faults.causes(error)}
        keys = (
            key
            for key, failure, scope, clock in self._failures
            if scope.path.startswith(within)
            and (id(failure) in chain or all(s.last_began <= clock for s in scope.upwards()))
        )
        return tuple(dict.fromkeys(keys))
