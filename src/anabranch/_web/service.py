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
from anabranch._web import runs
from anabranch._web.app import create_app
from anabranch._web.health import Health
from anabranch._web.runner import Runner


def create_service(
    runner: Runner,
    *,
    tokens: Collection[str],
    hosts: Collection[str] | None,
    max_body: int,
    grace: float,
) -> FastAPI:
    """An application for uvicorn's main thread, since it takes over the signals that stop it."""
    health = Health(runner)
    app = create_app(
        runner.store,
        tokens=tokens,
        hosts=hosts,
        routers=[runs.router(runner), health.router()],
        max_body=max_body,
        lifespan=partial(_lifespan, runner, grace),
        version=version("anabranch"),
    )
    app.add_middleware(health.before)
    return app


@asynccontextmanager
async def _lifespan(runner: Runner, grace: float, app: FastAPI) -> AsyncIterator[None]:
    loop, asked, hurry = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    close_server = signal.getsignal(signal.SIGINT)
    assert callable(close_server)

    async def wind_down() -> None:
        await asked.wait()
        await runner.drain(hurry, grace)
        close_server(signal.SIGINT, None)

    # uvicorn would close its port first, and then clients could not read how their runs ended.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(
            number,
            lambda *_: loop.call_soon_threadsafe(
                lambda: (hurry if asked.is_set() else asked).set()
            ),
        )
    tasks = {asyncio.create_task(runner.watch()), asyncio.create_task(wind_down())}
    try:
        yield
    finally:
        await stop(tasks)
