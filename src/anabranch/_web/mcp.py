"""The MCP server over streamable HTTP. The SDK is an extra, so it is imported on first use."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from anabranch._plugins import extra
from anabranch._serve.life import Life
from anabranch._serve.supervisor import Supervisor
from anabranch._serve.visitor import Visitor
from anabranch._web.replies import CALLER

if TYPE_CHECKING:
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager


class Endpoint:
    """An ASGI application. It keeps sessions, without which older clients cannot be asked."""

    def __init__(self, supervisor: Supervisor, life: Life, max_body: int) -> None:
        self._supervisor = supervisor
        self._life = life
        self._max_body = max_body
        self._running: asyncio.Task[None] | None = None
        self._manager: StreamableHTTPSessionManager
        self._is_ready: asyncio.Event

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._running is None or self._running.done():
            self._start()
        await self._is_ready.wait()
        from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
        from mcp.server.auth.provider import AccessToken

        # The SDK ties each session to the client that opened it.
        user = scope[CALLER]
        client = "operator" if user is None else f"user {user.id}"
        owner = AuthenticatedUser(AccessToken(token="", client_id=client, scopes=[]))
        await self._manager.handle_request({**scope, "user": owner}, receive, send)

    def _start(self) -> None:
        with extra("mcp", "The MCP server"):
            from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

            from anabranch._serve.mcp import Context, create_server

        def visitor_of(context: Context) -> Visitor:
            assert isinstance(context.request, Request)
            return Visitor(self._supervisor, context.request.scope[CALLER])

        server = create_server(self._supervisor.terms, visitor_of)
        self._manager = StreamableHTTPSessionManager(server, max_request_body_size=self._max_body)
        self._is_ready = asyncio.Event()
        self._running = self._life.spawn(self._run())

    async def _run(self) -> None:
        async with self._manager.run():
            self._is_ready.set()
            await asyncio.Event().wait()
