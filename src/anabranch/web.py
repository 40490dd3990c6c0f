"""A workflow as an ASGI application, for many users. It needs the extra `web`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal, Protocol

from anabranch._cluster.frontend import frontend_of
from anabranch._flow.workflow import Workflow
from anabranch._plugins import extra
from anabranch._run.budget import Budget
from anabranch._run.stored import StoreSpec
from anabranch._serve.users import User
from anabranch._session.placement import Sandbox
from anabranch.errors import UsageError
from anabranch.models._model import Model, as_model
from anabranch.stores import open_store

if TYPE_CHECKING:
    from anabranch.temporal import Temporal

__all__ = ["App", "User", "app"]


class App(Protocol):
    """What `app` gives. Mount it, or give it to an ASGI server."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None: ...

    def lifespan(self, app: object = None) -> AbstractAsyncContextManager[None]:
        """For the host's `lifespan=`, so that runs are recovered before the first request."""
        ...


def app(
    flow: Workflow[Any],
    *,
    authenticate: Callable[[Any], User | Awaitable[User | None] | None] | None,
    deps_for: Callable[[str], object] | None = None,
    tokens: Collection[str] = (),
    deps: object = None,
    origins: Collection[str] = (),
    private_tools: Collection[str] = (),
    pending: Literal["refuse", "reject"] = "refuse",
    name: str | None = None,
    description: str | None = None,
    store: StoreSpec = None,
    model: str | Model | None = None,
    budget: Budget | None = None,
    sandbox: str | Sandbox | None = None,
    engine: Temporal | None = None,
    upgrade: bool = False,
    max_runs: int = 256,
    max_body: int = 10 << 20,
    grace: float = 20,
    hosts: Collection[str] | None = None,
) -> App:
    """The service: threads, runs, the chat protocols and the viewer.

    Args:
        flow: The workflow that answers.
        authenticate: Takes Starlette's `Request`, without its body, and gives its `User`, or None
            to refuse it. If it is None itself, only operators are served.
        deps_for: Takes a user's id and gives their deps, where no request has brought them.
        tokens: Operators' bearer tokens. They open the viewer, and every user's threads and runs.
        deps: For the runs of operators.
        origins: Other origins whose pages may call it, such as `"https://app.example.com"`.
        private_tools: Tools whose calls users are not shown, and which only operators approve.
        pending: What becomes of a message while a turn waits for a person, as in `Thread.send`.
        name: The start of its runs' ids; else made from the workflow's name and file.
        description: What MCP clients are told of the workflow.
        store: A folder or a `postgresql://` URL; else `ANABRANCH_STORE`, else `./.anabranch`.
        model: The model of agents that name none.
        budget: For each run.
        sandbox: Where commands run.
        engine: A cluster that executes the runs; else this process does.
        upgrade: Go on with the runs that were begun under other code.
        max_runs: How many runs this process executes at once.
        max_body: The most bytes in a request.
        grace: Seconds that runs get to end when the process is told to stop.
        hosts: The names that a `Host` header may have; else any.
    """
    with extra("web", "The service"):
        from anabranch._serve.supervisor import Supervisor
        from anabranch._serve.terms import Terms
        from anabranch._web.guards import Admission
        from anabranch._web.service import Service

    if authenticate is None and not tokens:
        raise UsageError("Give authenticate, or tokens for operators, or nobody can be served.")
    terms = Terms(
        flow=flow,
        store=open_store(store),
        name=name,
        model=None if model is None else as_model(model),
        budget=budget,
        sandbox=sandbox,
        cluster=None if engine is None else frontend_of(engine),
        max_runs=max_runs,
        upgrade=upgrade,
        deps=deps,
        deps_for=deps_for,
        private_tools=private_tools,
        pending=pending,
        description=description,
    )
    admission = Admission(tokens, hosts, origins, authenticate, max_body)
    return Service(Supervisor(terms), admission, grace)
