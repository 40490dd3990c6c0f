"""What a source of tools has to offer, through the journal, so that a replay does not ask it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from anabranch._objects import Blob
from anabranch._run.effect import Effect, Outcome
from anabranch._run.record import fingerprint
from anabranch._run.scope import Scope
from anabranch._run.states import Kind
from anabranch.stores._transfer import reader


async def recorded_listing(
    scope: Scope, name: str, source: str, ask: Callable[[], Awaitable[Blob]]
) -> Blob:
    """The listing is a blob of its own, so that five hundred agents store it once."""
    fresh: list[Blob] = []

    async def live(effect: Effect) -> Outcome:
        blob = await ask()
        fresh.append(blob)
        effect.record.spec = blob.id
        effect.roots.append(blob)
        return Outcome(value=blob.id)

    effect = Effect(
        scope, Kind.MCP, fingerprint(source), name=name, info={"args": source}, reusable=False
    )
    id = (await effect.perform(live)).value
    if fresh:
        return fresh[0]
    assert scope.context.journal is not None
    store = scope.context.journal.store
    return Blob.stored(id, 0, reader(store), store)
