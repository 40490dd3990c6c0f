"""One connection through the official SDK, which is imported only by way of this module.

The SDK's errors and logs hold whole URLs, which may hold tokens, and its errors come wrapped in
exception groups. So none leaves this module: each is put into words of our own.
"""

from __future__ import annotations

import asyncio
import logging
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import IO, Any, TypeVar, cast
from urllib.parse import urlsplit

import anyio
import httpx2
import mcp_types as types
from mcp import Client, StdioServerParameters
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import exceptions
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from anabranch._secrets import only_hosts, scrub
from anabranch._session.values import dump
from anabranch.errors import ToolError
from anabranch.tools._mcp_auth import SIGN_IN_SECONDS, auth_of, hide_token
from anabranch.tools._mcp_held import HeldCalls
from anabranch.tools._mcp_replies import CallResult, Forgotten, Reply, Request
from anabranch.tools._mcp_requests import allow_missing_content, listing_of, send
from anabranch.tools._mcp_server import Server

T = TypeVar("T")

CONNECT_SECONDS = 120
"""Long, since `npx` and `uvx` download a server when it is first started."""
_SUBSCRIBE_SECONDS = 5
_MAX_LOG = 1 << 20


class Connection:
    class Expired(ToolError):
        """The server has forgotten this session."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._client: Client | None = None
        self._auth = auth_of(server.auth)
        self._patience = CONNECT_SECONDS + (SIGN_IN_SECONDS if self._auth else 0)
        self._calls = HeldCalls()
        self._listing: str | None = None
        self._listing_expires = 0.0
        self._changes = 0
        """How often the server has said that its tools changed."""
        self._changes_listed = 0
        self._hears_of_changes = True
        self._status = 0
        self._log: IO[bytes] | None = None
        self._problem = "The connection was closed."
        self._life = anyio.CancelScope()
        self._settled = asyncio.Event()
        self._listing_lock = asyncio.Lock()
        self._loop = asyncio.get_running_loop()
        self.task = self._loop.create_task(self._own())

    @property
    def usable(self) -> bool:
        ended = self._life.cancel_called or self.task.done()
        return not ended and self._loop is asyncio.get_running_loop()  # which a fork replaces

    async def opened(self) -> None:
        await self._settled.wait()
        if self._client is None:
            raise ToolError(
                f"Cannot connect to the MCP server {self._server.name}. {self._problem}"
            )

    def drop(self) -> None:
        """Starts closing, from any thread."""
        self._loop.call_soon_threadsafe(self._life.cancel)

    async def close(self) -> None:
        if self._loop is asyncio.get_running_loop():
            self._life.cancel()
            await asyncio.wait([self.task])

    async def _own(self) -> None:
        try:
            async with AsyncExitStack() as stack:
                try:
                    await self._hold(stack)
                except Exception as error:  # read here, while the server's log is still open
                    self._problem = self._explain(error)
        finally:
            self._client = None
            self._log = None
            self._settled.set()

    async def _hold(self, stack: AsyncExitStack) -> None:
        transport = await self._transport(stack)
        _guard_logs()
        self._life.deadline = anyio.current_time() + self._patience
        # Results go to a model, which can read one that strays from its declared schema.
        client = Client(
            transport,
            cache=None,
            validate_tool_results=False,
            message_handler=self._notified,
            elicitation_callback=self._calls.elicit,
            middleware=[allow_missing_content],
        )
        with self._life:
            async with client:
                self._life.deadline = float("inf")
                self._client = client
                if client.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    await self._listen(client)
                self._settled.set()
                await anyio.sleep_forever()
        if anyio.current_time() >= self._life.deadline:
            raise TimeoutError(f"It did not answer within {self._patience} seconds")

    async def _listen(self, client: Client) -> None:
        """From protocol 2026-07-28 on, a server tells of changes only to those who subscribe."""
        tools = client.server_capabilities.tools
        if tools is not None and tools.list_changed:
            with suppress(Exception), anyio.move_on_after(_SUBSCRIBE_SECONDS) as waiting:
                async with client.listen(tools_list_changed=True) as changes:
                    waiting.deadline = float("inf")
                    self._hears_of_changes = bool(changes.honored.tools_list_changed)
                    self._settled.set()
                    async for _ in changes:  # `_notified` has had it already
                        pass
        self._hears_of_changes = False

    async def _transport(self, stack: AsyncExitStack) -> Any:
        server: Any = self._server
        if server.command:
            command, *args = server.command
            # A file, since a server's chatter would tear the progress display and may hold secrets.
            self._log = stack.enter_context(tempfile.TemporaryFile("a+b", buffering=0))  # noqa: SIM115
            start = StdioServerParameters(
                command=os.path.expanduser(command), args=args, env=server.env, cwd=server.cwd
            )
            return stdio_client(start, cast(Any, self._log))
        speaks_sse = server.sse
        if speaks_sse is None:
            speaks_sse = urlsplit(server.url).path.rstrip("/").endswith("/sse")
        http = httpx2.AsyncClient(
            headers=server.headers,
            auth=self._auth,
            timeout=httpx2.Timeout(30, read=None, pool=None),  # a call has its own time-out
            event_hooks={
                "request": [hide_token] if self._auth else [],
                "response": [self._note_status],
            },
        )
        if speaks_sse:
            return sse_client(server.url, httpx_client_factory=lambda *_, **__: http)
        await stack.enter_async_context(http)
        return streamable_http_client(
            server.url,
            http_client=http,
            max_sse_event_size=64 << 20,
            keep_open_on_network_error=True,
        )

    async def _note_status(self, response: httpx2.Response) -> None:
        # An older server may refuse a stream of notifications, which is no failure.
        if response.request.method == "POST" or response.status_code in (401, 403):
            self._status = response.status_code

    async def _notified(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._changes += 1

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, OSError) and error.filename is not None:
            return f"{error.strerror}: {error.filename}. Check its command and its cwd."
        if isinstance(error, exceptions.ConnectionClosedError):
            error = error.__cause__ or error
        text = f"{str(error).rstrip('.') or type(error).__name__}."
        if isinstance(error, OAuthError):
            text = f"Signing in failed: {text}"
        elif self._status >= 400:
            way = ' Check its token or headers, or sign in with auth="oauth".'
            way = way if self._status in (401, 403) else ""
            text += f" It answered HTTP {self._status}.{way}"
        elif isinstance(error, httpx2.TransportError):
            text += " Check its URL, and that it is running."
        if self._log is not None:
            size = self._log.seek(0, os.SEEK_END)
            self._log.seek(max(0, size - 8000))
            if said := scrub(self._log.read().decode(errors="replace")).strip()[-1000:]:
                text += f" It wrote:\n{said}"
        return only_hosts(text)

    async def _ask(self, request: Callable[[Client], Awaitable[T]], if_lost: str = "") -> T:
        """Makes a request. An error of the SDK is never chained, since it may hold the URL."""
        await self.opened()
        assert self._client is not None
        if self._log is not None and os.fstat(self._log.fileno()).st_size > _MAX_LOG:
            self._log.truncate(0)
        failure: type[ToolError] = ToolError
        name = self._server.name
        try:
            return await request(self._client)
        except Forgotten as error:
            failure = Forgotten
            problem = f"The MCP server {name} has forgotten the call: {only_hosts(str(error))}"
        except exceptions.SessionNotFoundError:
            self._life.cancel()
            failure = self.Expired
            problem = f"The MCP server {name} has ended the session."
        except exceptions.ConnectionClosedError as error:
            if not isinstance(error.__cause__, httpx2.RequestError):
                self._life.cancel()  # so that the next call connects afresh
            problem = f"The MCP server {name} was lost.{if_lost} {self._explain(error)}"
        except Exception as error:
            problem = f"The MCP server {name} failed: {only_hosts(str(error) or repr(error))}"
        raise failure(problem)

    async def listing(self) -> str:
        asked = time.monotonic()
        async with self._listing_lock:  # those who wait here share one answer
            if self._listing is None or self._changes > self._changes_listed:
                self._listing = await self._list_afresh()
            elif not self._hears_of_changes and self._listing_expires < asked:
                with suppress(ToolError):  # if the server is gone, a call will say so
                    self._listing = await self._list_afresh()
            return self._listing

    async def _list_afresh(self) -> str:
        changes = self._changes
        listing, lifetime = await self._ask(self._list)
        self._listing_expires = time.monotonic() + lifetime
        self._changes_listed = changes
        return dump(listing)

    async def _list(self, client: Client) -> tuple[dict[str, object], float]:
        async with asyncio.timeout(self._patience):
            return await listing_of(client)

    async def call(self, request: Request) -> Reply:
        def make(client: Client) -> Awaitable[Reply]:
            if request.bookmark.held is not None:
                return self._calls.go_on(request.bookmark.held, request.responses or {})
            return self._calls.start(send(client, request))

        known = self._changes_listed
        reply = await self._ask(make, " The call may or may not have taken effect.")
        if isinstance(reply, CallResult):
            return reply._replace(tools_changed=self._changes > known)
        return reply


def _redact_record(record: logging.LogRecord) -> bool:
    cause = record.exc_info and record.exc_info[1]
    record.msg = only_hosts(f"{record.getMessage()}: {cause}" if cause else record.getMessage())
    record.args = ()
    record.exc_info = None
    return True


def _guard_logs() -> None:
    """The SDK and its HTTP client log whole URLs."""
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(("mcp.client", "mcp.shared", "httpx2", "httpcore2")):
            logging.getLogger(name).addFilter(_redact_record)
