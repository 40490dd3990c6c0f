"""An agent's tools during one call, and a round of calls to them."""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from anabranch._flow.together import Job, is_failure, together
from anabranch._flow.toolset import Call, Responder, Toolset
from anabranch._run.scope import Paused, Scope
from anabranch._session import graph, rendering
from anabranch._session.session import Session, apply, local_of, node_of, with_scratch
from anabranch.errors import UsageError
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


class _Expand(Responder):
    async def _respond(self, scope: Scope, session: Session, call: Call) -> Session:
        args = json.loads(rendering.valid_arguments(call.arguments))
        ref, start = args.get("ref"), args.get("offset") or 0
        chunks = (entry.chunk for entry in graph.conversation(node_of(session)))
        chunk = next((c for c in chunks if rendering.reference(c) == ref), None)
        if chunk is None or not isinstance(start, int) or not 0 <= start < len(chunk.text):
            problem = "Give a ref exactly as it stands above, and an offset within its text."
            return apply(session, call.result(problem, failed=True))
        text, end = chunk.text[start : start + _PAGE], start + _PAGE
        if (left := len(chunk.text) - end) > 0:
            text += f'\n[{left:,} more characters: {EXPAND.name}(ref="{ref}", offset={end})]'
        return apply(session, call.result(text))


class _Unknown(Responder):
    def __init__(self, known: Iterable[str]) -> None:
        self._known = ", ".join(known) or "none"

    async def _respond(self, scope: Scope, session: Session, call: Call) -> Session:
        problem = f"There is no tool {call.tool!r}. The tools are: {self._known}."
        return apply(session, call.result(problem, failed=True))


class Toolbox:
    def __init__(self) -> None:
        self.specs: tuple[ToolSpec, ...] = ()
        self._tools: dict[str, Responder] = {}

    @classmethod
    async def of(cls, scope: Scope, toolsets: Iterable[Toolset]) -> Toolbox:
        box = cls()
        offers = [offer for toolset in toolsets for offer in await toolset._offer(scope)]
        if not offers:
            return box
        taken = Counter([EXPAND.name, *[spec.name for spec, _ in offers]])
        for spec, tool in offers:
            if taken[spec.name] > 1 and (other := tool._renamed(taken)):
                spec, tool = other
                taken[spec.name] += 1
            if spec.name in box._tools or spec.name == EXPAND.name:
                raise UsageError(
                    f"{scope.agent} has two tools named {spec.name!r}. "
                    "Rename one with ab.tool(f, name=...) or flow.as_tool(name=...)."
                )
            box.specs += (spec,)
            box._tools[spec.name] = tool
        return box

    def _find(self, name: str) -> Responder:
        return self._tools.get(name) or (
            _Expand() if name == EXPAND.name else _Unknown(self._tools)
        )

    async def run(self, scope: Scope, session: Session, author: str) -> Session:
        """Answers the calls of the Session's last turn, at once where that is safe."""
        made = node_of(session).step.chunks[0].detail.calls
        calls = [Call(call.name, call.arguments, author, index) for index, call in enumerate(made)]
        if len(calls) > 1:
            return await scope.child("tools").enter(partial(self._run_many, session, calls))
        tool = self._find(calls[0].tool)
        return await scope.child(calls[0].tool).enter(lambda s: tool._respond(s, session, calls[0]))

    async def _run_many(self, session: Session, calls: list[Call], scope: Scope) -> Session:
        jobs: list[Job] = []
        chain: list[int] = []
        before: asyncio.Future[Session | None] | None = None
        for call in calls:
            tool = self._find(call.tool)
            after = asyncio.get_running_loop().create_future() if tool._uses_files else None
            job = partial(_in_turn, tool, session, call, before if after else None, after)
            chain += [len(jobs)] * tool._uses_files
            jobs.append((scope.child(call.tool), job))
            before = after or before
        results, first = await together(scope, jobs, is_failure, chain=chain)
        if first is not None:
            raise results[first]
        for result in results:
            session = _follow(session, result)
        return session


async def _in_turn(
    tool: Responder,
    session: Session,
    call: Call,
    before: asyncio.Future[Session | None] | None,
    after: asyncio.Future[Session | None] | None,
    scope: Scope,
) -> Session:
    result = None
    try:
        start = session if before is None else await before
        if start is None:  # the call before it has paused
            raise Paused
        result = await tool._respond(scope, start, call)
        return result
    finally:
        if after is not None and not after.done():
            after.set_result(result)


def _follow(session: Session, result: Session) -> Session:
    """Puts a result after the Session. It was recorded before its siblings were known."""
    base, *others = result.parents
    if base is session:
        return result
    step = node_of(result).step
    if step.tree is not None and node_of(base).tree.id != node_of(session).tree.id:
        from anabranch._files.merge import merge_trees

        labels = session.branch, (others[0] if others else result).branch
        step = replace(
            step, tree=merge_trees(node_of(base).tree, node_of(session).tree, step.tree, labels)
        )
    followed: Session = apply(session, step, *others)
    scratch = local_of(result).scratch
    return followed if scratch is local_of(base).scratch else with_scratch(followed, scratch)
