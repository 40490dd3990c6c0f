"""Questions from a server that is older than protocol 2026-07-28.

Such a server asks in the middle of a call, and waits. A run that pauses cannot wait with it, so
each call has a task of its own, which the connection holds until the run comes back with the
answer. If the connection ends first, the call is lost.

The question does not say which call it belongs to. Given to the wrong one, it could be put to
another user. So it waits until only one of the calls that may have asked is left.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Coroutine
from typing import Any

import mcp_types as types

from anabranch.tools._mcp_replies import (
    Bookmark,
    CallResult,
    Forgotten,
    Form,
    InputNeeded,
    Reply,
    Response,
)
from anabranch.tools._mcp_requests import form_of

HOLD_SECONDS = 3600
_ONLY = "form"


class _Call:
    def __init__(self, work: Coroutine[Any, Any, Reply]) -> None:
        self.task = asyncio.create_task(work)
        # Its failure is of no interest if nobody comes back for it.
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())
        self.asked: asyncio.Future[Form] = asyncio.Future()
        self.response: asyncio.Future[Response] = asyncio.Future()
        self.expiry: asyncio.TimerHandle | None = None


class HeldCalls:
    def __init__(self) -> None:
        self._running: set[_Call] = set()
        self._held: dict[str, _Call] = {}
        self._is_unclear_who_asked = False

    async def start(self, work: Coroutine[Any, Any, Reply]) -> Reply:
        return await self._follow(_Call(work))

    async def go_on(self, name: str, responses: dict[str, Response]) -> Reply:
        call = self._held.pop(name, None)
        if call is None or (call.task.done() and not _succeeded(call.task)):
            raise Forgotten("it had stopped waiting")
        assert call.expiry is not None
        call.expiry.cancel()
        if not call.response.done():
            call.response.set_result(responses[_ONLY])
        call.asked = asyncio.Future()
        call.response = asyncio.Future()
        return await self._follow(call)

    async def _follow(self, call: _Call) -> Reply:
        """Until the call ends or asks."""
        self._running.add(call)
        either: list[asyncio.Future[Any]] = [call.task, call.asked]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            _give_up(call)
            raise
        finally:
            self._running.discard(call)
        if call.task.done():
            return call.task.result()
        name = os.urandom(8).hex()
        self._held[name] = call
        loop = asyncio.get_running_loop()
        call.expiry = loop.call_later(HOLD_SECONDS, lambda: _give_up(self._held.pop(name)))
        return InputNeeded({_ONLY: call.asked.result()}, Bookmark(held=name))

    async def elicit(
        self, context: object, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        """The SDK's callback."""
        call = None if self._is_unclear_who_asked else await self._asker()
        if call is None:
            problem = "It is not clear which call this question is for. Make the call again, alone."
            return types.ErrorData(code=types.INVALID_REQUEST, message=problem)
        call.asked.set_result(form_of(params))
        return types.ElicitResult(**await call.response)

    async def _asker(self) -> _Call | None:
        candidates = list(self._running)
        self._is_unclear_who_asked = True
        try:
            while True:
                left = [one for one in candidates if not (one.task.done() or one.asked.done())]
                if len(left) <= 1:
                    return next(iter(left), None)
                await asyncio.wait([one.task for one in left], return_when=asyncio.FIRST_COMPLETED)
                if any(one.task.cancelled() for one in left):  # which may have been the one
                    return None
        finally:
            self._is_unclear_who_asked = False


def _give_up(call: _Call) -> None:
    call.task.cancel()
    if not call.response.done():
        call.response.set_result({"action": "cancel"})


def _succeeded(task: asyncio.Task[Reply]) -> bool:
    if task.cancelled() or task.exception() is not None:
        return False
    reply = task.result()
    return isinstance(reply, CallResult) and not reply.failed
