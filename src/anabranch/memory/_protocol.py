"""What a memory back end provides. `anabranch.testing.memory.MemorySuite` checks one.

Methods block and may be called from any thread. Failures are `StoreError`s. A scope is any text,
compared exactly, and no method reaches outside the scope that it is given.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import msgspec


class Fact(msgspec.Struct, frozen=True):
    """One thing remembered."""

    id: str
    """16 hex digits."""
    text: str
    run: str | None = None
    """The run that it came from."""
    chunks: tuple[str, ...] = ()
    """The chunks of that run that it came from."""
    supersedes: str | None = None
    """The fact that it corrected."""
    created: float = 0.0
    """When it was stored, in seconds since 1970."""
    score: float | None = None
    """In search results, how well it matched. Comparable only within one search."""


class Backend(Protocol):
    """Facts by scope. A fact is current until another supersedes it."""

    def add(self, scope: str, facts: Sequence[Fact]) -> list[Fact]:
        """Stores facts in order, and returns for each the current fact that now says it.

        Where a current fact has the same `fingerprint`, nothing is added and that one is returned.
        Either way, the latest version of the fact named by `supersedes` becomes history of the
        one returned. A `supersedes` that the scope does not hold is dropped.
        """

    def search(self, scope: str, query: str, k: int) -> list[Fact]:
        """Up to `k` current facts that match, best first and with scores."""

    def facts(self, scope: str) -> list[Fact]:
        """The current facts, oldest first."""

    def history(self, scope: str, id: str) -> list[Fact]:
        """Every version of a fact, given any one: oldest first, ending on the current one."""

    def forget(self, scope: str, id: str) -> bool:
        """Erases a current fact with its history, or one old version. False if there is none."""

    def scopes(self) -> list[str]:
        """The scopes that hold facts, sorted."""
