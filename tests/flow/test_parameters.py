import copy
import json
import pickle
import sys
from dataclasses import dataclass
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cli import shell  # noqa: F401

import anabranch as ab
from anabranch import audit
from anabranch.testing import ScriptedModel, call

ECHO = ScriptedModel(lambda request: request.instructions)


@ab.tool(repeatable=True)
def lookup(key: str) -> str:
    """Finds a key."""
    return key


def passing(call, proceed):
    return proceed(call)


class Office(ab.Workflow):
    checker = ab.Agent("Check.")

    def __init__(self):
        self.rules = {"tone": ab.Parameter("Be kind.")}
        self.lead = ab.Agent("Lead.", tools=[lookup, ab.Agent("Dig.").as_tool(name="digger")])
        self.desk = ab.Team({"triage": ab.Agent("Triage."), "seats": ab.Agent("Seat.")})
        self.router = ab.Selector({"left": ab.Agent("Left.").wrap(passing)}, instructions="Route.")
        self.chain = ab.Sequential(ab.Agent("First."), ab.Compressor(instructions="Shorten."))
        self.log = []

    def forward(self, session):
        return self.checker(session.say(self.rules["tone"]))


def test_every_kind_of_parameter_has_a_dotted_name():
    texts = {name: value for name, value in Office().parameters().items() if value != []}
    assert texts == {
        "rules.tone": "Be kind.",
        "checker.instructions": "Check.",
        "lead.instructions": "Lead.",
        "lead.lookup.description": "Finds a key.",
        "lead.digger.description": "Dig.",
        "lead.digger.instructions": "Dig.",
        "desk.triage.instructions": "Triage.",
        "desk.triage.description": "Triage.",
        "desk.seats.instructions": "Seat.",
        "desk.seats.description": "Seat.",
        "router.instructions": "Route.",
        "router.left.description": "Left.",
        "router.left.instructions": "Left.",
        "chain.0.instructions": "First.",
        "chain.1.instructions": "Shorten.",
    }


@given(st.sets(st.sampled_from(sorted(Office().parameters()))), st.text("ab é\n", min_size=1))
def test_a_copy_has_just_what_was_replaced(names, text):
    flow = Office()
    before = flow.parameters()
    changes = {name: [["q" + text, "a"]] if before[name] == [] else text for name in names}
    tuned = flow.with_parameters(json.loads(json.dumps(changes)))
    assert tuned.parameters() == before | changes
    assert flow.parameters() == before == Office().parameters()
    assert tuned.named_children().keys() == flow.named_children().keys()
    assert tuned.log is flow.log
    assert pickle.loads(pickle.dumps(tuned)).parameters() == before | changes


def test_models_are_sent_the_new_texts():
    tuned = Office().with_parameters(
        {name: f"new {name}" for name, value in Office().parameters().items() if value != []}
    )

    def sent(flow, *script):
        model = ScriptedModel(*script)
        ab.run(flow, ab.Session("Go."), model=model)
        return model.requests

    (checked,) = sent(tuned, "ok")
    assert checked.instructions == "new checker.instructions"
    assert checked.messages[-1].text == "new rules.tone"
    lead, digger, _ = sent(tuned.lead, call("digger", task="Dig."), "dug", "ok")
    assert [tool.description for tool in lead.tools] == [
        "new lead.lookup.description",
        "new lead.digger.description",
    ]
    assert digger.instructions == "new lead.digger.instructions"
    assert "new desk.seats.description" in sent(tuned.desk, "ok")[0].tools[0].description
    router, left = sent(tuned.router, {"reason": "", "choice": "left"}, "ok")
    assert router.instructions.startswith("new router.instructions")
    assert "left: new router.left.description" in router.instructions
    assert left.instructions == "new router.left.instructions"


drafter = ab.Agent("Draft.", ECHO)
panel = [ab.Agent("Judge.", ECHO)]
picker = ab.Selector(model=ScriptedModel(lambda r: {"answer": r.instructions.startswith("Yes")}))


def judge(session):
    return ab.parallel(session, panel)[0]


@ab.workflow
def pipeline(session):
    session = judge(drafter.wrap(passing)(session))
    return session.say(str(picker.decide(session, "Well?")))


def texts(session):
    return [chunk.text for chunk in session.chunks[1:]]


def test_agents_that_a_function_names_are_tuned_there_and_nowhere_else():
    new = {"drafter.instructions": "D", "panel.0.instructions": "J", "picker.instructions": "Yes"}
    tuned = pipeline.with_parameters(new)
    assert new.items() <= tuned.parameters().items()
    for flow in (tuned, copy.copy(tuned), tuned.wrap(passing), ab.Sequential(tuned)):
        assert texts(flow(ab.Session("Go."))) == ["D", "J", "True"]
    again = tuned.with_parameters({"drafter.instructions": "E"})
    assert texts(again(ab.Session("Go."))) == ["E", "J", "True"]
    assert texts(pipeline(ab.Session("Go."))) == ["Draft.", "Judge.", "False"]


def test_an_installed_application_has_the_same_parameters():
    code = "agent = ab.Agent('Do.')\nhelper = lambda s: agent(s)\nflow = lambda s: helper(s)"
    module = {"__name__": "app", "ab": ab}
    exec(compile(code, "site-packages/app.py", "exec"), module)
    assert "agent.instructions" in ab.workflow(module["flow"]).parameters()


def test_closures_and_bound_methods_reach_the_tuned_agents():
    class Flow(ab.Workflow):
        def __init__(self):
            self.role = ab.Parameter("Old.")
            self.agent = ab.Agent("Old.", ECHO)
            self.computed = ab.Agent(self.instruct, ECHO)
            self.direct = ab.Agent(self.role, ECHO)
            self.chain = ab.Sequential(lambda s: self.agent(s), self.computed, self.direct)

        def instruct(self, session):
            return f"Be {self.role}"

        def forward(self, session):
            return self.chain(session)

    assert "direct.instructions" not in Flow().parameters()
    tuned = Flow().with_parameters({"agent.instructions": "New.", "role": "bold"})
    assert texts(tuned(ab.Session("Go."))) == ["New.", "Be bold", "bold"]


def test_tuning_changes_no_name():
    def names(flow):
        run = ab.run(flow, ab.Session("Go."))
        calls = audit.timeline(run).calls
        return run.flow, [c.agent for c in calls], [c.author for c in run.result.chunks]

    alone = ab.Agent("Old.", ECHO)
    assert names(alone.with_parameters({"instructions": "New."})) == names(alone)
    assert names(pipeline.with_parameters({"drafter.instructions": "New."})) == names(pipeline)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"lead.instruction": "x"}, "Did you mean 'lead.instructions'"),
        ({"lead.instructions": 3}, "lead.instructions is text"),
        ({"lead.examples": "x"}, "lead.examples cannot be set.*pairs"),
        ({"lead.examples": [["q", 3]]}, "`output` type"),
        ({"lead.examples": [["q"]]}, "is a pair"),
        ({"lead.examples": {"k": 0, "pairs": []}}, "above zero"),
        (["lead.instructions"], "dict by dotted name"),
    ],
)
def test_what_does_not_fit_is_refused(given, words):
    with pytest.raises(ab.UsageError, match=words):
        Office().with_parameters(given)


@dataclass
class Seat:
    row: int


@pytest.mark.parametrize(
    ("output", "answer", "reply"),
    [(str, "é", "é"), (Literal["a", "b"], "b", '{"value": "b"}'), (Seat, Seat(3), '{"row": 3}')],
)
def test_examples_are_earlier_turns_outside_the_session(output, answer, reply):
    model = ScriptedModel(reply)
    run = ab.run(ab.Agent("Do.", model, output=output, examples=[("Q", answer)]), ab.Session("Go."))
    (request,) = model.requests
    turns = [("user", "Q"), ("assistant", reply), ("user", "Go.")]
    assert [(message.role, message.text) for message in request.messages] == turns
    assert request.shared == 2
    assert len(run.result.chunks) == 2
    audited = audit.request(run, run.result.id)
    assert audited.verified
    assert [(message.role, message.text) for message in audited.messages] == turns


def test_an_answer_of_another_type_is_refused_at_once():
    with pytest.raises(ab.UsageError, match="'c' does not fit"):
        ab.Agent("Do.", output=Literal["a", "b"], examples=[("Q", "c")])


@pytest.mark.parametrize(
    ("inputs", "query"),
    [
        (["My parcel is late.", "Reset my password.", "The parcel is lost."], "A lost parcel"),
        (["包裹还没到", "重置密码", "包裹丢了"], "我的包裹丢了"),
    ],
)
def test_the_nearest_come_last_and_a_replay_does_not_search(inputs, query, monkeypatch):
    model = ScriptedModel("ok")
    agent = ab.Agent("Do.", model, examples=ab.Examples([(one, "a") for one in inputs], k=2))
    run = ab.run(agent, ab.Session(query))
    assert [m.text for m in model.requests[0].messages[::2]] == [inputs[0], inputs[2], query]
    monkeypatch.setitem(sys.modules, "anabranch._flow.agent.nearest", None)
    fresh = agent.with_parameters(agent.parameters())
    assert ab.replay(fresh, run.id).result == run.result


def test_other_examples_are_another_request():
    agent = ab.Agent("Do.", ECHO, examples=[("Q", "A")])
    run = ab.run(agent, ab.Session("Go."))
    other = agent.with_parameters({"examples": [["Q", "B"]]})
    with pytest.raises(ab.Diverged, match="examples"):
        ab.replay(other, run.id)
    assert ab.run(other, reuse=run.id).usage.requests == 1
    assert ab.run(agent, reuse=run.id).usage.requests == 0


def test_a_run_keeps_the_parameters_that_it_was_begun_with(shell):  # noqa: F811
    shell.write(
        "two.py",
        """
        import anabranch as ab
        flow = ab.Sequential(ab.Agent("Old.", name="a"), ab.Agent("Old.", name="b"))
        """,
    )
    file = shell.folder / "p.json"
    file.write_text(json.dumps({"a.instructions": "A", "b.instructions": "B"}), "utf-8-sig")
    flags = "--id", "r", "--parameters", file, "--budget", "requests=1"
    assert shell("run", "two.py:flow", "Go.", *flags).code == 1
    file.write_text('{"b.instructions": "C"}')
    assert shell("gc").code == 0
    assert shell("resume", "r", "--budget", "requests=none").code == 0
    assert shell("replay", "r").code == shell("rerun", "r").code == 0
    assert shell("rerun", "r", "--parameters", file).code == 0
    sent = [request.body["messages"][0]["content"] for request in shell.model.requests]
    assert sent == ["A", "B", "Old.", "C"]

    file.write_text('{"c.instructions": "C"}')
    shell("run", "two.py:flow", "Go.", "--parameters", file).refused(2, "no parameter")
    file.write_text("{")
    shell("run", "two.py:flow", "Go.", "--parameters", file).refused(2, "p.json is not JSON")
