"""What an agent needs of its tools, whatever they are made from."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Container, Sequence
from typing import NamedTuple

from anabranch._run.scope import Scope
from anabranch._run.upgrade.alignment import LAYER, Sketch
from anabranch._session.chunk import ChunkData, Detail
from anabranch._session.message import Citation
from anabranch._session.placement import Sandbox
from anabranch._session.session import Session
from anabranch._session.step import Step
from anabranch._session.values import Codec
from anabranch.models._protocol import ToolSpec

LEGAL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
"""What every provider takes."""


class ToolUse(NamedTuple):
    """One call of a tool, by an agent or as a step of a workflow."""

    tool: str
    arguments: str
    author: str
    index: int | None  # type: ignore[assignment]
    """Its place among the calls of the agent's turn. None for a step."""

    def result(
        self,
        text: str,
        *,
        failed: bool = False,
        handoff: bool = False,
        citations: tuple[Citation, ...] = (),
    ) -> Step:
        """A result that needs no record, since it follows from the Session alone."""
        detail = Detail(
            tool=self.tool, index=self.index, failed=failed, handoff=handoff, citations=citations
        )
        return Step("tool", (ChunkData("tool_result", self.author, text, detail),))


class Responder:
    """Answers a model's calls to one tool."""

    @property
    def spec(self) -> ToolSpec:
        raise NotImplementedError

    def about(self, sandbox: Sandbox) -> str:
        """What is added to its description for a Session with this placement."""
        return ""

    @property
    def guidance(self) -> str:
        """Text for the agent's instructions. What several tools share is given once."""
        return ""

    @property
    def may_use_files(self) -> bool:
        """Calls that may are made one after another, each on the files that the one before left."""
        return False

    @property
    def may_use_state(self) -> bool:
        """Calls that may are made one after another too."""
        return False

    @property
    def final(self) -> Codec | None:
        """The type of its result, if that ends the agent's turn."""
        return None

    def sketch(self, use: ToolUse) -> Sketch:
        """Describes a call, should an upgrade have to recognise it."""
        return LAYER

    async def respond(self, scope: Scope, session: Session, use: ToolUse) -> Session:
        """The Session with the call's result added. A failure of the tool is a result too."""
        raise NotImplementedError

    def renamed(self, taken: Container[str]) -> Responder | None:
        """This tool under a free name, if its own was not the user's choice."""
        return None


class Toolset:
    """Anything that goes in an agent's `tools`: one tool, or a source of several."""

    async def _offer(self, scope: Scope) -> Sequence[Responder]:
        raise NotImplementedError


def offer_of(toolset: Toolset, scope: Scope) -> Awaitable[Sequence[Responder]]:
    """Its tools, each time an agent starts. `scope` is the agent's."""
    return toolset._offer(scope)  # noqa: SLF001 - toolsets are public, and this is no promise
