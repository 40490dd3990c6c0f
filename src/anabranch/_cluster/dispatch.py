"""Turns fan-outs and long sleeps into suspensions, so that waiting holds no worker.

Parents that kept their slots while their children waited for one would deadlock the cluster. So a
parent unwinds as for a pause, says what it waits for, and is executed again from the journal. A
note there tells it which branches have gone as far as they can, and these it executes itself.
"""

from __future__ import annotations

import time
from bisect import bisect_left
from typing import Any

from anabranch._cluster.catalog import Catalog
from anabranch._cluster.messages import Branch, Wait
from anabranch._run.context import Context
from anabranch._run.record import Record, key_of, row_of
from anabranch._run.scope import Group, Scope
from anabranch._run.states import RESULT, Kind, Phase, Stage
from anabranch._session.session import Session, node_of

_SHORT_SECONDS = 1.0
_SENT = Phase(Stage.SENT)


class Suspender:
    """The `Dispatcher` of one pass. `part` is the scope that this worker was given."""

    def __init__(self, context: Context, catalog: Catalog, part: str) -> None:
        assert context.journal is not None
        self._journal = context.journal
        self._catalog = catalog
        self._part = part
        self._branches: dict[str, Branch] = {}
        self._timers: dict[str, float] = {}
        self._news = sorted(
            trail.scope
            for trail in context.journal.trails.values()
            for phase in trail.notes
            if phase.stage in (Stage.VOID, Stage.SETTLED)
        )
        """The scope of each answer and each retry."""

    def stop_note(self, path: str) -> Record:
        """Says that a branch went as far as it could. An answer or a retry in it outdates this."""
        return Record(kind=Kind.BRANCH, phase=str(self._stopped(path)))

    def has_stopped(self, path: str) -> bool:
        return self._is_noted(path, self._stopped(path))

    def _stopped(self, path: str) -> Phase:
        """The phase counts the news at or below the path, so that further news makes another."""
        first = bisect_left(self._news, path)
        end = bisect_left(self._news, path + "\U0010ffff")
        return Phase(Stage.STOPPED, str(end - first))

    def _is_noted(self, path: str, phase: Phase) -> bool:
        trail = self._journal.trails.get(key_of(path, Record(kind=Kind.BRANCH), RESULT))
        return trail is not None and phase in trail.notes

    def place(self, scope: Scope, flow: Any, session: Session, group: Group) -> None:
        context = scope.context
        if scope.path == self._part or self.has_stopped(scope.path) or self._needs_all(scope):
            return
        described = self._catalog.describe(scope, flow, session)
        if described is None:
            return
        assert context.writer is not None and scope.parent is not None
        if not self._is_noted(scope.path, _SENT):
            sent = Record(input=session.id, kind=Kind.BRANCH, phase=str(_SENT))
            context.writer.put_aside([row_of(scope.path, sent)], [node_of(session)])
        self._branches[scope.path] = Branch(
            scope.path, session.id, described, scope.parent.path, *group, scope.internal
        )
        raise scope.paused_on(scope.path)

    def _needs_all(self, scope: Scope) -> bool:
        """Whether a branch may take results from outside itself, each at most once."""
        has_relatives = scope.context.family is not None
        return has_relatives or scope.ended_before or self._journal.leftovers.concern(scope.path)

    def hold(self, scope: Scope, until: float) -> None:
        if until - time.time() > _SHORT_SECONDS:
            self._timers[scope.path] = until
            raise scope.paused_on(scope.path)

    def wait_for(self, waiting: tuple[str, ...]) -> Wait | None:
        """What must happen before this stretch goes on, unless that is up to people alone."""
        if branches := [self._branches[key] for key in waiting if key in self._branches]:
            return Wait(branches=branches[: Wait.MOST])
        timers = [self._timers[key] for key in waiting if key in self._timers]
        return Wait(seconds=max(min(timers) - time.time(), 0.001)) if timers else None
