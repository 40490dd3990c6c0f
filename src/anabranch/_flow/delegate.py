"""A workflow as an agent's tool."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from msgspec.structs import replace

from anabranch._flow.action import BEYOND_THE_MODEL
from anabranch._flow.toolset import Call, Responder, Toolset
from anabranch._flow.workflow import Workflow
from anabranch._run import faults
from anabranch._run.scope import Scope
from anabranch._session.chunk import turn
from anabranch._session.rendering import valid_arguments
from anabranch._session.session import Session, apply, node_of
from anabranch._session.step import Step
from anabranch.errors import ModelError
from anabranch.models._protocol import ToolSpec

_TASK = {"type": "string", "description": "The whole task: nothing else of this talk is passed on."}
_PARAMETERS = {"type": "object", "properties": {"task": _TASK}, "required": ["task"]}


def delegated(session: Session, task: str, branch: str | None = None) -> Session:
    """The same files and lineage, with a conversation of this task alone."""
    return apply(session, Step("delegate", (turn([task], "user"),), branch=branch))


class WorkflowTool(Toolset, Responder):
    """Not an effect itself: the effects inside it are journalled, so it can pause and resume."""

    def __init__(self, flow: Workflow, name: str | None, description: str | None) -> None:
        self.flow, self._name, self._description = flow, name, description

    async def _offer(self, scope: Scope) -> Sequence[tuple[ToolSpec, Responder]]:
        name = re.sub(r"[^A-Za-z0-9_-]|^(?=[\d-])", "_", self._name or self.flow._flow_label(scope))
        return [
            (ToolSpec(name[:64], self._description or self.flow.description, _PARAMETERS), self)
        ]

    async def _respond(self, scope: Scope, session: Session, call: Call) -> Session:
        task = json.loads(valid_arguments(call.arguments)).get("task")
        if not isinstance(task, str):
            return apply(session, call.result("Invalid arguments: task: give text.", failed=True))
        scope.emit("tool_call", name=call.tool, text=call.arguments)
        outer = "" if session.branch == "main" else f"{session.branch}/"
        given = delegated(session, task, f"{outer}{call.tool}[{call.index}]")
        try:
            done = await self.flow.acall(given)
        except (*BEYOND_THE_MODEL, ModelError):
            raise
        except Exception as error:
            scope.emit("tool_result", name=call.tool, error=(text := faults.describe(error)))
            so_far = getattr(error, "session", None)
            return apply(
                session,
                call.result(text, failed=True),
                so_far if isinstance(so_far, Session) else given,
            )
        scope.emit("tool_result", name=call.tool, text=done.text)
        tree = node_of(done).tree if node_of(done).tree.id != node_of(session).tree.id else None
        return apply(session, replace(call.result(done.text), tree=tree), done)
