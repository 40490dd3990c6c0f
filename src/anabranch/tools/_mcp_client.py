"""One connection through the official SDK. Only this module imports it.

The SDK's errors and logs hold whole URLs, which may hold tokens, and its errors come wrapped in
exception groups. So none leaves this module: each is put into words of our own.
"""

from __future__ import annotations

import asyncio
import base64
import logging
import os
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import IO, Any, NamedTuple, TypeVar, cast
from urllib.parse import urlsplit

import anyio
import httpx2
import mcp_types as types
import msgspec
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import exceptions

from anabranch._secrets import only_hosts, scrub
from anabranch._session.attachment import File
from anabranch._session.values import dump
from anabranch.errors import ToolError
from anabranch.tools._mcp_server import Server

T = TypeVar("T")

CONNECT_SECONDS = 120
"""Long, since `npx` and `uvx` download a server when it is first started."""
MAX_PAGES = 200
_MAX_LOG = 1 << 20


class CallResult(NamedTuple):
    text: str
    files: tuple[File, ...]
    failed: bool


class Connection:
    class Expired(ToolError):
        """The server has forgotten this session."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._client: Client | None = None
        self._listing: str | None = None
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
        self._life.deadline = anyio.current_time() + CONNECT_SECONDS
        # Results go to a model, which can read one that strays from its declared schema.
        client = Client(
            transport, cache=None, validate_tool_results=False, message_handler=self._notified
        )
        with self._life:
            async with client:
                self._life.deadline = float("inf")
                self._client = client
                self._settled.set()
                await anyio.sleep_forever()
        if anyio.current_time() >= self._life.deadline:
            raise TimeoutError(f"It did not answer within {CONNECT_SECONDS} seconds")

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
        if speaks_sse:
            return sse_client(server.url, server.headers, 30, float("inf"))
        http = httpx2.AsyncClient(
            headers=server.headers,
            timeout=httpx2.Timeout(30, read=None, pool=None),  # a call has its own time-out
            event_hooks={"response": [self._note_status]},
        )
        await stack.enter_async_context(http)
        return streamable_http_client(
            server.url,
            http_client=http,
            max_sse_event_size=64 << 20,
            keep_open_on_network_error=True,
        )

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._status = response.status_code

    async def _notified(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._listing = None

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, OSError) and error.filename is not None:
            return f"{error.strerror}: {error.filename}. Check its command and its cwd."
        if isinstance(error, exceptions.ConnectionClosedError):
            error = error.__cause__ or error
        text = f"{str(error).rstrip('.') or type(error).__name__}."
        if self._status >= 400:
            way = " Check its token or headers." if self._status in (401, 403) else ""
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
        failure = ToolError
        name = self._server.name
        try:
            return await request(self._client)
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
        async with self._listing_lock:
            if self._listing is None:
                self._listing = dump(await self._ask(_list))
            return self._listing

    async def call(self, tool: str, args: dict[str, Any]) -> CallResult:
        doubt = " The call may or may not have taken effect."
        return _read(await self._ask(lambda client: client.call_tool(tool, args), doubt))


async def _list(client: Client) -> dict[str, object]:
    tools: dict[str, object] = {}
    cursor: str | None = None
    seen: set[str | None] = set()
    async with asyncio.timeout(CONNECT_SECONDS):
        while cursor not in seen and client.server_capabilities.tools is not None:
            if len(seen) >= MAX_PAGES:
                raise ToolError(f"its list of tools has more than {MAX_PAGES} pages.")
            seen.add(cursor)
            page = await client.list_tools(cursor=cursor)
            for tool in page.tools:
                tools[tool.name] = tool.name, tool.description or "", tool.input_schema
            cursor = page.next_cursor or None
    # Sorted, since another order would be another prompt, for a rerun and for a provider's cache.
    ordered = [tools[name] for name in sorted(tools)]
    return {"server": client.server_info.name if client.server_info else "", "tools": ordered}


def _read(result: types.CallToolResult) -> CallResult:
    texts: list[str] = []
    files: list[File] = []
    for block in result.content:
        part = block.resource if isinstance(block, types.EmbeddedResource) else block
        if isinstance(part, types.TextContent | types.TextResourceContents):
            texts.append(part.text)
        elif isinstance(part, types.ResourceLink):
            texts.append(f"{part.name}: {part.uri}")
        else:
            data = part.blob if isinstance(part, types.BlobResourceContents) else part.data
            name = f"attachment-{len(files) + 1}"
            files.append(File(base64.b64decode(data), media_type=part.mime_type, name=name))
    if not any(texts) and result.structured_content is not None:
        texts = [msgspec.json.encode(result.structured_content).decode()]
    texts += [f"{file.name} is attached." for file in files]
    return CallResult("\n".join(texts), tuple(files), bool(result.is_error))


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
