"""What every back end gets from above: retries, limits, cache warming, prices and fallbacks."""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal, Protocol

from msgspec.structs import replace

from anabranch import _plugins
from anabranch._secrets import scrub
from anabranch._session.usage import NOTHING, Usage
from anabranch.errors import ModelError, Refused, Truncated, UsageError
from anabranch.models import _presets
from anabranch.models._faults import Unreachable
from anabranch.models._gate import Gate, gate_of
from anabranch.models._prices import Price
from anabranch.models._protocol import Backend, Emit, Reply, Request, Transient

_BUILTIN = dict.fromkeys(_presets.PRESETS, "anabranch.models._remote:RemoteBackend") | {
    "local": "anabranch.models._local:LocalBackend"
}
RETRIES = 5
FIRST_DELAY, LONGEST_DELAY, LONGEST_HINT = 0.5, 8.0, 120.0

_log = logging.getLogger("anabranch.models")
# Its own generator, so that a retry does not disturb a program that seeded `random`.
_jitter = random.Random()


class ModelLike(Protocol):
    """What a caller uses of a `Model`, which is built on this module."""

    spec: str
    base_url: str | None
    settings: Mapping[str, Any]

    async def complete(self, request: Request, emit: Emit | None = None) -> Reply: ...


class Caller:
    """The live side of a Model."""

    def __init__(self, model: ModelLike, fallbacks: Sequence[ModelLike]) -> None:
        self._model = model
        self._fallbacks = fallbacks
        self._prefix = model.spec.partition(":")[0]
        try:
            self._factory = _plugins.find("models", self._prefix, _BUILTIN)
        except UsageError as error:
            raise UsageError(f'{error} A model is named as "provider:name".') from None
        self._cap = Gate(model.settings["limit"]) if "limit" in model.settings else nullcontext()
        self._built: tuple[list[str | None], _Route] | None = None

    async def complete(self, request: Request, emit: Emit | None) -> Reply:
        try:
            async with self._cap:
                return await self._route().complete(request, emit and _without_blanks(emit))
        except ModelError as error:
            # A cut or declined reply is an answer of sorts: the model was there to give it.
            if not self._fallbacks or isinstance(error, Truncated | Refused):
                raise
            failure = error
        return await self._fall_back(failure, request, emit)

    def _route(self) -> _Route:
        # A Model outlives a change of key or address, as in a notebook.
        environment = _presets.environment(self._prefix)
        if self._built is None or self._built[0] != environment:
            self._built = environment, _Route(self._model, self._factory(self._model))
        return self._built[1]

    async def _fall_back(self, failure: ModelError, request: Request, emit: Emit | None) -> Reply:
        spent, causes = _usage_of(failure), [str(failure)]
        for model in self._fallbacks:
            _log.warning("Falling back to %s. %s", model.spec, causes[-1])
            if emit:
                emit("retry", causes[-1])
            try:
                reply = await model.complete(request, emit)
            except ModelError as error:
                spent += _usage_of(error)
                causes.append(str(error))
            else:
                usage = reply.usage + replace(spent, requests=0)
                return replace(reply, usage=usage, model=reply.model or model.spec)
        raise _finished(failure, "\nIts fallback failed too: ".join(causes), spent)


class _Route:
    """A back end, with the limit and the price of its endpoint."""

    def __init__(self, model: ModelLike, backend: Backend) -> None:
        self._spec, self._backend = model.spec, backend
        endpoint = getattr(backend, "_endpoint", None) if _is_preset(model) else None
        self._place = endpoint.origin if endpoint else f"{model.base_url} {model.spec}"
        gate_of(self._place).allow(model.settings.get("limit", 0))
        self._price = Price(model.spec, endpoint)
        self._retries: int = model.settings.get("retries", RETRIES)
        self._warm_tokens: int = getattr(backend, "warm_tokens", 0)
        if not model.settings.get("cache", True):
            self._warm_tokens = 0

    async def complete(self, request: Request, emit: Emit | None) -> Reply:
        gate, key = gate_of(self._place), request.shared_key
        worth = self._warm_tokens and key and _shares(request, self._warm_tokens)
        if not worth or not (started := await gate.await_cache(key)):
            return await self._persist(gate, request, emit)

        def watch(kind: Literal["text", "reasoning", "retry"], piece: str) -> None:
            if kind != "retry":
                gate.release_cache(key, started, warm=True)
            if emit:
                emit(kind, piece)

        try:
            reply = await self._persist(gate, request, watch)
            gate.release_cache(key, started, warm=True)
            return reply
        finally:
            gate.release_cache(key, started, warm=False)

    async def _persist(self, gate: Gate, request: Request, emit: Emit | None) -> Reply:
        spent, tries, strikes = NOTHING, 0, 0
        answers = gate.answers
        while True:
            tries += 1
            async with gate:
                try:
                    reply = await self._backend.complete(request, emit)
                except ModelError as error:
                    failure = error
                    busy = error.status in (429, 529) and isinstance(error, Transient)
                    # To be turned away while others are served is a queue, not a failure.
                    strikes += not (busy and self._retries and gate.answers > answers)
                    answers = gate.answers
                    delay = self._delay(error, strikes, known=answers > 0)
                    if busy:
                        gate.throttled(delay or 0)
                else:
                    gate.answered()
                    break
            spent += await self._price.add(_usage_of(failure), vars(failure).get("_billed"))
            cause = scrub(str(failure))
            cause = cause if self._spec in cause else f"{self._spec}: {cause}"
            if delay is None:
                raise _finished(failure, cause + _epilogue(failure, tries), spent)
            _log.info("Trying again in %.1f s. %s", delay, cause)
            if emit:
                emit("retry", cause)
            await asyncio.sleep(delay)
        usage = await self._price.add(reply.usage, reply.billed)
        if spent.tokens:
            usage += replace(spent, requests=0)
        return reply if usage is reply.usage else replace(reply, usage=usage)

    def _delay(self, error: ModelError, strikes: int, *, known: bool) -> float | None:
        """How long to wait before the next try, or None to give up."""
        if not isinstance(error, Transient) or strikes > self._retries:
            return None
        if isinstance(error, Unreachable) and not known and strikes > 1:
            return None  # a server that has never answered is a wrong address, not an outage
        if (hint := error.retry_after) is not None and hint > 0:
            return None if hint > LONGEST_HINT else hint + _jitter.uniform(0, min(hint / 10, 1))
        backoff = min(FIRST_DELAY * 2.0 ** min(max(strikes - 1, 0), 16), LONGEST_DELAY)
        return backoff * _jitter.uniform(0.75, 1)


def _without_blanks(emit: Emit) -> Emit:
    """An empty piece only tells the cache's waiters that a reply has started."""
    return lambda kind, piece: emit(kind, piece) if piece else None


def _is_preset(model: ModelLike) -> bool:
    return model.spec.partition(":")[0] in _presets.PRESETS


def _shares(request: Request, tokens: int) -> bool:
    """Whether the prefix before the fork is about this many tokens long, or longer."""
    missing = tokens * 4 - len(request.instructions) - len(str(request.tools))
    for index in range(min(request.shared, len(request.messages))):
        message = request.messages[index]
        missing -= len(message.text) + 4000 * len(message.files)
        if missing <= 0:
            break
    return missing <= 0


def _usage_of(error: ModelError) -> Usage:
    return getattr(error, "usage", None) or NOTHING


def _epilogue(error: ModelError, tries: int) -> str:
    if not isinstance(error, Transient) or isinstance(error, Unreachable):
        return ""
    if error.retry_after and error.retry_after > LONGEST_HINT:
        return f" The server asks for a wait of {error.retry_after:,.0f} s. Try again then."
    return f" Gave up after {tries} {'try' if tries == 1 else 'tries'}. Try again later."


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
