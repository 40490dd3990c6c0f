"""Group commit: what many branches record while one write is under way goes out as the next."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextvars import Context
from functools import partial

from anabranch._bridge import in_thread
from anabranch._objects import Stored
from anabranch._session.usage import Usage
from anabranch.errors import RunBusy
from anabranch.stores._protocol import Batch, Lease, Row, Status, Store
from anabranch.stores._transfer import commit, commit_at_once


class Writer:
    def __init__(self, store: Store, lease: Lease) -> None:
        self.store, self.lease = store, lease
        self._batch = self._empty()
        self._roots: list[Stored] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._task: asyncio.Task[None] | None = None
        self.intents: set[str] = set()
        self.unawaited = self._caught_up = 0
        """How many writes were queued by effects that did not wait for them."""

    def _empty(self) -> Batch:
        return Batch(run=self.lease.run, lease=self.lease)

    def write(
        self,
        rows: Iterable[Row] = (),
        roots: Iterable[Stored] = (),
        *,
        usage: Usage | None = None,
        state: tuple[Status, bytes] | None = None,
        sync: bool = False,
    ) -> asyncio.Future[None]:
        """Queues a write. It goes ahead even if whoever awaits it is cancelled."""
        batch, loop = self._batch, asyncio.get_running_loop()
        batch.rows += rows
        self._roots += roots
        batch.state, batch.sync = state or batch.state, sync or batch.sync
        if usage is not None:
            batch.usage += usage
        self._waiters.append(loop.create_future())
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._drain(), context=Context())
        return self._waiters[-1]

    async def catch_up(self) -> None:
        """Waits for the writes that nobody waited for."""
        if (count := self.unawaited) > self._caught_up:
            await self.write()
            self._caught_up = max(self._caught_up, count)

    async def _drain(self) -> None:
        while self._waiters:
            batch, roots, waiters = self._batch, self._roots, self._waiters
            self._batch, self._roots, self._waiters = self._empty(), [], []
            failure: BaseException | None = None
            try:
                skipped = commit_at_once(self.store, batch, roots) if len(waiters) == 1 else None
                if skipped is None:
                    skipped = await in_thread(partial(commit, self.store, batch, roots))
                if self.intents & skipped:
                    raise RunBusy(f"Another process is making the calls of run {self.lease.run}.")
            except asyncio.CancelledError:
                # The loop is closing, and cancels every task. The run still has its end to write.
                self._keep(batch, roots, spent=False)
                self._waiters[:0] = waiters
                continue
            except BaseException as error:
                failure = error
                self._keep(batch, roots, spent=True)
            for waiter in waiters:
                if waiter.done():
                    continue
                if failure is None:
                    waiter.set_result(None)
                else:
                    waiter.set_exception(failure)

    def _keep(self, batch: Batch, roots: list[Stored], *, spent: bool) -> None:
        """Puts a batch back for the next write. Its results may be of effects that happened."""
        later = self._batch
        # An intent that was not written stopped its tool, so it must not be written later.
        later.rows[:0] = [row for row in batch.rows if not (spent and row.key in self.intents)]
        self._roots[:0] = roots
        later.state, later.sync = later.state or batch.state, later.sync or batch.sync
        if spent:
            later.usage += batch.usage
