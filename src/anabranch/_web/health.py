"""Health checks. A load balancer has no token, so they need none, and tell next to nothing."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from functools import partial

from fastapi import APIRouter, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from anabranch._bridge import in_thread
from anabranch._web.replies import problem, reply
from anabranch._web.runner import Runner

_PATIENCE_SECONDS = 3


@dataclass(frozen=True)
class Healthy:
    """All is well."""

    ok: bool = True


class Health:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._probe: asyncio.Task[str | None] | None = None
        self._checks = {"/health/live": self.live, "/health/ready": self.ready}

    async def live(self) -> Response:
        """Whether the process answers."""
        return reply(Healthy())

    async def ready(self) -> Response:
        """Whether it can start runs: it is not stopping, and reaches its store and cluster."""
        if self._runner.stopping:
            return problem(503, "The server is stopping.")
        # One at a time: against a store that hangs, each would keep a thread.
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._trouble())
        probe = self._probe
        await asyncio.wait([probe], timeout=_PATIENCE_SECONDS)
        trouble = probe.result() if probe.done() else "The store or the cluster does not answer."
        return reply(Healthy()) if trouble is None else problem(503, trouble)

    async def _trouble(self) -> str | None:
        part = "store"
        try:
            await in_thread(partial(self._runner.store.run, "-"))
            if (engine := self._runner.terms.engine) is not None:
                part = "cluster"
                await (await engine._connect()).service_client.check_health()  # noqa: SLF001 - no promise to users
        except Exception:
            return f"The {part} does not answer."
        return None

    def router(self) -> APIRouter:
        """The checks, for the description."""
        routes = APIRouter(tags=["health"])
        for path, check in self._checks.items():
            routes.get(path, operation_id=check.__name__, response_model=Healthy)(check)
        return routes

    def before(self, app: ASGIApp) -> ASGIApp:
        """Middleware that answers the checks, and passes on all else."""

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            check = self._checks.get(scope["path"]) if scope.get("method") == "GET" else None
            await (app if check is None else await check())(scope, receive, send)

        return answer
