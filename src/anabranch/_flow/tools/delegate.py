"""A workflow as an agent's tool.

It is not an effect itself: the effects inside it are journalled, so it can pause and resume.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from msgspec.structs import replace

from anabranch._flow.naming import Flow, name_of
from anabranch._flow.tools.result import BEYOND_THE_MODEL
from anabranch._flow.tools.toolset import Responder, Toolset, ToolUse
from anabranch._run import faults
from anabranch._run.record import fingerprint
from anabranch._run.scope import Scope
from anabranch._session.chunk import turn
from anabranch._session.graph import MAIN
from anabranch._session.rendering import valid_arguments
from anabranch._session.session import Session, apply, node_of
from anabranch._session.state import noted
from anabranch._session.step import Step
from anabranch.errors import ModelError
from anabranch.models._protocol import ToolSpec

_TASK = {"type": "string", "description": "The whole task: nothing else of this talk is passed on."}
PARAMETERS = {"type": "object", "properties": {"task": _TASK}, "required": ["task"]}


def delegated(session: Session, task: str, branch: str | None = None) -> Session:
    """The same files and lineage, with a conversation of this task alone."""
    return apply(session, Step("delegate", (turn([task], "user"),), branch=branch))


class WorkflowTool(Toolset):
    def __init__(self, flow: Flow, name: str | None, description: str | None) -> None:
        self.flow = flow
        self.name = name
        self._description = description

    @property
    def description(self) -> str:
        return self._description or self.flow.description

    async def _offer(self, scope: Scope) -> Sequence[Responder]:
        name = re.sub(r"[^A-Za-z0-9_-]|^(?=[\d-])", "_", self.name or name_of(self.flow, scope))
        spec = ToolSpec(name[:64], self.description, PARAMETERS)
        return [_Delegate(self.flow, spec)]


class _Delegate(Responder):
    def __init__(self, flow: Flow, spec: ToolSpec) -> None:
        self._flow = flow
        self._spec = spec

    @property
    def spec(self) -> ToolSpec:
        return self._spec

    async def respond(self, scope: Scope, session: Session, use: ToolUse) -> Session:
        task = json.loads(valid_arguments(use.arguments)).get("task")
        if not isinstance(task, str):
            return apply(session, use.result("Invalid arguments: task: give text.", failed=True))
        scope.call = fingerprint(scope.path).hex()  # it has no record, and so no key
        scope.emit("tool_call", name=use.tool, text=use.arguments)
        outer = "" if session.branch == MAIN else f"{session.branch}/"
        given = delegated(session, task, f"{outer}{use.tool}[{use.index}]")
        try:
            with scope.backstage():
                done = await self._flow.acall(given)
        except (*BEYOND_THE_MODEL, ModelError):
            raise
        except Exception as error:
            text = faults.describe(error)
            scope.emit("tool_result", name=use.tool, error=text)
            so_far = getattr(error, "session", None)
            work = so_far if isinstance(so_far, Session) else given
            return apply(session, use.result(text, failed=True), work)
        scope.emit("tool_result", name=use.tool, text=done.text)
        tree = node_of(done).tree
        changed = tree if tree.id != node_of(session).tree.id else None
        meta = noted(node_of(session).state, node_of(done).state) or None
        cited = done.chunks[-1].citations if done.chunks else ()
        result = use.result(done.text, citations=cited)
        return apply(session, replace(result, tree=changed, meta=meta), done)
