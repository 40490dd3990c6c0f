"""What an agent needs of its tools, whatever they are made from."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence

from anabranch._run.scope import Scope
from anabranch._session.chunk import ChunkData, Detail
from anabranch._session.session import Session
from anabranch._session.step import Step
from anabranch.models._protocol import ToolSpec

LEGAL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
"""What every provider takes."""


class Toolset:
    """Anything that goes in an agent's `tools`: one tool, or a source of several."""

    async def _offer(self, scope: Scope) -> Sequence[tuple[ToolSpec, Responder]]:
        """The tools, each time an agent starts. `scope` is the agent's."""
        raise NotImplementedError


class Responder:
    """Answers a model's calls to one tool."""

    _uses_files = False
    """Calls that do are made one after another, each on the files that the one before left."""

    async def _respond(self, scope: Scope, session: Session, call: Call) -> Session:
        """The Session with the call's result added. A failure of the tool is a result too."""
        raise NotImplementedError

    def _renamed(self, taken: Container[str]) -> tuple[ToolSpec, Responder] | None:
        """This tool under a free name, if its own was not the user's choice."""
        return None


class Call:
    """One call of a tool: by an agent, with its `index` in the turn, or as a step of a workflow."""

    __slots__ = ("arguments", "author", "index", "tool")

    def __init__(self, tool: str, arguments: str, author: str, index: int | None) -> None:
        self.tool, self.arguments, self.author, self.index = tool, arguments, author, index

    def result(self, text: str, *, failed: bool = False) -> Step:
        """A result that needs no record, since it follows from the Session alone."""
        detail = Detail(tool=self.tool, index=self.index, failed=failed)
        return Step("tool", (ChunkData("tool_result", self.author, text, detail),))
