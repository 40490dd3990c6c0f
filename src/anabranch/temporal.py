"""Runs on a cluster of workers, with Temporal as the engine. It needs the extra `temporal`."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from anabranch._bridge import in_thread, wait
from anabranch._flow.workflow import Workflow
from anabranch._plugins import extra
from anabranch._run import faults
from anabranch._run.order import Order, Runnable, check_flow, how_to_resume, title_of
from anabranch._run.run import Run
from anabranch._run.start import Options, plan
from anabranch._run.stored import FINISHED, StoredRun, StoreSpec
from anabranch._secrets import Secret, hide, scrub
from anabranch._session.graph import MAIN
from anabranch._session.session import Session
from anabranch.errors import Error, StoreError, UsageError
from anabranch.stores import open_store

if TYPE_CHECKING:
    from temporalio.client import Client

__all__ = ["Temporal"]

T = TypeVar("T")


class Temporal:
    """A cluster: `ab.run(flow, session, store=..., engine=Temporal("host:7233"))`.

    Args:
        address: Temporal's frontend, as `HOST:PORT`.
        queue: The task queue; by default one named after the workflow.
        heartbeat: Seconds of silence after which a worker's branches go to another.
        **connection: Passed to `temporalio.client.Client.connect`: `namespace`, `tls`, `api_key`.
    """

    def __init__(
        self, address: str, *, queue: str | None = None, heartbeat: float = 10, **connection: Any
    ) -> None:
        if not (isinstance(address, str) and address.rpartition(":")[2].isdigit()):
            raise UsageError(
                f"Temporal's address is HOST:PORT, such as localhost:7233, not {address!r}."
            )
        if not (isinstance(heartbeat, int | float) and heartbeat >= 2):
            raise UsageError(f"heartbeat is two seconds or more, not {heartbeat!r}.")
        if isinstance(key := connection.get("api_key"), str | Secret):
            connection["api_key"] = key if isinstance(key, str) else key.reveal()
            hide(connection["api_key"])
        self.address = address
        self._queue = queue
        self._heartbeat = heartbeat
        self._connection = connection
        self._client: Client | None = None

    def __repr__(self) -> str:
        return f"Temporal({self.address!r})"

    async def _connect(self) -> Client:
        with extra("temporal", "Running on Temporal"):
            from temporalio.client import Client
        if self._client is None:
            try:
                self._client = await Client.connect(self.address, **self._connection)
            except RuntimeError as error:
                raise Error(
                    f"Temporal does not answer at {self.address}. Start it, or correct the "
                    f"address. ({scrub(str(error))[:200]})"
                ) from None
        return self._client

    def _queue_of(self, flow: Runnable[Any]) -> str:
        return self._queue or f"anabranch-{title_of(flow)}"

    async def _submit(self, order: Order) -> StoredRun:
        id = order.id
        if order.deps is not None:
            raise UsageError("deps cannot travel to a cluster. Give them to each worker instead.")
        client = await self._connect()
        from temporalio.service import RPCError

        from anabranch._cluster import driver
        from anabranch._cluster.messages import Job
        from anabranch._cluster.stretches import hand_over

        run = await hand_over(order, self.address)
        if run.status not in FINISHED:
            try:
                await client.start_workflow(
                    driver.WORKFLOW,
                    Job(id, self._heartbeat),
                    id=f"anabranch/{id}/{run.row.created:.3f}",
                    task_queue=self._queue_of(order.flow),
                    task_timeout=driver.TASK_TIMEOUT,
                    start_signal=driver.SIGNAL,
                )
            except RPCError as error:
                raise Error(
                    f"Run {id} is recorded, but Temporal did not take it: {error}. "
                    f"To submit it again: anabranch resume {id}"
                ) from None
        return run

    async def asubmit(
        self, flow: Runnable[T], session: Session | None = None, **options: Unpack[Options]
    ) -> Run[T]:
        """The async form of `submit`."""
        return Run(await self._submit(plan(flow, session, options)), typed=True)

    def submit(
        self, flow: Runnable[T], session: Session | None = None, **options: Unpack[Options]
    ) -> Run[T]:
        """Like `ab.run` on this cluster, but returns at once."""
        return wait(self.asubmit(flow, session, **options), "engine.asubmit")

    async def _run(self, order: Order) -> Run[Any]:
        run = await self._submit(order)
        emit = partial(
            order.announcer.emit, run=run.id, agent=run.state.flow, branch=MAIN, scope=""
        )
        emit("run_start")
        pause = 0.02
        while not await in_thread(partial(_at_rest, run)):
            pause = min(pause * 1.2, 0.25)
            await asyncio.sleep(pause)
        emit("run_end", name=run.status, usage=run.row.usage)
        state = run.state
        if (fault := state.fault or state.refusal) is not None:
            error = faults.revive(fault)
            error.add_note(how_to_resume(run.id, state))
            raise error
        return Run(run, typed=True)

    async def awork(
        self,
        flow: Workflow,
        *,
        store: StoreSpec = None,
        slots: int = 32,
        deps: object = None,
        upgrade: bool = False,
    ) -> None:
        """The async form of `work`. Cancel it to stop."""
        check_flow(flow)
        if not (isinstance(slots, int) and slots > 0):
            raise UsageError(f"slots is a whole number above zero, not {slots!r}.")
        client = await self._connect()
        from anabranch._cluster.worker import work

        await work(client, self._queue_of(flow), flow, open_store(store), slots, deps, upgrade)

    def work(
        self,
        flow: Workflow,
        *,
        store: StoreSpec = None,
        slots: int = 32,
        deps: object = None,
        upgrade: bool = False,
    ) -> None:
        """Makes this process a worker for the runs of a workflow, until Ctrl-C.

        Args:
            flow: The same workflow, from the same code, as on every other worker.
            store: The store that all of them share.
            slots: How many runs and branches it works on at once.
            deps: What its tools get as `ctx.deps`.
            upgrade: Whether it upgrades the runs that were begun under other code.
        """
        wait(self.awork(flow, store=store, slots=slots, deps=deps, upgrade=upgrade), "engine.awork")


def _at_rest(run: StoredRun) -> bool:
    try:
        row = run.refresh().row
        is_about_to_go_on = run.has_news and run.state.refusal is None
        return run.status != "running" and not is_about_to_go_on and run.refresh().row == row
    except StoreError:  # the workers outlast a restart of the database, and so does this
        return False
