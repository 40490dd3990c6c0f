"""The conformance suite for model back ends."""

from __future__ import annotations

import asyncio
from typing import Literal

import pytest

import anabranch as ab
from anabranch.models import Message, Request, ToolCall, ToolSpec

__all__ = ["ModelSuite"]

_HELLO = Message("user", "Say hello.")


class ModelSuite:
    """Subclass it in a pytest module, and override the `model` fixture.

    It checks shapes, never wording, so a small real model can pass it.
    """

    @pytest.fixture
    def model(self) -> ab.Model:
        """The model under test."""
        raise NotImplementedError("Override the `model` fixture to return an ab.Model.")

    def test_a_reply_has_text_and_usage(self, model: ab.Model) -> None:
        done = ab.Agent("Be brief.", model)(ab.Session("Say hello."))
        assert done.text and done.usage.requests == 1
        assert done.usage.input_tokens > 0 and done.usage.output_tokens > 0

    def test_streamed_pieces_add_up_to_the_reply(self, model: ab.Model) -> None:
        pieces: list[str] = []

        def emit(kind: Literal["text", "reasoning", "retry"], text: str) -> None:
            if kind == "retry":
                pieces.clear()
            elif kind == "text":
                pieces.append(text)

        reply = asyncio.run(model.complete(Request("Be brief.", [_HELLO]), emit))
        assert "".join(pieces).strip() in ("", reply.text.strip())

    def test_it_takes_a_tool_round_and_leaves_the_request_alone(self, model: ab.Model) -> None:
        made = ToolCall("greeting", "{}", "c00000000")
        turns = [_HELLO, Message("assistant", "", calls=(made,)), Message("tool", "Hi", call=made)]
        tool = ToolSpec("greeting", "Gives a greeting.", {"type": "object", "properties": {}})
        before = [(turn.role, turn.text, turn.calls) for turn in turns]
        reply = asyncio.run(model.complete(Request("Be brief.", turns, (tool,))))
        assert reply.text or reply.calls
        assert [(turn.role, turn.text, turn.calls) for turn in turns] == before

    def test_calls_at_once_each_get_a_reply(self, model: ab.Model) -> None:
        done = ab.parallel(ab.Session("Say hello."), [ab.Agent("Be brief.", model)] * 4)
        assert [session.usage.requests for session in done] == [1] * 4

    def test_a_run_replays(self, model: ab.Model, tmp_path: str) -> None:
        agent = ab.Agent("Be brief.")
        run = ab.run(agent, ab.Session("Say hello."), model=model, store=tmp_path)
        assert ab.replay(agent, run.id, store=tmp_path).result == run.result
