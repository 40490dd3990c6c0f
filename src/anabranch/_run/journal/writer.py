"""Group commit: what many branches record while one write is under way goes out as the next.

Rows reach the store in the order in which they were given, however they were given. So a row that
nobody waits for is still on disk before any row that came after it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextvars import Context
from functools import partial

from anabranch._bridge import in_thread
from anabranch._objects import Stored
from anabranch._session.usage import Usage
from anabranch.errors import RunBusy
from anabranch.stores._protocol import Batch, Lease, Row, Status, Store, ThreadRow
from anabranch.stores._transfer import commit, commit_at_once


class Writer:
    def __init__(self, store: Store, lease: Lease) -> None:
        self.store = store
        self.lease = lease
        self.intents: set[str] = set()
        """The keys that must be this writer's alone: two processes must not both begin a call."""
        self.has_written = False
        self._batch = self._empty()
        self._roots: list[Stored] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._task: asyncio.Task[None] | None = None
        self._decisive = 0
        """How many times rows were put aside that the next effect must not overtake."""
        self._caught_up = 0

    def _empty(self) -> Batch:
        return Batch(run=self.lease.run, lease=self.lease)

    def write(
        self,
        rows: Iterable[Row] = (),
        roots: Iterable[Stored] = (),
        *,
        usage: Usage | None = None,
        state: tuple[Status, bytes] | None = None,
        thread: ThreadRow | None = None,
        sync: bool = False,
    ) -> asyncio.Future[None]:
        """Queues a write. It goes ahead even if whoever awaits it is cancelled."""
        self.put_aside(rows, roots)
        self.has_written = True
        batch = self._batch
        batch.state = state or batch.state
        batch.thread = thread or batch.thread
        batch.sync = sync or batch.sync
        if usage is not None:
            batch.usage += usage
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._waiters.append(waiter)
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._drain(), context=Context())
        return waiter

    def put_aside(
        self, rows: Iterable[Row], roots: Iterable[Stored] = (), *, decisive: bool = False
    ) -> None:
        """Keeps rows for the next write, and drops them if there is none.

        A `decisive` row steers what the code does next, so `catch_up` writes it.
        """
        self._batch.rows += rows
        self._roots += roots
        self._decisive += decisive

    async def catch_up(self) -> None:
        """Waits until the store has every decisive row."""
        count = self._decisive
        if count > self._caught_up:
            await self.write()
            self._caught_up = max(self._caught_up, count)

    def finish_writing(self) -> asyncio.Future[None]:
        """Done once all is written. If nothing was ever queued, what was put aside is dropped."""
        if self.has_written:
            return self.write()
        nothing: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        nothing.set_result(None)
        return nothing

    async def _drain(self) -> None:
        while self._waiters:
            batch = self._batch
            roots = self._roots
            waiters = self._waiters
            self._batch = self._empty()
            self._roots = []
            self._waiters = []
            try:
                await self._commit(batch, roots, alone=len(waiters) == 1)
            except asyncio.CancelledError:
                # The loop is closing, and cancels every task. The run still has its end to write.
                self._put_back(batch, roots)
                self._waiters[:0] = waiters
            except BaseException as error:
                # An intent that was not written stopped its tool, so it must not be written later.
                batch.rows = [row for row in batch.rows if row.key not in self.intents]
                self._put_back(batch, roots)
                self._batch.usage += batch.usage
                _wake(waiters, error)
            else:
                _wake(waiters, None)

    async def _commit(self, batch: Batch, roots: list[Stored], *, alone: bool) -> None:
        skipped = commit_at_once(self.store, batch, roots) if alone else None
        if skipped is None:
            skipped = await in_thread(partial(commit, self.store, batch, roots))
        if self.intents & skipped:
            raise RunBusy(f"Another process is making the calls of run {self.lease.run}.")

    def _put_back(self, batch: Batch, roots: list[Stored]) -> None:
        """Keeps a batch for the next write. Its results may be of effects that happened."""
        later = self._batch
        later.rows[:0] = batch.rows
        if later.state is None:
            later.state = batch.state
            later.thread = batch.thread
        later.sync = later.sync or batch.sync
        self._roots[:0] = roots


def _wake(waiters: Iterable[asyncio.Future[None]], failure: BaseException | None) -> None:
    for waiter in waiters:
        if waiter.done():
            continue
        if failure is None:
            waiter.set_result(None)
        else:
            waiter.set_exception(failure)
