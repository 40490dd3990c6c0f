"""What the routes share: the caller of a request, and replies that are server-sent events."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Annotated, Any, Protocol, TypeVar

from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer

from anabranch._audit.report import to_json
from anabranch._serve.turns import Turn, TurnFeed, Update
from anabranch._serve.visitor import Visitor
from anabranch._web.replies import CALLER
from anabranch.errors import Error

T = TypeVar("T")

STREAM = "text/event-stream"
CUT_OFF = "The connection ended before the turn did. It goes on: connect again."
BEARER = Depends(HTTPBearer(auto_error=False))
"""The Guard checks the caller. This only says so in the description."""

_PING_SECONDS = 15.0


async def _visitor(request: Request) -> Visitor:
    return Visitor(request.app.state.supervisor, request.scope[CALLER])


Caller = Annotated[Visitor, Depends(_visitor)]


def gives(media_type: str, schema: dict[str, Any]) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {"schema": schema}}}}


def frame(data: object, event: str | None = None, id: int | None = None) -> str:
    # The JSON is ASCII and on one line, so nothing in it can start a field of its own.
    place = "" if id is None else f"id: {id}\n"
    name = "" if event is None else f"event: {event}\n"
    return f"{place}{name}data: {to_json(data)}\n\n"


async def frames(
    batches: AsyncGenerator[list[T], None], render: Callable[[T], Awaitable[str]]
) -> AsyncIterator[str]:
    sent_at = time.monotonic()
    # With the store lost or the run removed, it just ends. The client's next request says why.
    with suppress(Error):
        async with aclosing(batches):
            async for batch in batches:
                if text := "".join([await render(update) for update in batch]):
                    yield text
                elif time.monotonic() - sent_at >= _PING_SECONDS:
                    yield ": ping\n\n"  # or a proxy takes a quiet stream for dead
                else:
                    continue
                sent_at = time.monotonic()


def stream(body: AsyncIterator[str], headers: Mapping[str, str] | None = None) -> Response:
    headers = {"x-accel-buffering": "no", **(headers or {})}
    return StreamingResponse(body, media_type=STREAM, headers=headers)


class Dialect(Protocol):
    """One protocol's frames for one stream of a turn."""

    def begin(self) -> str: ...

    async def render(self, update: Update) -> str: ...

    def cut_off(self) -> str: ...


async def turn_frames(feed: TurnFeed, dialect: Dialect) -> AsyncIterator[str]:
    has_ended = False

    async def render(update: Update) -> str:
        nonlocal has_ended
        text = await dialect.render(update)
        has_ended = isinstance(update, Turn)
        return text

    yield dialect.begin()
    async for text in frames(feed.updates(), render):
        yield text
    if not has_ended:
        yield dialect.cut_off()
