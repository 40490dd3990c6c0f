"""A process that takes work from Temporal."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from anabranch._bridge import in_thread
from anabranch._cluster.catalog import Variants
from anabranch._cluster.driver import ACTIVITY, Driver
from anabranch._cluster.messages import Assignment, Wait
from anabranch._cluster.stretches import Part, Refusals, Sessions, Top
from anabranch._flow.workflow import Workflow
from anabranch._run import faults
from anabranch._run.order import Order
from anabranch._run.stored import StoredRun
from anabranch._serve.notes import Herald
from anabranch._serve.users import SERVICE, USER, call
from anabranch.errors import NotFound
from anabranch.stores._protocol import Store

_GRACE = timedelta(seconds=20)


def _idle(store: Store, job: Assignment, refusals: Refusals) -> Wait | None:
    """What a run waits for, if there is nothing for a worker to do."""
    try:
        run = StoredRun.load(job.run, store)
    except NotFound:
        if job.if_settled:  # it was removed while it was paused
            return Wait()
        raise NotFound(
            f"This worker's store, {store.url}, has no run {job.run}. "
            "Give every worker the store that the run was submitted to."
        ) from None
    if run.status == "failed":  # only a person's resume tries it again
        return Wait(failed=True)
    can_go_on = run.has_news and not refusals.cover(run)
    if run.status == "paused" and not can_go_on:
        return Wait(person=True)
    return None


async def _beat(seconds: float) -> None:
    while True:
        activity.heartbeat()
        await asyncio.sleep(seconds)


async def work(
    client: Client,
    queue: str,
    flow: Workflow,
    store: Store,
    slots: int,
    deps: object,
    deps_for: Callable[[str], object] | None,
    upgrade: bool,
) -> None:
    """Works until it is cancelled. Work under way then has a while to finish."""
    variants = Variants(flow, store)
    sessions = Sessions(store)
    refusals = Refusals()

    async def order_for(id: str, tuned: Workflow, herald: Herald) -> Order:
        row = await in_thread(partial(store.run, id))
        tags = {} if row is None else StoredRun(store, row).state.tags
        order = Order(tuned, None, id, store, deps=deps, upgrade=upgrade)
        if deps_for is not None and USER in tags:
            order.deps = await call(deps_for, tags[USER])
        if SERVICE in tags:  # a client may be following it
            order.announcer.listeners.append(herald.hear)
        return order

    @activity.defn(name=ACTIVITY)
    async def advance(job: Assignment) -> Wait:
        herald = Herald()
        beating = asyncio.create_task(_beat(job.heartbeat / 4))
        try:
            tuned, catalog = await in_thread(partial(variants.of_run, job.run))
            if job.branch is None and (
                idle := await in_thread(partial(_idle, store, job, refusals))
            ):
                return idle
            order = await order_for(job.run, tuned, herald)
            if job.branch is not None:
                return await Part(order, catalog, sessions, job.branch, herald).advance()
            return await Top(catalog, refusals, herald).advance(order)
        except Exception as error:
            raise ApplicationError(faults.describe(error)) from None
        finally:
            beating.cancel()
            herald.stop()

    worker = Worker(
        client,
        task_queue=queue,
        workflows=[Driver],
        activities=[advance],
        max_concurrent_activities=slots,
        graceful_shutdown_timeout=_GRACE,
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
        max_heartbeat_throttle_interval=timedelta(seconds=1),
    )
    running = asyncio.ensure_future(worker.run())
    try:
        await asyncio.shield(running)
    except asyncio.CancelledError:
        await worker.shutdown()
        raise
