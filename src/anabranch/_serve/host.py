"""How a server executes a run, where that differs from a caller of `ab.run`.

Nobody is there to see an exception and decide what comes next. So each way of ending must leave
the run either to be resumed, if that can help, or at rest, if it would only end that way again.
"""

from __future__ import annotations

from collections.abc import Sized
from typing import NamedTuple

from anabranch._run import faults
from anabranch._run.execution import Host
from anabranch._run.order import Order
from anabranch._run.passes import Ending
from anabranch._run.record import Fault, State
from anabranch.errors import Error, RunBusy, StoreError
from anabranch.stores import Lease, RunRow, Status

_POLLS_PER_SECOND = 150
"""How often all runs together ask the store whether they were cancelled."""


class Refusal(NamedTuple):
    """Why this server's code cannot go on with a run. Another's may, so it is not stored."""

    fault: Fault
    state: bytes
    """The run's, as it was found and left. Once somebody has moved it on, this says nothing."""


class ServerHost(Host):
    """The host of one execution. `neighbours` are all that this server has under way.

    A failed run goes on only if it `is_a_retry`, which somebody asked for.
    """

    def __init__(self, neighbours: Sized, *, is_a_retry: bool) -> None:
        self._is_a_retry = is_a_retry
        self._neighbours = neighbours
        self._found: RunRow | None = None
        self.took_over = False
        self.refusal: Refusal | None = None

    def poll_seconds(self) -> float:
        return max(super().poll_seconds(), len(self._neighbours) / _POLLS_PER_SECOND)

    def acquire(self, order: Order, state: State, row: RunRow | None) -> Lease:
        lease = super().acquire(order, state, row)
        try:
            self._found = order.store.run(order.id)
            was_started_meanwhile = self._found is not None and order.session is not None
            has_failed_meanwhile = self._found is not None and self._found.status == "failed"
            if was_started_meanwhile or (has_failed_meanwhile and not self._is_a_retry):
                raise RunBusy(f"Another process has just had run {order.id}.")
        except BaseException:
            order.store.release(lease)
            raise
        return lease

    def adopt(self, state: State) -> None:
        super().adopt(state)
        self.took_over = True

    def conclude(self, ending: Ending, state: State) -> Status | None:
        outcome = ending.outcome
        lost_the_store = isinstance(outcome, StoreError) and outcome is ending.context.fatal
        if lost_the_store:  # the server's trouble, not the run's
            return "interrupted"
        if isinstance(outcome, SystemExit):  # as an interruption, it would be resumed for ever
            outcome = Error(f"The workflow raised {outcome!r}.")
            ending.outcome = outcome
        if self._found and isinstance(outcome, Exception) and ending.changes_nothing:
            self.refusal = Refusal(faults.capture(outcome), self._found.data)
        return None
