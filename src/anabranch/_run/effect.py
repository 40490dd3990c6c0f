"""The one door through which every effect passes: take its record, or do it and record it."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import msgspec

from anabranch._objects import Blob, Stored
from anabranch._run import faults
from anabranch._run.context import Context
from anabranch._run.divergence import diverged
from anabranch._run.record import Record, key_of, note_on, row_of
from anabranch._run.scope import Scope
from anabranch._session.session import Session, apply, node_of
from anabranch._session.step import Step
from anabranch._session.usage import Usage
from anabranch.errors import Diverged, Error, RunBusy, StoreError

_ABANDONED_SECONDS = 5


class Outcome(msgspec.Struct):
    """What an effect gave: a step on the Session that it was given, a plain value, or both."""

    step: Step | None = None
    value: Any = None
    usage: Usage | None = None
    session: Session[Any] | None = None
    """Set by `perform`: the given Session with the step applied."""
    replayed: bool = False


def receipt() -> str:
    return os.urandom(8).hex()


class Effect:
    """One request to the outside world, and its place in the journal.

    Args:
        digest: Covers all that the result depends on. Another digest is another request.
        session: The Session that it reads, and that its step follows.
        spec: JSON about the agent or tool, for audits and for explaining a divergence.
        reusable: Whether a rerun may take an earlier run's result for the same request.
        adapt: Fits a reused step to its new place.
        waits: Whether to wait for the write. Writes keep their order either way.
    """

    __slots__ = (
        "adapt",
        "first_key",
        "key",
        "record",
        "reusable",
        "roots",
        "scope",
        "session",
        "waits",
    )

    def __init__(
        self,
        scope: Scope,
        kind: str,
        digest: bytes = b"",
        *,
        name: str = "",
        session: Session | None = None,
        spec: Blob | None = None,
        info: dict[str, Any] | None = None,
        variant: bytes = b"",
        reusable: bool = True,
        adapt: Callable[[Step], Step] | None = None,
        waits: bool = True,
    ) -> None:
        self.scope, self.session, self.reusable = scope, session, reusable
        scope.branch = scope.branch if session is None else session.branch
        self.adapt, self.waits = adapt, waits
        self.roots: list[Stored] = [] if session is None else [node_of(session)]
        if spec is not None:
            self.roots.append(spec)
        journal = scope.context.journal
        occurrence, self.key = 0, ""
        self.first_key = ""
        """Stays the same when a failure is tried afresh."""
        while journal is not None and (not self.key or self.key in journal.void):
            occurrence = scope.count((kind, digest))
            self.key = key_of(scope.path, kind, digest, occurrence)
            self.first_key = self.first_key or self.key
        self.record = Record(
            input=None if session is None else session.id,
            spec=None if spec is None else spec.id,
            kind=kind,
            digest=digest,
            occurrence=occurrence,
            agent=scope.agent,
            name=name,
            info=info,
            variant=variant,
        )

    def recorded(self, phase: str = "") -> Record | None:
        """What the journal holds of this effect in a phase."""
        journal = self.scope.context.journal
        if journal is None:
            return None
        if not phase:
            entry = journal.take(self.scope.path, self.key)
        else:
            entry = journal.entries.get(self.key_in(phase))
        return None if entry is None else entry.record

    def key_in(self, phase: str) -> str:
        item = self.record
        return key_of(self.scope.path, item.kind, item.digest, item.occurrence, phase)

    async def perform(self, live: Callable[[Effect], Awaitable[Outcome]]) -> Outcome:
        scope, context = self.scope, self.scope.context
        scope.begin()
        scope.last_key = self.key
        if context.journal is not None:
            if (found := self.recorded()) is not None:
                outcome = self._applied(self._from_record(found, context.journal.steps))
                if outcome.session is not None and outcome.session.id == found.node:
                    node_of(outcome.session).home = context.journal.store
                return outcome
            await self._check_miss()
        self.record.started = time.time()
        if (reused := await self._reuse()) is not None:
            return reused
        if self.waits and context.writer is not None:
            # The request may hold a drawn time or number, which a crash must not change any more.
            await _or_fatal(context, context.writer.catch_up())
        if any(outer.stopping for outer in scope.upwards()):
            raise asyncio.CancelledError
        try:
            outcome = await live(self)
        except (StoreError, RunBusy, Diverged):
            raise
        except Exception as error:
            await self.fail(error)
            raise
        return await self.finish(outcome)

    def _from_record(self, found: Record, steps: dict[str, Step]) -> Outcome:
        if found.fault is not None:
            error = faults.revive(found.fault)
            self.scope.context.blame(self.key, error, self.scope)
            raise error
        step = steps[found.node] if found.node else None
        return Outcome(step, found.value, found.usage, replayed=True)

    def _applied(self, outcome: Outcome) -> Outcome:
        if outcome.step is not None and self.session is not None:
            outcome.session = apply(self.session, outcome.step)
        return outcome

    async def _check_miss(self) -> None:
        """Raises unless work that has no record may be done now."""
        scope, context = self.scope, self.scope.context
        assert context.journal is not None
        other = None if scope.loose else context.journal.instead(scope.path)
        if other is None and not context.replaying:
            return
        if other is None:
            if self.key in context.journal.pending:  # the run itself stopped here to wait
                raise scope.paused_on(context.journal.pending[self.key])
            notes = (key_of(s.path, "scope", b"", 0, "abandoned") for s in scope.upwards())
            if any(key in context.journal.entries for key in notes):
                await asyncio.sleep(_ABANDONED_SECONDS)  # its caller is about to stop it again
        context.fatal = context.fatal or diverged(
            scope, self.record, self.session, self.roots, other
        )
        raise context.fatal

    async def _reuse(self) -> Outcome | None:
        context, item = self.scope.context, self.record
        if context.reusable is None or not self.reusable:
            return None
        taken = context.reusable.take(item.kind, item.digest, item.variant, self.key)
        if taken is None:
            return None
        origin, entry = taken
        item.reused, item.info = True, {**(item.info or {}), "from": origin}
        item.unsure = entry.record.unsure
        outcome = self._from_record(entry.record, context.reusable.steps)
        if self.adapt is not None and outcome.step is not None:
            outcome.step = self.adapt(outcome.step)
        return await self.finish(outcome)

    async def finish(self, outcome: Outcome) -> Outcome:
        """Records the result."""
        context, item = self.scope.context, self.record
        self._applied(outcome)
        if outcome.usage is not None and item.reused:
            context.reused += outcome.usage
        item.value, item.usage = outcome.value, outcome.usage
        if outcome.session is not None:
            item.node = outcome.session.id
            self.roots.append(node_of(outcome.session))
        await self._write_result()
        return outcome

    async def fail(self, error: BaseException) -> None:
        """Records an exception as the result."""
        faults.scrub_messages(error)
        if self.scope.loose and isinstance(error, Error):
            error.session = None  # one from inside a step or a tool, where a replay does not go
        self.scope.context.blame(self.key, error, self.scope)
        usage = getattr(error, "usage", None) if self.record.kind == "model" else None
        self.record.fault, self.record.usage = faults.capture(error), usage
        await self._write_result()

    async def _write_result(self) -> None:
        context, item = self.scope.context, self.record
        spent = None if item.reused else item.usage
        if spent is not None:
            context.spent += spent
        item.started = item.started or time.time()
        item.seconds = max(0.0, time.time() - item.started)
        await self._write(item, self.roots, usage=spent)

    async def note(self, phase: str, roots: Iterable[Stored] = (), **fields: Any) -> None:
        """Records something about this effect before its result, and syncs it to disk."""
        note = note_on(self.record, phase, name=self.record.name, **fields)
        await self._write(note, roots, sync=True)

    async def _write(self, item: Record, roots: Iterable[Stored], **how: Any) -> None:
        context = self.scope.context
        if context.writer is not None:
            row = row_of(self.scope.path, item)
            if item.phase.startswith("intent"):
                context.writer.intents.add(row.key)
            written = context.writer.write([row], roots, **how)
            if not self.waits:
                written.cancel()
                context.writer.unawaited += 1
                return
            await _or_fatal(context, written)


async def _or_fatal(context: Context, written: Awaitable[None]) -> None:
    try:
        await written
    except Exception as error:
        context.fatal = context.fatal or error
        raise
