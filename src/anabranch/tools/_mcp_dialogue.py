"""One call of a server's tool, with the questions that the server asks on the way.

The run pauses at each question, and may go on in another process. So all that is needed to go on
is journalled with the question, as its memo. A person may take longer than the server remembers:
the SDK's servers forget after ten minutes, or when they restart. Then the call has to begin again,
and a form that was answered before is not put to the person a second time.
"""

from __future__ import annotations

import asyncio
import json
import logging

import msgspec

from anabranch._flow.tools.action import Attempt
from anabranch._flow.tools.questions import Answer, CannotGoOn, Question
from anabranch._text import printable
from anabranch.errors import ToolError
from anabranch.tools._mcp_link import Link
from anabranch.tools._mcp_replies import (
    Bookmark,
    CallResult,
    Forgotten,
    Form,
    Reply,
    Request,
    Response,
)

MAX_ROUNDS = 10
"""Of one call, with no person's answer between them."""
_POLL_SECONDS = 0.25
_YES_OR_NO: dict[str, object] = {"type": "boolean"}


class _Round(msgspec.Struct):
    """The forms of one reply, and the responses to them so far."""

    forms: dict[str, Form]
    bookmark: Bookmark
    responses: dict[str, Response] = {}

    @property
    def unanswered(self) -> list[str]:
        return [key for key in self.forms if key not in self.responses]


class Dialogue:
    def __init__(self, link: Link, request: Request, attempt: Attempt) -> None:
        self._link = link
        self._request = request
        self._attempt = attempt
        self._answered = [_answered(answer) for answer in attempt.answers]
        self._to_give_again: list[tuple[Form, Response]] = []

    async def result(self) -> CallResult:
        """Raises `Question` or `CannotGoOn` where it needs a person."""
        if self._attempt.goes_on:
            round, _, _ = self._answered[-1]
            self._fill_in(round)
            try:
                reply = await self._send(round)
            except Forgotten:
                if not self._attempt.is_repeatable:
                    raise CannotGoOn(
                        f"The MCP server {self._link.server.label} has forgotten the call, which "
                        "was waiting for an answer. If it is run again, it gets the same answers."
                    ) from None
            else:
                return await self._finish(reply)
        self._to_give_again = [(form, response) for _, form, response in self._answered]
        return await self._finish(await self._link.call(self._request))

    async def _finish(self, reply: Reply) -> CallResult:
        for _ in range(MAX_ROUNDS + len(self._to_give_again)):
            if isinstance(reply, CallResult):
                return reply
            round = _Round(reply.forms, reply.bookmark)
            if not round.forms:  # it only wants to be asked again
                await asyncio.sleep(_POLL_SECONDS)
            self._fill_in(round)
            reply = await self._send(round)
        raise ToolError(f"{self._request.name} had no result after {MAX_ROUNDS} rounds.")

    async def _send(self, round: _Round) -> Reply:
        request = self._request._replace(bookmark=round.bookmark, responses=round.responses)
        return await self._link.call(request)

    def _fill_in(self, round: _Round) -> None:
        for key in round.unanswered:
            form = round.forms[key]
            earlier = next((one for one in self._to_give_again if one[0] == form), None)
            if earlier is not None:
                self._to_give_again.remove(earlier)
                round.responses[key] = earlier[1]
            elif self._attempt.can_ask:
                raise self._question(form, round)
            else:
                logging.getLogger("anabranch.tools").warning(
                    "%s has a question for a person, which was dismissed. Only a recorded run "
                    "can pause for it: use ab.run(flow, session).",
                    printable(self._request.name),
                )
                round.responses[key] = {"action": "cancel"}

    def _question(self, form: Form, round: _Round) -> Question:
        text = f"The MCP server {self._link.server.label} asks: {form.message}"
        if form.url:
            text += f"\nIf you trust this address, open it, and say yes when done: {form.url}"
        schema = _YES_OR_NO
        if form.schema.get("properties"):
            schema = {**form.schema, "additionalProperties": False}
        return Question(text, schema, msgspec.json.encode(round).decode())


def _answered(answer: Answer) -> tuple[_Round, Form, Response]:
    """The round with this answer in it, the form that was shown, and the response to that."""
    round = msgspec.json.decode(answer.memo, type=_Round)
    key = round.unanswered[0]
    form = round.forms[key]
    value = False if answer.value is None else json.loads(answer.value)
    response: Response = {"action": "decline" if value is False else "accept"}
    if value is not False and not form.url:
        response["content"] = {} if value is True else value
    round.responses[key] = response
    return round, form, response
