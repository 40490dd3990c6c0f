"""What every back end gets from above: retries, limits, cache warming, prices and fallbacks.

A back end makes one try and says what went wrong, so that a third party's needs no more than
that. Around it, from the outside in:

1. `Caller` applies the Model's own `limit`, and turns to its fallbacks.
2. `_answers.answer` parts reasoning from the answer, and asks again for an empty one.
3. `_Route.complete` lets one of several forks go ahead to warm the prompt cache.
4. `_Route._persist` makes the tries, each inside the endpoint's throttle, and adds up their cost.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal, Protocol

from msgspec.structs import replace

from anabranch import _plugins
from anabranch._net import backoff
from anabranch._net.gate import Gate
from anabranch._secrets import scrub
from anabranch._session.usage import NOTHING, Usage
from anabranch._text import count
from anabranch.errors import ModelError, Refused, Truncated, UsageError
from anabranch.models import _answers, _presets, _settings
from anabranch.models._credential import Credential
from anabranch.models._faults import Unreachable
from anabranch.models._prices import Price
from anabranch.models._protocol import Backend, Emit, Reply, Request, Transient
from anabranch.models._throttle import Throttle, throttle_of
from anabranch.models._warming import shares_at_least

_BUILTIN = dict.fromkeys(_presets.PRESETS, "anabranch.models._remote:RemoteBackend") | {
    "local": "anabranch.models._local:LocalBackend"
}
RETRIES = 5
SKIP_SECONDS = 30
_OUTAGE_TRIES = 3
_BUSY = (429, 529)

_log = logging.getLogger("anabranch.models")


class ModelLike(Protocol):
    """What a caller uses of a `Model`, which is built on this module."""

    spec: str
    base_url: str | None
    settings: Mapping[str, Any]

    @property
    def api_key(self) -> str | None: ...

    async def complete(self, request: Request, emit: Emit | None = None) -> Reply: ...


class Caller:
    """The live side of a Model."""

    def __init__(
        self, model: ModelLike, fallbacks: Sequence[ModelLike], credential: Credential | None
    ) -> None:
        self._credential = credential
        self._model = model
        self._fallbacks = fallbacks
        self._prefix = model.spec.partition(":")[0]
        try:
            self._factory = _plugins.find("models", self._prefix, _BUILTIN)
        except UsageError as error:
            raise UsageError(f'{error} A model is named as "provider:name".') from None
        self._cap = Gate(model.settings["limit"]) if "limit" in model.settings else nullcontext()
        self._built: _Route | None = None
        self._built_from: list[str | None] = []

    async def complete(self, request: Request, emit: Emit | None) -> Reply:
        if self._credential and self._credential.key is None:
            await self._credential.replace(None)
        if self._fallbacks and self._route_is_skipped():
            return await self._go_around(request, emit)
        try:
            return await self._ask(request, emit)
        except ModelError as error:
            # A cut or declined reply is an answer of sorts: the model was there to give it.
            if not self._fallbacks or isinstance(error, Truncated | Refused):
                raise
            failure = error
        return await self._fall_back(failure, request, emit)

    async def _ask(self, request: Request, emit: Emit | None) -> Reply:
        async with self._cap:
            heard = emit and _without_blanks(emit)
            return await _answers.answer(self._send, self._model.spec, request, heard)

    async def _send(self, request: Request, emit: Emit | None) -> Reply:
        """Asks, and once more with a new key if a function gave one that has expired."""
        if credential := self._credential:
            key = credential.key
            try:
                return await self._route().complete(request, emit)
            except ModelError as error:
                if error.status not in (401, 403):
                    raise
                if emit:
                    emit("retry", str(error))
            await credential.replace(key)
        return await self._route().complete(request, emit)

    def _route_is_skipped(self) -> bool:
        try:
            return self._route().is_skipped()
        except ModelError:
            return False  # the call itself will say what is wrong with the key or the address

    async def _go_around(self, request: Request, emit: Emit | None) -> Reply:
        """Begins with the fallbacks. If they fail too, the model that was down is the last hope."""
        skipped = ModelError(f"{self._model.spec} was down a moment ago.")
        return await self._fall_back(skipped, request, emit, then_own=True)

    def _route(self) -> _Route:
        # A Model outlives a change of key or address, as in a notebook.
        environment = [*_presets.environment(self._prefix), self._model.api_key]
        environment += _settings.headers_of(self._model.settings).values()
        if self._built is None or self._built_from != environment:
            self._built = _Route(self._model, self._factory(self._model), bool(self._fallbacks))
            self._built_from = environment
        return self._built

    async def _fall_back(
        self, failure: ModelError, request: Request, emit: Emit | None, *, then_own: bool = False
    ) -> Reply:
        spent = _usage_of(failure)
        causes = [str(failure)]
        others: list[tuple[str, _answers.Ask]] = [
            (model.spec, model.complete) for model in self._fallbacks
        ]
        if then_own:
            others.append((self._model.spec, self._ask))
        for spec, complete in others:
            _log.warning("Falling back to %s. %s", spec, causes[-1])
            if emit:
                emit("retry", causes[-1])
            try:
                reply = await complete(request, emit)
            except ModelError as error:
                if then_own:
                    failure = error
                spent += _usage_of(error)
                causes.append(str(error))
            else:
                usage = reply.usage + replace(spent, requests=0)
                return replace(reply, usage=usage, model=reply.model or spec)
        raise _finished(failure, "\nIts fallback failed too: ".join(causes), spent)


class _Route:
    """A back end, with the throttle and the price of its endpoint."""

    def __init__(self, model: ModelLike, backend: Backend, has_fallback: bool) -> None:
        self._has_fallback = has_fallback
        self._spec = model.spec
        self._backend = backend
        endpoint = getattr(backend, "_endpoint", None) if _is_preset(model) else None
        self._place = endpoint.origin if endpoint else f"{model.base_url} {model.spec}"
        throttle_of(self._place).allow(model.settings.get("limit", 0))
        self._price = Price(model.spec, endpoint)
        self._retries: int = model.settings.get("retries", RETRIES)
        self._warm_tokens: int = getattr(backend, "warm_tokens", 0)
        if not model.settings.get("cache", True):
            self._warm_tokens = 0

    def is_skipped(self) -> bool:
        """Whether the endpoint is down. Now and then, one call is let through to find out."""
        throttle = throttle_of(self._place)
        if not throttle.down_until:
            return False
        if monotonic() < throttle.down_until:
            return True
        throttle.down_until = monotonic() + SKIP_SECONDS
        return False

    async def complete(self, request: Request, emit: Emit | None) -> Reply:
        throttle = throttle_of(self._place)
        key = request.shared_key
        started = None
        if self._warm_tokens and shares_at_least(request, self._warm_tokens):
            started = await throttle.prefixes.lead_or_wait(key)
        if started is None:
            return await self._persist(throttle, request, emit)

        def watch(kind: Literal["text", "reasoning", "retry"], piece: str) -> None:
            if kind != "retry":
                throttle.prefixes.release(key, started, warm=True)
            if emit:
                emit(kind, piece)

        try:
            reply = await self._persist(throttle, request, watch)
            throttle.prefixes.release(key, started, warm=True)
            return reply
        finally:
            throttle.prefixes.release(key, started, warm=False)

    async def _persist(self, throttle: Throttle, request: Request, emit: Emit | None) -> Reply:
        tries = _Tries(throttle.answers)
        while True:
            async with throttle:
                try:
                    reply = await self._backend.complete(request, emit)
                except ModelError as error:
                    failure = error
                    delay = self._note_failure(error, tries, throttle)
                else:
                    throttle.answered()
                    break
            billed, served = vars(failure).get("_billed"), vars(failure).get("_served")
            tries.spent += await self._price.add(_usage_of(failure), billed, served)
            cause = self._cause(failure)
            if delay is None:
                raise _finished(failure, cause + _epilogue(failure, tries.failed), tries.spent)
            _log.info("Trying again in %.1f s. %s", delay, cause)
            if emit:
                emit("retry", cause)
            await asyncio.sleep(delay)
        usage = await self._price.add(reply.usage, reply.billed, reply.served)
        if tries.spent.tokens:
            usage += replace(tries.spent, requests=0)
        return reply if usage is reply.usage else replace(reply, usage=usage)

    def _note_failure(self, error: ModelError, tries: _Tries, throttle: Throttle) -> float | None:
        """Counts a failed try, which is still inside the throttle, and gives its `_delay`."""
        is_busy = isinstance(error, Transient) and error.status in _BUSY
        others_were_served = throttle.answers > tries.answers_seen
        # To be turned away while others are served is a queue, not a failure.
        is_queueing = is_busy and others_were_served and self._retries > 0
        tries.failed += 1
        tries.answers_seen = throttle.answers
        if not is_queueing:
            tries.strikes += 1
        delay = self._delay(error, tries.strikes, has_answered=tries.answers_seen > 0)
        if self._has_fallback and isinstance(error, Transient) and not others_were_served:
            throttle.failures += 1
            is_outage = throttle.failures >= _OUTAGE_TRIES or error.retry_after is not None
            if throttle.down_until:
                delay = None
            elif delay is None and is_outage:
                throttle.down_until = monotonic() + max(SKIP_SECONDS, error.retry_after or 0)
        if is_busy:
            throttle.refused(delay or 0)
        return delay

    def _delay(self, error: ModelError, strikes: int, *, has_answered: bool) -> float | None:
        """How long to wait before the next try, or None to give up."""
        if not isinstance(error, Transient) or strikes > self._retries:
            return None
        # A server that has never answered is a wrong address, not an outage.
        is_wrong_address = isinstance(error, Unreachable) and not has_answered
        if is_wrong_address and strikes > 1:
            return None
        return backoff.delay(strikes, error.retry_after)

    def _cause(self, error: ModelError) -> str:
        cause = scrub(str(error))
        return cause if self._spec in cause else f"{self._spec}: {cause}"


@dataclass(slots=True)
class _Tries:
    """How one call has fared so far."""

    answers_seen: int
    """How many calls the endpoint had answered when this one began, or last failed."""
    failed: int = 0
    strikes: int = 0
    """The failures that count against `retries`."""
    spent: Usage = NOTHING


def _without_blanks(emit: Emit) -> Emit:
    """An empty piece only tells the cache's waiters that a reply has started."""
    return lambda kind, piece: emit(kind, piece) if piece else None


def _is_preset(model: ModelLike) -> bool:
    return model.spec.partition(":")[0] in _presets.PRESETS


def _usage_of(error: ModelError) -> Usage:
    return getattr(error, "usage", None) or NOTHING


def _epilogue(error: ModelError, tries: int) -> str:
    if not isinstance(error, Transient) or isinstance(error, Unreachable):
        return ""
    gave_up = f" Gave up after {count(tries, 'try', 'tries')}. Try again later."
    return backoff.come_back_later(error.retry_after) or gave_up


def _finished(error: ModelError, message: str, spent: Usage) -> ModelError:
    """The error as the caller sees it: no longer transient, and with all that it cost."""
    final: Any = error
    if isinstance(error, Transient):
        final = ModelError(message).with_traceback(error.__traceback__)
        final.status = error.status
    final.args = (message,)
    if spent != NOTHING:
        final.usage = replace(spent, requests=1)
    return final  # type: ignore[no-any-return]
