"""One model call through the journal: project the Session, ask, and add the reply."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import msgspec

from anabranch._flow.output import Output
from anabranch._flow.toolbox import EXPAND
from anabranch._flow.view import View, choose_cut
from anabranch._objects import Blob, canonical
from anabranch._run import budget, faults
from anabranch._run.effect import Effect, Outcome, receipt
from anabranch._run.record import fingerprint
from anabranch._run.scope import Scope
from anabranch._secrets import scrub
from anabranch._session.chunk import ChunkData, Detail
from anabranch._session.message import Reasoning, ToolCall
from anabranch._session.projection import Audience, Cut, Prompt, project
from anabranch._session.session import Session, node_of
from anabranch._session.step import Step
from anabranch.errors import ContextOverflow, Error
from anabranch.models._model import Model, as_model, model_identity
from anabranch.models._protocol import Reply, Request, ToolSpec

_SMALLEST_VIEW = 64


@lru_cache(maxsize=256)
def _spec_blob(data: bytes) -> Blob:
    # One object for each, so that a store is sent it once.
    return Blob(data)


def head_of(spec: dict[str, Any]) -> bytes:
    """The digest of all that comes before the messages."""
    return fingerprint(msgspec.json.encode([spec["instructions"], spec["tools"], spec["output"]]))


class Speaker:
    """An agent's voice for the length of one call of that agent."""

    def __init__(
        self,
        scope: Scope,
        name: str,
        instructions: str,
        model: Model | None,
        tools: tuple[ToolSpec, ...],
        output: Output | None,
        view: View | None,
    ) -> None:
        self._scope, self._name, self._output, self._view = scope, name, output, view
        self._own_model = model
        self._model = model or scope.context.model or as_model(None)
        self._budget, self._tight = view.max_tokens if view else None, False
        if output is not None:
            schema = msgspec.json.encode(output.schema).decode()
            instructions += (
                f"\n\nGive your final answer as only a JSON object of this schema: {schema}"
            )
        self._instructions = scrub(canonical(instructions)).strip()
        # A view with a budget will need the tool, and adding it later would empty the cache.
        self._offer((*tools, EXPAND) if tools and self._budget else tools)

    def _offer(self, tools: tuple[ToolSpec, ...]) -> None:
        self._tools = tools
        spec = {
            "agent": self._name,
            "instructions": self._instructions,
            "tools": tools,
            "output": self._output and self._output.schema,
            "model": self._own_model and model_identity(self._own_model),
        }
        self._head, self._spec = head_of(spec), _spec_blob(msgspec.json.encode(spec))

    def _cut(self, session: Session) -> tuple[Cut, int]:
        answers = self._view is not None and self._view.others == "answers"
        return choose_cut(session, self._name, answers, self._budget, tight=self._tight)

    async def answer(self, session: Session) -> Session[Any]:
        cut, size = (Cut(), 0) if self._view is None else self._cut(session)
        while True:
            try:
                return await self._call(session, cut)
            except ContextOverflow:
                refused = size
                while self._view and size >= refused and (self._budget or size) > _SMALLEST_VIEW:
                    self._budget = min(self._budget or size, size) // 2
                    cut, size = self._cut(session)
                    if size >= refused and not self._tight:
                        self._tight = True
                        cut, size = self._cut(session)
                if size >= refused:
                    raise

    async def _call(self, session: Session, cut: Cut) -> Session[Any]:
        scope, model = self._scope, self._model
        prompt = project(node_of(session), Audience(self._name, self._head, cut))
        if prompt.has_references and EXPAND not in self._tools:
            self._offer((*self._tools, EXPAND))
            prompt = project(node_of(session), Audience(self._name, self._head, cut))
        # The run's model is no part of the request, so that a resume can bring another.
        effect = Effect(
            scope,
            "model",
            fingerprint(prompt.digest, self._spec.id),
            name=model.spec,
            session=session,
            spec=self._spec,
            info={"cut": list(cut)} if any(cut) else None,
            variant=b"" if self._own_model else fingerprint(model_identity(model))[:6],
        )
        try:
            outcome = await effect.perform(partial(self._live, prompt))
        except Error as error:
            error.session = session
            raise
        assert outcome.session is not None
        if outcome.replayed and (text := node_of(outcome.session).step.chunks[0].text):
            scope.emit("text", text=text, replayed=True)
        scope.emit("usage", name=effect.record.name, usage=outcome.usage, replayed=outcome.replayed)
        return outcome.session

    async def _live(self, prompt: Prompt, effect: Effect) -> Outcome:
        scope, context = self._scope, self._scope.context
        if context.ready is not None:
            await context.ready()
        budget.admit(context.budget, context.spent, context.in_flight)
        request = Request(
            self._instructions,
            prompt.messages(),
            self._tools,
            self._output.schema if self._output else None,
            prompt.shared,
            prompt.shared_digest[:12].hex(),
            prompt.first_digest[:12].hex(),
        )
        streamed = False

        def emit(kind: Any, text: str) -> None:
            nonlocal streamed
            streamed = kind != "retry" and (streamed or kind == "text")
            scope.emit(kind, text=scrub(canonical(text)))

        scope.emit("request", name=self._model.spec)
        context.in_flight += 1
        try:
            reply = await self._model.complete(request, emit if context.listeners else None)
        except BaseException as error:
            usage = getattr(error, "usage", None) if isinstance(error, Error) else None
            scope.emit("usage", name=self._model.spec, usage=usage, error=faults.describe(error))
            raise
        finally:
            context.in_flight -= 1
        if reply.text and not streamed:
            emit("text", reply.text)
        effect.record.name = reply.model or effect.record.name
        chunk = self._chunk(reply, prompt)
        op = "call" if reply.calls else "answer"
        return Outcome(Step(op, (chunk,), None, receipt(), reply.usage), usage=reply.usage)

    def _chunk(self, reply: Reply, prompt: Prompt) -> ChunkData:
        text, value, reasoning = _clean(reply.text), None, reply.reasoning
        calls = tuple(ToolCall(_clean(call.name), _clean(call.arguments)) for call in reply.calls)
        if self._output is not None and not calls:
            value = self._output.extract(text)
        if reasoning is not None:
            reasoning = Reasoning(_clean(reasoning.text), reasoning.origin, reasoning.data)
        detail = Detail(
            calls,
            value="" if value == text else value,
            reasoning=reasoning,
            prefix=prompt.prefix() if reasoning else "",
        )
        return ChunkData("tool_call" if calls else "answer", self._name, text, detail)


def _clean(text: str) -> str:
    return scrub(canonical(text))
