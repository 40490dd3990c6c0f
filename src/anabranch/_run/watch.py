"""Watching over a workflow while it runs: for a request to cancel, and for its time to run out."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from anabranch._bridge import caught, despite_cancellation, in_thread
from anabranch._run import budget
from anabranch._run.context import Context
from anabranch._run.scope import Scope
from anabranch._run.states import ScopeState
from anabranch._session.session import Session
from anabranch.errors import Error, StoreError
from anabranch.stores._protocol import Store

POLL_SECONDS = 0.2


class Watch:
    """One execution's, over all its passes.

    Args:
        seconds: How long the run has been running before.
        poll_seconds: Gives the time between two looks at the store.
    """

    def __init__(
        self, store: Store, seconds: float, poll_seconds: Callable[[], float] = lambda: POLL_SECONDS
    ) -> None:
        self._store = store
        self._start = time.monotonic() - seconds
        self._poll_seconds = poll_seconds
        self.cancelled = False
        """Whether somebody has asked to end the run for good."""
        self.interrupted = False
        """Whether the caller has stopped waiting."""

    @property
    def seconds(self) -> float:
        """How long the run has been running in all."""
        return time.monotonic() - self._start

    @property
    def is_called_off(self) -> bool:
        return self.interrupted or self.cancelled

    async def over(self, job: Coroutine[Any, Any, Session], top: Scope) -> Session | BaseException:
        """The job's result, or why there is none. The job has ended either way."""
        context = top.context
        watcher = asyncio.current_task()
        assert watcher is not None
        work = asyncio.ensure_future(caught(job))

        def stop() -> None:
            top.mark(ScopeState.CANCELLED)
            work.cancel()

        # A closing loop cancels all its tasks at once, before this one can say why.
        cancellations = watcher.cancelling()
        context.is_interrupted = lambda: watcher.cancelling() > cancellations
        context.abort = partial(work.get_loop().call_soon_threadsafe, stop)
        try:
            return await self._wait(work, context)
        except asyncio.CancelledError as interruption:
            self.interrupted = True
            return interruption
        finally:
            if not work.done():
                stop()
            await despite_cancellation(work)
            job.close()

    async def _wait(
        self, work: asyncio.Task[Session | BaseException], context: Context
    ) -> Session | BaseException:
        limit = context.budget.seconds
        while not self.cancelled:
            left = float("inf") if limit is None else limit - self.seconds
            if left <= 0:
                return budget.exceeded("seconds", limit or 0)
            await asyncio.wait([work], timeout=min(left, self._poll_seconds()))
            if work.done():
                return _outcome_of(work, context)
            with suppress(StoreError):  # the next write will report it
                await self._look(context)
        return asyncio.CancelledError()

    async def _look(self, context: Context) -> None:
        row = await in_thread(partial(self._store.run, context.id))
        if row is None:
            return
        self.cancelled = row.cancel
        if row.usage.requests > context.spent.requests:  # other workers' calls
            context.spent = row.usage


def _outcome_of(
    work: asyncio.Task[Session | BaseException], context: Context
) -> Session | BaseException:
    outcome = asyncio.CancelledError() if work.cancelled() else work.result()
    if not isinstance(outcome, asyncio.CancelledError):
        return outcome
    if context.cutoff is not None:
        return context.fatal or outcome
    # Taken for an interruption, it would be resumed for ever by a server or a worker.
    leak = Error(
        "The workflow raised CancelledError, though nobody cancelled the run. Look for code that "
        "awaits a task or a future that was cancelled."
    )
    leak.__cause__ = outcome
    return leak
