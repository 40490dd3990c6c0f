"""The service: the viewer's application, with routes that run one workflow."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI

from anabranch._bridge import stop
from anabranch._serve.supervisor import Supervisor
from anabranch._web import runs
from anabranch._web.app import create_app
from anabranch._web.health import Health


def create_service(
    supervisor: Supervisor,
    *,
    tokens: Collection[str],
    hosts: Collection[str] | None,
    max_body: int,
    grace: float,
) -> FastAPI:
    """An application for uvicorn's main thread, since it takes over the signals that stop it."""
    health = Health(supervisor)
    app = create_app(
        supervisor.store,
        tokens=tokens,
        hosts=hosts,
        routers=[runs.router(supervisor), health.router()],
        max_body=max_body,
        lifespan=partial(_lifespan, supervisor, grace),
        version=version("anabranch"),
    )
    app.add_middleware(health.before)
    return app


@asynccontextmanager
async def _lifespan(supervisor: Supervisor, grace: float, app: FastAPI) -> AsyncIterator[None]:
    """The first signal lets the runs end, and a second cuts that short."""
    loop = asyncio.get_running_loop()
    asked = asyncio.Event()
    hurry = asyncio.Event()
    close_server = signal.getsignal(signal.SIGINT)
    assert callable(close_server)

    async def wind_down() -> None:
        await asked.wait()
        await supervisor.drain(hurry, grace)
        close_server(signal.SIGINT, None)

    def on_signal() -> None:
        if asked.is_set():
            hurry.set()
        asked.set()

    # uvicorn would close its port first, and then clients could not read how their runs ended.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(on_signal))
    tasks = {asyncio.create_task(supervisor.watch()), asyncio.create_task(wind_down())}
    try:
        yield
    finally:
        await stop(tasks)
