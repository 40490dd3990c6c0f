"""One tool call through middleware.

Middleware deals in what a tool's author knows: arguments, a value or an exception. Approval, intent
and execution lie inside `proceed`, so they concern the arguments that middleware passed on.
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping
from typing import Any, Protocol

from anabranch._flow import identity
from anabranch._flow.middleware import Call, through
from anabranch._flow.tools.result import BEYOND_THE_MODEL, ToolResult
from anabranch._run.effect import Effect
from anabranch._session.values import Invalid
from anabranch.errors import ToolError, UsageError


class Target(Protocol):
    """An `Invocation`."""

    effect: Effect

    def change_arguments(self, changed: Mapping[str, Any], removed: set[str]) -> dict[str, Any]: ...

    async def make(self, args: dict[str, Any]) -> tuple[ToolResult, object]: ...

    def conclude(self, value: object) -> ToolResult: ...

    def refuse(self, error: Exception) -> ToolResult: ...


class Interception:
    def __init__(self, target: Target, args: dict[str, Any]) -> None:
        self._target = target
        self._effect = target.effect
        self._args = args
        self._before = identity.plain(args)
        self._sent: object = None
        """The latest arguments that were passed on, as plain data."""
        self._latest: tuple[ToolResult, object] | None = None
        """Their result, and the value or exception that middleware was given for it."""
        self._stop: BaseException | None = None
        """A pause, or a failure beyond the model. Middleware cannot swallow it."""

    async def result(self) -> ToolResult:
        scope = self._effect.scope
        call = Call("tool", scope.agent, self._effect.record.name, args=dict(self._args))
        try:
            value = await through(scope, call, self._proceed)
        except Exception as error:
            self._check_may_conclude()
            return self._failure(error)
        self._check_may_conclude()
        return self._target.conclude(value)

    def _check_may_conclude(self) -> None:
        if self._stop is not None:
            raise self._stop
        scope = self._effect.scope
        if scope.context.is_refused and not self._effect.record.once:
            scope.check_may_go_on()

    def _failure(self, error: Exception) -> ToolResult:
        record = self._effect.record
        if self._latest is not None:
            result, given = self._latest
            if error is given:
                return result
            # It took effect, so only a person can have it tried again.
            record.unsure |= record.once and not result.failed
        if isinstance(error, BEYOND_THE_MODEL) or error is self._effect.scope.context.fatal:
            raise error
        return self._target.refuse(error)

    async def _proceed(self, call: Call) -> object:
        if self._stop is not None:
            raise self._stop
        sent = identity.plain(call.args)
        if self._effect.repeatable or self._sent is None:
            args = self._checked(call.args, sent)
            self._sent = sent
            await self._make(args)
        elif self._latest is None or sent != self._sent:
            raise UsageError(
                f"Middleware would call {call.name} a second time, but it is not repeatable. "
                "If that is harmless, say so with @ab.tool(repeatable=True)."
            )
        assert self._latest is not None
        result, given = self._latest
        if result.failed:
            assert isinstance(given, BaseException)
            raise given
        return given

    def _checked(self, args: dict[str, Any], sent: dict[str, Any]) -> dict[str, Any]:
        def is_as_it_was(name: str) -> bool:
            is_the_same_object = name in self._args and args[name] is self._args[name]
            return is_the_same_object and sent[name] == self._before[name]

        changed = {name: value for name, value in args.items() if not is_as_it_was(name)}
        try:
            return self._target.change_arguments(changed, self._args.keys() - args.keys())
        except Invalid as error:
            raise UsageError(f"Middleware changed the call. {error}") from None

    async def _make(self, args: dict[str, Any]) -> None:
        try:
            result, given = await self._target.make(args)
        except asyncio.CancelledError:
            raise  # which may be the middleware's own time-out
        except BaseException as error:
            self._stop = error
            raise
        if result.failed and not isinstance(given, Exception):
            given = ToolError(result.text)
        elif not result.failed and (given is None or hasattr(given, "__next__")):
            given = json.loads(result.json)  # a person supplied it, or it has been used up
        self._latest = result, given
