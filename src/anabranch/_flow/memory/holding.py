"""Writes to a Memory that are held back, for a trial or for one branch of a search.

Work that may be thrown away must leave nothing in a real Memory, yet it should behave as it would
for real: it reads the real facts, and finds again what it wrote itself. So below a *holder*, a
Memory works on an overlay. Each write is noted in its own record, under the holder's name, and a
resume reads those notes, since it does not run again a recorded tool that wrote.

`Scope.holders` names whose writes a scope sees. Its own go to the last. A run that is started
below a holder sees what its starter sees, and hands its writes to that scope.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from anabranch._run.context import Context
from anabranch._run.effect import Effect
from anabranch._run.states import Kind
from anabranch.memory import Backend, Fact, fingerprint
from anabranch.memory._terms import keywords


class Change(msgspec.Struct, frozen=True, omit_defaults=True):
    """A fact that was added, or the id of one that was forgotten."""

    added: Fact | None = None
    forgotten: str = ""

    @property
    def subject(self) -> str:
        return self.added.text if self.added else self.forgotten

    def apply(self, backend: Backend, scope: str) -> None:
        if self.added is None:
            backend.forget(scope, self.forgotten)
        else:
            backend.add(scope, [self.added])


class _Write(msgspec.Struct, frozen=True):
    holder: str
    place: str
    scope: str
    changes: list[Change]


class Holding:
    """All that is held back in one run, oldest first."""

    def __init__(self, context: Context) -> None:
        trails = context.journal.trails.values() if context.journal else ()
        notes = (trail.record.info for trail in trails if trail.record.kind is Kind.MEMORY)
        noted = [info["held"] for info in notes if info and "held" in info]
        self._writes = msgspec.convert(noted, list[_Write])
        self.addresses: dict[tuple[str, str], Any] = {}
        """By place and scope, those of the Memories that were used below a holder."""

    @staticmethod
    def of(context: Context) -> Holding:
        holding: Holding = context.held_facts or Holding(context)
        context.held_facts = holding
        return holding

    def keep(self, effect: Effect, place: str, scope: str, changes: list[Change]) -> None:
        if not changes:
            return
        write = _Write(effect.scope.holders[-1], place, scope, changes)
        self._writes.append(write)
        effect.record.info = {**(effect.record.info or {}), "held": msgspec.to_builtins(write)}

    def written_by(self, holders: Sequence[str]) -> dict[tuple[str, str], list[Change]]:
        """By place and scope, in their order."""
        changes: dict[tuple[str, str], list[Change]] = {}
        for write in self._writes:
            if write.holder in holders:
                changes.setdefault((write.place, write.scope), []).extend(write.changes)
        return dict(sorted(changes.items()))


class Overlay:
    """One scope of a back end, as it would be after some changes. It never writes to that."""

    def __init__(self, real: Backend, earlier: Sequence[Change]) -> None:
        self._real = real
        self._earlier = earlier
        self.changes: list[Change] = []
        """Those that were made through it."""

    @property
    def _added(self) -> dict[str, Fact]:
        changes = (*self._earlier, *self.changes)
        return {change.added.id: change.added for change in changes if change.added}

    @property
    def _forgotten(self) -> set[str]:
        return {change.forgotten for change in (*self._earlier, *self.changes)}

    def _current(self, facts: Sequence[Fact]) -> list[Fact]:
        gone = self._forgotten | {fact.supersedes for fact in self._added.values()}
        return [fact for fact in facts if fact.id not in gone]

    def add(self, scope: str, facts: Sequence[Fact]) -> list[Fact]:
        current = {fingerprint(fact.text): fact for fact in self.facts(scope)}
        stored = []
        for fact in facts:
            same = current.setdefault(fingerprint(fact.text), fact)
            if same is fact:
                self.changes.append(Change(fact))
            elif fact.supersedes not in (None, same.id):
                self.changes.append(Change(replace(same, supersedes=fact.supersedes)))
            stored.append(same)
        return stored

    def search(self, scope: str, query: str, k: int) -> list[Fact]:
        """Held facts have no embeddings. They match by their words, and come first."""
        wanted = set(keywords(query))
        held = []
        for fact in self._current(list(self._added.values())):
            if shared := wanted.intersection(keywords(fact.text)):
                held.append(replace(fact, score=len(shared) / len(wanted)))
        held.sort(key=lambda fact: -(fact.score or 0))
        may_be_hidden = len(self._earlier) + len(self.changes)
        real = self._current(self._real.search(scope, query, k + may_be_hidden))
        return _distinct([*held, *real])[:k]

    def facts(self, scope: str) -> list[Fact]:
        return _distinct(self._current([*self._real.facts(scope), *self._added.values()]))

    def history(self, scope: str, id: str) -> list[Fact]:
        added = self._added
        while id in added and (older := added.pop(id).supersedes):
            id = older
        versions = self._real.history(scope, id)
        ids = {id, *(fact.id for fact in versions)}
        for fact in self._added.values():
            if fact.id in ids or fact.supersedes in ids:
                ids.add(fact.id)
                versions.append(fact)
        if versions and versions[-1].id in self._forgotten:
            return []
        return [fact for fact in _distinct(versions) if fact.id not in self._forgotten]

    def forget(self, scope: str, id: str) -> bool:
        exists = any(fact.id == id for fact in self.history(scope, id))
        if exists:
            self.changes.append(Change(forgotten=id))
        return exists

    def scopes(self) -> list[str]:
        return self._real.scopes()


def _distinct(facts: Sequence[Fact]) -> list[Fact]:
    return list({fact.id: fact for fact in facts}.values())
