"""The service's routes for runs. Unlike the viewer's, they are public API."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Body, Header, Path, Query, Request, Response

from anabranch._bridge import in_thread
from anabranch._serve.feed import Feed
from anabranch._serve.supervisor import Supervisor
from anabranch._serve.visitor import Visitor, Word
from anabranch._web import bodies
from anabranch._web.events import frame_of
from anabranch._web.replies import Problem, reply
from anabranch._web.streams import BEARER, STREAM, Caller, frames, gives, stream
from anabranch.errors import Error, NotFound

_Id = Annotated[str, Path(description="The run's id.")]
Key = Annotated[
    str | None,
    Header(
        min_length=1, max_length=255, description="A request that repeats it gets the same run."
    ),
]
_LAST_PLACE = 2**31 - 1
_BYTES = "application/octet-stream"
_EVENTS = "status call settled text reasoning retry message progress handoff"
_EVENT = {
    "type": "object",
    "required": ["event", "data"],
    "properties": {
        "id": {"type": "string"},
        "event": {"enum": _EVENTS.split()},
        "data": {"type": "string", "contentMediaType": "application/json"},
    },
}


async def _show(caller: Visitor, id: str, status: int = 200) -> Response:
    run = await caller.summary(id)
    return await in_thread(lambda: reply(bodies.describe(caller, run), status))


def router(supervisor: Supervisor) -> APIRouter:
    routes = APIRouter(prefix="/runs", tags=["runs"], dependencies=[BEARER])

    @routes.post(
        "",
        operation_id="start",
        status_code=201,
        response_model=bodies.Run,
        responses={200: {"model": bodies.Run}, 429: {"model": Problem}},
    )
    async def start(
        request: Request, caller: Caller, body: bodies.Start, idempotency_key: Key = None
    ) -> Response:
        """Starts a run, and answers once it is on record. A repeated key answers 200."""
        session = await in_thread(partial(body.session, supervisor.terms.sandbox))
        id, is_new = await supervisor.start(session, idempotency_key, caller.user)
        response = await _show(caller, id, 201 if is_new else 200)
        response.headers["location"] = bodies.address_of(request, id)
        return response

    @routes.get("/{id}", operation_id="read", response_model=bodies.Run)
    async def read(caller: Caller, id: _Id) -> Response:
        """A run's status, what it waits for, and its result."""
        return await _show(caller, id)

    @routes.get(
        "/{id}/events",
        operation_id="events",
        response_class=Response,
        responses=gives(STREAM, _EVENT),
    )
    async def events(
        caller: Caller,
        id: _Id,
        last_event_id: Annotated[int, Header(ge=0, le=_LAST_PLACE)] = 0,
        follow: Annotated[bool, Query(description="Whether to wait for more.")] = True,
    ) -> Response:
        """Server-sent events after `Last-Event-ID`, until the run is done, failed or cancelled."""
        await caller.load(id)  # a 404 must come before the stream begins
        updates = Feed(supervisor, id, last_event_id).updates(follow=follow)
        return stream(frames(updates, partial(frame_of, caller)))

    @routes.post("/{id}/pending/{item}", operation_id="settle", response_model=bodies.Run)
    async def settle(
        caller: Caller,
        id: _Id,
        item: str,
        word: Annotated[bodies.Word, Body(discriminator="action")],
    ) -> Response:
        """Settles something that the run waits for. It then goes on by itself."""
        await caller.settle(id, item, Word(**dict(word)))
        supervisor.carry_on(id)
        return await _show(caller, id)

    @routes.post("/{id}/cancel", operation_id="cancel", status_code=202, response_model=bodies.Run)
    async def cancel(caller: Caller, id: _Id) -> Response:
        """Ends a run for good. One that is running stops within a moment."""
        await caller.cancel(id)
        return await _show(caller, id, 202)

    @routes.post(
        "/{id}/resume",
        operation_id="resume",
        status_code=202,
        response_model=bodies.Run,
        responses={429: {"model": Problem}},
    )
    async def resume(caller: Caller, id: _Id) -> Response:
        """Goes on with a failed run. What it had finished is not done again."""
        await caller.retry(id)
        return await _show(caller, id, 202)

    @routes.get(
        "/{id}/files/{path:path}",
        operation_id="file",
        response_class=Response,
        responses=gives(_BYTES, {"type": "string", "format": "binary"}),
    )
    async def file(caller: Caller, id: _Id, path: str) -> Response:
        """A file of the run's result."""
        run = await caller.summary(id)

        def read() -> bytes:
            if run.result is None:
                raise Error(f"Run {id} is {run.status}, so it has no files to give.")
            if (data := run.result.files.get(path)) is None:
                raise NotFound(f"The result of run {id} has no file {path[:300]!r}.")
            return data

        headers = {"content-disposition": "attachment"}
        return Response(await in_thread(read), media_type=_BYTES, headers=headers)

    return routes
