"""Several workflows on one Session: `parallel` and `race`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from typing import Any, Literal, TypeVar, overload

from anabranch._bridge import check_may_block, wait
from anabranch._flow.control.branches import Errors, Failure, Pair, fan_out, first_of
from anabranch._flow.workflow import Layer, workflow
from anabranch._session.session import Session, require_session
from anabranch.errors import UsageError

T = TypeVar("T")


def _pairs(session: Session, flows: Iterable[Layer[Any]]) -> list[Pair]:
    if not isinstance(flows, Iterable):
        raise UsageError("Give the Session first, and then a list of workflows.")
    if isinstance(flows, Mapping):
        raise UsageError("Give a list of workflows, or a dict's `.values()`.")
    return [(workflow(flow), session) for flow in flows]


@overload
def aparallel(
    session: Session,
    flows: Iterable[Layer[T]],
    *,
    limit: int | None = None,
    errors: Literal["raise"] = "raise",
) -> Coroutine[object, None, list[Session[T]]]: ...
@overload
def aparallel(
    session: Session,
    flows: Iterable[Layer[T]],
    *,
    limit: int | None = None,
    errors: Literal["collect"],
) -> Coroutine[object, None, list[Session[T] | Failure]]: ...
def aparallel(
    session: Session,
    flows: Iterable[Layer[T]],
    *,
    limit: int | None = None,
    errors: Errors = "raise",
) -> Coroutine[Any, Any, Any]:
    """The async form of `parallel`."""
    return fan_out("parallel", _pairs(session, flows), limit, errors)


@overload
def parallel(
    session: Session,
    flows: Iterable[Layer[T]],
    *,
    limit: int | None = None,
    errors: Literal["raise"] = "raise",
) -> list[Session[T]]: ...
@overload
def parallel(
    session: Session,
    flows: Iterable[Layer[T]],
    *,
    limit: int | None = None,
    errors: Literal["collect"],
) -> list[Session[T] | Failure]: ...
def parallel(
    session: Session, flows: Iterable[Layer[T]], *, limit: int | None = None, errors: Any = "raise"
) -> Any:
    """Runs each workflow on its own branch of the Session, and returns the results in order.

    Args:
        session: What every branch starts from.
        flows: Workflows, agents or plain functions of a Session.
        limit: The most branches of this call that run at once.
        errors: `"raise"` stops the others at the first failure. `"collect"` lets them finish,
            and puts an `ab.Failure` in the list.
    """
    check_may_block("ab.aparallel")
    return wait(aparallel(session, flows, limit=limit, errors=errors))


def arace(
    session: Session,
    flows: Iterable[Layer[T]],
    *,
    accept: Callable[[Session[T]], bool | Awaitable[bool]] | None = None,
) -> Coroutine[object, None, Session[T]]:
    """The async form of `race`."""
    return first_of(session, _pairs(require_session(session), flows), accept)


def race(
    session: Session,
    flows: Iterable[Layer[T]],
    *,
    accept: Callable[[Session[T]], bool | Awaitable[bool]] | None = None,
) -> Session[T]:
    """The first result that `accept` takes. The other branches are stopped.

    If every branch fails, the first one's error is raised; if none is accepted, `ab.OutputError`.
    """
    check_may_block("ab.arace")
    return wait(arace(session, flows, accept=accept))
