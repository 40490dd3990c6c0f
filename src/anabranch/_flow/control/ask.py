"""A question to a person."""

from __future__ import annotations

import json
from collections.abc import Coroutine
from typing import Any, TypeVar, overload

from anabranch._bridge import check_may_block, wait
from anabranch._flow.schema import schema_of
from anabranch._run.calls import operation
from anabranch._run.effect import Effect, Outcome, receipt
from anabranch._run.pending import verdict
from anabranch._run.record import fingerprint, label_of
from anabranch._run.scope import Scope
from anabranch._run.states import Kind
from anabranch._run.upgrade.alignment import Sketch, Sort
from anabranch._session.chunk import ChunkData, Detail, turn
from anabranch._session.session import Session, require_session, with_decoder
from anabranch._session.step import Step
from anabranch._session.values import Codec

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
        effect = Effect(scope, Kind.ASK, digest, session=session, info=info, label=label)
        answered = (await effect.perform(live)).session
        assert answered is not None
        return with_decoder(answered, codec.load)

    return operation("ask", body, require_session(session), lambda: Sketch(Sort.QUESTION, label))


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
