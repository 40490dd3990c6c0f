"""Invariant 9 under exceptions, cancellations and reruns."""

import asyncio
import functools
import random
import subprocess
import threading
import time
import urllib.error
from contextlib import suppress

import httpx
import pytest
from support.core import using
from support.ledger import GO, all_of, broken, effect, settle

import anabranch as ab
from anabranch.testing import ScriptedModel, call


def fails(flow, error, **options):
    with pytest.raises(error) as raised:
        ab.run(flow, GO, id="r", **options)
    return raised.value


def after_the_handler(pay, bug, session):
    with suppress(ab.ToolError):
        pay.call(session)
    bug()


def inside_the_handler(pay, bug, session):
    try:
        pay.call(session)
    except ab.ToolError:
        bug()


def in_an_inner_workflow(pay, bug, session):
    with suppress(ab.ToolError):
        ab.workflow(pay.call)(session)
    bug()


def collected(pay, bug, session):
    ab.parallel(session, [pay.call], errors="collect")
    bug()


def beside_the_failure(pay, bug, session):
    results = ab.parallel(session, [pay.call, lambda s: ab.step(bug)() or s], errors="collect")
    if isinstance(results[1], ab.Failure):
        raise results[1].error


def as_a_race_s_loser(pay, bug, session):
    ab.race(session, [pay.call, lambda s: ab.sleep(0.1) or s])
    bug()


@pytest.mark.parametrize(
    "course",
    [
        after_the_handler,
        inside_the_handler,
        in_an_inner_workflow,
        collected,
        beside_the_failure,
        as_a_race_s_loser,
    ],
)
def test_a_failure_that_the_code_caught_is_replayed(log, course):
    pay, bug = effect(log, raises=ValueError("Declined.")), broken()
    flow = ab.workflow(lambda session: course(pay, bug, session) or session)
    for _ in range(3):
        fails(flow, KeyError)
    bug.mend()
    assert (ab.run(flow, id="r").status, log) == ("done", ["pay 1"])
    assert ab.replay(flow, "r").status == "done"


def test_a_step_s_failure_that_was_caught_just_before_an_outage_is_replayed(log):
    @ab.step
    def look():
        log.append("look")
        raise LookupError

    def flow(session):
        with suppress(LookupError):
            look()
        return ab.Agent("x")(session)

    fails(ab.workflow(flow), ab.ModelError, model=ScriptedModel(ab.ModelError("down"), "up"))
    assert (ab.run(ab.workflow(flow), id="r").result.text, log) == ("up", ["look"])


@pytest.mark.parametrize("stated", [True, False])
def test_an_outage_that_the_code_reports_in_its_own_words_is_tried_afresh(stated):
    def flow(session):
        try:
            return ab.Agent("x")(session)
        except ab.ModelError as error:
            raise RuntimeError("No model.") from (error if stated else None)

    fails(ab.workflow(flow), RuntimeError, model=ScriptedModel(ab.ModelError("down"), "up"))
    assert ab.run(ab.workflow(flow), id="r").result.text == "up"


def test_raising_one_collected_outage_tries_them_all_afresh():
    down = broken(ab.ModelError)

    def flow(session):
        results = ab.parallel(session, [ab.Agent("x")] * 5, errors="collect")
        for result in results:
            if isinstance(result, ab.Failure):
                raise result.error
        return session.merge(*results)

    fails(ab.workflow(flow), ab.ModelError, model=ScriptedModel(lambda request: down() or "up"))
    down.mend()
    assert len(ab.run(ab.workflow(flow), id="r").result.chunks) == 6


def reworded():
    error = ab.ToolError("The bank is slow.")
    error.__context__ = TimeoutError()
    return error


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError(),
        httpx.ReadTimeout("slow"),
        subprocess.TimeoutExpired("charge", 1),
        urllib.error.URLError(TimeoutError()),
        type("DeadlineExceeded", (Exception,), {})(),
        ExceptionGroup("both", [KeyError(), TimeoutError()]),
        reworded(),
    ],
    ids=repr,
)
def test_a_time_out_is_an_unknown_outcome(log, error):
    flow = ab.workflow(effect(log, raises=error).call)
    assert "may have taken effect" in str(fails(flow, ab.ToolError))
    for _ in range(2):
        run = ab.run(flow, id="r")
        assert ([item.kind for item in run.pending], log) == (["unknown"], ["pay 1"])
    run.answer(run.pending[0].id, "It went through.")
    assert (ab.run(flow, id="r").result.output, log) == ("It went through.", ["pay 1"])


def test_any_other_error_that_ends_the_run_says_that_a_resume_calls_the_tool_again():
    keys = []

    @ab.tool
    def pay(ctx: ab.ToolContext) -> None:
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise ConnectionRefusedError

    error = fails(ab.workflow(pay.call), ab.ToolError)
    assert "pay is not repeatable, and a resume will call it again." in str(error)
    assert str(ab.load_run("r").error) == str(error)
    assert (ab.run(ab.workflow(pay.call), id="r").status, keys) == ("done", [keys[0]] * 2)


def with_cleanup(log, check, *, amount=1, **options):
    pay, ship = effect(log, **options), effect(log, "ship")

    @ab.workflow
    def flow(session):
        try:
            check()
            session = ship.call(session, amount=7)
        finally:
            session = pay.call(session, amount=amount)
        return session

    return flow


@pytest.mark.parametrize("made", [ab.step, lambda check: check])
@pytest.mark.parametrize("edit", [{}, {"version": 2}])
def test_clean_up_that_has_run_is_not_run_again_further_on(log, edit, made):
    check = broken()
    for _ in range(2):
        fails(with_cleanup(log, made(check)), KeyError)
    check.mend()
    run = ab.run(flow := with_cleanup(log, made(check), **edit), id="r")
    assert (run.result.output, log) == ("pay done", ["pay 1", "ship 7"])
    assert ab.replay(flow, "r").result == run.result


@pytest.mark.parametrize("edit", [{"amount": 2}, {"name": "charge"}])
def test_clean_up_that_may_be_the_same_call_waits_for_a_person(log, edit):
    fails(with_cleanup(log, check := broken()), KeyError)
    check.mend()
    run = ab.run(flow := with_cleanup(log, check, **edit), id="r")
    assert 'already called pay({"amount": 1})' in run.pending[0].question
    assert log == ["pay 1", "ship 7"]
    assert (ab.run(flow, id=settle(run)).status, len(log)) == ("done", 3)


def failing_with_clean_up(log):
    """A function of a Session that calls `release` in its `finally`, and the bug that fails it."""
    release, bug = effect(log, "release"), broken()

    def guarded(session):
        try:
            ab.step(bug)()
        finally:
            release.call(session)
        return session

    return guarded, bug


@pytest.mark.parametrize("edit", ["inserted", "removed", "renamed"])
def test_clean_up_is_not_run_again_when_an_edit_moves_its_workflow(log, edit):
    guarded, bug = failing_with_clean_up(log)
    idle = ab.workflow(lambda session: session)

    def flow(before, name):
        guarded.__name__ = name
        layers = [*before, ab.workflow(guarded)]
        return ab.workflow(lambda session: [layer(session) for layer in layers][-1])

    fails(flow([idle], "guarded"), KeyError)
    bug.mend()
    before = {"inserted": [idle, idle], "removed": []}.get(edit, [idle])
    edited = flow(before, "careful" if edit == "renamed" else "guarded")
    assert (ab.run(edited, id="r").status, log) == ("done", ["release 1"])
    assert ab.replay(edited, "r").status == "done"


async def test_clean_up_is_not_run_again_when_its_workflow_moves_behind_a_gather(log):
    guarded, bug = failing_with_clean_up(log)
    idle = ab.workflow(lambda session: session)

    def flow(before):
        async def forward(session):
            await asyncio.gather(idle.acall(session), idle.acall(session))
            for layer in [*before, ab.workflow(guarded)]:
                session = await layer.acall(session)
            return session

        return ab.workflow(forward)

    with pytest.raises(KeyError):
        await ab.arun(flow([idle]), GO, id="r")
    bug.mend()
    assert ((await ab.arun(flow([]), id="r")).status, log) == ("done", ["release 1"])


def test_an_edited_tool_that_finished_beside_the_failure_is_not_called_again(log):
    check, failed = broken(), threading.Event()

    def flow(version):
        def failing(session):
            try:
                return ab.step(check)() or session
            finally:
                failed.set()

        def paying(session):
            failed.wait(60)
            return effect(log, version=version).call(session)

        def forward(session):
            first, second = ab.parallel(session, [failing, paying], errors="collect")
            if isinstance(first, ab.Failure):
                raise first.error
            return second

        return ab.workflow(forward)

    fails(flow(1), KeyError)
    check.mend()
    with pytest.raises(ab.Diverged, match="upgrade"):
        ab.run(flow(2), id="r")
    assert (ab.run(flow(2), id="r", upgrade=True).status, log) == ("done", ["pay 1"])


def test_a_time_drawn_in_clean_up_is_not_given_to_the_retried_work():
    check, times = broken(), []

    @ab.workflow
    def flow(session):
        try:
            ab.step(check)()
            times.append(ab.random())
        finally:
            look = ab.step(lambda: 0)
            times.append((look(), ab.random())[1])
        return session

    fails(flow, KeyError)
    check.mend()
    ab.run(flow, id="r")
    assert len(set(times)) == 3


async def test_clean_up_after_an_interruption_is_not_run_again(log):
    started, pay = asyncio.Event(), effect(log)

    async def reply(request):
        if not started.is_set():
            started.set()
            await asyncio.sleep(60)
        return "ok"

    @ab.workflow
    async def flow(session):
        try:
            agent = ab.Agent("x")
            session = await agent.acall(await agent.acall(session))
        finally:
            session = await pay.acall(session)
        return session

    running = asyncio.create_task(ab.arun(flow, GO, id="r", model=ScriptedModel(reply)))
    await started.wait()
    running.cancel()
    await asyncio.wait([running])
    assert log == ["pay 1"]
    assert ((await ab.arun(flow, id="r")).status, log) == ("done", ["pay 1"])


def test_a_step_that_starts_again_finds_its_tool_s_result_wherever_it_calls_it(log):
    pay, check = effect(log), broken()

    @ab.step
    def work():
        with suppress(KeyError):
            check()
            ab.now()  # only the second time, which moves the payment
        pay.call(GO)
        check()

    flow = ab.workflow(lambda session: work() or session)
    fails(flow, KeyError)
    check.mend()
    assert (ab.run(flow, id="r").status, log) == ("done", ["pay 1"])


def test_a_call_that_was_moved_out_of_an_inner_workflow_is_not_made_again(log):
    pay = effect(log)

    def flow(moved):
        inner = ab.workflow(lambda session: session if moved else pay.call(session))
        outer = (lambda s: pay.call(inner(s))) if moved else (lambda s: inner(s))
        return ab.workflow(lambda session: ab.ask(outer(session), "Done?"))

    settle(ab.run(flow(False), GO, id="r"))
    with pytest.raises(ab.Diverged, match="no longer makes its recorded call of pay"):
        ab.run(flow(True), id="r")
    assert (ab.run(flow(True), id="r", upgrade=True).status, log) == ("done", ["pay 1"])


@pytest.fixture
def slow_pay(log):
    started, release = threading.Event(), threading.Event()

    @ab.tool
    def pay() -> str:
        started.set()
        release.wait(60)
        log.append("paid")
        return "receipt"

    yield pay, started, release
    release.set()


def resumed_when_free(flow):
    while True:
        try:
            return ab.run(flow, id="r")
        except ab.RunBusy:
            time.sleep(0.01)


@pytest.mark.parametrize("how", ["cancelled", "a sibling failed"])
def test_a_run_stays_owned_until_its_plain_tool_ends(log, slow_pay, how):
    pay, started, release = slow_pay
    check = broken()

    def other(session):
        started.wait(60)
        if how != "cancelled":
            check()
        return session

    flow = ab.workflow(lambda session: ab.parallel(session, [pay.call, other])[0])

    async def first():
        running = asyncio.create_task(ab.arun(flow, GO, id="r"))
        await asyncio.to_thread(started.wait)
        if how == "cancelled":
            running.cancel()
        await asyncio.gather(running, return_exceptions=True)

    asyncio.run(first())  # so the loop is gone too
    check.mend()
    with pytest.raises(ab.RunBusy):
        ab.run(flow, id="r")
    release.set()
    assert (resumed_when_free(flow).result.output, log) == ("receipt", ["paid"])


def test_a_run_that_pauses_does_not_wait_for_a_tool_that_it_gave_up_on(slow_pay):
    pay, started, _ = slow_pay

    def flow(session):
        ab.race(session, [pay.call, lambda s: started.wait(60) and s])
        return ab.ask(session, "Go on?")

    run = ab.run(ab.workflow(flow), GO)
    assert ab.run(ab.workflow(flow), id=settle(run)).status == "done"


def test_a_rerun_notices_a_renamed_tool(log):
    first = ab.run(ab.workflow(effect(log).call), GO)
    renamed = ab.workflow(effect(log, "charge").call)
    with pytest.raises(ab.Diverged, match=r'called pay.*redo=\["charge"\]'):
        ab.run(renamed, reuse=first.id)
    assert log == ["pay 1"]
    ab.run(renamed, reuse=first.id, redo=["charge"])
    assert log == ["pay 1", "charge 1"]


def test_a_rerun_makes_a_call_that_is_plainly_another(log):
    pay, notify = effect(log), effect(log, "notify")
    first = ab.run(ab.workflow(pay.call), GO)
    ab.run(ab.workflow(lambda s: pay.call(notify.call(s, amount=9))), reuse=first.id)
    assert log == ["pay 1", "notify 9"]


@pytest.fixture
def desk(log):
    model = ScriptedModel(using(call("refund", amount=5)))
    return lambda prompt: ab.Agent(prompt, model, tools=[effect(log, "refund", approve=True)])


def test_a_rollback_after_a_rerun_does_not_pay_again(log, desk):
    settle(ab.run(desk("Old."), GO, id="old"))
    ab.run(desk("New."), id=settle(ab.run(desk("New."), reuse="old", id="new")))
    before = all_of("old")
    with pytest.raises(ab.Diverged, match="run new, a rerun of the same work, has called refund"):
        ab.run(desk("Old."), id="old")
    assert all_of("old") == before
    assert (ab.run(desk("Old."), reuse="new").status, log) == ("done", ["refund 5"])


def test_a_rerun_that_comes_second_says_which_run_paid(log, desk):
    settle(ab.run(desk("Old."), GO, id="old"))
    settle(ab.run(desk("New."), reuse="old", id="new"))
    ab.run(desk("Old."), id="old")
    result = ab.run(desk("New."), id="new").result
    assert (result.chunks[2].text, log) == (
        "(Run old has made this call.)\nrefund done",
        ["refund 5"],
    )


async def test_a_run_and_its_reruns_that_go_on_at_once_pay_once(log, desk):
    settle(await ab.arun(desk("old"), GO, id="old"))
    for id in ("a", "b"):
        settle(await ab.arun(desk(id), reuse="old", id=id))
    resumes = [ab.arun(desk(id), id=id) for id in ("a", "b", "old")]
    outcomes = await asyncio.gather(*resumes, return_exceptions=True)
    assert all(isinstance(one, ab.Run | ab.Diverged | ab.RunBusy) for one in outcomes), outcomes
    for id in ("a", "b", "old"):
        with suppress(ab.Diverged):
            await ab.arun(desk(id), id=id)
    assert log == ["refund 5"]


def stamping(function):
    @functools.wraps(function)
    def wrapper(ctx):
        ctx.workspace.write("out", ctx.workspace.read("in"))
        return function(ctx)

    return wrapper


@stamping
def decorated(ctx: ab.ToolContext) -> str:
    return ctx.run_id[:0]


def hidden(ctx: ab.ToolContext) -> str:
    workspace = next(iter(locals().values())).workspace
    workspace.write("out", workspace.read("in"))
    return ""


@pytest.mark.parametrize("function", [decorated, hidden])
def test_a_rerun_on_other_files_knows_whether_a_tool_used_them(function):
    flow = ab.workflow(ab.tool(function, repeatable=True).call)
    first = ab.run(flow, GO.write("in", "one"))
    assert ab.run(flow, GO.write("in", "two"), reuse=first.id).result.files["out"] == b"two"


def test_a_rerun_on_other_files_reuses_a_tool_that_left_them_alone(log):
    @ab.tool
    def pay(ctx: ab.ToolContext) -> None:
        log.append(ctx.idempotency_key)

    first = ab.run(ab.workflow(pay.call), GO.write("in", "one"))
    ab.run(ab.workflow(pay.call), GO.write("in", "two"), reuse=first.id)
    assert len(log) == 1


@pytest.mark.parametrize("function", [random.random, time.time, time.time_ns])
def test_a_function_written_in_c_can_be_a_step(function):
    flow = ab.workflow(lambda session: session.say(str(ab.step(function)())))
    run = ab.run(flow, GO)
    assert ab.replay(flow, run.id).result == run.result


@pytest.mark.parametrize("base", [ab.Agent, ab.Selector, ab.Compressor])
def test_a_forward_that_would_never_be_called_is_refused(base):
    class Mine(base):
        def forward(self, session):
            return session

    with pytest.raises(ab.UsageError, match=r"Subclass ab\.Workflow"):
        (Mine("x") if base is ab.Agent else Mine())(GO)


def test_a_workflow_that_leaks_a_cancellation_has_failed():
    @ab.workflow
    async def flow(session):
        task = asyncio.create_task(asyncio.sleep(60))
        task.cancel()
        await task

    assert "nobody cancelled the run" in str(fails(flow, ab.Error))
    assert ab.load_run("r").status == "failed"


@pytest.mark.parametrize("ending", ["failure", "cancellation"])
@pytest.mark.parametrize("amount", [1, 2])
@pytest.mark.parametrize("earlier", ["another workflow", "the same workflow"])
async def test_a_task_does_not_take_the_clean_up_of_one_that_starts_later(
    log, ending, amount, earlier
):
    refund, began, is_mended = effect(log, "refund"), asyncio.Event(), []

    @ab.step
    async def check(is_late):
        if is_mended:
            return
        if is_late:
            began.set()
            if ending == "failure":
                raise KeyError
        await asyncio.Event().wait()

    async def order(session, is_late):
        if not is_late:
            await check(is_late)
            return await refund.acall(session, amount=amount)
        try:
            await check(is_late)
        except BaseException:
            await refund.acall(session, amount=1)
            raise
        return session

    async def other(session, is_late):
        return await order(session, is_late)

    first = ab.workflow(other if earlier == "another workflow" else order)

    @ab.workflow
    async def flow(session):
        async with asyncio.TaskGroup() as group:
            group.create_task(first.acall(session, False))
            await asyncio.sleep(0.2)
            group.create_task(ab.workflow(order).acall(session, True))
        return session

    running = asyncio.ensure_future(ab.arun(flow, GO, id="r"))
    await began.wait()
    if ending == "cancellation":
        running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    assert log == ["refund 1"]
    is_mended.append(True)
    run = await ab.arun(flow, id="r")
    assert (run.status, log) == ("done", ["refund 1", f"refund {amount}"])
