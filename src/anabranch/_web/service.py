"""The service: the viewer's application, with routes that run one workflow."""

from __future__ import annotations

from importlib.metadata import version

from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from anabranch._serve.life import Life
from anabranch._serve.supervisor import Supervisor
from anabranch._web import agui, mcp, runs, threads, vercel
from anabranch._web.app import create_app
from anabranch._web.guards import Admission
from anabranch._web.health import Health


class Service:
    """What is behind `anabranch.web.App`."""

    def __init__(self, supervisor: Supervisor, admission: Admission, grace: float) -> None:
        self.name = supervisor.ids.name
        self._life = Life(supervisor, grace)
        self.lifespan = self._life.lifespan
        health = Health(supervisor)
        routers = runs.router(supervisor), threads.router(), vercel.router(), agui.router()
        self.api = create_app(
            supervisor.store,
            admission,
            [*routers, health.router()],
            lifespan=self.lifespan,
            version=version("anabranch"),
        )
        self.api.state.supervisor = supervisor
        endpoint = mcp.Endpoint(supervisor, self._life, admission.max_body)
        self.api.router.add_route("/mcp", endpoint, ["GET", "POST", "DELETE"])  # type: ignore[arg-type]
        self.api.add_middleware(health.before)
        if admission.origins:
            self.api.add_middleware(
                CORSMiddleware,
                allow_origins=list(admission.origins),
                allow_credentials=True,
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                expose_headers=["location", "retry-after", "mcp-session-id"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            self._life.begin()
        await self.api(scope, receive, send)
