"""Middleware: a user's functions around every live model and tool call below a workflow.

It runs inside the effect, after the request's digest is taken, so a replay never calls it and a
change to it breaks no record. For the same reason it has no place in the tree of calls: whatever
it calls, other than `proceed`, is a bare call.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import json
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from msgspec.structs import replace

from anabranch._bridge import in_thread, running_loop, wait
from anabranch._run.deps import lent
from anabranch._run.scope import Scope, current
from anabranch._session.message import Message, ToolCall
from anabranch.errors import UsageError
from anabranch.models._model import Model, as_model
from anabranch.models._protocol import Request

Middleware: TypeAlias = "Callable[[Call, Callable[[Call], Any]], object]"
Rewrite: TypeAlias = Callable[[str], str]

_OF_A_REQUEST = ("instructions", "messages", "tools", "output")


@dataclasses.dataclass(frozen=True)
class Call:
    """A live call of a model or a tool, as middleware sees it. See `Workflow.wrap`."""

    kind: Literal["model", "tool"]
    agent: str
    """The dotted name of the workflow that makes it."""
    name: str
    """The tool's name, or the model's."""
    request: Request | None = None
    """What a model is to be sent."""
    model: Model | None = None
    args: dict[str, object] = dataclasses.field(default_factory=dict)
    """A tool's checked arguments."""

    def replace(self, **changes: Any) -> Call:
        """A copy with other `args`, or with another `model` or `request`.

        A request's `instructions`, `messages`, `tools` and `output` can be given on their own.
        """
        allowed = ("args",) if self.kind == "tool" else ("model", "request", *_OF_A_REQUEST)
        if unknown := changes.keys() - set(allowed):
            raise UsageError(
                f"A {self.kind} call has no {min(unknown)!r} to replace, only: "
                f"{', '.join(allowed)}. Look at `call.kind` first."
            )
        if self.kind == "tool":
            return dataclasses.replace(self, args=dict(changes.get("args", self.args)))
        model = as_model(changes.pop("model", self.model))
        request = changes.pop("request", self.request)
        if not isinstance(request, Request):
            raise UsageError(f"request is an anabranch.models.Request, not {request!r:.80}.")
        request = replace(request, **changes)
        return dataclasses.replace(self, name=model.spec, model=model, request=request)

    def map_text(self, function: Callable[[str], str]) -> Call:
        """A copy with `function` applied to the instructions, messages and arguments' strings."""

        def rewrite(text: str) -> str:
            new = function(text)
            if not isinstance(new, str):
                raise UsageError(f"map_text's function must return text, not {new!r:.80}.")
            return new

        if self.request is None:
            return self.replace(args=_in_value(rewrite, self.args))
        messages = [_in_message(rewrite, message) for message in self.request.messages]
        return self.replace(instructions=rewrite(self.request.instructions), messages=messages)


def _in_message(rewrite: Rewrite, message: Message) -> Message:
    return replace(
        message,
        text=message.text and rewrite(message.text),
        calls=tuple(_in_call(rewrite, call) for call in message.calls),
        call=message.call and _in_call(rewrite, message.call),
    )


def _in_call(rewrite: Rewrite, call: ToolCall) -> ToolCall:
    old = json.loads(call.arguments)
    new = _in_value(rewrite, old)
    return call if new == old else replace(call, arguments=json.dumps(new, ensure_ascii=False))


def _in_value(rewrite: Rewrite, value: Any) -> Any:
    kind = type(value)
    if kind is str:
        return rewrite(value)
    if kind is dict:
        return {key: _in_value(rewrite, item) for key, item in value.items()}
    if kind in (list, tuple, set, frozenset):
        return kind(_in_value(rewrite, item) for item in value)
    fields = getattr(kind, "__dataclass_fields__", None) or getattr(kind, "model_fields", None)
    if not fields:
        return value
    record = copy.copy(value)
    for name in fields:
        if hasattr(value, name):  # past `frozen`, since this copy is ours
            object.__setattr__(record, name, _in_value(rewrite, getattr(value, name)))
    return record


class Wrapping(NamedTuple):
    """A wrapped workflow that a scope is inside."""

    flow: object
    middleware: tuple[Middleware, ...]


def checked(middleware: Sequence[Middleware]) -> tuple[Middleware, ...]:
    for one in middleware:
        try:
            inspect.signature(one).bind("call", "proceed")
        except (TypeError, ValueError):
            raise UsageError(
                f"Middleware is a function of (call, proceed), not {one!r:.80}."
            ) from None
    return tuple(middleware)


def enter(flow: object, scope: Scope) -> None:
    """Puts a workflow's middleware around the calls in a scope; once, though it calls itself."""
    middleware = getattr(flow, "_flow_middleware", ())
    if middleware and all(outer.flow is not flow for outer in scope.wrappings):
        scope.wrappings += (Wrapping(flow, middleware),)


async def through(scope: Scope, call: Call, make: Callable[[Call], Awaitable[Any]]) -> Any:
    """What the scope's middleware makes of a call. `make` is the innermost `proceed`."""
    chain = [one for wrapping in scope.wrappings for one in wrapping.middleware]
    is_over = False

    async def from_link(position: int, given: Call) -> Any:
        if is_over:
            raise UsageError("proceed was called after its middleware had returned.")
        if not isinstance(given, Call) or given.kind != call.kind:
            raise UsageError(f"proceed takes this {call.kind} call, not {given!r:.80}.")
        if position == len(chain):
            with _inside(scope):
                return await make(given)
        with _inside(None), lent(scope):
            return await _apply(chain[position], given, partial(from_link, position + 1))

    try:
        return await from_link(0, call)
    finally:
        is_over = True


@contextmanager
def _inside(scope: Scope | None) -> Iterator[None]:
    token = current.set(scope)
    try:
        yield
    finally:
        current.reset(token)


async def _apply(
    middleware: Middleware, call: Call, rest: Callable[[Call], Coroutine[Any, Any, Any]]
) -> Any:
    def proceed(call: Call) -> Any:
        return rest(call) if running_loop() else wait(rest(call))

    result: object
    if inspect.iscoroutinefunction(middleware):
        result = middleware(call, proceed)
    else:
        result = await in_thread(partial(middleware, call, proceed))
    while inspect.isawaitable(result):
        result = await result
    return result
