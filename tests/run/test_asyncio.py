"""Invariants 9 and 10 under plain asyncio: what was stopped stays stopped."""

import asyncio
import time
from contextlib import suppress

import pytest
from support.ledger import GO, broken, effect, settle, texts

import anabranch as ab
from anabranch.testing import ScriptedModel


class Fraud(Exception):
    pass


async def gathered(*calls):
    return await asyncio.gather(*calls)


async def grouped(*calls):
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(one) for one in calls]
    except ExceptionGroup as failures:
        frauds, others = failures.split(Fraud)
        if others:
            raise
        raise frauds.exceptions[0] from None
    return [task.result() for task in tasks]


def to_the_end(flow, **options):
    """Resumes after each pause, and checks that every state replays."""
    run = ab.run(flow := ab.workflow(flow), GO, **options)
    while run.status == "paused":
        assert ab.replay(flow, run.id).status == "paused"
        run = ab.run(flow, id=settle(run))
    assert ab.replay(flow, run.id).result == run.result
    return run


@pytest.mark.parametrize("at_once", [gathered, grouped])
def test_a_sibling_that_a_failure_stopped_stays_stopped(log, at_once):
    ship, until = effect(log, "ship"), []

    @ab.step
    async def check():
        while not until:
            await asyncio.sleep(0.01)
        raise Fraud

    @ab.workflow
    async def shipping(session):
        until.append(True)
        await asyncio.sleep(60 * (len(until) == 1))  # on a resume, its wait is over
        return await ship.acall(session)

    @ab.workflow
    async def order(session):
        await at_once(shipping.acall(session), check())
        return session

    def flow(session):
        with suppress(Fraud):
            order(session)
        return ab.ask(session, "Refuse it?")

    to_the_end(flow)
    assert log == []


@pytest.mark.parametrize("at_once", [gathered, grouped])
def test_a_sibling_goes_on_once_the_failure_that_stopped_it_is_tried_afresh(log, at_once):
    ship, check = effect(log, "ship"), broken(Fraud)

    @ab.workflow
    async def shipping(session):
        await ab.asleep(0.3)
        return await ship.acall(session)

    @ab.step
    async def checking():
        check()

    @ab.workflow
    async def flow(session):
        return (await at_once(shipping.acall(session), checking()))[0]

    with pytest.raises(Fraud):
        ab.run(flow, GO, id="r")
    check.mend()
    assert (ab.run(flow, id="r").status, log) == ("done", ["ship 1"])


@pytest.mark.parametrize("at_once", [gathered, grouped])
def test_approvals_come_back_together_and_cancel_nobody(log, at_once):
    pay = effect(log, approve=True)

    @ab.tool
    async def transfer() -> None:
        log.append("debit")
        await asyncio.sleep(0.1)
        log.append("credit")

    @ab.workflow
    async def flow(session):
        calls = pay.acall(session, amount=1), transfer.acall(session), pay.acall(session, amount=2)
        return session.merge(*await at_once(*calls))

    run = ab.run(flow, GO)
    first, second = run.pending
    assert log == ["debit", "credit"]
    run.approve(second.id)
    assert ab.run(flow, id=run.id).pending == [first]
    assert ab.run(flow, id=settle(run)).status == "done"
    assert log == ["debit", "credit", "pay 2", "pay 1"]


def test_a_task_group_s_failure_lets_a_payment_under_way_finish(log):
    @ab.tool
    async def transfer() -> None:
        log.append("debit")
        await asyncio.sleep(0.1)
        log.append("credit")

    @ab.step
    async def check():
        while not log:
            await asyncio.sleep(0.001)
        raise Fraud

    async def flow(session):
        with suppress(Fraud):
            await grouped(transfer.acall(session), check())
        return session

    to_the_end(flow)
    assert log == ["debit", "credit"]


def failing_after(seconds):
    @ab.step
    async def fail(which: str):
        await asyncio.sleep(seconds)
        raise Fraud(which)

    return fail


@pytest.mark.parametrize("at_once", [gathered, grouped])
def test_the_failure_that_came_first_comes_first_again(at_once):
    async def flow(session):
        try:
            await at_once(failing_after(0.3)("slow"), failing_after(0)("quick"))
        except Fraud as error:
            await asyncio.sleep(0.4)  # under gather, the other fails meanwhile
            return await ab.aask(session, f"{error} failed. Go on?")

    assert texts(to_the_end(flow)) == ["go", "quick failed. Go on?", "yes"]


def slow_agent(seconds, text):
    return ab.Agent(text, ScriptedModel(lambda request: asyncio.sleep(seconds, text)))


def test_as_completed_and_wait_see_the_recorded_order():
    agents = [slow_agent(0.1 * (3 - n), str(n)) for n in range(4)]

    async def flow(session):
        order = [
            (await one).text for one in asyncio.as_completed([a.acall(session) for a in agents])
        ]
        tasks = [asyncio.create_task(agent.acall(session)) for agent in agents]
        done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in others:
            task.cancel()
        return await ab.aask(session, f"{order} {[task.result().text for task in done]}")

    assert sorted(texts(to_the_end(flow))[1]) == sorted("['0', '1', '2', '3'] ['3']")


async def by_wait_for(work, seconds):
    return await asyncio.wait_for(work, seconds)


async def by_timeout(work, seconds):
    async with asyncio.timeout(seconds):
        return await work


@pytest.mark.parametrize(("limited", "seconds"), [(by_wait_for, 5.5), (by_timeout, 0.2)])
def test_a_call_that_timed_out_does_so_again(limited, seconds):
    model = ScriptedModel(lambda request: asyncio.sleep(60 * (len(model.requests) == 1), "late"))

    @ab.workflow
    async def flow(session):
        try:
            return await limited(ab.Agent("x", model).acall(session), seconds)
        except TimeoutError:
            return session.say("Too slow.")

    run = ab.run(flow, GO)
    assert (ab.replay(flow, run.id).result.text, len(model.requests)) == ("Too slow.", 1)


@pytest.mark.parametrize("limited", [by_wait_for, by_timeout])
def test_a_time_out_that_ended_the_run_is_tried_afresh(limited):
    model = ScriptedModel(lambda request: asyncio.sleep(60 * (len(model.requests) == 1), "ok"))

    def flow(seconds):
        async def forward(session):
            return await limited(ab.Agent("x", model).acall(session), seconds)

        return ab.workflow(forward)

    with pytest.raises(TimeoutError):
        ab.run(flow(0.5), GO, id="r")
    assert ab.run(flow(60), id="r").result.text == "ok"


@pytest.mark.parametrize("limited", [by_wait_for, by_timeout])
def test_a_call_that_was_in_time_is_so_however_slowly_it_is_replayed(limited):
    def flow(seconds, delay):
        inner = ab.workflow(lambda session: time.sleep(delay) or slow_agent(0, "ok")(session))

        async def forward(session):
            return await limited(inner.acall(session), seconds)

        return ab.workflow(forward)

    run = ab.run(flow(60, 0), GO)
    assert ab.replay(flow(0.01, 0.2), run.id).result == run.result


def test_changed_code_that_no_longer_stops_a_stopped_call_does_not_hang(monkeypatch):
    monkeypatch.setattr("anabranch._run.turns.PATIENCE_SECONDS", 0.1)

    def flow(seconds):
        async def forward(session):
            with suppress(TimeoutError):
                await asyncio.wait_for(slow_agent(60, "late").acall(session), seconds)
            return await ab.aask(session, "Go on?")

        return ab.workflow(forward)

    id = settle(ab.run(flow(0.1), GO))
    for attempt in (ab.run, ab.replay):
        with pytest.raises(ab.Diverged, match="no longer awaits or cancels"):
            attempt(flow(None), id=id)
    assert ab.run(flow(None), id=id, upgrade=True).status == "done"


def test_a_timer_that_began_before_earlier_calls_is_waited_out(monkeypatch):
    monkeypatch.setattr("anabranch._run.turns.PATIENCE_SECONDS", 0.5)

    async def flow(session):
        with suppress(TimeoutError):
            async with asyncio.timeout(1.5):
                session = await slow_agent(1.3, "first").acall(session)
                session = await slow_agent(60, "late").acall(session)
        return session

    assert "late" not in texts(to_the_end(flow))


def test_calls_that_feed_each_other_resume():
    async def flow(session):
        queue = asyncio.Queue()

        @ab.workflow
        async def producer(session):
            queue.put_nowait("item")
            return await ab.aask(session, "More?")

        @ab.workflow
        async def consumer(session):
            return await slow_agent(0, await queue.get()).acall(session)

        return session.merge(*await gathered(producer.acall(session), consumer.acall(session)))

    assert texts(to_the_end(flow))[-1] == "item"


def test_a_caught_failure_stays_caught_when_its_handler_meets_an_outage(log):
    ship, down, checks = effect(log, "ship"), broken(OSError), []

    @ab.step
    def check():
        checks.append(1)
        if len(checks) == 1:
            raise Fraud

    def flow(session):
        late = ab.Sequential(lambda s: ab.sleep(1) or s, ship.call)
        try:
            return ab.parallel(session, [late, lambda s: check() or s])[0]
        except Fraud:
            ab.step(down)()
            return session.say("Reported.")

    with pytest.raises(OSError):
        ab.run(ab.workflow(flow), GO, id="r")
    down.mend()
    assert (ab.run(ab.workflow(flow), id="r").result.text, log) == ("Reported.", [])


def test_a_branch_cleans_up_although_a_sibling_is_given_time_to_finish(log):
    unlock = effect(log, "unlock")

    @ab.tool
    async def pay() -> None:
        log.append("paying")
        await asyncio.sleep(0.5)

    async def locked(session):
        try:
            await asyncio.sleep(0.2)
            return await slow_agent(60, "late").acall(session)
        finally:
            await unlock.acall(session)

    async def failing(session):
        while not log:
            await asyncio.sleep(0.001)
        raise Fraud

    with pytest.raises(Fraud):
        ab.run(ab.workflow(lambda s: ab.parallel(s, [pay.acall, locked, failing])[0]), GO)
    assert log == ["paying", "unlock 1"]


def test_a_pause_that_came_in_time_does_so_in_a_slow_replay():
    delay = []

    @ab.workflow
    def part(session):
        time.sleep(sum(delay))
        return ab.ask(session, "Ok?")

    @ab.workflow
    async def flow(session):
        try:
            return await asyncio.wait_for(part.acall(session), 0.01 if delay else 60)
        except TimeoutError:
            return await ab.aask(session, "Too late?")

    assert ab.run(flow, GO, id="r").status == "paused"
    delay.append(0.1)
    assert [item.question for item in ab.replay(flow, "r").pending] == ["Ok?"]
