"""Starting and stopping a service, whether or not its host says when.

An application that is mounted in another gets no lifespan events. So the first request starts it
too, and it learns of the end from the signal that stops the process. It holds that signal back
until its runs have ended: the host would close its port first, and then wait for ever on streams
that only a stopping service ends.
"""

from __future__ import annotations

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from contextvars import Context
from types import FrameType
from typing import Any

from anabranch._bridge import stop
from anabranch._serve.supervisor import Supervisor


class Life:
    """`grace` is how many seconds the runs get to end. A second signal cuts it short."""

    def __init__(self, supervisor: Supervisor, grace: float) -> None:
        self._supervisor = supervisor
        self._grace = grace
        self._keeper: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def begin(self) -> None:
        """Does nothing if it has begun. A host's tests may bring a new loop for each request."""
        if self._keeper is None or self._keeper.done():
            self._supervisor.open()
            self._keeper = asyncio.create_task(self._keep(), context=Context())

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A task that lasts until the service has stopped."""
        task = asyncio.create_task(work, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        self.begin()
        keeper = self._keeper
        assert keeper is not None
        try:
            yield
        finally:
            await self._supervisor.drain(asyncio.Event(), self._grace)
            await stop({keeper})

    async def _keep(self) -> None:
        signals = _Signals()
        self.spawn(self._supervisor.watch())
        try:
            await signals.first.wait()
            await self._supervisor.drain(signals.second, self._grace)
        finally:
            signals.give_back()
            await stop(self._tasks)
        signals.pass_on()
        await asyncio.Event().wait()  # so that no further request begins it again


class _Signals:
    """Stands before the handlers that the host has for SIGINT and SIGTERM."""

    def __init__(self) -> None:
        self.first = asyncio.Event()
        self.second = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._number = signal.SIGINT.value
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._handle)
        self._is_listening = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._is_listening and self._loop.is_running():
            self._number = number
            self._loop.call_soon_threadsafe(self._hear)
        else:
            self._handlers[number](number, frame)

    def _hear(self) -> None:
        if self.first.is_set():
            self.second.set()
        self.first.set()

    def give_back(self) -> None:
        self._is_listening = False
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._handle:  # else another stands before this one
                signal.signal(number, handler)

    def pass_on(self) -> None:
        self._handlers[self._number](self._number, None)
