import pytest

import anabranch as ab
from anabranch import audit
from anabranch.models import Reply
from anabranch.testing import ScriptedModel, call

GO = ab.Session("A seat, please.")


def agent(*replies, **options):
    return ab.Agent("Help.", ScriptedModel(*replies), **options)


def offered(request):
    return ",".join(tool.name.removeprefix("transfer_to_") for tool in request.tools)


def test_whoever_held_the_conversation_last_answers_next():
    team = ab.Team({"triage": agent(call("transfer_to_seats"), "Hi."), "seats": agent(offered)})
    first = team(GO)
    assert (first.chunks[-1].author, first.output) == ("seats", "triage")
    summary = ab.Compressor(ScriptedModel("Summary."), keep=0)(first)
    loaded = ab.load_session(ab.save_session(first))
    for session in (first, first.detach(), summary, loaded, GO.merge(first)):
        assert team(session.say("And?")).chunks[-1].author == "seats"
    assert team(GO.say("Another branch.")).chunks[-1].author == "triage"


@pytest.mark.parametrize("words", ["", "One moment."])
def test_the_receiver_is_shown_what_was_said_but_not_the_transfer(words):
    seats = ScriptedModel("Done.")
    triage = agent(Reply(words, (call("transfer_to_seats"),)))
    ab.Team({"triage": triage, "seats": ab.Agent("Seats.", seats)})(GO)
    seen = "".join(message.text for message in seats.requests[0].messages)
    assert GO.text in seen and words in seen and "ransfer" not in seen


def test_routes_limit_who_may_hand_to_whom():
    members = {"a": agent(call("transfer_to_c"), call("transfer_to_b")), "b": agent(offered)}
    done = ab.Team(members | {"c": agent()}, routes={"a": {"b"}})(GO)
    assert "There is no tool" in done.chunks[2].text
    assert (done.chunks[-1].author, done.text) == ("b", "")


def test_other_calls_of_the_turn_are_made_and_only_the_first_transfer():
    log = []
    note = ab.tool(lambda: log.append(1), name="note")
    turn = [call("transfer_to_b"), call("note"), call("transfer_to_c")]
    done = ab.Team({"a": agent(turn, tools=[note]), "b": agent("B."), "c": agent()})(GO)
    assert (done.text, log) == ("B.", [1])


def test_only_agents_in_the_conversation_may_hand_off():
    seen = {}

    def spy(name, reply):
        return lambda request: seen.update({name: offered(request)}) or reply

    helper = agent(spy("helper", "ok"), name="helper")
    speaker = agent(call("helper", task="t"), spy("speaker", call("transfer_to_b")), tools=[helper])

    def guarded(session):
        ab.Selector(model=ScriptedModel(spy("selector", "yes"))).decide(session, "Fine?")
        agent(spy("typed", "1"), output=int)(session)
        ab.parallel(session, [agent(spy("branch", "ok"))])
        return speaker(session)

    assert ab.Team({"a": guarded, "b": agent("3", output=int)})(GO).output == 3
    assert seen == {"selector": "", "typed": "", "branch": "", "helper": "", "speaker": "helper,b"}


def test_a_team_in_a_team_can_hand_out():
    inner = ab.Team({"x": agent(call("transfer_to_y")), "y": agent(call("transfer_to_b"))})
    assert ab.Team({"a": inner, "b": agent("B.")})(GO).text == "B."
    with pytest.raises(ab.UsageError, match="Rename"):
        ab.Team({"x": inner})(GO)


def test_endless_handoffs_are_stopped():
    a = agent(lambda _: call("transfer_to_b"))
    b = agent(lambda _: call("transfer_to_a"))
    with pytest.raises(ab.StepLimit, match="20 handoffs"):
        ab.Team({"a": a, "b": b})(GO)


@pytest.mark.parametrize("upgrade", [False, True])
def test_a_handoff_survives_a_pause_a_replay_and_a_rerun(upgrade):
    paid = []
    refund = ab.tool(lambda: paid.append(1), name="refund", approve=True)

    def desk(prompt="Refund."):
        return ab.Team({"triage": ab.Agent("Sort."), "refunds": ab.Agent(prompt, tools=[refund])})

    def handoffs(flow, *replies, **options):
        events = []
        run = ab.run(flow, GO, model=ScriptedModel(*replies), on_event=events.append, **options)
        return run, [(e.text, e.name, e.replayed) for e in events if e.type == "handoff"]

    run, seen = handoffs(desk(), call("transfer_to_refunds"), call("refund"), id="r")
    assert seen == [("triage", "refunds", False)]
    assert run.pending[0].agent == "Team.refunds"
    run.approve(run.pending[0].id)
    later = desk("Refund kindly.") if upgrade else desk()
    run, seen = handoffs(later, "Paid.", id="r", upgrade=upgrade)
    assert seen == [("triage", "refunds", True)]
    assert (run.result.text, paid) == ("Paid.", [1])
    assert ab.replay(later, "r").result == run.result
    assert "transfer_to_refunds" in audit.why(run).to_json()
    if not upgrade:
        assert handoffs(later, reuse="r")[0].result == run.result


@pytest.mark.parametrize(
    ("members", "routes"),
    [
        ({}, None),
        ([agent()], None),
        ({"a b": agent(), "a.b": agent()}, None),
        ({"a": "text"}, None),
        ({"a": agent()}, {"a": ["b"]}),
        ({"a": agent(), "b": agent()}, {"a": "b"}),
    ],
)
def test_mistakes_are_refused(members, routes):
    with pytest.raises(ab.UsageError):
        ab.Team(members, routes=routes)


def test_members_may_be_wrapped_and_have_computed_instructions():
    kinds = []

    def note(call, proceed):
        kinds.append((call.kind, call.agent))
        return proceed(call)

    triage = ab.Agent(
        lambda session: f"Greet {ab.deps()}.", ScriptedModel(call("transfer_to_seats")), output=int
    )
    seats = ab.Agent(lambda session: "Seats.", ScriptedModel(offered))
    desk = ab.Team({"triage": triage.wrap(note), "seats": seats}).wrap(note)
    assert ab.run(desk, GO, deps="Ada").result.text == "triage"
    assert kinds == [("model", "Team.triage")] * 2 + [("model", "Team.seats")]
