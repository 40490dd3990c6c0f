"""The one way from a Memory to its back end: through the journal, and past any holder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from anabranch._bridge import in_thread
from anabranch._flow.memory.holding import Change, Holding, Overlay
from anabranch._objects import canonical
from anabranch._run.calls import operation
from anabranch._run.effect import Effect, Outcome
from anabranch._run.record import HELD_BACK, fingerprint
from anabranch._run.scope import Body, Scope
from anabranch._run.states import Kind
from anabranch._secrets import without_login
from anabranch._session.session import Session
from anabranch.errors import UsageError
from anabranch.memory import Backend, open_memory
from anabranch.memory._embeddings import Embeddings
from anabranch.stores import open_store
from anabranch.stores._protocol import full_url


class Address(NamedTuple):
    """Where a Memory's facts are."""

    url: str | Backend | None
    place: str
    """Tells this back end from another on the record, without giving its address away."""
    embeddings: Embeddings

    def open(self, scope: Scope) -> Backend:
        url = self.url
        if url is None and self.place:
            raise UsageError(
                "A branch wrote to a Memory that this process has not built. Build that Memory "
                "outside the tool that uses it, and resume."
            )
        if url is None:
            url = _store_of(scope)
        return open_memory(url, self.embeddings) if isinstance(url, str) else url

    def for_the_starter(self, scope: Scope) -> Address:
        """One that means the same back end to whatever started this run, whatever its store."""
        starter = scope.context.held_by
        if self.url is not None or starter is None or _store_of(starter) == _store_of(scope):
            return self
        url = _store_of(scope)
        place = place_of(url)
        addresses[place] = Address(url, place, self.embeddings)
        return addresses[place]


def place_of(url: str) -> str:
    return fingerprint(canonical(without_login(url)))[:4].hex()


def _store_of(scope: Scope) -> str:
    journal = scope.context.journal
    return full_url(open_store(None) if journal is None else journal.store)


addresses: dict[str, Address] = {}
"""By place, for the writes that an earlier process held back."""


async def perform(
    address: Address,
    facts_scope: str,
    scope: Scope,
    name: str,
    request: object,
    work: Callable[[Backend], Outcome],
    session: Session | None = None,
    *,
    reusable: bool = False,
) -> Outcome:
    """Uses the back end, unless the journal has the outcome."""
    on_record = address.place.encode()
    address = address.for_the_starter(scope)
    place = address.place

    async def directly(effect: Effect) -> Outcome:
        return await in_thread(lambda: work(address.open(scope)))

    async def on_an_overlay(effect: Effect) -> Outcome:
        seen = _seen_from(scope, place, facts_scope)
        overlay = Overlay(await in_thread(partial(address.open, scope)), seen)
        outcome = await in_thread(partial(work, overlay))
        if scope.holders:
            Holding.of(scope.context).keep(effect, place, facts_scope, overlay.changes)
        elif overlay.changes:
            keep = _keeping(address, facts_scope, overlay.changes)
            await scope.context.held_by.child("memory.keep").enter(keep)
        return outcome

    is_held = scope.is_held_back
    if is_held:
        Holding.of(scope.context).addresses[place, facts_scope] = address
    effect = Effect(
        scope,
        Kind.MEMORY,
        fingerprint(name, facts_scope, request),
        name=name,
        session=session,
        info={"scope": facts_scope, "args": str(request)[:300]},
        # A write that was held back is not the real one, nor does it serve another holder.
        variant=on_record + (HELD_BACK if is_held else b""),
        reusable=reusable and not is_held,
    )
    return await effect.perform(on_an_overlay if is_held else directly)


async def release_facts(scope: Scope, holders: Sequence[str]) -> None:
    """Makes, as this scope's own, the writes that were held back for a branch that is kept."""
    holding = Holding.of(scope.context)
    for (place, facts_scope), changes in holding.written_by(holders).items():
        built = addresses.get(place, Address(None, place, None))
        address = holding.addresses.get((place, facts_scope), built)
        await operation("memory.keep", _keeping(address, facts_scope, changes))


def _seen_from(scope: Scope, place: str, facts_scope: str) -> list[Change]:
    """The writes that were held back for this scope, after those for whatever started its run."""
    starter = scope.context.held_by
    earlier = [] if starter is None else _seen_from(starter, place, facts_scope)
    held = Holding.of(scope.context).written_by(scope.holders)
    return earlier + held.get((place, facts_scope), [])


def _keeping(address: Address, facts_scope: str, changes: Sequence[Change]) -> Body[Outcome]:
    """Makes these writes as its scope's own."""
    return partial(
        perform,
        address,
        facts_scope,
        name="keep",
        request=sorted(change.subject for change in changes),
        work=partial(_apply, changes, facts_scope),
        reusable=True,
    )


def _apply(changes: Sequence[Change], facts_scope: str, backend: Backend) -> Outcome:
    for change in changes:
        change.apply(backend, facts_scope)
    return Outcome()
