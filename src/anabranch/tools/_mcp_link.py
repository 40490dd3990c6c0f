"""A lazy connection to one MCP server, for callers on any thread, task or loop.

The SDK must be entered and left by one task. So each connection has a task of its own, on the
library's background loop, which outlives those of its callers.
"""

from __future__ import annotations

import asyncio
import atexit
import weakref
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import Context
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from anabranch import _plugins
from anabranch._bridge import background_loop, in_thread
from anabranch.tools._mcp_replies import Reply, Request
from anabranch.tools._mcp_server import Server

if TYPE_CHECKING:
    from anabranch.tools._mcp_client import Connection

T = TypeVar("T")

_open: set[Connection] = set()


class Link:
    def __init__(self, server: Server) -> None:
        self.server = server
        self._connection: Connection | None = None

    def __reduce__(self) -> tuple[type[Link], tuple[Server]]:
        """A copy makes a connection of its own, when it first needs one."""
        return Link, (self.server,)

    def __deepcopy__(self, memo: object) -> Link:
        return Link(self.server)  # which never changes, and whose Secrets cannot be copied

    async def listing(self) -> str:
        """The server's name, tools and instructions, as JSON."""
        return await _there(self._listing())

    async def call(self, request: Request) -> Reply:
        return await _there(self._call(request))

    async def close(self) -> None:
        if self._connection is not None:
            await _there(self._connection.close())

    async def _listing(self) -> str:
        connection = await self._connected()
        return await connection.listing()

    async def _call(self, request: Request) -> Reply:
        connection = await self._connected()
        try:
            return await connection.call(request)
        except connection.Expired:  # the server did nothing, so the call is safe to make again
            connection = await self._connected()
            return await connection.call(request)

    async def _connected(self) -> Connection:
        if self._connection is None:
            with _plugins.extra("mcp", "MCP"):  # on a thread, since it takes a second
                await in_thread(lambda: import_module("anabranch.tools._mcp_client"))
        from anabranch.tools._mcp_client import Connection

        connection = self._connection
        if connection is None or not connection.usable:
            connection = Context().run(Connection, self.server.resolved())
            self._connection = connection
            _open.add(connection)
            connection.task.add_done_callback(lambda _: _open.discard(connection))
            weakref.finalize(self, connection.drop).atexit = False
        await connection.opened()
        return connection


@atexit.register
def _close_all() -> None:
    """Runs before the loop's own clean-up, which would close the SDK's parts from other tasks."""

    async def close() -> None:
        await asyncio.gather(*(connection.close() for connection in _open))

    if _open:
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(close(), background_loop()).result(10)


async def _there(work: Coroutine[Any, Any, T]) -> T:
    loop = background_loop()
    if asyncio.get_running_loop() is loop:
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
