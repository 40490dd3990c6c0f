"""A final tool's result as the agent's answer. It follows from the Session, so needs no record."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from anabranch._flow.tools.result import ToolResult
from anabranch._flow.tools.toolbox import Toolbox
from anabranch._run.scope import Scope
from anabranch._session.chunk import ChunkData, Detail
from anabranch._session.session import Session, apply, node_of, with_decoder
from anabranch._session.step import Step
from anabranch._session.values import Codec, Invalid, dump


class FinalResult(NamedTuple):
    chunk: ChunkData
    codec: Codec

    async def answer(self, scope: Scope, session: Session) -> Session[Any]:
        """The Session with the result as an answer by the agent that called the tool."""
        chunk = self.chunk
        as_json = ToolResult(chunk.text, chunk.detail.value).json
        value = json.loads(as_json)
        if isinstance(value, str):  # without any note that the model was given
            said = ChunkData("answer", chunk.author, value)
        else:
            text = self._as_it_writes_itself(as_json) if chunk.detail.value else as_json
            detail = Detail(value="" if text == as_json else as_json)
            said = ChunkData("answer", chunk.author, text, detail)
        scope.emit("text", text=said.text, replayed=scope.context.is_retracing)
        decode = (lambda _: chunk.files[0]) if chunk.files else self.codec.restore
        return with_decoder(apply(session, Step("answer", (said,))), decode)

    def _as_it_writes_itself(self, recorded: str) -> str:
        """What is recorded for a Pydantic model may have other keys, and excluded fields."""
        try:
            return dump(self.codec.restore(recorded))
        except Invalid:
            return recorded


def final_result(tools: Toolbox, turn: Session, answered: Session) -> FinalResult | None:
    """Of the first call of the turn that was to a final tool, and did not fail."""
    first = None
    node = node_of(answered)
    while tools.final and node.id != turn.id:
        for chunk in node.step.chunks:
            if chunk.detail.tool in tools.final and not chunk.detail.failed:
                first = FinalResult(chunk, tools.final[chunk.detail.tool])
        node = node.parents[0]
    return first
