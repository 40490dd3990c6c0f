"""The routes that the viewer's page reads. They serve that page, and may change with it."""

import threading
import time
from collections import OrderedDict
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json

from anabranch._audit import blame, calls, evidence, lineage, why
from anabranch._audit.trace import Trace
from anabranch._run.run import approve_exactly, load_run, outcome_of, stored_of
from anabranch._run.stored import StoredRun
from anabranch._session.graph import Node
from anabranch._web import chat, details, listing, search
from anabranch._web.replies import reply
from anabranch.errors import UsageError
from anabranch.stores._protocol import Status, Store

_KEPT_TRACES = 4


class Traces:
    """The latest runs that were opened, so that each click does not read a whole run again."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._kept: OrderedDict[str, tuple[Trace, float]] = OrderedDict()

    def get(self, run: str) -> Trace:
        with self._lock:
            trace, rests_until = self._kept.pop(run, (None, 0.0))
            began = time.monotonic()
            is_outdated = trace is not None and began >= rests_until and trace.is_stale()
            if trace is None or is_outdated:
                trace = Trace(load_run(run, store=self._store), trace)
                # A large live run is always stale, and must not be read again for every request.
                rests_until = began + 3 * (time.monotonic() - began)
            self._kept[run] = trace, rests_until
            if len(self._kept) > _KEPT_TRACES:
                self._kept.popitem(last=False)
            return trace


class Settlement(BaseModel):
    """A person's word on a pending item. `json_text` holds all the arguments, or the answer."""

    model_config = ConfigDict(extra="forbid")

    run: str
    id: str
    action: Literal["approve", "reject", "answer"]
    json_text: str | None = None
    reason: str = ""
    by: str | None = None


def _parsed(text: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        raise UsageError(f"That is not valid JSON: {error}.") from None


def _tags(tag: Annotated[list[str] | None, Query()] = None) -> dict[str, str]:
    pairs = [one.partition("=") for one in tag or ()]
    if not all(equals for _, equals, _ in pairs):
        raise UsageError("Give a tag as name=value, such as user=ada.")
    return {name: value for name, _, value in pairs}


WantedTags = Annotated[dict[str, str], Depends(_tags)]


def router(store: Store) -> APIRouter:
    routes = APIRouter(prefix="/viewer", tags=["viewer"])
    traces = Traces(store)
    # A run's id may hold slashes and dots, so it goes in the query and not in the path.
    Opened = Annotated[Trace, Depends(traces.get)]

    def session(trace: Opened, node: str | None = None) -> Node:
        return trace.ends[0] if node is None else trace.find(node)

    Chosen = Annotated[Node, Depends(session)]

    @routes.get("/runs", response_model=listing.RunPage)
    def list_runs(
        tags: WantedTags,
        search: Annotated[str, Query(max_length=1000)] = "",
        status: Status | None = None,
        before: str | None = None,
    ) -> Response:
        return reply(listing.runs(store, search, status, tags, before))

    @routes.get("/threads", response_model=listing.ThreadPage)
    def list_threads(tags: WantedTags, before: str | None = None) -> Response:
        return reply(listing.threads(store, tags, before))

    @routes.get("/thread", response_model=chat.Chat | None)
    def get_thread(
        request: Request,
        name: str,
        turns: Annotated[int, Query(ge=1)] = 30,
        known: Annotated[str, Query(description="A version. It is not sent again.")] = "",
    ) -> Response:
        supervisor = getattr(request.app.state, "supervisor", None)
        return reply(chat.Reading(store, supervisor).chat(name, turns, known))

    @routes.get("/head", response_model=listing.Head)
    def get_head(trace: Opened) -> Response:
        return reply(listing.head(trace, StoredRun.load(trace.id, store)))

    @routes.post("/settle", status_code=204)
    def settle(word: Settlement) -> None:
        run = load_run(word.run, store=store)
        given = None if word.json_text is None else _parsed(word.json_text)
        if word.action == "approve" and word.json_text is None:
            run.approve(word.id, by=word.by)
        elif word.action == "approve":
            approve_exactly(stored_of(run), word.id, given, word.by)
        elif word.action == "reject":
            run.reject(word.id, word.reason, by=word.by)
        elif word.json_text is None:
            raise UsageError("An answer needs json_text.")
        else:
            run.answer(word.id, given, by=word.by)

    @routes.get("/settled", response_model=listing.Settled)
    def get_settled(run: str, id: str = "") -> Response:
        return reply(listing.Settled(outcome_of(StoredRun.load(run, store), id)))

    @routes.get("/lineage", response_model=lineage.Lineage)
    def get_lineage(trace: Opened) -> Response:
        # The largest reply, and one with no Usage in it, which msgspec would write as a list.
        return Response(msgspec.json.encode(lineage.lineage(trace)), media_type="application/json")

    @routes.get(
        "/export", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
    )
    def export(trace: Opened, format: Literal["jsonl", "mermaid"]) -> Response:
        graph = lineage.lineage(trace)
        return PlainTextResponse(graph.to_jsonl() if format == "jsonl" else graph.to_mermaid())

    @routes.get("/why", response_model=why.Why)
    def get_why(trace: Opened) -> Response:
        return reply(why.why(trace))

    @routes.get("/blame", response_model=blame.Blame)
    def get_blame(trace: Opened, path: str, node: str | None = None) -> Response:
        return reply(blame.blame(trace, path, node))

    @routes.get("/recalled", response_model=evidence.Recalled)
    def get_recalled(trace: Opened) -> Response:
        return reply(evidence.recalled(trace))

    @routes.get("/dropped", response_model=evidence.Dropped)
    def get_dropped(trace: Opened) -> Response:
        return reply(evidence.dropped(trace))

    @routes.get("/request", response_model=calls.Request)
    def get_request(trace: Opened, call: str) -> Response:
        return reply(calls.request(trace, call))

    @routes.get("/timeline", response_model=calls.Timeline)
    def get_timeline(trace: Opened) -> Response:
        return reply(calls.timeline(trace))

    @routes.get("/spending", response_model=calls.Spending)
    def get_spending(trace: Opened) -> Response:
        return reply(calls.spending(trace))

    @routes.get("/search", response_model=search.Hits)
    def get_search(trace: Opened, text: Annotated[str, Query(max_length=1000)] = "") -> Response:
        return reply(search.search(trace, text))

    @routes.get("/node", response_model=details.Detail)
    def get_node(trace: Opened, at: Chosen) -> Response:
        return reply(details.detail(trace, at))

    @routes.get("/conversation", response_model=details.Conversation)
    def get_conversation(
        trace: Opened, at: Chosen, before: Annotated[int | None, Query(ge=0)] = None
    ) -> Response:
        return reply(details.conversation(trace, at, before))

    @routes.get("/changes", response_model=details.Changes)
    def get_changes(
        trace: Opened, at: Chosen, since: Literal["parent", "input"] = "input"
    ) -> Response:
        return reply(details.changes(trace, at, since))

    return routes
