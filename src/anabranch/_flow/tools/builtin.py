"""The responders that every agent has: for hidden text, and for a tool that it lacks."""

from __future__ import annotations

import json
from collections.abc import Iterable

from anabranch._flow.tools.invocation import for_caller
from anabranch._flow.tools.toolset import Responder, ToolUse
from anabranch._run.effect import Effect, Outcome
from anabranch._run.record import fingerprint, label_of, normal_arguments
from anabranch._run.scope import Scope
from anabranch._run.states import Kind
from anabranch._run.upgrade.alignment import FIXED, Sketch
from anabranch._run.upgrade.rebasing import rebased
from anabranch._session import graph, rendering
from anabranch._session.session import Session, apply, node_of
from anabranch.errors import Diverged
from anabranch.models._protocol import ToolSpec

_PAGE = rendering.MAX_OUTPUT * 2 // 3

EXPAND = ToolSpec(
    rendering.EXPAND,
    "Read text that was hidden or left out above, a page at a time.",
    {
        "type": "object",
        "properties": {"ref": {"type": "string"}, "offset": {"type": "integer", "default": 0}},
        "required": ["ref"],
    },
)


class Expander(Responder):
    def sketch(self, use: ToolUse) -> Sketch:
        return FIXED

    async def respond(self, scope: Scope, session: Session, use: ToolUse) -> Session:
        args = json.loads(rendering.valid_arguments(use.arguments))
        ref = args.get("ref")
        start = args.get("offset") or 0
        chunks = (entry.chunk for entry in graph.conversation(node_of(session)))
        chunk = next((one for one in chunks if rendering.reference(one) == ref), None)
        if chunk is None or not isinstance(start, int) or not 0 <= start < len(chunk.text):
            problem = "Give a ref exactly as it stands above, and an offset within its text."
            return apply(session, use.result(problem, failed=True))
        end = start + _PAGE
        text = chunk.text[start:end]
        if (left := len(chunk.text) - end) > 0:
            text += f'\n[{left:,} more characters: {EXPAND.name}(ref="{ref}", offset={end})]'
        return apply(session, use.result(text))


class NoSuchTool(Responder):
    """The model made the name up, or an upgrade has removed a tool that older code called."""

    def __init__(self, known: Iterable[str]) -> None:
        self._known = ", ".join(known) or "none"

    def sketch(self, use: ToolUse) -> Sketch:
        return FIXED

    async def respond(self, scope: Scope, session: Session, use: ToolUse) -> Session:
        if (earlier := _as_it_happened(scope, session, use)) is not None:
            return earlier
        problem = f"There is no tool {use.tool!r}. The tools are: {self._known}."
        return apply(session, use.result(problem, failed=True))


def _as_it_happened(scope: Scope, session: Session, use: ToolUse) -> Session | None:
    if scope.place is None:
        return None
    arguments = normal_arguments(use.arguments)
    effect = Effect(
        scope,
        Kind.TOOL,
        fingerprint(use.tool, arguments),
        session=session,
        adapt=lambda step, _: for_caller(use, step),
        name=use.tool,
        info={"args": use.arguments[:300]},
        label=label_of(arguments),
    )
    outcome = effect.recall() or _from_the_conversation(effect, session, use)
    if outcome is not None and outcome.session is not None:
        return outcome.session
    if effect.trail is not None and effect.trail.once:
        raise scope.context.refuse(
            Diverged(
                f"Run {scope.context.id} began a call of {use.tool} whose outcome is unknown, and "
                "this code no longer has that tool. Settle it and resume under the old code first."
            )
        )
    return None


def _from_the_conversation(effect: Effect, session: Session, use: ToolUse) -> Outcome | None:
    """A workflow that was a tool has no result on record, but the model was shown one."""
    translation = effect.scope.context.translation
    agent = next(scope for scope in effect.scope.upwards() if scope.unfolded)
    node = translation.next_input(agent.path) if translation else None
    while node is not None and node.step.op == "tool":
        if node.step.chunks[0].detail.index == use.index:
            step = rebased(for_caller(use, node.step), node.parents[0], node_of(session))
            return effect.keep_as_carried(Outcome(step, session=apply(session, step)))
        node = node.parents[0]
    return None
