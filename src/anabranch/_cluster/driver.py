"""The one Temporal workflow. It runs no user code: it gives out work and waits.

Workflows that are under way replay this code, so change it only behind `workflow.patched`.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from hashlib import sha256

from temporalio import workflow
from temporalio.common import RetryPolicy

from anabranch._cluster.messages import Assignment, Branch, Wait

WORKFLOW = "anabranch"
ACTIVITY = "anabranch-advance"
SIGNAL = "wake"
TASK_TIMEOUT = timedelta(seconds=5)

_RETRY = RetryPolicy(
    initial_interval=timedelta(seconds=0.5), maximum_interval=timedelta(seconds=10)
)
_FIRST_LOOK = 0.5
_RAREST_LOOK = 60.0
"""Seconds between looks at a paused run."""
_LONG_HISTORY = 1000


async def _advance(job: Assignment) -> Wait:
    wait: Wait = await workflow.execute_activity(
        ACTIVITY,
        job,
        result_type=Wait,
        start_to_close_timeout=timedelta(days=365),
        heartbeat_timeout=timedelta(seconds=job.heartbeat),
        retry_policy=_RETRY,
    )
    return wait


@workflow.defn(name=WORKFLOW, sandboxed=False)
class Driver:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=SIGNAL)
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, job: Assignment) -> Wait:
        wait = job.wait
        job = replace(job, wait=None)
        look = _FIRST_LOOK
        while True:
            looking = False
            if wait is None:
                pass
            elif wait.branches:
                await self._run_branches(job, wait.branches)
            elif wait.seconds:
                await self._sleep(wait.seconds)
            elif wait.person:
                # An answer is only a row in the store, by anybody. A signal just saves time.
                await self._sleep(look)
                looking = not self._woken
            elif not self._woken:
                return wait
            look = min(look * 1.3, _RAREST_LOOK) if looking else _FIRST_LOOK
            if workflow.info().get_current_history_length() > _LONG_HISTORY:
                workflow.continue_as_new(job)
            self._woken = False
            wait = await _advance(replace(job, if_settled=looking))

    async def _sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await workflow.wait_condition(lambda: self._woken, timeout=seconds)

    async def _run_branches(self, job: Assignment, branches: list[Branch]) -> None:
        places = {b.group: asyncio.Semaphore(b.limit or len(branches)) for b in branches}
        failed: set[str] = set()

        async def run(branch: Branch) -> None:
            async with places[branch.group]:
                if branch.stops_on_failure and branch.group in failed:
                    return
                part = replace(job, branch=branch)
                # An activity costs a tenth of a workflow, so a branch becomes one only to wait.
                wait = await _advance(part)
                if wait.branches or wait.seconds:
                    name = sha256(branch.scope.encode()).hexdigest()[:16]
                    wait = await workflow.execute_child_workflow(
                        Driver.run,
                        replace(part, wait=wait),
                        id=f"anabranch/{job.run}/{name}",
                        task_timeout=TASK_TIMEOUT,
                    )
                if wait.failed:
                    failed.add(branch.group)

        await asyncio.gather(*map(run, branches))
