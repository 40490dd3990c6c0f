"""JSON over HTTP for code that blocks, as memory back ends do.

The requests run on an event loop that serves nothing else. The bridge's loop would not do: a back
end's methods may be called from any thread, that loop's own included, and they must run to their
end even if the workflow that called them is cancelled.
"""

from __future__ import annotations

import asyncio
import atexit
import json
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from contextvars import Context
from typing import Any

from anabranch._net import backoff
from anabranch._net.http import Client, Misconfigured, NetworkFault
from anabranch._secrets import scrub
from anabranch._text import quotable

_HEADERS = {"content-type": "application/json", "user-agent": "anabranch"}


class RequestFailed(Exception):
    """`status` is None if no answer came. The message has no full stop, and no credential."""

    def __init__(
        self, detail: str, status: int | None = None, retry_after: float | None = None
    ) -> None:
        message = quotable(scrub(detail), 300).rstrip(".")
        if status:
            message = f"HTTP {status}, {message}"
        super().__init__(f"{message}.{backoff.come_back_later(retry_after)}".removesuffix("."))
        self.status = status
        self.retry_after = retry_after


def request_json(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: object = None,
    *,
    retries: int = 2,
    timeout: float = 120,
) -> Any:
    """The decoded reply, after any retries. The request must be safe to repeat."""
    data = None if body is None else json.dumps(body).encode()
    headers = _HEADERS | {name.lower(): value for name, value in headers.items()}
    if not all(value.isprintable() for value in headers.values()):
        raise RequestFailed("the key holds a line break or another character that no key has")
    try:
        client = Client(url, headers, timeout, name="the server", advice="")
    except (Misconfigured, ValueError) as fault:
        raise RequestFailed(str(fault)) from None
    work = asyncio.run_coroutine_threadsafe(_persist(client, method, data, retries), _loop())
    try:
        reply = work.result()
    finally:
        work.cancel()  # after Ctrl-C
    try:
        return json.loads(reply)
    except ValueError:
        raise RequestFailed("but the reply is not JSON", 200) from None


async def _persist(client: Client, method: str, data: bytes | None, retries: int) -> bytes:
    failures = 0
    while True:
        try:
            return await _try(client, method, data)
        except Misconfigured as fault:
            raise RequestFailed(str(fault)) from None
        except NetworkFault as fault:
            failure = RequestFailed(str(fault))
        except RequestFailed as refusal:
            failure = refusal
        failures += 1
        may_pass = failure.status is None or backoff.is_passing(failure.status)
        delay = backoff.delay(failures, failure.retry_after)
        if not may_pass or failures > retries or delay is None:
            raise failure
        await asyncio.sleep(delay)


async def _try(client: Client, method: str, data: bytes | None) -> bytes:
    reply = bytearray()
    async with await client.send(method, data) as response:
        while piece := await client.read(response):
            reply += piece
    if not 200 <= response.status < 300:
        said = reply.decode(errors="replace")
        raise RequestFailed(said, response.status, backoff.retry_after(response.headers))
    return bytes(reply)


_loops: dict[int, asyncio.AbstractEventLoop] = {}
"""By process id, since a fork leaves the loop's thread behind."""


def _loop() -> asyncio.AbstractEventLoop:
    process = os.getpid()
    if process not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(process, loop) is loop:
            thread = threading.Thread(target=loop.run_forever, name="anabranch-http", daemon=True)
            Context().run(thread.start)
        else:  # another thread was first
            loop.close()
    return _loops[process]


@atexit.register
def _close_connections() -> None:
    if loop := _loops.get(os.getpid()):
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop).result(10)
