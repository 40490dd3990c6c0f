"""Running the application."""

from __future__ import annotations

import signal
import socket
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp

from anabranch.errors import UsageError


def listen(host: str, port: int) -> socket.socket:
    """A socket that already takes connections, so that a printed address works at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port; 0 is any."
        ) from None
    # asyncio does this only for sockets of its own. Without it, a small write can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Serves until interrupted."""
    config = uvicorn.Config(
        app,
        access_log=False,  # an address may hold the token
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=2,
        ws="none",
    )
    # uvicorn raises the signal again once it has stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
