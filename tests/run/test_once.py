"""A tool that is not repeatable runs once, and a gated one only on a person's word."""

import asyncio
import contextlib
import threading

import pytest
from support.core import using

import anabranch as ab
from anabranch.stores.care import remove
from anabranch.testing import ScriptedModel, call

GO = ab.Session("go")


@pytest.fixture
def log():
    return []


@pytest.fixture
def pay(log):
    @ab.tool
    def pay(amount: int) -> int:
        log.append(amount)
        return amount

    return pay


def paying(pay, amount, before=lambda session: session):
    return ab.workflow(lambda session: pay.call(before(session), amount=amount))


def asking(session):
    return ab.ask(session, "Ready?")


def test_a_rerun_of_a_rerun_knows_what_the_first_run_did(pay, log):
    ab.run(paying(pay, 1), GO, id="a")
    with pytest.raises(ab.Diverged):
        ab.run(paying(pay, 2), reuse="a", id="stopped")
    ab.run(ab.workflow(lambda session: session), reuse="stopped", id="without")
    for earlier in ("stopped", "without"):
        with pytest.raises(ab.Diverged, match="redo"):
            ab.run(paying(pay, 2), reuse=earlier)
        assert ab.run(paying(pay, 1), reuse=earlier).result.output == 1
    assert log == [1]


def test_a_result_is_taken_once_along_a_chain_of_reruns(pay, log):
    ab.run(paying(pay, 1), GO, id="a")
    ab.run(paying(pay, 1), reuse="a", id="b")
    ab.run(ab.Sequential(paying(pay, 1), paying(pay, 1)), reuse="b")
    assert log == [1, 1]


def test_a_rerun_of_an_unfinished_rerun_loses_no_paid_call():
    agent, model = ab.Agent("x"), ScriptedModel(lambda request: "hi")
    ab.run(agent, GO, id="a", model=model)
    ab.run(ab.workflow(asking), reuse="a", id="b")
    assert ab.run(agent, reuse="b").usage.requests == 0


def test_a_rerun_whose_earlier_run_was_removed_repeats_nothing_unasked(pay, log):
    ab.run(paying(pay, 1), GO, id="a")
    flow = paying(pay, 1, asking)
    run = ab.run(flow, reuse="a")
    remove("a")
    run.answer(run.pending[0].id, "yes")
    with pytest.raises(ab.Diverged, match="redo"):
        ab.run(flow, id=run.id)
    assert log == [1]


def test_a_rerun_does_not_take_the_failure_that_ended_the_run():
    down = [True]

    @ab.tool(repeatable=True)
    def fetch() -> str:
        if down:
            raise ConnectionError(down.pop())
        return "up"

    flow = ab.workflow(fetch.call)
    with pytest.raises(ab.ToolError):
        ab.run(flow, GO, id="a")
    assert ab.run(flow, reuse="a").result.output == "up"


@pytest.mark.parametrize("version", [1, 2])
def test_a_call_that_timed_out_is_unknown_on_resume_even_if_the_tool_was_changed(log, version):
    async def send() -> None:
        log.append(1)
        await asyncio.sleep(60 * (len(log) == 1))

    def flow(version):
        return ab.workflow(ab.tool(send, timeout=0.05, version=version).call)

    with pytest.raises(ab.ToolError, match="Timed out"):
        ab.run(flow(1), GO, id="r")
    run = ab.run(flow(version), id="r")
    assert ([item.kind for item in run.pending], log) == (["unknown"], [1])
    with pytest.raises(ab.Diverged, match="redo"):
        ab.run(flow(version), reuse="r")
    run.approve(run.pending[0].id)
    assert (ab.run(flow(version), id="r").status, log) == ("done", [1, 1])


def test_a_tool_that_the_budget_cut_short_is_unknown_on_resume(log):
    @ab.tool
    def pay_and_thank() -> str:
        log.append(1)
        return ab.Agent("Thank them.")(ab.Session("Paid.")).text

    flow, model = ab.workflow(pay_and_thank.call), ScriptedModel("Thanks.")
    with pytest.raises(ab.BudgetExceeded):
        ab.run(flow, GO, id="r", model=model, budget=ab.Budget(requests=0))
    run = ab.run(flow, id="r", budget=ab.Budget())
    assert ([item.kind for item in run.pending], log) == (["unknown"], [1])


def test_an_unknown_call_that_was_given_up_is_not_made_by_the_next_resume(log):
    @ab.tool
    def send() -> None:
        log.append(1)
        if len(log) == 1:
            raise KeyboardInterrupt

    flow = ab.workflow(send.call)
    with pytest.raises(KeyboardInterrupt):
        ab.run(flow, GO, id="r")
    for _ in range(2):
        run = ab.run(flow, id="r")
        assert log == [1]
        run.reject(run.pending[0].id)
        with pytest.raises(ab.ToolError, match="not to run it again"):
            ab.run(flow, id="r")


def test_a_failure_that_a_branch_handled_is_not_tried_again_for_its_sibling_s(log):
    down = [True]

    @ab.tool
    def send() -> None:
        log.append(1)
        raise ValueError("Declined.")

    def careful(session):
        with contextlib.suppress(ab.ToolError):
            return send.call(session)
        return session

    def other(session):
        if down:
            raise ConnectionError(down.pop())
        return session

    flow = ab.workflow(lambda s: s.merge(*ab.parallel(s, [careful, other], limit=1)))
    with pytest.raises(ConnectionError):
        ab.run(flow, GO, id="r")
    assert (ab.run(flow, id="r").status, log) == ("done", [1])


def shell(log, approve):
    @ab.tool(approve=approve)
    def run(command: str) -> None:
        log.append(command)

    return ab.workflow(lambda session: run.call(session, command="rm x"))


@pytest.mark.parametrize(
    "approve",
    [
        lambda command, word="rm": word in command,
        lambda args: "rm" in args["command"],
        lambda **args: "rm" in args["command"],
    ],
)
def test_every_form_of_a_predicate_gets_the_arguments(log, approve):
    assert (ab.run(shell(log, approve), GO).status, log) == ("paused", [])


def test_a_predicate_with_a_misspelt_parameter_lets_nothing_through(log):
    with pytest.raises(ab.UsageError, match=r"cmd.*command"):
        ab.run(shell(log, lambda cmd: "rm" in cmd), GO)
    assert log == []


def test_a_rejection_stands_though_the_predicate_has_changed_its_mind(log):
    run = ab.run(shell(log, lambda: True), GO)
    run.reject(run.pending[0].id)
    with pytest.raises(ab.ToolError, match="rejected"):
        ab.run(shell(log, lambda: False), id=run.id)
    assert log == []


def test_changing_one_argument_leaves_the_others_as_they_were(log):
    @ab.tool(approve=True)
    def upload(data: bytes, to: str) -> None:
        log.append((data, to))

    flow = ab.workflow(lambda session: upload.call(session, data=b"\xff", to="production"))
    run = ab.run(flow, GO)
    run.approve(run.pending[0].id, args={"to": "test"})
    ab.run(flow, id=run.id)
    assert log == [(b"\xff", "test")]


def test_a_call_that_was_never_awaited_does_not_outlive_its_workflow(pay, log):
    tasks = []

    async def careless(session):
        tasks.append(asyncio.ensure_future(pay.acall(session, amount=1)))
        return session

    async def rest(session):
        await asyncio.wait(tasks)
        return session

    ab.run(ab.Sequential(careless, rest), GO)
    assert log == []


def test_a_model_is_told_that_a_call_which_timed_out_may_have_happened():
    async def send() -> None:
        await asyncio.sleep(60)

    agent = ab.Agent("x", ScriptedModel(using(call("send"))), tools=[ab.tool(send, timeout=0.01)])
    assert "may have taken effect" in agent(GO).chunks[-2].text


def test_a_cancellation_just_before_a_pause_ends_the_run():
    def flow(session):
        ab.load_run("r").cancel()
        return asking(session)

    assert ab.run(ab.workflow(flow), GO, id="r").status == "cancelled"


def test_a_call_cut_off_after_a_failure_is_not_replaced_by_a_changed_one():
    paid, broken, failed, started = [], [True], threading.Event(), threading.Event()

    @ab.tool
    async def pay(amount: int) -> None:
        paid.append(amount)
        started.set()
        await asyncio.sleep(60 * len(broken))

    @ab.step
    def check():
        if broken:
            raise ConnectionError

    def flow(amount):
        def failing(session):
            try:
                check()
            finally:
                failed.set()
                started.wait(60)
            return session

        def paying(session):
            failed.wait(60)
            return pay.call(session, amount=amount)

        return ab.workflow(lambda session: ab.parallel(session, [failing, paying])[1])

    with pytest.raises(ConnectionError):
        ab.run(flow(1), ab.Session("go"), id="r")
    broken.clear()
    with pytest.raises(ab.Diverged):
        ab.run(flow(2), id="r")
    assert ([item.kind for item in ab.run(flow(1), id="r").pending], paid) == (["unknown"], [1])
