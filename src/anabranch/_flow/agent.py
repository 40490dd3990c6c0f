"""The tool loop."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from anabranch._flow.delegate import WorkflowTool
from anabranch._flow.output import Output
from anabranch._flow.speaker import Speaker
from anabranch._flow.tool import Tool
from anabranch._flow.toolbox import Toolbox
from anabranch._flow.toolset import Toolset
from anabranch._flow.view import View
from anabranch._flow.workflow import Workflow, call_in_scope
from anabranch._objects import canonical
from anabranch._run.record import fingerprint
from anabranch._run.scope import Scope
from anabranch._session.chunk import ChunkData
from anabranch._session.session import Session, apply, node_of, with_decoder
from anabranch._session.step import Step
from anabranch._session.values import Invalid
from anabranch._text import shortened
from anabranch.errors import Error, OutputError, StepLimit, UsageError
from anabranch.models._model import Model, as_model, is_model_spec

if TYPE_CHECKING:
    from anabranch._flow.memory import Memory

T_co = TypeVar("T_co", covariant=True, default=str)
T = TypeVar("T")

Judgement: TypeAlias = "str | bool | Awaitable[str | bool | None] | None"
Validator: TypeAlias = "Callable[[T], Judgement] | Callable[[T, Session[T]], Judgement]"
Tools: TypeAlias = "Iterable[Toolset | Callable[..., object]]"


class _Options(TypedDict, total=False):
    name: str | None
    description: str | None
    tools: Tools
    memory: Memory | None
    view: View | None
    max_steps: int
    retries: int


class Agent(Workflow[T_co]):
    """A model with instructions and tools. It calls tools until it has an answer.

    Args:
        instructions: What the agent is for. They stay outside the Session.
        model: A name such as `"anthropic:claude-sonnet-4-5"`, or an `ab.Model`; else the run's.
        name: Who its turns are by; else the attribute that holds it.
        description: What selectors and other agents are told of it; else its instructions.
        tools: Functions, tools, workflows and MCP servers. It has none unless given them.
        output: The type of its answer; else text.
        validate: Takes the answer, and the Session if it has a second parameter. To reject it,
            return the reason or raise `ValueError`; the model then tries again.
        memory: Recalled from before the agent starts, and committed to when it has answered.
        view: Limits what it sees.
        max_steps: The most model calls that it makes each time it is called.
        retries: How many more tries a rejected answer gets.
    """

    @overload
    def __init__(
        self: Agent[str],
        instructions: str,
        model: str | Model | None = None,
        *,
        validate: Validator[str] | None = None,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[T],
        instructions: str,
        model: str | Model | None = None,
        *,
        output: type[T],
        validate: Validator[T] | None = None,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[object],
        instructions: str,
        model: str | Model | None = None,
        *,
        output: object,
        validate: Validator[Any] | None = None,
        **options: Unpack[_Options],
    ) -> None: ...
    def __init__(
        self,
        instructions: str,
        model: str | Model | None = None,
        *,
        name: str | None = None,
        description: str | None = None,
        tools: Tools = (),
        output: object = str,
        validate: Validator[Any] | None = None,
        memory: Memory | None = None,
        view: View | None = None,
        max_steps: int = 50,
        retries: int = 2,
    ) -> None:
        if not isinstance(instructions, str):
            raise UsageError(f"An agent's instructions are text, not {instructions!r:.80}.")
        if is_model_spec(instructions):
            raise UsageError(
                f"An agent's instructions come first, and its model second: "
                f'ab.Agent("What it is for.", {instructions!r}).'
            )
        if (
            not (isinstance(max_steps, int) and isinstance(retries, int))
            or max_steps < 1
            or retries < 0
        ):
            raise UsageError("max_steps is a whole number above zero, and retries zero or more.")
        if not isinstance(view, View | None) or not isinstance(name, str | None):
            raise UsageError("An agent's view is an ab.View, and its name is text.")
        self.instructions, self.name = instructions, name
        self.description = instructions if description is None else description
        self._model = None if model is None else as_model(model)
        self._tools = list(_toolsets(tools))
        if not isinstance(output, Output):
            output = None if output in (str, None) else Output(output)
        self._output: Output | None = output
        self._validate, self._memory, self._view = validate, memory, view
        self._max_steps, self._retries = max_steps, retries

    def _flow_title(self) -> str:
        return self.name or f"agent-{fingerprint(canonical(self.instructions)).hex()[:6]}"

    def _flow_members(self) -> Iterator[tuple[str, Workflow, str | None]]:
        for tool in self._tools:
            if isinstance(tool, WorkflowTool):
                yield tool._name or tool.flow._flow_title(), tool.flow, tool._name

    def _flow_summary(self) -> str:
        text = shortened(self.instructions, 60)
        parts = [repr(text), *([repr(self._model.spec)] if self._model else [])]
        if names := [tool.name for tool in self._tools if isinstance(tool, Tool)]:
            parts.append(f"tools=[{', '.join(names)}]")
        return f"{type(self).__name__}({', '.join(parts)}"

    async def _flow_forward(
        self, scope: Scope, session: Session, /, *args: Any, **kwargs: Any
    ) -> Any:
        if args or kwargs:
            raise UsageError("An agent takes only a Session. Add to it with session.say(text).")
        if self._memory is not None:
            session = await self._memory.arecall(session)
        session = await self._converse(scope, session, canonical(self._flow_label(scope)))
        if self._memory is not None:
            session = await self._memory._acommit(session, self._model)
        return session

    async def _converse(self, scope: Scope, session: Session, name: str) -> Session[Any]:
        tools = await Toolbox.of(scope, self._tools)
        speaker = Speaker(
            scope, name, self.instructions, self._model, tools.specs, self._output, self._view
        )
        rejected = 0
        for _ in range(self._max_steps):
            session = await speaker.answer(session)
            if node_of(session).step.op == "call":
                session = await tools.run(scope, session, name)
                continue
            if self._output is not None:
                session = with_decoder(session, self._output.load)
            if (reason := await self._objection(scope, session)) is None:
                return session
            if (rejected := rejected + 1) > self._retries:
                error = OutputError(
                    f"{scope.agent} gave no acceptable answer in {rejected} tries. The last was "
                    f"{session.text[:200]!r}: {reason}",
                    session=session,
                )
                scope.context.blame(scope.last_key, error, scope)
                raise error
            session = apply(session, Step("feedback", (ChunkData("feedback", name, reason),)))
        raise StepLimit(
            f"{scope.agent} had no answer after {self._max_steps} steps. Raise its max_steps, "
            "or carry on from this error's `session`.",
            session=session,
        )

    async def _objection(self, scope: Scope, answered: Session) -> str | None:
        """Why this answer will not do, if it will not."""
        if self._output is None and self._validate is None:
            return None
        try:
            given: list[object] = [answered.output]
            if self._validate is None:
                return None
            parameters = inspect.signature(self._validate).parameters.values()
            if (
                sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
                > 1
            ):
                given.append(answered)
            judgement = await call_in_scope(scope, self._validate, *given)
        except ValueError as error:
            if isinstance(error, Error) and not isinstance(error, Invalid):
                raise
            judgement = str(error) or False
        if judgement is False:
            return "That answer was rejected. Try again."
        return judgement if isinstance(judgement, str) and judgement else None


def _toolsets(tools: object) -> Iterator[Toolset]:
    if isinstance(tools, Toolset):
        yield tools
    elif isinstance(tools, Workflow):
        yield tools.as_tool()
    elif isinstance(tools, Iterable) and not isinstance(tools, str):
        for tool in tools:
            yield from _toolsets(tool)
    else:
        yield Tool(tools)  # type: ignore[arg-type]
