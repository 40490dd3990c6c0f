"""What a run reports while it goes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeAlias

import msgspec

from anabranch._session.usage import Usage
from anabranch.errors import UsageError
from anabranch.models._protocol import Reply

EventType: TypeAlias = Literal[
    "run_start",
    "run_end",
    "agent_start",
    "agent_end",
    "branch_start",
    "branch_end",
    "request",
    "text",
    "reasoning",
    "retry",
    "usage",
    "tool_call",
    "tool_result",
    "decision",
    "pause",
    "message",
    "progress",
    "handoff",
]

OF_A_CALL = frozenset(
    {"request", "text", "reasoning", "retry", "usage"}
    | {"tool_call", "tool_result", "progress", "pause"}
)
"""The types of event that belong to one call of a model or a tool."""


class Event(msgspec.Struct, frozen=True, omit_defaults=True):
    """Something that happened in a run.

    Attributes:
        type: What happened. The start and end of an agent also stand for those of a workflow.
        seq: Counts from 0 each time the run is started or resumed.
        run: The run's id; empty in a bare call.
        agent: The dotted name of the agent or workflow.
        branch: The branch that it works on.
        scope: Its place in the run. The scopes of its children start with this one.
        name: The tool, the model, the option chosen, an author, a handoff's receiver, or the
            run's final status.
        text: A piece of a reply, a tool's arguments or result, a reason, or a question.
        error: Why it failed, on an event that ends something.
        usage: What a model call spent; on `run_end`, what the run did.
        replayed: Whether this came from a record, and so cost nothing.
        internal: Whether it is work behind the scenes, which is not meant for the end user.
        call: The id of the model or tool call that it belongs to, if any.
    """

    type: EventType
    seq: int
    run: str
    agent: str
    branch: str
    scope: str
    name: str = ""
    text: str = ""
    error: str = ""
    usage: Usage | None = None
    replayed: bool = False
    internal: bool = False
    call: str = ""

    def to_json(self) -> str:
        """The event as one line of JSON."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        if self.usage is not None:
            fields["usage"] = msgspec.structs.asdict(self.usage)
        return msgspec.json.encode(fields).decode()


Listener: TypeAlias = Callable[[Event], object]


class ReplyListener(ABC):
    """A listener that is also given each live reply, for what events do not say of it."""

    @abstractmethod
    def take_reply(self, run: str, scope: str, reply: Reply) -> None:
        """Comes before the `usage` event that ends the call."""


class Veto:
    """A listener under which nothing runs. A bare call fails at its first event."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __call__(self, event: Event) -> None:
        raise UsageError(self.reason)


everywhere: list[Listener] = []
"""Listeners to every run of this process, bare calls included."""


def check_no_veto() -> None:
    """For a run, which is stored before its first event."""
    for listener in everywhere:
        if isinstance(listener, Veto):
            raise UsageError(listener.reason)


class Announcer:
    """Numbers the events of one execution, and gives them to its listeners.

    An execution may run `forward` once only to check it. So events can be held back until it is
    known whether they count.
    """

    def __init__(self, listener: Listener | None = None) -> None:
        self.listeners = [*everywhere, listener] if listener else [*everywhere]
        self.ready: Callable[[], Awaitable[object]] | None = None
        """Awaited before live work starts, so that a run does not outpace its stream."""
        self.failure: Exception | None = None
        """What a listener raised. Raised there, it would pass for a model's or a tool's failure."""
        self._held: list[Event] | None = None
        self._seq = 0

    def emit(
        self, type: EventType, run: str, agent: str, branch: str, scope: str, **fields: Any
    ) -> None:
        event = Event(type, self._seq, run, agent, branch, scope, **fields)
        self._seq += 1
        if self._held is None:
            self._tell(event)
        else:
            self._held.append(event)

    def _tell(self, event: Event) -> None:
        for listener in self.listeners:
            try:
                listener(event)
            except Exception as error:
                self.failure = self.failure or error

    def hold(self) -> None:
        self._held = []

    def release(self) -> None:
        held = self._held or ()
        self._held = None
        for event in held:
            self._tell(event)

    def discard(self) -> None:
        self._seq -= len(self._held or ())
        self._held = None
