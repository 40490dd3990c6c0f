"""Workflows: plain Python from Session to Session."""

from __future__ import annotations

import inspect
import os
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    TypeAlias,
    TypeVar,
    overload,
)

from anabranch._bridge import check_may_block, in_thread, wait
from anabranch._run import faults
from anabranch._run.scope import Scope, current, operation
from anabranch._session.session import Session, T_co, require_session
from anabranch._tracebacks import shorten
from anabranch.errors import Error, UsageError

if TYPE_CHECKING:
    from anabranch._flow.fanout import Failure
    from anabranch._flow.toolset import Toolset

P = ParamSpec("P")
T = TypeVar("T")
Errors: TypeAlias = Literal["raise", "collect"]
Layer: TypeAlias = "Callable[[Session], Session[T] | Awaitable[Session[T]]]"
"""A workflow, or a function that can be made one."""


class Place(NamedTuple):
    """Where a workflow is in the tree."""

    flow: Workflow
    attribute: str | None
    dotted: str


class _Docstring:
    """The default description. An attribute of the class or the instance takes its place."""

    def __get__(self, flow: object, kind: type) -> str:
        ours = kind.__module__.startswith("anabranch.")
        return "" if ours else inspect.cleandoc(kind.__doc__ or "")


class Workflow(Generic[T_co]):
    """A layer from Session to Session. Subclass it and write `forward`, plain or `async`.

    Workflows in its attributes, lists and dicts are its children. `Workflow[T]` is one whose
    result has an output of type `T`.
    """

    name: str | None = None
    """What it is called in a run; by default the attribute that holds it."""
    description: str = _Docstring()  # type: ignore[assignment]
    """What selectors and agents are told about it; by default the docstring."""
    # Private names start with `_flow_`, which leaves the plain ones to subclasses.
    _given_source: str | None = None

    if TYPE_CHECKING:
        forward: Callable[..., Session[T_co] | Awaitable[Session[T_co]]]

    def __call__(self, session: Session, /, *args: object, **kwargs: object) -> Session[T_co]:
        name = self._flow_label(current.get())
        check_may_block(f"{name if name.isidentifier() else 'flow'}.acall")
        return wait(self.acall(session, *args, **kwargs))

    def acall(
        self, session: Session, /, *args: object, **kwargs: object
    ) -> Coroutine[object, None, Session[T_co]]:
        """The async form of a call. Several can be gathered."""
        require_session(session)
        name = self._flow_label(current.get())
        return operation(name, lambda scope: self._flow_call(scope, session, args, kwargs), session)

    async def _flow_call(
        self,
        scope: Scope,
        session: Session,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Session[T_co]:
        self._move_in(scope)
        scope.branch = session.branch
        scope.emit("agent_start")
        try:
            result = await self._flow_forward(scope, session, *args, **kwargs or {})
            if not isinstance(result, Session):
                raise UsageError(
                    f"{scope.agent} returned {type(result).__name__}, but a workflow returns a "
                    f"Session. {_instead_of(result)}"
                )
        except BaseException as error:
            if isinstance(error, Error) and error.session is None:
                error.session = session
            scope.emit("agent_end", error=faults.describe(error))
            shorten(error)
            raise
        scope.emit("agent_end")
        return result

    async def _flow_forward(
        self, scope: Scope, session: Session, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not hasattr(self, "forward"):
            raise UsageError(f"{type(self).__name__} needs a method `forward(self, session)`.")
        return await call_in_scope(scope, self.forward, session, *args, **kwargs)

    def _flow_title(self) -> str:
        """Its name where nothing else names it."""
        return self.name if isinstance(self.name, str) and self.name else type(self).__name__

    def _flow_place(self, scope: Scope | None) -> Place | None:
        names = scope.names if scope else None
        while names is not None:
            if found := names[0].get(id(self)):
                return found  # type: ignore[no-any-return]
            names = names[1]
        return None

    def _flow_label(self, scope: Scope | None) -> str:
        """Its `name`, else the attribute that holds it, else its title."""
        place = None if self.name else self._flow_place(scope)
        return (place and place.attribute) or self._flow_title()

    def _move_in(self, scope: Scope) -> None:
        """Names the scope after this workflow, and makes its children known by name."""
        place = self._flow_place(scope)
        if place is None:
            place = Place(self, None, ".".join(filter(None, (scope.agent, self._flow_title()))))
            if children := self._flow_places(place.dotted, scope):
                scope.names = {id(self): place, **children}, scope.names
        scope.agent = place.dotted

    def _flow_members(self) -> Iterator[tuple[str, Workflow, str | None]]:
        """Each child: its name here, itself, and the name that it goes by, if that names it."""
        for attribute, value in list(getattr(self, "__dict__", {}).items()):
            yield from ((name, flow, name) for name, flow in find_workflows(attribute, value))
        for kind in type(self).__mro__[:-3]:
            for attribute, value in vars(kind).items():
                if attribute not in self.__dict__ and not attribute.startswith("__"):
                    yield from ((n, flow, n) for n, flow in find_workflows(attribute, value))

    def _flow_places(self, dotted: str, scope: Scope | None = None) -> dict[int, Place]:
        # Breadth first: a workflow that is held twice takes the name nearest the top.
        places: dict[int, Place] = {}
        queue: deque[tuple[Workflow, str]] = deque([(self, dotted)])
        while queue:
            parent, prefix = queue.popleft()
            for name, flow, attribute in parent._flow_members():
                if flow is not self and id(flow) not in places and not flow._flow_place(scope):
                    places[id(flow)] = Place(flow, attribute, f"{prefix}.{name}".lstrip("."))
                    queue.append((flow, places[id(flow)].dotted))
        return places

    def named_children(self) -> dict[str, Workflow]:
        """Every workflow below this one, by dotted name."""
        return {place.dotted: place.flow for place in self._flow_places("").values()}

    def _flow_source(self) -> str | None:
        return self._given_source or source_of(type(self))

    def _flow_summary(self) -> str:
        return f"{type(self).__name__}("

    def _flow_tree(self, above: tuple[int, ...]) -> str:
        if id(self) in above:
            return f"{self._flow_summary()}...)"
        lines = [
            f"\n({name}): {flow._flow_tree((*above, id(self)))}".replace("\n", "\n  ")
            for name, flow, _ in self._flow_members()
        ]
        return self._flow_summary() + "".join(lines) + ("\n)" if lines else ")")

    def __repr__(self) -> str:
        return self._flow_tree(())

    def as_tool(self, *, name: str | None = None, description: str | None = None) -> Toolset:
        """This workflow as a tool. It is given a task and the caller's files, not its history."""
        from anabranch._flow.delegate import WorkflowTool

        return WorkflowTool(self, name, description)

    @overload
    def amap(
        self,
        sessions: Iterable[Session],
        *,
        limit: int | None = None,
        errors: Literal["raise"] = "raise",
    ) -> Coroutine[object, None, list[Session[T_co]]]: ...
    @overload
    def amap(
        self, sessions: Iterable[Session], *, limit: int | None = None, errors: Literal["collect"]
    ) -> Coroutine[object, None, list[Session[T_co] | Failure]]: ...
    def amap(
        self, sessions: Iterable[Session], *, limit: int | None = None, errors: Errors = "raise"
    ) -> Coroutine[Any, Any, Any]:
        """The async form of `map`."""
        from anabranch._flow.fanout import fan_out

        if isinstance(sessions, str) or not isinstance(sessions, Iterable):
            raise UsageError(f"map takes a list of Sessions, not one {type(sessions).__name__}.")
        return fan_out("map", [(self, session) for session in sessions], limit, errors)

    @overload
    def map(
        self,
        sessions: Iterable[Session],
        *,
        limit: int | None = None,
        errors: Literal["raise"] = "raise",
    ) -> list[Session[T_co]]: ...
    @overload
    def map(
        self, sessions: Iterable[Session], *, limit: int | None = None, errors: Literal["collect"]
    ) -> list[Session[T_co] | Failure]: ...
    def map(
        self, sessions: Iterable[Session], *, limit: int | None = None, errors: Any = "raise"
    ) -> Any:
        """Runs on every Session at once, as `ab.parallel` does, and keeps their order."""
        check_may_block("flow.amap")
        return wait(self.amap(sessions, limit=limit, errors=errors))


def _instead_of(result: object) -> str:
    """Advice for a `forward` that returned this."""
    if result is None:
        return "Is a `return` missing?"
    if inspect.isawaitable(result):
        return "Is an `await` missing?"
    if isinstance(result, list | tuple):
        return "To join branches, return session.merge(*branches)."
    if isinstance(result, str):
        return "To return text, use session.say(text)."
    return "Return the Session that holds the value, and read its `.output` afterwards."


def find_workflows(name: str, value: object, depth: int = 0) -> Iterator[tuple[str, Workflow]]:
    if isinstance(value, Workflow):
        yield name, value
    elif isinstance(value, list | tuple | dict) and depth < 4:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, Workflow | list | tuple | dict):
                yield from find_workflows(f"{name}.{key}", item, depth + 1)


async def call_in_scope(
    scope: Scope, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls a user's function, plain or async, as the owner of the scope."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)

    def own_and_call() -> Any:
        scope.owner = threading.get_ident()
        return function(*args, **kwargs)

    task = scope.owner
    try:
        result = await in_thread(own_and_call)
    finally:
        scope.owner = task
    return await result if inspect.isawaitable(result) else result


def source_of(definition: Any) -> str | None:
    """How the command line can find a class or function again."""
    module = sys.modules.get(getattr(definition, "__module__", ""))
    name = getattr(definition, "__qualname__", "<")
    if module is None or "<" in name or module.__name__.startswith("anabranch."):
        return None
    if module.__spec__ and module.__spec__.parent:
        return f"{module.__spec__.name}:{name}"
    path = getattr(module, "__file__", None)
    return path and f"{os.path.abspath(path)}:{name}"


class _Function(Workflow[T]):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.forward = function
        inner = function.func if isinstance(function, partial) else function
        self._function_name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        self.description = self.__doc__ = inspect.getdoc(inner) or ""

    def _flow_title(self) -> str:
        return self.name or self._function_name

    def _flow_source(self) -> str | None:
        return self._given_source or source_of(self.forward)

    def _flow_summary(self) -> str:
        return f"{self._function_name}("


def workflow(
    function: Callable[Concatenate[Session[T_co], P], Session[T] | Awaitable[Session[T]]],
) -> Workflow[T]:
    """Makes a workflow of a function whose first argument is a Session."""
    if isinstance(function, Workflow):
        return function
    if isinstance(function, type) or not callable(function):
        hint = " Make an instance of it." if isinstance(function, type) else ""
        hint = " Spread the list with `*`." if isinstance(function, list | tuple) else hint
        raise UsageError(
            f"Expected a workflow, an agent or a function, not {function!r:.80}.{hint}"
        )
    return _Function(function)


class Sequential(Workflow[T_co]):
    """Runs workflows one after another, each on the result of the one before."""

    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, *flows: *tuple[*tuple[Layer[object], ...], Layer[T_co]]) -> None: ...
    def __init__(self, *flows: Any) -> None:  # type: ignore[misc]
        self._flows = [workflow(flow) for flow in flows]

    def _flow_members(self) -> Iterator[tuple[str, Workflow, str | None]]:
        # A position is no name: the first agents of two chains are not the same agent.
        yield from ((flow.name or str(i), flow, None) for i, flow in enumerate(self._flows))

    async def forward(self, session: Session) -> Session[T_co]:
        """Calls each in turn."""
        for flow in self._flows:
            session = await flow.acall(session)
        return session  # type: ignore[return-value]
