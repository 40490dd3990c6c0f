"""Scopes: the tree of calls, which gives every effect a place that no scheduling can change."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from anabranch._bridge import inside_workflow, stop
from anabranch._objects import canonical
from anabranch._run.context import Context, Dispatcher
from anabranch._run.events import EventType
from anabranch._run.record import Record, row_of
from anabranch._session.graph import MAIN
from anabranch._session.session import Session, local_of
from anabranch.errors import UsageError

T = TypeVar("T")
Body = Callable[["Scope"], Awaitable[T]]

current: ContextVar[Scope | None] = ContextVar("anabranch_scope", default=None)
around: ContextVar[tuple[Callable[[Scope, Body[Any]], Awaitable[Any]], ...]]
around = ContextVar("anabranch_around", default=())
"""Wraps each call that is made directly in a `with` block."""

MAX_DEPTH = 100

_UNSCOPED = (
    "This call comes from a thread or task that the workflow started itself, so it has no fixed "
    "place in the run and could not be replayed. Fan out with ab.parallel or flow.map, or make the "
    "function an @ab.workflow and gather its `acall`s."
)


class Paused(BaseException):
    """Unwinds a run that waits for a person. Not an `Exception`, so that handlers let it by."""


def actor() -> object:
    """The task that is running, or else the thread."""
    loop = asyncio._get_running_loop()
    return asyncio.current_task(loop) if loop else threading.get_ident()


class Scope:
    """One call. Its path holds the position and name of each call above it: `0:Repair/2:coder/`."""

    __slots__ = (
        "agent",
        "branch",
        "children",
        "context",
        "counts",
        "cut_short",
        "depth",
        "ended",
        "last_began",
        "last_key",
        "loose",
        "names",
        "owner",
        "parent",
        "path",
        "pinned",
        "running",
        "stopping",
        "waiting",
    )

    def __init__(self, context: Context, path: str = "", parent: Scope | None = None) -> None:
        self.context, self.path, self.parent = context, path, parent
        self.agent: str = parent.agent if parent else ""
        self.branch: str = parent.branch if parent else MAIN
        self.names: Any = parent.names if parent else None
        self.depth: int = parent.depth + 1 if parent else 0
        self.loose: bool = parent.loose if parent else False
        """Inside a tool or a step, whose code need not be deterministic."""
        self.pinned: bool = parent.pinned if parent else False
        """Inside a race or a deadline, which must be able to stop all that it started."""
        self.owner: object = None
        self.children = self.last_began = 0
        self.last_key = ""
        self.counts: dict[tuple[object, ...], int] = {}
        self.running: set[asyncio.Task[Any]] = set()
        self.waiting: tuple[str, ...] = ()
        """What calls made from here are paused on. It latches, since `gather` can hide `Paused`."""
        self.stopping = self.ended = False
        self.cut_short = False
        """Whether the workflow itself cancelled a call made from here, as a TaskGroup does."""

    @property
    def dispatcher(self) -> Dispatcher | None:
        return None if self.pinned or self.loose else self.context.dispatcher

    def upwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def begin(self) -> None:
        """Marks the start of a call or an effect."""
        if self.waiting:
            raise Paused
        if self.context.fatal is not None:
            raise self.context.fatal
        self.context.clock = self.last_began = self.context.clock + 1

    def paused_on(self, key: str) -> Paused:
        """Notes what this call waits for, and gives the exception that unwinds it."""
        self.waiting += (key,)
        return Paused()

    def count(self, what: tuple[object, ...]) -> int:
        """How often this was counted here before."""
        seen = self.counts.get(what, 0)
        self.counts[what] = seen + 1
        return seen

    def child(self, name: str) -> Scope:
        self.begin()
        if self.depth >= MAX_DEPTH:
            raise UsageError(
                f"Calls are nested more than {MAX_DEPTH} deep, at {name}. "
                "Look for a workflow that calls itself without end, or use a loop."
            )
        name = canonical(name[:60]).replace("/", "_").replace("\0", "_")
        self.children += 1
        return Scope(self.context, f"{self.path}{self.children - 1}:{name}/", self)

    def emit(self, type: EventType, **fields: Any) -> None:
        if self.context.listeners:
            self.context.emit(type, self.agent, self.branch, self.path, **fields)

    async def enter(self, body: Body[T]) -> T:
        """Runs the call. Nothing that it started outlives it."""
        task, parent = asyncio.current_task(), self.parent
        assert task is not None and parent is not None
        if parent.ended:  # a task that nobody awaited, and that had not started
            raise asyncio.CancelledError
        self.owner = task
        tokens = current.set(self), inside_workflow.set(True), around.set(())
        parent.running.add(task)
        try:
            try:
                result = await body(self)
            except (asyncio.CancelledError, GeneratorExit):
                self.waiting, self.cut_short, parent.cut_short = (), False, True
                raise
            except BaseException:
                if not self.waiting:
                    raise
            if self.waiting:
                while self.running:  # so that all pending items come back together
                    await asyncio.wait(self.running)
                parent.waiting += self.waiting
                raise Paused
            if isinstance(result, Session):  # so it has dealt with whatever failed inside it
                self.last_began = self.context.clock + 1
            return result
        finally:
            parent.running.discard(task)
            self.owner, self.ended = None, True
            if asyncio._get_running_loop():  # else the collector is closing a forgotten coroutine
                current.reset(tokens[0])
                inside_workflow.reset(tokens[1])
                around.reset(tokens[2])
                if self.running or self.cut_short:
                    await self._abandon()

    async def host(self, call: Callable[[], Awaitable[T]]) -> T:
        """Makes a call from this scope, which is the top of an execution."""
        self.owner = asyncio.current_task()
        token = current.set(self)
        try:
            return await call()
        finally:
            current.reset(token)
            self.owner = None

    async def _abandon(self) -> None:
        """Stops calls that were left running, and notes it, since a replay will not finish them."""
        await stop(self.running)
        if self.context.writer is not None:
            note = Record(kind="scope", phase="abandoned")
            self.context.writer.write([row_of(self.path, note)]).cancel()


def active() -> Scope | None:
    """The scope of the running workflow, checked to be the caller's own."""
    scope = current.get()
    if scope is None or not scope.context.liveness.live:
        return None
    if scope.owner != actor() and not scope.loose:
        raise UsageError(_UNSCOPED)
    return scope


def operation(name: str, body: Body[T], session: Session | None = None) -> Coroutine[Any, Any, T]:
    """A call in a scope of its own: a child of the running one, or the top of a bare run."""
    parent = active()
    for wrapper in reversed(around.get()):
        body = _wrapped(wrapper, body)
    if parent is None:
        # A plain thread inherits no context, so only its Session shows where it came from.
        owner = None if session is None else local_of(session).owner
        if owner is not None and owner.live:
            raise UsageError(_UNSCOPED)
        return _bare(name, body)
    # Reserved here, not when awaited: gather() may start its children in any order.
    return parent.child(name).enter(body)


async def caught(work: Awaitable[T]) -> T | BaseException:
    """The result or the exception. In a task, KeyboardInterrupt would stop the loop itself."""
    try:
        return await work
    except BaseException as error:
        return error


def _wrapped(wrapper: Callable[[Scope, Body[T]], Awaitable[T]], body: Body[T]) -> Body[T]:
    return lambda scope: wrapper(scope, body)


async def _bare(name: str, body: Body[T]) -> T:
    context = Context()
    try:
        result = await Scope(context).child(name).enter(body)
    finally:
        context.liveness.live = False
    if context.fatal is not None:
        raise context.fatal
    return result
