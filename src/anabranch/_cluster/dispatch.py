"""Turns fan-outs and long sleeps into suspensions, so that waiting holds no worker."""

from __future__ import annotations

import asyncio
import time
from bisect import bisect_left
from typing import Any

from anabranch._cluster.catalog import Catalog
from anabranch._cluster.messages import Branch, Wait
from anabranch._run.context import Context, Group
from anabranch._run.record import Record, key_of, row_of
from anabranch._run.scope import Scope
from anabranch._session.session import Session, node_of

_SHORT_SECONDS = 1.0


class Suspender:
    """The `Dispatcher` of one stretch of work. `part` is the scope that this worker was given."""

    def __init__(self, context: Context, catalog: Catalog, part: str) -> None:
        assert context.journal is not None
        self._journal, self._catalog, self._part = context.journal, catalog, part
        self._branches: dict[str, Branch] = {}
        self._timers: dict[str, float] = {}
        self._writes: list[asyncio.Future[None]] = []
        entries = context.journal.entries.values()
        self._news = sorted(
            e.scope for e in entries if e.record.phase.startswith(("void", "settled"))
        )

    def stop_note(self, path: str) -> Record:
        """Says that a branch went as far as it could. An answer or a retry in it outdates this."""
        news = bisect_left(self._news, path + "\U0010ffff") - bisect_left(self._news, path)
        return Record(kind="branch", phase=f"stopped:{news}")

    def has_stopped(self, path: str) -> bool:
        return key_of(path, "branch", b"", 0, self.stop_note(path).phase) in self._journal.entries

    async def place(self, scope: Scope, flow: Any, session: Session, group: Group) -> None:
        context = scope.context
        # A rerun stays in one place, where each earlier result can be taken at most once.
        if scope.path == self._part or context.reusable or self.has_stopped(scope.path):
            return
        if (described := self._catalog.describe(scope, flow, session)) is None:
            return
        assert context.writer is not None and scope.parent is not None
        sent = row_of(scope.path, Record(input=session.id, kind="branch", phase="sent"))
        if sent.key not in self._journal.entries:
            self._writes.append(context.writer.write([sent], [node_of(session)]))
        self._branches[scope.path] = Branch(
            scope.path, session.id, described, scope.parent.path, *group
        )
        raise scope.paused_on(scope.path)

    def hold(self, scope: Scope, until: float) -> None:
        if until - time.time() > _SHORT_SECONDS:
            self._timers[scope.path] = until
            raise scope.paused_on(scope.path)

    async def flush(self) -> None:
        """Waits until the store holds what the branches start from."""
        for outcome in await asyncio.gather(*self._writes, return_exceptions=True):
            if outcome is not None:
                raise outcome

    def wait_for(self, waiting: tuple[str, ...]) -> Wait | None:
        """What must happen before this stretch goes on, unless that is up to people alone."""
        if branches := [self._branches[key] for key in waiting if key in self._branches]:
            return Wait(branches=branches[: Wait.MOST])
        timers = [self._timers[key] for key in waiting if key in self._timers]
        return Wait(seconds=max(min(timers) - time.time(), 0.001)) if timers else None
