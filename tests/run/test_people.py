import asyncio
from dataclasses import dataclass

import pytest
from support.core import using

import anabranch as ab
from anabranch._run.verdicts import checks
from anabranch.models import ToolCall
from anabranch.testing import ScriptedModel, call

GO = ab.Session("go")


@pytest.fixture
def log():
    return []


@pytest.fixture
def agent(log):
    @ab.tool(approve=lambda amount: amount > 0)
    def pay(amount: int, to: str = "ada") -> str:
        log.append((amount, to))
        return f"paid {amount}"

    return ab.Agent("x", tools=[pay])


def results(run):
    return [chunk.text for chunk in run.result.chunks if chunk.kind == "tool_result"]


def test_three_gated_calls_are_settled_in_reverse_order(agent, log):
    model = ScriptedModel(using(*(call("pay", amount=n) for n in (1, 2, 3, 0))))
    run = ab.run(agent, GO, model=model)
    one, two, three = sorted(run.pending, key=lambda item: item.args["amount"])
    assert (run.status, one.kind, one.tool, log) == ("paused", "approval", "pay", [(0, "ada")])
    assert ab.replay(agent, run.id).status == "paused"
    with pytest.raises(ab.Error, match=r"Settle run\.pending"):
        _ = run.result
    run.approve(three.id, args={"to": "bob"}, by="eve")
    run.reject(two.id, "Too much.")
    assert ab.run(agent, id=run.id).pending == [one]
    ab.load_run(run.id).approve(one.id)
    first, second, third, _ = results(ab.run(agent, id=run.id))
    assert (first, log[1:]) == ("paid 1", [(3, "bob"), (1, "ada")])
    assert "Too much." in second and "bob" in third
    assert run.status == "done" and ab.replay(agent, run.id).result == run.result


def test_a_provider_s_call_id_keys_nothing(log):
    read = ab.tool(lambda: log.append("read"), name="read", approve=True)
    delete = ab.tool(lambda: log.append("delete"), name="delete", approve=True)
    reading, deleting = (ToolCall(name, "{}", "call_0") for name in ("read", "delete"))
    agent = ab.Agent("x", tools=[read, delete])
    run = ab.run(agent, GO, model=(model := ScriptedModel([reading, deleting], reading)))
    pending = {item.tool: item.id for item in run.pending}
    run.approve(pending["read"])
    assert [item.tool for item in ab.run(agent, id=run.id).pending] == ["delete"]
    run.reject(pending["delete"])
    (again,) = ab.run(agent, id=run.id, model=model).pending
    assert (again.tool, log) == ("read", ["read"]) and again.id != pending["read"]


def test_an_approved_call_runs_once_however_the_chat_goes_on(agent, log):
    model = ScriptedModel(call("pay", amount=5), "Paid.", "Welcome.", call("pay", amount=6))
    run = ab.run(agent, GO, model=model)
    run.approve(run.pending[0].id)
    thanked = ab.run(agent, ab.run(agent, id=run.id).result.say("thanks"), model=model)
    assert ab.run(agent, thanked.result.say("more"), model=model).status == "paused"
    assert log == [(5, "ada")]


def test_an_approval_is_bound_to_the_arguments_and_the_files(log):
    @ab.tool(approve=True)
    def deploy(ctx: ab.ToolContext, to: str) -> None:
        log.append(ctx.workspace.read("a"))

    def flow(content, to):
        return ab.workflow(lambda session: deploy.call(session.write("a", content), to=to))

    run = ab.run(flow("seen", "test"), GO)
    run.approve(run.pending[0].id)
    assert ab.run(flow("swapped", "test"), id=run.id).status == "paused"
    assert ab.run(flow("seen", "production"), id=run.id).status == "paused"
    assert (ab.run(flow("seen", "test"), id=run.id).status, log) == ("done", [b"seen"])


@dataclass
class Plan:
    days: int


def test_a_nested_question_has_a_typed_answer_and_earlier_tools_run_once(log):
    @ab.tool
    def grow(items: list[int]) -> list[int]:
        log.append(1)
        items.append(len(items))
        return items

    @ab.workflow
    def inner(session):
        items = [0]
        session = grow.call(session, items=items)
        answered = ab.ask(session, "How long?", output=Plan)
        return answered.say(f"{items} {session.output} {answered.output}")

    flow = ab.Sequential(ab.Sequential(inner))
    run = ab.run(flow, GO)
    (item,) = run.pending
    assert (item.kind, item.question, item.session.text) == ("question", "How long?", "[0,1]")
    with pytest.raises(ab.UsageError, match="days"):
        run.answer(item.id, {"days": "many"})
    with pytest.raises(ab.UsageError, match="answer it"):
        run.approve(item.id)
    checks.clear()  # as in a process that lacks the type
    run.answer(item.id, {"days": "many"})
    (item,) = ab.run(flow, id=run.id).pending
    assert "valid integer" in item.question
    run.answer(item.id, Plan(3))
    with pytest.raises(ab.NotFound, match="waits for nothing"):
        run.answer(item.id, Plan(4))
    assert (ab.run(flow, id=run.id).result.text, log) == ("[0] [0, 1] Plan(days=3)", [1])


@pytest.mark.parametrize("swallow", [False, True])
def test_a_pause_cannot_be_swallowed_and_siblings_settle_first(swallow):
    model = ScriptedModel(lambda request: asyncio.sleep(0.05, "slow"))
    slow = ab.Sequential(ab.Agent("x"), lambda session: ab.ask(session, "Second?"))

    @ab.workflow
    async def flow(session):
        try:
            asked = ab.aask(session, "First?"), slow.acall(session)
            done = await asyncio.gather(*asked, return_exceptions=swallow)
        except Exception:
            return session.say("swallowed")
        return session.say(" ".join(getattr(one, "text", "swallowed") for one in done))

    run = ab.run(flow, GO, model=model)
    assert [item.question for item in run.pending] == ["First?", "Second?"]
    for item in run.pending:
        run.answer(item.id, item.question.lower())
    assert ab.run(flow, id=run.id).result.text == "first? second?"


def test_pending_items_come_in_the_order_of_their_calls():
    def asking(n):
        return lambda session: ab.sleep((12 - n) / 100) or ab.ask(session, str(n))

    run = ab.run(ab.workflow(lambda session: ab.parallel(session, map(asking, range(12)))), GO)
    assert [int(item.question) for item in run.pending] == list(range(12))


def test_the_loser_of_a_race_leaves_nothing_pending():
    def flow(session):
        won = ab.race(session, [lambda s: ab.ask(s, "Lost?"), lambda s: ab.sleep(0.1) or s])
        return ab.ask(won, "Next?")

    assert [item.question for item in ab.run(ab.workflow(flow), GO).pending] == ["Next?"]


@pytest.mark.parametrize("word", ["answer", "reject"])
def test_an_unknown_outcome_can_be_supplied_or_given_up(log, word):
    def pay() -> str:
        log.append(1)
        raise KeyboardInterrupt

    agent = ab.Agent("x", tools=[pay])
    with pytest.raises(KeyboardInterrupt):
        ab.run(agent, GO, id="r", model=(model := ScriptedModel(using(call("pay")))))
    run = ab.run(agent, id="r", model=model)
    getattr(run, word)(run.pending[0].id, "receipt 7")
    assert results(ab.run(agent, id="r"))[0].endswith("receipt 7") and log == [1]


def test_a_paused_run_can_be_cancelled():
    run = ab.run(ab.workflow(lambda session: ab.ask(session, "Well?")), GO)
    run.cancel()
    assert (run.status, run.pending) == ("cancelled", [])


def test_a_bare_call_cannot_wait():
    with pytest.raises(ab.UsageError, match=r"ab\.run"):
        ab.ask(GO, "Well?")
