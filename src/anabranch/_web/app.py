"""The application, put together from routers."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter, FastAPI, Response

from anabranch._web import comparing, viewer
from anabranch._web.guards import STATIC, Admission, Guard
from anabranch._web.replies import PROBLEMS, handle_errors
from anabranch.errors import NotFound
from anabranch.stores._protocol import Store

# Not `mimetypes`, whose answer for a script depends on the machine.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def create_app(
    store: Store, admission: Admission, routers: Iterable[APIRouter] = (), **options: Any
) -> FastAPI:
    """The viewer and any further routers, all behind one `Guard`. `options` are FastAPI's."""
    # FastAPI's own pages would load their code from the network.
    app = FastAPI(title="Anabranch", docs_url=None, redoc_url=None, **options)
    app.router.redirect_slashes = False
    for router in (_page(), viewer.router(store), comparing.router(store), *routers):
        app.include_router(router, responses=PROBLEMS)
    handle_errors(app)
    app.add_middleware(Guard, admission=admission)
    return app


def _page() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    assets = {item.name: item for item in (files(__package__) / "static").iterdir()}

    @router.get(STATIC + "{name}")
    async def asset(name: str) -> Response:
        kind = _TYPES.get(PurePath(name).suffix)
        if name not in assets or kind is None:
            raise NotFound("The viewer has no such file.")
        return Response(assets[name].read_bytes(), media_type=kind)

    @router.get("/")
    async def page() -> Response:
        return await asset("index.html")

    return router
