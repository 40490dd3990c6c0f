"""One call of a tool through the journal: approval, intent, execution and result."""

from __future__ import annotations

import asyncio
import inspect
import json
import logging
import os
import traceback
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from anabranch._flow.toolset import Call, Responder
from anabranch._objects import Blob, canonical
from anabranch._run import faults
from anabranch._run.effect import Effect, Outcome, receipt
from anabranch._run.pending import Verdict, verdict, was_asked
from anabranch._run.record import fingerprint
from anabranch._run.scope import Scope
from anabranch._secrets import scrub, scrub_bytes
from anabranch._session.attachment import File
from anabranch._session.chunk import ChunkData, Detail
from anabranch._session.message import ToolCall
from anabranch._session.placement import Sandbox, describe_sandbox
from anabranch._session.session import Session, local_of, node_of, with_scratch
from anabranch._session.step import Step
from anabranch._session.values import Invalid, dump
from anabranch._text import printable
from anabranch._tracebacks import shorten
from anabranch.errors import (
    BudgetExceeded,
    Diverged,
    MissingExtra,
    RunBusy,
    SandboxError,
    StoreError,
    ToolError,
    UsageError,
)
from anabranch.models._protocol import ToolSpec

if TYPE_CHECKING:
    from anabranch.sandboxes._workspace import Workspace, WorkspaceState

BEYOND_THE_MODEL = (BudgetExceeded, Diverged, MissingExtra, RunBusy, SandboxError, StoreError)
"""Failures that no change of arguments can mend. They end the agent instead of being a result."""


class Action(Responder):
    """A tool whose calls are effects. `code` is JSON that changes when its behaviour does."""

    def __init__(
        self,
        name: str,
        code: dict[str, Any],
        *,
        repeatable: bool | Callable[[Sandbox], bool],
        approve: bool | Callable[..., bool],
        timeout: float | None,
    ) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(
                f"A tool's timeout is a number of seconds above zero, not {timeout!r}."
            )
        self.name = name
        self._code = Blob(msgspec.json.encode(code))
        self._repeatable, self._approve, self._timeout = repeatable, approve, timeout

    @property
    def _spec(self) -> ToolSpec:
        raise NotImplementedError

    def _parse(self, given: str | Mapping[str, object]) -> dict[str, Any]:
        """The checked arguments. Raises `Invalid`."""
        raise NotImplementedError

    async def _execute(self, invocation: Invocation, args: dict[str, Any]) -> object:
        """Does the work, inside `invocation.timed()`."""
        raise NotImplementedError

    def _holds(self, text: str, value: object) -> bool:
        """Whether this JSON gives the value back."""
        return True

    def _check_result(self, text: str) -> None:
        """Raises `Invalid` unless this JSON could be its result."""

    async def _respond(self, scope: Scope, session: Session, call: Call) -> Session:
        return await Invocation(self, scope, session, call, call.arguments).run()

    def _needs_approval(self, args: dict[str, Any]) -> bool:
        if not callable(self._approve):
            return bool(self._approve)
        wanted = inspect.signature(self._approve).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
            return bool(self._approve(**args))
        missing = [n for n, p in wanted.items() if p.default is p.empty and n not in args]
        if not missing:
            return bool(self._approve(**{name: args[name] for name in wanted if name in args}))
        known = self._spec.parameters.get("properties", {})
        if all(name in known for name in missing):  # an optional argument was left out
            return True
        if missing == ["args"]:
            return bool(self._approve(args))
        # Guessing what it wants could let a call through: `"rm" in cmd` is false of a dict.
        raise UsageError(
            f"The approve predicate of {self.name} takes {', '.join(missing)}, but the tool's "
            f"arguments are: {', '.join(known) or 'none'}. Use those names, or `args` for a dict."
        )


class Invocation:
    def __init__(
        self,
        tool: Action,
        scope: Scope,
        session: Session,
        call: Call,
        given: str | Mapping[str, object],
    ) -> None:
        self.tool, self.scope, self.session, self.call = tool, scope, session, call
        self.nested = scope.loose
        self.cause: BaseException | None = None
        self._given = given
        self._clock: asyncio.Timeout | None = None
        self._meta: dict[str, Any] = {}
        node = node_of(session)
        files = (node.tree.id, describe_sandbox(node.sandbox)) if tool._uses_files else None
        self.effect = Effect(
            scope,
            "tool",
            fingerprint(
                tool.name, tool._code.id, _normal(call.arguments), files, call.index is None
            ),
            name=tool.name,
            session=session,
            spec=tool._code,
            info={"args": call.arguments[:300]},
            adapt=self._adapt,
        )

    @cached_property
    def workspace(self) -> Workspace:
        from anabranch.sandboxes import Workspace

        node = node_of(self.session)
        scratch = local_of(self.session).scratch
        return Workspace(node.tree, node.sandbox, origin=node.folder, scratch=scratch)

    def _workspace_state(self) -> WorkspaceState | None:
        """None unless the tool asked for its workspace."""
        if "workspace" not in self.__dict__:
            return None
        from anabranch.sandboxes._workspace import state_of

        return state_of(self.workspace)

    @cached_property
    def idempotency_key(self) -> str:
        context = self.scope.context
        if context.journal is None:
            return os.urandom(16).hex()
        return fingerprint(context.id, self.effect.first_key).hex()

    def timed(self) -> asyncio.Timeout:
        self._clock = asyncio.timeout(self.tool._timeout)
        return self._clock

    async def run(self) -> Session[Any]:
        scope, name = self.scope, self.tool.name
        scope.emit("tool_call", name=name, text=self.call.arguments)
        outcome = await self.effect.perform(self._live)
        result = outcome.session
        assert result is not None
        if (state := self._workspace_state()) is not None:
            result = with_scratch(result, state.scratch)
        elif self.tool._uses_files:
            result = with_scratch(result, None)
        chunk = node_of(result).step.chunks[0]
        said = {"error" if chunk.detail.failed else "text": chunk.text}
        scope.emit("tool_result", name=name, replayed=outcome.replayed, **said)
        return result

    async def _live(self, effect: Effect) -> Outcome:
        tool, context, record = self.tool, self.scope.context, effect.record
        record.unsure = context.journal is not None and self.scope.path in context.journal.unsure
        try:
            args = tool._parse(self._given)
        except Invalid as error:
            return self._failure(str(error))
        repeatable = tool._repeatable
        if callable(repeatable):
            repeatable = repeatable(node_of(self.session).sandbox)
        if not repeatable and context.reusable and (why := context.reusable.objection(tool.name)):
            context.fatal = Diverged(
                f"This rerun would call {tool.name} anew, with {self.call.arguments[:200]}, but it "
                f"is not repeatable and {why}. To allow that, pass "
                f'redo=["{tool.name}"], or --redo {tool.name}.',
                session=self.session,
            )
            raise context.fatal
        # Once a person was asked, their word stands, whatever the predicate says by now.
        if (tool._approve and was_asked(effect, "approval")) or tool._needs_approval(args):
            edited = partial(_edited, tool, self._given, self.call.arguments)
            word = await self._ask("approval", edited, schema=json.dumps(tool._spec.parameters))
            if word["action"] == "reject":
                return self._rejected(word)
            if "args" in word:
                args, self._meta["args"] = edited(word["args"]), word["args"]
        if context.ready is not None:
            await context.ready()
        return await (self._execute(args) if repeatable else self._execute_once(args))

    async def _execute_once(self, args: dict[str, Any]) -> Outcome:
        """Records the intent first, and asks a person about any earlier try with no outcome."""
        effect, record, unsafe = self.effect, self.effect.record, self.scope.context.unsafe
        attempt = 0
        while (record.unsure and not attempt) or effect.recorded(f"intent:{attempt}") is not None:
            question = (
                f"{self.tool.name} was started, but no result was recorded. Did it take effect?"
            )
            check = self.tool._check_result if self.call.index is None else json.loads
            word = await self._ask("unknown", check, attempt, question=question)
            if word["action"] != "approve":
                record.unsure = word["action"] == "reject"
                return self._supplied(word)
            attempt += 1
        record.unsure = True  # until the tool itself returns or raises
        ended = unsafe[self.scope] = asyncio.get_running_loop().create_future()
        try:
            await effect.note(f"intent:{attempt}")
            outcome = await self._execute(args)
        finally:
            del unsafe[self.scope]
            ended.set_result(None)
        record.unsure = self._timed_out()
        return outcome

    def _timed_out(self) -> bool:
        return self.cause is not None and self._clock is not None and self._clock.expired()

    async def _ask(self, kind: Any, check: Any, attempt: int = 0, **details: str) -> Verdict:
        details["args"] = self._meta.get("args") or self.call.arguments.strip() or "{}"
        word = await verdict(self.effect, kind, details, check, attempt)
        self._meta[kind] = {"action": word["action"], "by": word["by"]}
        return word

    async def _execute(self, args: dict[str, Any]) -> Outcome:
        self.scope.loose = True
        try:
            value = await self.tool._execute(self, args)
        except BEYOND_THE_MODEL:
            raise
        except (Exception, SystemExit) as error:
            faults.scrub_messages(error)
            self.cause = error
            if self._timed_out():
                doubt = " It may have taken effect." * self.effect.record.unsure
                return self._failure(f"Timed out after {self.tool._timeout:g} seconds.{doubt}")
            if self.call.index is not None and not isinstance(error, ToolError):
                _log_exception(self.call.tool, error)
            return self._failure(faults.describe(error))
        if isinstance(value, File):
            file = File(
                scrub_bytes(value.data), media_type=value.media_type, name=scrub(value.name)
            )
            return self._result(f"{file.name} is attached.", files=(file,))
        if type(value) is str:
            text = scrub(value)
            self._check_lossless(dump(text) if self.call.index is None else "", value)
            return self._result(text)
        text = dump(value)
        self._check_lossless(text, value)
        if hasattr(value, "__dataclass_fields__") and type(value).__str__ is not object.__str__:
            return self._result(scrub(str(value)), text)
        return self._result(text, "")

    def _check_lossless(self, text: str, value: object) -> None:
        # Only a step hands its value to code. It raises once the result is safely on record.
        if self.call.index is None and not self.tool._holds(text, value):
            self._meta["lossy"] = True

    def _rejected(self, word: Verdict) -> Outcome:
        return self._failure(f"A person rejected this call. {word['reason']}".strip())

    def _supplied(self, word: Verdict) -> Outcome:
        if word["action"] == "reject":
            note = "This call was interrupted, and a person chose not to run it again."
            return self._failure(f"{note} {word['reason']}".strip())
        value = json.loads(word["value"])
        return self._result(value) if isinstance(value, str) else self._result(word["value"], "")

    def _failure(self, text: str) -> Outcome:
        return self._result(scrub(text), failed=True)

    def _result(
        self,
        text: str,
        value: str | None = None,
        *,
        failed: bool = False,
        files: tuple[File, ...] = (),
    ) -> Outcome:
        call, tree = self.call, None
        if "args" in self._meta:
            value = dump(text) if value is None else value or text
            text = f"(A person changed the arguments to {self._meta['args']}.)\n{text}"
        if (state := self._workspace_state()) is not None:
            tree = state.tree if state.tree.id != node_of(self.session).tree.id else None
            if state.confinement:
                self._meta["confinement"] = state.confinement
        calls = (ToolCall(call.tool, call.arguments),) if call.index is None else ()
        chunk = ChunkData(
            "tool_result",
            call.author,
            text,
            Detail(calls, call.tool, call.index, failed, value),
            files,
        )
        return Outcome(Step("tool", (chunk,), tree, receipt(), meta=self._meta or None))

    def _adapt(self, step: Step) -> Step:
        """The same result, for whoever makes the call now."""
        old = step.chunks[0]
        detail = replace(old.detail, index=self.call.index)
        return replace(
            step, chunks=(ChunkData(old.kind, self.call.author, old.text, detail, old.files),)
        )


def _edited(
    tool: Action, given: str | Mapping[str, object], shown: str, text: str
) -> dict[str, Any]:
    """The checked arguments after a person's changes to those that were shown."""
    if isinstance(given, str):
        return tool._parse(text)
    # What was shown of bytes, a secret or a connection only stands for it.
    before = json.loads(shown)
    changed = {k: v for k, v in json.loads(text).items() if k not in before or before[k] != v}
    return tool._parse({**given, **changed})


def _normal(arguments: str) -> str:
    """Arguments in one spelling, so that spacing and order do not make another request."""
    try:
        return canonical(json.dumps(json.loads(arguments or "{}"), sort_keys=True))
    except (ValueError, RecursionError):
        return arguments


def _log_exception(tool: str, error: BaseException) -> None:
    """Only the model is told of a tool's exception, so its author would not learn of a bug."""
    likely_bug = isinstance(error, NameError | AttributeError | TypeError | ImportError)
    level = logging.WARNING if likely_bug else logging.INFO
    if (log := logging.getLogger("anabranch.tools")).isEnabledFor(level):
        shorten(error)
        trace = printable(scrub("".join(traceback.format_exception(error)).rstrip()))
        log.log(level, "The tool %s raised, and the model was told so.\n%s", tool, trace)
