"""What the operator chooses about a service's runs, and how those runs are named."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Protocol

from anabranch._run.budget import Budget
from anabranch._run.order import Order, Runnable, source_of
from anabranch._run.stored import StoredRun
from anabranch._session.placement import Sandbox
from anabranch.errors import UsageError
from anabranch.models import Model
from anabranch.stores import Store

_DIGITS = 24


class Cluster(Protocol):
    """Workers elsewhere, which execute the runs in place of this process."""

    async def submit(self, order: Order) -> StoredRun: ...

    async def check_health(self) -> None: ...


@dataclass(frozen=True)
class Terms:
    """All that the operator chooses about the runs, and a client cannot."""

    flow: Runnable[Any]
    store: Store
    name: str | None
    model: Model | None
    budget: Budget | None
    sandbox: str | Sandbox | None
    cluster: Cluster | None
    max_runs: int
    upgrade: bool = False
    deps: object = None


class RunIds:
    """A run is a service's own if its id is the service's name and 24 hex digits."""

    def __init__(self, terms: Terms) -> None:
        self.name = _default_name(terms.flow) if terms.name is None else _checked(terms.name)
        self._pattern = re.compile(f"{self.name}-[0-9a-f]{{{_DIGITS}}}")

    def __contains__(self, id: str) -> bool:
        return self._pattern.fullmatch(id) is not None

    def make(self, key: str | None) -> str:
        """The same for the same key, on every server of this name."""
        seed = os.urandom(16) if key is None else key.encode()
        return f"{self.name}-{sha256(seed).hexdigest()[:_DIGITS]}"


def _default_name(flow: Runnable[Any]) -> str:
    source = source_of(flow) or ""
    title = source.rpartition(":")[2].lower()
    title = re.sub(r"[^a-z0-9]+", "-", title)[:30].strip("-")
    place = sha256(os.fsencode(source)).hexdigest()[:8]
    return f"{title or 'run'}-{place}"


def _checked(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", name, re.ASCII):
        raise UsageError(f"--name is 1 to 64 letters, digits, - and _, not {name!r}.")
    return name
