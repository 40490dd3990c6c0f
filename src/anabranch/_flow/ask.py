"""A question to a person."""

from __future__ import annotations

import json
from collections.abc import Coroutine
from typing import Any, TypeVar, overload

from anabranch._bridge import check_may_block, wait
from anabranch._flow.output import schema_of
from anabranch._run.effect import Effect, Outcome, receipt
from anabranch._run.pending import verdict
from anabranch._run.record import fingerprint
from anabranch._run.scope import Scope, operation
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
    codec, asked = Codec.of(output), turn([question], "question")
    schema = json.dumps({"type": "string"} if output is str else schema_of(codec))

    async def live(effect: Effect) -> Outcome:
        details = {"question": asked.text, "schema": schema}
        given = await verdict(effect, "question", details, codec.load)
        value = json.loads(given["value"])
        text, detail = (
            (value, Detail()) if isinstance(value, str) else (given["value"], Detail(value=""))
        )
        chunks = asked, ChunkData("message", "user", text, detail)
        return Outcome(Step("ask", chunks, receipt=receipt(), meta={"by": given["by"]}))

    async def body(scope: Scope) -> Session[Any]:
        digest = fingerprint(session.id, asked.id, schema)
        info = {"question": asked.text[:300]}
        effect = Effect(scope, "ask", digest, session=session, info=info)
        answered = (await effect.perform(live)).session
        assert answered is not None
        return with_decoder(answered, codec.load)

    return operation("ask", body, require_session(session))


@overload
def ask(session: Session, question: str) -> Session[str]: ...
@overload
def ask(session: Session, question: str, *, output: type[T]) -> Session[T]: ...
def ask(session: Session, question: str, *, output: Any = str) -> Session[Any]:
    """Pauses the run until a person answers. The answer is the returned Session's `output`."""
    check_may_block("ab.aask")
    return wait(aask(session, question, output=output))
