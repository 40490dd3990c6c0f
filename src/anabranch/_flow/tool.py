"""Tools: typed functions that agents and workflows call."""

from __future__ import annotations

import inspect
import json
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial, update_wrapper
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from anabranch._bridge import check_may_block, wait
from anabranch._flow import identity
from anabranch._flow.action import Action, Invocation
from anabranch._flow.signature import Signature, may_use_files
from anabranch._flow.step import unrecordable
from anabranch._flow.toolset import LEGAL_NAME, Call, Responder, Toolset
from anabranch._flow.workflow import call_in_scope
from anabranch._run.scope import Scope, operation
from anabranch._secrets import scrub, scrub_json
from anabranch._session.placement import Sandbox
from anabranch._session.session import Session, node_of, require_session, with_decoder
from anabranch._session.values import Invalid
from anabranch.errors import ToolError, UsageError
from anabranch.models._protocol import ToolSpec

if TYPE_CHECKING:
    from anabranch.sandboxes import Workspace

P = ParamSpec("P")
R = TypeVar("R")
V = TypeVar("V")
D_co = TypeVar("D_co", covariant=True, default=object)


class ToolContext(Generic[D_co]):
    """What a tool gets in a parameter of this type, which the model does not see."""

    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation

    @property
    def workspace(self) -> Workspace:
        """This branch's files, and commands on them."""
        return self._invocation.workspace

    @property
    def deps(self) -> D_co:
        """What the run was given as `deps`."""
        deps: D_co = self._invocation.scope.context.deps
        return deps

    @property
    def run_id(self) -> str:
        """The run's id; empty in a bare call."""
        return self._invocation.scope.context.id

    @property
    def idempotency_key(self) -> str:
        """The same each time this one call is tried, and different for every other call."""
        return self._invocation.idempotency_key


class _Predicate(Protocol):
    # `Callable[..., bool]` would put an Any into the type of every use of the decorator.
    def __call__(self, *args: Any, **kwargs: Any) -> bool: ...


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    repeatable: bool | Callable[[Sandbox], bool]
    approve: bool | _Predicate
    timeout: float | None
    version: str | int | None


class Tool(Action, Toolset, Generic[P, R, V]):
    """A function that is a tool. Called directly, it is still the plain function."""

    def __init__(self, function: Callable[P, R], **options: Unpack[ToolOptions]) -> None:
        if unknown := options.keys() - ToolOptions.__optional_keys__:
            raise UsageError(f"A tool has no option {min(unknown)!r}.")
        if isinstance(function, type) or not callable(function):
            raise UsageError(f"A tool is a function, not {function!r:.80}.")
        inner = function.func if isinstance(function, partial) else function
        name = options.get("name") or getattr(inner, "__name__", type(inner).__name__)
        if not LEGAL_NAME.fullmatch(name):
            raise UsageError(
                f"{name!r} cannot be a tool's name: models take up to 64 ASCII letters, digits, "
                "_ and -. Give it one with ab.tool(name=...)."
            )
        update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        # Read now: by the time of the first call, the file may have been edited.
        self._text = identity.source_text(function)
        super().__init__(
            name,
            {
                "source": identity.code_identity(function, self._text),
                "version": options.get("version"),
            },
            repeatable=options.get("repeatable", False),
            approve=options.get("approve", False),
            timeout=options.get("timeout"),
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, kind: type | None = None) -> Tool[..., R, V]:
        """A tool that is a method is bound like one."""
        if instance is None or not inspect.isfunction(self._function):
            return self
        if kind is None or self._function.__qualname__.rpartition(".")[0] not in {
            base.__qualname__ for base in kind.__mro__
        }:
            return self
        return Tool(self._function.__get__(instance), **self._options)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    @cached_property
    def _signature(self) -> Signature:
        return Signature(self._function, self.name, ToolContext)

    @cached_property
    def _uses_files(self) -> bool:  # type: ignore[override]
        return may_use_files(self._text, self._signature.context)

    @cached_property
    def _spec(self) -> ToolSpec:
        description = self._options.get("description", self._signature.description)
        # A default value may be a key.
        return ToolSpec(self.name, scrub(description), scrub_json(self._signature.schema()))

    async def _offer(self, scope: Scope) -> Sequence[tuple[ToolSpec, Responder]]:
        return [(self._spec, self)]

    def _parse(self, given: str | Mapping[str, object]) -> dict[str, Any]:
        return self._signature.parse(given)

    def _holds(self, text: str, value: object) -> bool:
        return self._signature.returns.holds(text, value)

    def _check_result(self, text: str) -> None:
        self._signature.returns.load(text)

    async def _execute(self, invocation: Invocation, args: dict[str, Any]) -> object:
        scope = invocation.scope
        if self._signature.context:
            args = {**args, self._signature.context: ToolContext(invocation)}
        # Only a tool at the top takes a place, or those that it calls could wait for it for ever.
        counted = not inspect.iscoroutinefunction(self._function) and not invocation.nested
        async with scope.context.threads if counted else nullcontext(), invocation.timed():
            return await call_in_scope(scope, self._function, **args)

    def acall(self, session: Session, /, **args: object) -> Coroutine[object, None, Session[V]]:
        """The async form of `call`."""

        async def body(scope: Scope) -> Session[V]:
            given = json.dumps(identity.plain(args), ensure_ascii=False)
            try:
                self._parse(args)
            except Invalid as error:
                raise ToolError(f"{self.name} was not called. {error}", session=session) from None
            call = Call(self.name, given, scope.agent.rpartition(".")[2] or "user", None)
            invocation = Invocation(self, scope, session, call, args)
            result = await invocation.run()
            chunk, codec = node_of(result).step.chunks[0], self._signature.returns
            if chunk.detail.failed:
                failure = ToolError(f"{self.name} failed: {chunk.text}", session=result)
                scope.context.blame(invocation.effect.key, failure, scope)
                raise failure from invocation.cause
            if node_of(result).meta.get("lossy"):
                raise unrecordable(self.name, codec)
            return with_decoder(result, (lambda _: chunk.files[0]) if chunk.files else codec.load)

        return operation(self.name, body, require_session(session))

    def call(self, session: Session, /, **args: object) -> Session[V]:
        """Runs the tool as a step. Its result is the `output`; a failure raises `ab.ToolError`."""
        check_may_block(f"{self.name}.acall")
        return wait(self.acall(session, **args))


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Awaitable[V]], /) -> Tool[P, Awaitable[V], V]: ...
    @overload
    def __call__(self, function: Callable[P, V], /) -> Tool[P, V, V]: ...


@overload
def tool(
    function: Callable[P, Awaitable[V]], /, **options: Unpack[ToolOptions]
) -> Tool[P, Awaitable[V], V]: ...
@overload
def tool(function: Callable[P, V], /, **options: Unpack[ToolOptions]) -> Tool[P, V, V]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> _Decorator: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Makes a tool of a typed function, plain or async. Its docstring is what the model reads.

    Args:
        function: The function. Given a tool, it makes one with these options laid over its own.
        name: What the model calls it; by default the function's name.
        description: What the model reads; by default the docstring.
        repeatable: Whether it is harmless to run twice. If not, a crash while it runs leaves its
            outcome unknown, and a person decides.
        approve: True to wait for a person before each call, or a predicate on the arguments.
        timeout: Seconds after which the call counts as failed.
        version: Change it when something that the tool depends on, outside its source, changes.
    """
    if function is None:
        return lambda function: tool(function, **options)
    if isinstance(function, Tool):
        return Tool(function._function, **function._options | options)
    return Tool(function, **options)
