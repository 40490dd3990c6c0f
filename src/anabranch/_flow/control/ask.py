"""A question to a person."""

from __future__ import annotations

import json
from collections.abc import Coroutine
from functools import partial
from typing import Any, TypeVar, overload

from anabranch._bridge import check_may_block, wait
from anabranch._flow.schema import schema_of
from anabranch._run.calls import operation
from anabranch._run.effect import Effect, Outcome, receipt
from anabranch._run.pending import verdict
from anabranch._run.record import Record, fingerprint, label_of
from anabranch._run.scope import Scope
from anabranch._run.states import Kind
from anabranch._run.upgrade.alignment import question_sketch
from anabranch._session.chunk import ChunkData, Detail, turn
from anabranch._session.session import Session, node_of, require_session, with_decoder
from anabranch._session.step import Step
from anabranch._session.values import Codec, Invalid

T = TypeVar("T")


@overload
def aask(session: Session, question: str) -> Coroutine[object, None, Session[str]]: ...
@overload
def aask(
    session: Session, question: str, *, output: type[T]
) -> Coroutine[object, None, Session[T]]: ...
def aask(
    session: Session, question: str, *, output: Any = str
) -> Coroutine[object, None, Session[Any]]:
    """The async form of `ask`."""
    codec = Codec.of(output)
    asked = turn([question], "question")
    schema = json.dumps({"type": "string"} if output is str else schema_of(codec))
    label = label_of(asked.text)

    async def live(effect: Effect) -> Outcome:
        details = {"question": asked.text, "schema": schema}
        given = await verdict(effect, "question", details, codec.load)
        chunks = asked, _answer(given["value"])
        return Outcome(Step("ask", chunks, receipt=receipt(), meta={"by": given["by"]}))

    async def body(scope: Scope) -> Session[Any]:
        digest = fingerprint(session.id, asked.id, schema)
        info = {"question": asked.text[:300]}
        fits = partial(_is_of_type, scope, codec)
        effect = Effect(scope, Kind.ASK, digest, session=session, fits=fits, info=info, label=label)
        answered = (await effect.perform(live)).session
        assert answered is not None
        return with_decoder(answered, codec.load)

    sketch = partial(question_sketch, node_of(require_session(session)), label)
    return operation("ask", body, session, sketch)


def _is_of_type(scope: Scope, codec: Codec, old: Record) -> bool:
    """Whether an answer that older code was given is what this code asks for."""
    journal = scope.context.journal
    assert journal is not None and old.node is not None
    answer = journal.load([old.node])[old.node].step.chunks[-1]
    is_text = answer.detail.value is None
    try:
        codec.load(json.dumps(answer.text) if is_text else answer.text)
    except Invalid:
        return False
    return True


def _answer(given: str) -> ChunkData:
    value = json.loads(given)
    if isinstance(value, str):
        return ChunkData("message", "user", value)
    return ChunkData("message", "user", given, Detail(value=""))


@overload
def ask(session: Session, question: str) -> Session[str]: ...
@overload
def ask(session: Session, question: str, *, output: type[T]) -> Session[T]: ...
def ask(session: Session, question: str, *, output: Any = str) -> Session[Any]:
    """Pauses the run until a person answers. The answer is the returned Session's `output`."""
    check_may_block("ab.aask")
    return wait(aask(session, question, output=output))
