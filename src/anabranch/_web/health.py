"""Health checks. A load balancer has no token, so they need none, and tell next to nothing."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from fastapi import APIRouter, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from anabranch._serve.supervisor import Supervisor
from anabranch._web.guards import path_of
from anabranch._web.replies import problem, reply

_PATIENCE_SECONDS = 3


@dataclass(frozen=True)
class Healthy:
    """All is well."""

    ok: bool = True


class Health:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._probe: asyncio.Task[str | None] | None = None
        self._checks = {"/health/live": self.live, "/health/ready": self.ready}

    async def live(self) -> Response:
        """Whether the process answers."""
        return reply(Healthy())

    async def ready(self) -> Response:
        """Whether it can start runs: it is not stopping, and reaches its store and cluster."""
        if self._supervisor.stopping:
            return problem(503, "The server is stopping.")
        # One at a time: against a store that hangs, each would keep a thread.
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._supervisor.unreachable())
        probe = self._probe
        await asyncio.wait([probe], timeout=_PATIENCE_SECONDS)
        if not probe.done():
            return problem(503, "The store or the cluster does not answer.")
        if (part := probe.result()) is not None:
            return problem(503, f"The {part} does not answer.")
        return reply(Healthy())

    def router(self) -> APIRouter:
        """The checks, for the description."""
        routes = APIRouter(tags=["health"])
        for path, check in self._checks.items():
            routes.get(path, operation_id=check.__name__, response_model=Healthy)(check)
        return routes

    def before(self, app: ASGIApp) -> ASGIApp:
        """Middleware that answers the checks, and passes on all else."""

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            check = self._checks.get(path_of(scope)) if scope.get("method") == "GET" else None
            responder = app if check is None else await check()
            await responder(scope, receive, send)

        return answer
