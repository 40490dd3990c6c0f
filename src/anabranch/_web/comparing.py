"""The viewer's routes that set runs, reports and attempts side by side."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from anabranch import audit
from anabranch._run.run import load_run
from anabranch._web import evaluations
from anabranch._web.replies import reply
from anabranch._web.viewer import WantedTags
from anabranch.stores._protocol import Store


def router(store: Store) -> APIRouter:
    routes = APIRouter(prefix="/viewer", tags=["viewer"])
    headings = evaluations.Headings(store)

    @routes.get("/compare", response_model=audit.Comparison)
    def compare_runs(a: str, b: str) -> Response:
        return reply(audit.compare(load_run(a, store=store), load_run(b, store=store)))

    @routes.get("/evaluations", response_model=evaluations.HeadingPage)
    def list_evaluations(
        tags: WantedTags,
        search: Annotated[str, Query(max_length=1000)] = "",
        before: str | None = None,
        kind: Literal["evaluation", "optimisation"] | None = None,
    ) -> Response:
        return reply(headings.page(search, tags, before, kind))

    @routes.get("/evaluation", response_model=evaluations.Table)
    def get_evaluation(id: str, search: Annotated[str, Query(max_length=1000)] = "") -> Response:
        return reply(evaluations.table(id, search, store))

    @routes.get("/reports", response_model=evaluations.Paired)
    def compare_reports(a: str, b: str) -> Response:
        return reply(evaluations.paired(a, b, store))

    @routes.get("/optimisation", response_model=evaluations.Optimisation)
    def get_optimisation(id: str) -> Response:
        return reply(evaluations.optimisation(id, store))

    return routes
