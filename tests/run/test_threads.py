"""Threads and tags, on both stores."""

import asyncio
from dataclasses import dataclass

import pytest
from support.postgres import postgres  # noqa: F401

import anabranch as ab
from anabranch.stores import care
from anabranch.testing import ScriptedModel, call


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, default_store):
    if request.param == "sqlite":
        return default_store
    return request.getfixturevalue("postgres").database()


def echo(request):
    return f"re: {request.messages[-1].text}"


def echoer():
    return ab.Agent("Echo.", model=ScriptedModel(echo))


def texts(session):
    return [chunk.text for chunk in session.chunks]


def ids(runs):
    return [run.id for run in runs]


@dataclass
class Paid:
    dollars: int = 0


def desk(log, *replies, approve=False):
    @ab.tool(approve=approve)
    def refund(ctx: ab.ToolContext, dollars: int) -> str:
        """Refund."""
        log.append(dollars)
        ctx.set(Paid(dollars))
        return f"Paid {dollars}."

    model = ScriptedModel(*replies)
    return ab.Agent("Help.", tools=[refund], model=model, name="desk"), model


def test_a_thread_carries_a_conversation(store):
    chat = ab.Thread("ada/1", store=store)
    assert (chat.session, chat.runs, chat.updated) == (ab.Session(), [], None)
    assert ab.list_threads(store=store) == []

    first = chat.send(echoer(), "one", tags={"user": "ada"})
    second = asyncio.run(chat.asend(echoer(), "two", tags={"from": "phone"}))
    with ab.Thread("ada/1", store=store).stream(echoer(), "three") as events:
        assert [event.text for event in events if event.type == "text"] == ["re: three"]

    assert texts(chat.session) == ["one", "re: one", "two", "re: two", "three", "re: three"]
    assert ids(chat.runs) == [first.id, second.id, events.run.id]
    assert (second.thread, second.tags) == ("ada/1", {"user": "ada", "from": "phone"})
    assert chat.tags == events.run.tags == {"user": "ada"}
    assert ab.replay(echoer(), second.id, store=store).result == second.result
    assert care.verify(store=store) == []


def test_the_thread_moves_whoever_resumes_its_turn(store, log):
    agent, _ = desk(log, call("refund", dollars=5), "Done.", approve=True)
    chat = ab.Thread("t", store=store)
    run = chat.send(agent, "Refund me.")
    assert (run.status, chat.session.chunks) == ("paused", ())
    run.approve(run.pending[0].id)
    with pytest.raises(ab.RunBusy, match="Resume it"):
        chat.send(agent, "Hello?")
    assert ab.run(agent, id=run.id, store=store).result == chat.session
    assert (chat.session.get(Paid), log) == (Paid(5), [5])


def test_editing_and_another_answer_are_forks(store):
    chat = ab.Thread("t", store=store)
    agent = ab.Agent("Answer.", model=ScriptedModel("a", "b", "c", "d", "e"))
    first = chat.send(agent, "one", tags={"user": "ada"})
    second = chat.send(agent, "two")
    chat.rewind(second.input)
    assert texts(chat.send(agent).result) == ["one", "a", "two", "c"]
    chat.rewind(first.input.parents[0])
    assert texts(chat.send(agent, "uno").result) == ["uno", "d"]

    fork = ab.Thread("fork", store=store)
    fork.rewind(first.result, tags=chat.tags)
    assert texts(fork.send(agent, "dos").result) == ["one", "a", "dos", "e"]
    assert (texts(chat.session), len(chat.runs)) == (["uno", "d"], 4)
    assert [t.name for t in ab.list_threads(store=store, tags={"user": "ada"})] == ["fork", "t"]
    assert [t.name for t in ab.list_threads(store=store, limit=1, before=fork)] == ["t"]
    assert ab.list_threads(store=store, tags={"user": "bob"}) == []


def test_a_message_while_an_approval_waits(store, log):
    agent, model = desk(log, call("refund", dollars=5), "As you wish.", approve=True)
    chat = ab.Thread("t", store=store)
    waiting = chat.send(agent, "Refund me.")
    with pytest.raises(ab.RunBusy, match=waiting.pending[0].id):
        chat.send(agent, "No, wait.")
    assert (waiting.status, ids(chat.runs)) == ("paused", [waiting.id])

    assert chat.send(agent, "No, wait.", pending="reject").result.text == "As you wish."
    asked, _, result, said = model.requests[-1].messages
    assert (asked.text, said.text) == ("Refund me.", "No, wait.")
    assert (result.role, result.failed) == ("tool", True)
    assert "did not happen" in result.text
    assert ab.run(agent, id=waiting.id, store=store).status == "cancelled"
    assert log == []


def test_a_failed_turn_that_paid_is_remembered_and_cannot_pay_again(store, log):
    agent, model = desk(log, call("refund", dollars=5), ab.ModelError("down"), "It is paid.")
    chat = ab.Thread("t", store=store)
    with pytest.raises(ab.ModelError):
        chat.send(agent, "Refund me.", id="failed")
    chat.send(agent, "Refund me, I said.")
    assert [m.text for m in model.requests[-1].messages] == [
        *("Refund me.", "", "Paid 5.", "Refund me, I said.")
    ]
    assert chat.session.get(Paid) == Paid(5)
    head = chat.session
    with pytest.raises(ab.UsageError, match="moved on without it"):
        ab.run(agent, id="failed", store=store)
    assert (chat.session, log, chat.runs[0].status) == (head, [5], "failed")


def test_runs_are_found_by_tag_and_status_in_pages(store):
    agent = echoer()
    for n in range(7):
        tags = {"user": "ada" if n % 2 else "bob", "all": "é=%?'"}
        ab.run(agent, ab.Session("hi"), id=f"r{n}", store=store, tags=tags)
    with pytest.raises(ab.ModelError):
        ab.run(ab.Agent("", model=ScriptedModel()), ab.Session("x"), id="bad", store=store)

    def found(**query):
        return ids(ab.list_runs(store=store, **query))

    assert found(tags={"user": "ada"}) == ["r5", "r3", "r1"]
    assert found(tags={"user": "bob", "all": "é=%?'"}, limit=2, before="r5") == ["r4", "r2"]
    assert found(status="failed") == found(limit=1) == ["bad"]
    assert found(status="done", limit=2) == ["r6", "r5"]
    assert found(status="failed", tags={"user": "ada"}) == found(limit=0) == []
    with pytest.raises(ab.NotFound):
        found(before="gone")
