"""The service's routes. Unlike the viewer's, they are public API."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Header, Path, Query, Response
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer

from anabranch._bridge import in_thread
from anabranch._run.run import load_run
from anabranch._serve.feed import Feed
from anabranch._serve.supervisor import Full, KeyReused, Supervisor, Unavailable
from anabranch._web import bodies
from anabranch._web.events import frames
from anabranch._web.replies import Problem, problem, reply
from anabranch.errors import Error, NotFound

_Id = Annotated[str, Path(description="The run's id.")]
_Key = Annotated[
    str | None,
    Header(
        min_length=1, max_length=255, description="A request that repeats it gets the same run."
    ),
]
_LAST_PLACE = 2**31 - 1
_STREAM = "text/event-stream"
_BYTES = "application/octet-stream"
_EVENT = {
    "type": "object",
    "required": ["event", "data"],
    "properties": {
        "id": {"type": "string"},
        "event": {"enum": ["status", "call", "settled", "text", "reasoning", "retry"]},
        "data": {"type": "string", "contentMediaType": "application/json"},
    },
}


def _gives(media_type: str, schema: dict[str, Any]) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {"schema": schema}}}}


def _try_later(status: int, refusal: Error) -> Response:
    response = problem(status, str(refusal))
    response.headers["retry-after"] = "1"
    return response


def router(supervisor: Supervisor) -> APIRouter:
    # The Guard checks the token. This only says so in the description.
    described = Depends(HTTPBearer(auto_error=False))
    routes = APIRouter(prefix="/runs", tags=["runs"], dependencies=[described])

    async def show(id: str, status: int = 200) -> Response:
        def build() -> Response:
            summary = supervisor.summarise(supervisor.load(id))
            return reply(bodies.describe(summary), status)

        return await in_thread(build)

    @routes.post(
        "",
        operation_id="start",
        status_code=201,
        response_model=bodies.Run,
        responses={200: {"model": bodies.Run}, 429: {"model": Problem}},
    )
    async def start(body: bodies.Start, idempotency_key: _Key = None) -> Response:
        """Starts a run, and answers once it is on record. A repeated key answers 200."""
        session = await in_thread(partial(body.session, supervisor.terms.sandbox))
        try:
            id, is_new = await supervisor.start(session, idempotency_key)
        except Full as refusal:
            return _try_later(429, refusal)
        except Unavailable as refusal:
            return _try_later(503, refusal)
        except KeyReused as clash:
            raise Error(
                f"This Idempotency-Key started run {clash.run} with another body. Use a new key "
                "for a new run."
            ) from None
        response = await show(id, 201 if is_new else 200)
        response.headers["location"] = f"/runs/{id}"
        return response

    @routes.get("/{id}", operation_id="read", response_model=bodies.Run)
    async def read(id: _Id) -> Response:
        """A run's status, what it waits for, and its result."""
        return await show(id)

    @routes.get(
        "/{id}/events",
        operation_id="events",
        response_class=Response,
        responses=_gives(_STREAM, _EVENT),
    )
    async def events(
        id: _Id,
        last_event_id: Annotated[int, Header(ge=0, le=_LAST_PLACE)] = 0,
        follow: Annotated[bool, Query(description="Whether to wait for more.")] = True,
    ) -> Response:
        """Server-sent events after `Last-Event-ID`, until the run is done, failed or cancelled."""
        await in_thread(partial(supervisor.load, id))  # a 404 must come before the stream begins
        stream = frames(Feed(supervisor, id, last_event_id), follow=follow)
        return StreamingResponse(stream, media_type=_STREAM, headers={"x-accel-buffering": "no"})

    @routes.post("/{id}/pending/{item}", operation_id="settle", response_model=bodies.Run)
    async def settle(
        id: _Id, item: str, word: Annotated[bodies.Word, Body(discriminator="action")]
    ) -> Response:
        """Settles something that the run waits for. It then goes on by itself."""
        run = await in_thread(partial(load_run, id, store=supervisor.store))
        if isinstance(word, bodies.Approve):
            await run.aapprove(item, args=word.args, by=word.by)
        elif isinstance(word, bodies.Reject):
            await run.areject(item, word.reason, by=word.by)
        else:
            await run.aanswer(item, word.value, by=word.by)
        supervisor.carry_on(id)
        return await show(id)

    @routes.post("/{id}/cancel", operation_id="cancel", status_code=202, response_model=bodies.Run)
    async def cancel(id: _Id) -> Response:
        """Ends a run for good. One that is running stops within a moment."""
        await supervisor.cancel(id)
        return await show(id, 202)

    @routes.get(
        "/{id}/files/{path:path}",
        operation_id="file",
        response_class=Response,
        responses=_gives(_BYTES, {"type": "string", "format": "binary"}),
    )
    def file(id: _Id, path: str) -> Response:
        """A file of the run's result."""
        run = supervisor.summarise(supervisor.load(id))
        if run.result is None:
            raise Error(f"Run {id} is {run.status}, so it has no files to give.")
        if (data := run.result.files.get(path)) is None:
            raise NotFound(f"The result of run {id} has no file {path[:300]!r}.")
        return Response(data, media_type=_BYTES, headers={"content-disposition": "attachment"})

    return routes
