"""The HTTP application. Its libraries are an extra, so they are imported on use."""

from __future__ import annotations

import gc
import secrets
from typing import TYPE_CHECKING
from urllib.parse import quote

from anabranch._plugins import extra
from anabranch.stores import open_store

if TYPE_CHECKING:
    from anabranch._run.stored import StoreSpec


def serve_viewer(store: StoreSpec = None, port: int = 0, *, run: str | None = None) -> None:
    """Prints the viewer's address, and serves it on loopback until interrupted.

    Args:
        port: 0 takes a free one.
        run: The run at which the address opens.
    """
    with extra("web", "The viewer"):
        from anabranch._web.app import create_app
        from anabranch._web.guards import Admission
        from anabranch._web.server import listen, serve

    # Opening a large run makes many objects and no garbage, so collecting only slows it.
    gc.set_threshold(1_000_000)
    token = secrets.token_urlsafe(24)
    app = create_app(open_store(store), Admission([token]))
    with listen("127.0.0.1", port) as listener:
        place = "" if run is None else f"#run={quote(run, safe='', errors='replace')}"
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}{place}", flush=True)
        serve(app, listener)
