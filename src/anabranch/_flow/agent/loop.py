"""The tool loop: ask the model, run the tools that it calls, and stop at an acceptable answer."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from anabranch._editions import in_force
from anabranch._flow.agent.draft import Draft
from anabranch._flow.agent.examples import NO_EXAMPLES, ExampleSet
from anabranch._flow.agent.final import final_result
from anabranch._flow.agent.output import Output
from anabranch._flow.agent.speaker import Speaker
from anabranch._flow.agent.view import View
from anabranch._flow.tools.handoff import handoffs_of
from anabranch._flow.tools.toolbox import Toolbox, tools_changed
from anabranch._flow.tools.toolset import Toolset
from anabranch._run.calls import call_in_scope
from anabranch._run.scope import Scope
from anabranch._session.chunk import ChunkData
from anabranch._session.session import Session, apply, node_of, with_decoder
from anabranch._session.step import REFUSAL, Step
from anabranch._session.values import Invalid
from anabranch.errors import Error, OutputError, StepLimit
from anabranch.models._model import Model


class Role(NamedTuple):
    """What a model is asked to be: an agent, a selector's judge, a summariser. See `Agent`."""

    instructions: str
    model: Model | None
    tools: tuple[Toolset, ...] = ()
    output: Output | None = None
    validate: Callable[..., Any] | None = None
    view: View | None = None
    max_steps: int = 50
    retries: int = 2
    known_by: str | None = None
    """What an upgrade knows it by, where its instructions differ from call to call."""
    examples: ExampleSet | None = None
    descriptions: Mapping[int, str] = {}
    """By its position in `tools`, what a tool is described as in place of its own words."""


async def converse(role: Role, scope: Scope, session: Session, name: str) -> Session[Any]:
    """The Session with the role's turns, by the author `name`, up to its answer."""
    handoffs = handoffs_of(scope, is_typed=role.output is not None)
    toolsets = (*role.tools, handoffs) if handoffs else role.tools
    tools = await Toolbox.of(scope, toolsets, role.descriptions)
    examples = await role.examples.shown(scope, session, name) if role.examples else NO_EXAMPLES

    def speaker_with(tools: Toolbox) -> Speaker:
        return Speaker(
            scope,
            name,
            "\n\n".join([role.instructions, *tools.guidance]),
            role.model,
            tools.specs_for(session),
            role.output,
            role.view,
            role.instructions if role.known_by is None else role.known_by,
            examples,
        )

    speaker = speaker_with(tools)
    rejections = 0
    for _ in range(role.max_steps):
        session, objection = await _checked_turn(role, scope, speaker.answer, session)
        if _has_open_calls(session):
            turn = session
            session = await tools.run(scope, session, name)
            if handoffs and handoffs.made(turn, session):
                return session
            if (final := final_result(tools, turn, session)) is None:
                if tools_changed(turn, session):
                    tools = await Toolbox.of(scope, toolsets, role.descriptions)
                    speaker = speaker_with(tools)
                continue
            answer = partial(final.answer, scope)
            session, objection = await _checked_turn(role, scope, answer, session, by_a_tool=True)
        if objection is None:
            return session
        rejections += 1
        if rejections > role.retries:
            raise speaker.at_fault(_no_acceptable_answer(scope, session, rejections, objection))
        session = apply(session, Step("feedback", (ChunkData("feedback", name, objection),)))
    raise StepLimit(
        f"{scope.agent} had no answer after {role.max_steps} steps. Raise its max_steps, "
        "or carry on from this error's `session`.",
        session=session,
    )


async def _checked_turn(
    role: Role,
    scope: Scope,
    answer: Callable[[Session], Awaitable[Session[Any]]],
    session: Session,
    *,
    by_a_tool: bool = False,
) -> tuple[Session[Any], str | None]:
    """The Session with the agent's next turn, and the objection to it, if there is one."""
    with Draft(scope, is_held=role.validate is not None) as draft:
        session = await answer(session)
        objection = None
        if not _has_open_calls(session):
            if role.output is not None:
                decode = role.output.restore if by_a_tool else role.output.load
                session = with_decoder(session, decode)
            objection = await _objection(role, scope, session)
        if objection is None:
            draft.accept()
        else:
            draft.reject(objection, replayed=scope.context.is_retracing)
    return session, objection


def _has_open_calls(session: Session) -> bool:
    return node_of(session).step.op == "call"


def _no_acceptable_answer(scope: Scope, session: Session, tries: int, objection: str) -> Error:
    if in_force.get().marks_last_refusal:  # a workflow may go on from the error's Session
        session = apply(session, Step(REFUSAL))
    return OutputError(
        f"{scope.agent} gave no acceptable answer in {tries} tries. The last was "
        f"{session.text[:200]!r}: {objection}",
        session=session,
    )


async def _objection(role: Role, scope: Scope, answered: Session) -> str | None:
    """Why this answer will not do, if it will not."""
    if role.output is None and role.validate is None:
        return None
    try:
        output = answered.output
        if role.validate is None:
            return None
        given = (output, answered) if _takes_the_session(role.validate) else (output,)
        with scope.backstage():
            judgement = await call_in_scope(scope, role.validate, *given)
    except ValueError as error:
        if isinstance(error, Error) and not isinstance(error, Invalid):
            raise
        judgement = str(error) or False
    if judgement is False:
        return "That answer was rejected. Try again."
    return judgement if isinstance(judgement, str) and judgement else None


def _takes_the_session(validate: Callable[..., Any]) -> bool:
    parameters = inspect.signature(validate).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return len(required) > 1
