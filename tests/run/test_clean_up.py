"""A cancellation leaves nothing behind: no clean-up that is still going, and no lease."""

import asyncio
import sys
import threading
from contextlib import suppress

import pytest
from support.ledger import GO, effect, settle

import anabranch as ab
from anabranch.stores import open_store


def cleaning_up(log, clean_up):
    """A workflow that waits to be cancelled, and the event that says that it does."""
    began = asyncio.Event()

    @ab.workflow
    async def part(session):
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            try:
                await clean_up(session)
            finally:
                log.append("unwound")

    return part, began


def gathering(part):
    @ab.workflow
    async def both(session):
        await asyncio.gather(part.acall(session), asyncio.Event().wait())

    return both


async def test_code_goes_on_only_after_the_clean_up_of_a_cancelled_gather(log):
    async def release(session):
        await asyncio.sleep(0.05)
        await effect(log, "release").acall(session)

    part, began = cleaning_up(log, release)

    @ab.workflow
    async def flow(session):
        task = asyncio.ensure_future(gathering(part).acall(session))
        await began.wait()
        task.cancel()
        await asyncio.wait([task])
        log.append("went on")
        return session

    await ab.arun(flow, GO)
    assert log == ["release 1", "unwound", "went on"]


async def racing(session, part, began):
    @ab.workflow
    async def winner(session):
        await began.wait()
        return session

    await ab.arace(session, [part, winner])


async def leaving_a_task(session, part, began):
    task = asyncio.ensure_future(part.acall(session))
    await began.wait()
    task.cancel()
    await asyncio.sleep(0)


@pytest.mark.parametrize("stopping", [racing, leaving_a_task])
async def test_cancelling_a_run_ends_a_clean_up_that_was_under_way(log, stopping):
    unwinding = asyncio.Event()

    async def never_ending(session):
        await asyncio.sleep(0.02)
        unwinding.set()
        await asyncio.Event().wait()

    part, began = cleaning_up(log, never_ending)

    @ab.workflow
    async def flow(session):
        await stopping(session, part, began)
        return session

    running = asyncio.ensure_future(ab.arun(flow, GO))
    await unwinding.wait()
    running.cancel()
    await asyncio.wait([running])
    assert (running.cancelled(), log) == (True, ["unwound"])


async def test_a_clean_up_that_is_cancelled_twice_makes_no_call_off_the_record(log):
    pay = effect(log)
    unwinding, run_ended, all_ended = (asyncio.Event() for _ in range(3))

    async def paying_late(session):
        unwinding.set()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(run_ended.wait(), 1)
            await pay.acall(session)
        finally:
            all_ended.set()

    part, began = cleaning_up([], paying_late)

    @ab.workflow
    async def flow(session):
        task = asyncio.ensure_future(part.acall(session))
        for event in (began, unwinding):
            await event.wait()
            task.cancel()
        await asyncio.wait([task])
        return session

    await ab.arun(flow, GO)
    recorded = list(log)
    run_ended.set()
    await all_ended.wait()
    assert log == recorded


class SlowToLease:
    """A store that keeps back its first lease of one part of a run, until told to hand it over."""

    def __init__(self, part):
        self.store = open_store(None)
        self.part = part
        self.has_leased = threading.Event()
        self.hands_over = threading.Event()

    def __getattr__(self, name):
        return getattr(self.store, name)

    def acquire(self, run, part="", *, steal=False):
        lease = self.store.acquire(run, part, steal=steal)
        if part == self.part:
            self.has_leased.set()
            self.hands_over.wait()
        return lease


@pytest.mark.parametrize("part", ["", "family"])
def test_a_loop_that_closes_while_a_lease_is_being_taken_gives_it_back(log, part):
    flow = ab.workflow(effect(log, approve=True).call)
    ab.run(flow, GO, id="old")
    settle(ab.run(flow, reuse="old", id="new"))
    store = SlowToLease(part)

    async def main():
        running = asyncio.ensure_future(ab.arun(flow, id="new", store=store))
        await asyncio.to_thread(store.has_leased.wait)
        asyncio.get_running_loop().call_later(0.05, store.hands_over.set)
        return running

    try:
        assert asyncio.run(main()).cancelled()
    finally:
        store.hands_over.set()
    assert (ab.run(flow, id="new").status, log) == ("done", ["pay 1"])


async def test_what_was_recorded_before_a_cancellation_is_not_taken_for_its_clean_up():
    drawn = []
    callers = []

    @ab.workflow
    async def asking(session):
        return await ab.aask(session, "Go on?")

    @ab.step
    async def inserted() -> None:
        pass

    def flow(*, is_edited):
        @ab.workflow
        async def drawing(session):
            if is_edited:
                await inserted()
            drawn.append(ab.random())
            return session

        @ab.workflow
        async def both(session):
            if callers:  # as when the cancellation is still on its way here
                callers.pop().cancel()
                with suppress(asyncio.CancelledError):
                    await asyncio.Event().wait()
            await asyncio.gather(asking.acall(session), drawing.acall(session))
            return await ab.aask(session, "Done?")

        return both

    settle(await ab.arun(flow(is_edited=False), GO, id="r"))
    resume = asyncio.ensure_future(ab.arun(flow(is_edited=False), id="r"))
    callers.append(resume)
    await asyncio.wait([resume])
    await ab.arun(flow(is_edited=True), id="r", upgrade=True)
    assert len(drawn) > 1
    assert set(drawn) == {drawn[0]}


async def ends(task):
    """Whether the task ends by itself. If not, all tasks are cancelled, so that the test ends."""
    _, hanging = await asyncio.wait([task], timeout=60)
    while not task.done():
        for one in asyncio.all_tasks() - {asyncio.current_task()}:
            one.cancel()
        await asyncio.sleep(0.01)
    return not hanging


@pytest.mark.parametrize("is_gathered", [False, True])
async def test_a_clean_up_calls_its_tools_after_the_stream_was_left(log, is_gathered):
    async def release(session):
        await effect(log, "unlock").acall(session)
        await effect(log, "release").acall(session)

    part, began = cleaning_up(log, release)

    async def leave():
        async with ab.stream(gathering(part) if is_gathered else part, GO):
            await began.wait()

    assert await ends(asyncio.ensure_future(leave()))
    assert log == ["unlock 1", "release 1", "unwound"]


async def test_a_store_that_raises_stop_iteration_fails_the_call():
    class Exhausted(SlowToLease):
        def acquire(self, run, part="", *, steal=False):
            return next(iter(()))

    with pytest.raises(RuntimeError, match="StopIteration"):
        await ab.arun(ab.workflow(lambda session: session), GO, store=Exhausted(""))


async def test_a_deadline_inside_a_clean_up_bounds_it(log):
    @ab.tool
    async def never_ending() -> None:
        await asyncio.Event().wait()

    async def release(session):
        with ab.timeout(0.05):
            await never_ending.acall(session)

    part, began = cleaning_up(log, release)
    running = asyncio.ensure_future(ab.arun(gathering(part), GO))
    await began.wait()
    running.cancel()
    assert await ends(running)
    assert (running.cancelled(), log) == (True, ["unwound"])


async def test_a_clean_up_awaits_a_shielded_call_after_the_stream_was_left(log):
    began = asyncio.Event()

    @ab.workflow
    async def flow(session):
        saving = asyncio.ensure_future(effect(log, "save").acall(session))
        began.set()
        try:
            return await asyncio.shield(saving)
        finally:
            await saving

    async def leave():
        async with ab.stream(flow, GO):
            await began.wait()

    assert await ends(asyncio.ensure_future(leave()))


async def within_timeout(flow, session):
    async with ab.timeout(60):
        return await flow.acall(session)


async def within_wait_for(flow, session):
    return await asyncio.wait_for(flow.acall(session), 60)


BEFORE_3_12 = pytest.mark.skipif(sys.version_info < (3, 12), reason="It can lose a cancellation.")


@pytest.mark.parametrize(
    "within", [within_timeout, pytest.param(within_wait_for, marks=BEFORE_3_12)]
)
async def test_a_run_that_is_cancelled_as_a_timed_call_returns_goes_no_further(log, within):
    async def cancelled_after(rounds):
        def count_down(left):
            if left:
                asyncio.get_running_loop().call_soon(count_down, left - 1)
            else:
                running.cancel()

        @ab.workflow
        async def quote(session):
            count_down(rounds)
            return session

        @ab.workflow
        async def order(session):
            await within(quote, session)
            await asyncio.sleep(0.2)
            return await effect(log).acall(session)

        running = asyncio.ensure_future(ab.arun(order, GO))
        await asyncio.wait([running])
        return running.cancelled()

    for rounds in range(20):
        assert (await cancelled_after(rounds), log) == (True, []), rounds
