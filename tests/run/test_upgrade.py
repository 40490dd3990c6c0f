"""Changing the code under an unfinished run."""

import asyncio
import itertools
import time
from contextlib import suppress

import pytest
from support.core import last, sent, using
from support.ledger import GO, all_of, broken, effect, settle, texts
from support.postgres import postgres, postgres_url  # noqa: F401

import anabranch as ab
from anabranch import audit
from anabranch.stores import care
from anabranch.testing import ScriptedModel, call

numbers = itertools.count()


def clerk(request):
    """Sends an email, asks for a refund, and then answers with its instructions."""
    done = sum(message.role == "tool" for message in request.messages)
    return [call("email"), call("refund", amount=5), f"By {request.instructions}"][done]


def fresh(request):
    return f"{request.instructions} {next(numbers)}"


@ab.step
def look(what: str) -> int:
    return next(numbers)


class Desk(ab.Workflow):
    def __init__(self, log, prompt="Help.", name="desk", before=(), model=None, **tools):
        own = {"email": effect(log, "email"), "refund": effect(log, "refund", approve=True)}
        tools = [tool for tool in (own | tools).values() if tool]
        self.agent = ab.Agent(prompt, model, name=name, tools=tools)
        self.before = [ab.workflow(one) for one in before]

    def forward(self, session):
        for one in self.before:
            session = one(session)
        return self.agent(session)


def looking(session):
    return session.say(f"Seen: {look('it')}")


EDITS = {
    "a prompt": lambda log: {"prompt": "Help kindly."},
    "the prompt of an agent with no name": lambda log: {"prompt": "Help kindly.", "name": None},
    "a model": lambda log: {"model": ScriptedModel(clerk, name="better")},
    "a tool added": lambda log: {"extra": effect(log, "extra")},
    "a tool removed": lambda log: {"email": None},
    "a tool edited": lambda log: {"email": effect(log, "email", version=2)},
    "the waiting tool edited": lambda log: {
        "refund": effect(log, "refund", approve=True, version=2)
    },
    "an agent renamed": lambda log: {"name": "support"},
    "a step inserted": lambda log: {"before": [looking, lambda s: (look("more") and s) or s]},
    "a step removed": lambda log: {"before": []},
    "an agent inserted": lambda log: {"before": [ab.Agent("New.", ScriptedModel(fresh)), looking]},
}


@pytest.mark.parametrize("approved_first", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_an_email_is_sent_once_and_the_refund_goes_through(log, edit, approved_first):
    model = ScriptedModel(clerk)
    run = ab.run(Desk(log, before=[looking]), GO, id="r", model=model)
    (item,) = run.pending
    new = Desk(log, **{"before": [looking]} | EDITS[edit](log))
    if approved_first:
        run.approve(item.id)
    else:
        assert [one.id for one in ab.run(new, id="r", upgrade=True).pending] == [item.id]
        assert ab.replay(new, "r").status == "paused"
        run.approve(item.id)
    run = ab.run(new, id="r", upgrade=approved_first)

    assert (run.result.text, log) == (f"By {new.agent.instructions}", ["email 1", "refund 5"])
    assert "email done" in texts(run)
    assert run.usage.requests == run.result.usage.requests == 3 + (edit == "an agent inserted")
    assert ab.replay(new, "r").result == run.result
    assert care.verify() == []


def test_a_resume_under_changed_code_raises_and_changes_nothing(log):
    run = ab.run(Desk(log), GO, id="r", model=ScriptedModel(clerk))
    before = all_of("r")
    with pytest.raises(ab.Diverged, match="upgrade=True: anabranch resume r --upgrade"):
        ab.run(Desk(log, "Other."), id="r")
    assert (all_of("r"), run.status, len(run.pending)) == (before, "paused", 1)
    assert ab.run(Desk(log), id=settle(run)).status == "done"


def test_no_branch_goes_on_before_all_are_checked(log):
    def flow(prompt):
        slow = ab.Sequential(lambda s: time.sleep(0.2) or s, ab.Agent(prompt))
        branches = [effect(log, approve=True).call, slow]
        return ab.workflow(lambda session: session.merge(*ab.parallel(session, branches)))

    settle(ab.run(flow("One."), GO, id="r", model=ScriptedModel(fresh)))
    before = all_of("r")
    with pytest.raises(ab.Diverged):
        ab.run(flow("Two."), id="r")
    assert (all_of("r"), log) == (before, [])


def test_a_call_added_to_a_workflow_that_had_returned_is_not_made_by_a_plain_resume(log):
    def flow(*added):
        return ab.Sequential(ab.Sequential(looking, *added), lambda s: ab.ask(looking(s), "Ok?"))

    settle(ab.run(flow(), GO, id="r"))
    with pytest.raises(ab.Diverged, match="is not in the record"):
        ab.run(flow(effect(log).call), id="r")
    assert log == []
    assert (ab.run(flow(effect(log).call), id="r", upgrade=True).status, log) == ("done", ["pay 1"])


def test_an_upgrade_under_unchanged_code_is_a_plain_resume(log):
    run = ab.run(Desk(log), GO, id="r", model=ScriptedModel(clerk))
    rows = all_of("r")[1]
    assert ab.run(Desk(log), id="r", upgrade=True).pending == run.pending
    assert all_of("r")[1] == rows


def test_the_audit_shows_what_the_old_code_did_and_what_it_was_sent(log, postgres_url):  # noqa: F811
    given = {"id": "r", "store": postgres_url, "model": ScriptedModel(clerk)}
    run = ab.run(Desk(log), GO, **given)
    run.approve(run.pending[0].id, by="ada")
    run = ab.run(Desk(log, "Help kindly.", "support"), upgrade=True, **given)
    calls = audit.timeline(run).calls
    assert [(one.name, one.before_upgrade) for one in calls] == [
        ("scripted", True),
        ("email", True),
        ("scripted", True),
        ("refund", False),
        ("scripted", False),
    ]
    requests = [audit.request(run, one.id) for one in calls if one.kind == "model"]
    assert [(one.instructions, one.verified) for one in requests] == [
        ("Help.", True),
        ("Help.", True),
        ("Help kindly.", True),
    ]
    why = audit.why(run)
    assert (why.discarded, [s.by for s in why.path if s.kind == "approval"]) == ((), ["ada"])
    assert sum(one.usage.requests for one in calls) == run.usage.requests == 3


def chat(prompt="Chat.", question=lambda session: "You:", each_turn=lambda session: session):
    agent = ab.Agent(prompt)

    def forward(session):
        while True:
            session = ab.ask(session, question(session))
            if session.text == "bye":
                return session
            session = agent(each_turn(session))

    return ab.workflow(forward)


def talk(flow, *turns, **options):
    for turn in turns:
        settle(ab.load_run("r"), turn)
        run = ab.run(flow, id="r", **options)
    return run


@pytest.mark.parametrize(
    "edit",
    [
        {"prompt": "Chat warmly."},
        {"question": lambda session: "Anything else?"},
        {"question": lambda session: session.text},
        {"each_turn": lambda session: (look("weather") and session) or session},
        {"each_turn": ab.Agent("Think.", name="thinker")},
        {"each_turn": ab.Agent("Chat.")},
    ],
)
def test_a_chat_keeps_its_turns_across_two_deploys(edit):
    ab.run(chat(), GO, id="r", model=(model := ScriptedModel(fresh)))
    history = [chunk.text for chunk in talk(chat(), "one", "two", "two").pending[0].session.chunks]
    ab.run(chat(**edit), id="r", upgrade=True)
    talk(chat(**edit), "three")
    run = talk(newest := chat(**edit | {"prompt": "Newest."}), "four", "bye", upgrade=True)

    said = iter(texts(run))
    assert all(text in said for text in [*history, "three", "four"])
    assert texts(run)[-3].startswith("Newest.")
    assert [m.role for m in model.requests[-1].messages].count("assistant") >= 4
    assert ab.replay(newest, "r").result == run.result


def form(*questions):
    def forward(session):
        answers = {}
        for question in questions:
            answers[question] = ab.ask(session, question).output
            if question == "Agree?" and answers[question] != "yes":
                return session.say("Declined.")
        return session.say(str(answers))

    return ab.workflow(forward)


@pytest.mark.parametrize("inserted", ["Title?", "Agree?"])
def test_an_answer_never_goes_to_an_inserted_question(inserted):
    ab.run(form("Name?", "Age?"), GO, id="r")
    settle(talk(form("Name?", "Age?"), "Ada"), "36")
    run = ab.run(new := form(inserted, "Name?", "Age?"), id="r", upgrade=True)
    assert [item.question for item in run.pending] == [inserted]
    run = talk(new, "yes")
    assert run.result.text == str({inserted: "yes", "Name?": "Ada", "Age?": "36"})
    assert ab.replay(new, "r").result == run.result


def test_a_question_that_was_removed_takes_its_answer_with_it():
    ab.run(form("Name?", "Age?", "Town?"), GO, id="r")
    settle(talk(form("Name?", "Age?", "Town?"), "Ada", "36"), "Ely")
    run = ab.run(form("Age?", "Town?"), id="r", upgrade=True)
    assert run.result.text == str({"Age?": "36", "Town?": "Ely"})


def steps(*calls):
    def forward(session):
        for tool, amount in calls:
            session = tool.call(session, amount=amount)
        return session

    return ab.workflow(forward)


def test_an_approval_does_not_follow_other_arguments(log):
    refund = effect(log, "refund", approve=True)
    settle(ab.run(steps((refund, 5)), GO, id="r"))
    run = ab.run(steps((refund, 500)), id="r", upgrade=True)
    assert ([item.args for item in run.pending], log) == ([{"amount": 500}], [])


@pytest.mark.parametrize("edit", ["renamed", "removed", "another before it"])
def test_a_new_call_stops_an_upgrade_while_an_old_one_is_unmatched(log, edit):
    pay, refund = effect(log), effect(log, "refund", approve=True)
    settle(ab.run(old := steps((pay, 1), (refund, 5)), GO, id="r"))
    first = {
        "renamed": [(effect(log, "charge"), 2)],
        "removed": [],
        "another before it": [(pay, 2), (pay, 1)],
    }[edit]
    before = all_of("r")
    with pytest.raises(ab.Diverged, match=r'has called pay\(\{"amount": 1\}\).*redo='):
        ab.run(steps(*first, (refund, 5)), id="r", upgrade=True)
    assert (all_of("r"), log) == (before, ["pay 1"])
    assert ab.replay(old, "r").status == "paused"

    assert ab.run(steps(*first, (refund, 5)), id="r", upgrade=True, redo=["pay"]).status == "done"
    assert (log.count("pay 1"), log[-1]) == (1, "refund 5")


def test_an_unmatched_call_still_stops_a_new_one_long_after_the_upgrade(log):
    ask, charge = ab.workflow(lambda s: ab.ask(s, "Go on?")), effect(log, "charge").call
    ab.run(ab.Sequential(effect(log).call, ask), GO, id="r")
    run = ab.run(new := ab.Sequential(ask, charge), id="r", upgrade=True)
    with pytest.raises(ab.Diverged, match="has called pay"):
        ab.run(new, id=settle(run))
    assert log == ["pay 1"]


def test_an_inserted_call_is_made_once_although_the_upgrade_then_fails(log):
    pay, notify, bug = effect(log), effect(log, "notify"), broken()
    ask = ab.workflow(lambda s: ab.ask(looking(s), "Go on?"))
    settle(ab.run(ab.Sequential(pay.call, ask), GO, id="r"))
    new = ab.Sequential(pay.call, notify.call, lambda s: bug() or s, ask)
    with pytest.raises(KeyError):
        ab.run(new, id="r", upgrade=True)
    assert ab.load_run("r").status == "paused"
    bug.mend()
    assert (ab.run(new, id="r", upgrade=True).status, log) == ("done", ["pay 1", "notify 1"])


def test_an_unknown_outcome_and_its_idempotency_key_follow_the_call():
    keys = []

    def pay(ctx: ab.ToolContext) -> None:
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ab.run(ab.Sequential(ab.tool(pay).call), GO, id="r")
    run = ab.run(new := ab.Sequential(looking, ab.tool(pay, version=2).call), id="r", upgrade=True)
    assert [item.kind for item in run.pending] == ["unknown"]
    assert (ab.run(new, id=settle(run)).status, keys) == ("done", [keys[0]] * 2)


def test_a_time_out_that_ended_the_run_is_still_unknown_after_an_upgrade(log):
    with pytest.raises(ab.ToolError):
        ab.run(ab.Sequential(looking, effect(log, raises=TimeoutError()).call), GO, id="r")
    run = ab.run(
        ab.Sequential(ab.Agent("x", ScriptedModel("hi")), looking, effect(log).call),
        id="r",
        upgrade=True,
    )
    assert ([item.kind for item in run.pending], log) == (["unknown"], ["pay 1"])


def test_recorded_changes_to_files_are_laid_over_the_new_code_s():
    @ab.tool
    def sign(ctx: ab.ToolContext) -> None:
        ctx.workspace.write("letter", ctx.workspace.read("letter") + b"Ada\n")

    def flow(path, text):
        return ab.workflow(lambda s: ab.ask(sign.call(s.write(path, text)), "Send?"))

    settle(ab.run(flow("note", "old"), GO.write("letter", "Dear\n"), id="r"))
    with pytest.raises(ab.Diverged, match="sign changed letter"):
        ab.run(flow("letter", "Dear\nBob\n"), id="r", upgrade=True)
    files = ab.run(flow("other", "new"), id="r", upgrade=True).result.files
    assert dict(files) == {"letter": b"Dear\nAda\n", "other": b"new"}


def test_what_was_stopped_stays_stopped(log):
    late = ab.Sequential(lambda s: ab.sleep(0.5) or s, effect(log, "ship").call)

    def flow(*before):
        async def forward(session):
            for one in before:
                session = await one.acall(session)
            quick = ab.Agent("Quick.", ScriptedModel(fresh))
            session = await ab.arace(session, [late, quick] if before else [quick, late])
            with suppress(ab.Timeout), ab.timeout(60 if before else 0.05):
                await late.acall(session)
            with suppress(TimeoutError):
                await asyncio.wait_for(late.acall(session), 0.05)
            return await ab.aask(session, "Go on?")

        return ab.workflow(forward)

    run = ab.run(flow(), GO, id="r")
    won = run.pending[0].session.text
    run = ab.run(new := flow(ab.workflow(looking)), id=settle(run), upgrade=True)
    assert (won in texts(run), log) == (True, [])
    assert ab.replay(new, "r").result == run.result


def test_each_item_of_a_map_keeps_its_own_results_when_the_list_changes(log):
    def script(request):
        return "ok" if last(request).role == "tool" else call("pay", amount=int(last(request).text))

    def flow(*items):
        agent = ab.Agent("Pay.", ScriptedModel(script), tools=[effect(log)])
        return ab.workflow(lambda s: ab.ask(s.merge(*agent.map([s.say(i) for i in items])), "Ok?"))

    settle(ab.run(flow("1", "2"), GO, id="r"))
    run = ab.run(flow("3", "2", "1"), id="r", upgrade=True)
    assert (run.status, sorted(log)) == ("done", ["pay 1", "pay 2", "pay 3"])


@pytest.mark.parametrize("name", ["helper", "assistant_2", None])
def test_an_agent_that_is_a_tool_can_be_changed_renamed_or_removed(log, name):
    def flow(name, prompt):
        helper = ab.Agent(
            prompt, ScriptedModel(using(call("pay"), then="helped")), name=name, tools=[effect(log)]
        )
        boss = ScriptedModel(
            lambda r: [call("helper", task="t"), call("refund"), "end"][
                sum(m.role == "tool" for m in r.messages)
            ]
        )
        tools = [effect(log, "refund", approve=True), *([helper] if name else [])]
        return ab.Agent("Lead.", boss, tools=tools), boss

    settle(ab.run(flow("helper", "Help.")[0], GO, id="r"))
    new, boss = flow(name, "Help more.")
    run = ab.run(new, id="r", upgrade=True)
    assert (run.result.text, log) == ("end", ["pay 1", "refund 1"])
    assert "helped" in sent(boss.requests[0]) and len(boss.requests) == 1
    assert ab.replay(new, "r").result == run.result


def test_a_rerun_of_an_upgraded_run_asks_the_new_prompt_and_pays_nothing_again(log):
    model = ScriptedModel(clerk)
    settle(ab.run(Desk(log), GO, id="r", model=model))
    ab.run(Desk(log, "New."), id="r", upgrade=True)
    asked = len(model.requests)
    assert ab.run(Desk(log, "New."), reuse="r").status == "done"
    assert (model.requests[asked].instructions, log) == ("New.", ["email 1", "refund 5"])
    assert len(model.requests[asked].messages) == 1


@pytest.mark.parametrize("upgrade", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_new_code_that_raises_before_the_pause_leaves_the_run_paused(upgrade, is_async):
    def flow(bug):
        async def forward(session):
            session = await ab.workflow(looking).acall(session)
            return await ab.aask(await ab.workflow(lambda s: bug() or s).acall(session), "Ok?")

        return ab.workflow(forward if is_async else lambda s: ab.ask(bug() or looking(s), "Ok?"))

    run = ab.run(flow(lambda: None), GO, id="r")
    before = all_of("r")
    with pytest.raises(KeyError):
        ab.run(flow(broken()), id="r", upgrade=upgrade)
    assert (all_of("r"), len(run.pending)) == (before, 1)


def test_a_call_whose_arguments_changed_keeps_its_result_and_is_not_made_again(log, caplog):
    email, refund = effect(log, "email"), effect(log, "refund", approve=True)
    settle(ab.run(steps((email, 1), (refund, 5)), GO, id="r"))
    assert ab.run(steps((email, 2), (refund, 5)), id="r", upgrade=True).status == "done"
    assert log == ["email 1", "refund 5"] and "keeps its call of email" in caplog.text


def test_a_person_is_told_if_those_arguments_come_up_after_all(log):
    def flow(*amounts):
        def forward(session):
            for amount in amounts:
                session = ab.ask(effect(log).call(session, amount=amount), "Next?")
            return session

        return ab.workflow(forward)

    ab.run(flow(2), GO, id="r")
    ab.run(flow(1, 2), id="r", upgrade=True)
    (item,) = talk(flow(1, 2), "yes").pending
    assert ("which was therefore never made" in item.question, log) == (True, ["pay 2"])


def paying_for(log):
    drafter = ab.Agent(
        "Draft.", ScriptedModel(lambda request: f"{last(request).text}{next(numbers)}")
    )
    pay = effect(log)

    @ab.workflow
    def one(session):
        return pay.call(drafted := drafter(session), amount=int(drafted.text)).say(drafted.text)

    return one


def test_the_branches_of_a_mapped_workflow_follow_their_items(log):
    one = paying_for(log)

    def flow(*items):
        def forward(session):
            paid = [done.text[0] for done in one.map(map(ab.Session, items))]
            return ab.ask(session, "Ok?").say("".join(paid))

        return ab.workflow(forward)

    settle(ab.run(flow("1", "2", "3"), GO, id="r"))
    run = ab.run(flow("3", "1", "2"), id="r", upgrade=True)
    assert (run.result.text, len(log), run.usage.requests) == ("312", 3, 3)


def test_a_loop_over_another_list_is_refused_rather_than_given_the_wrong_payments(log):
    one = paying_for(log)

    def flow(*items):
        return ab.workflow(lambda s: ab.ask(s.merge(*[one(ab.Session(i)) for i in items]), "Ok?"))

    settle(ab.run(flow("1", "2"), GO, id="r"))
    with pytest.raises(ab.Diverged, match="has called pay"):
        ab.run(flow("2", "1"), id="r", upgrade=True)
    assert len(log) == 2


def test_a_call_that_was_moved_out_of_a_fan_out_is_not_made_again(log):
    pay, ask = effect(log), ab.workflow(lambda s: ab.ask(s, "Ok?"))

    def fan(*branches):
        return lambda session: ab.parallel(session, [looking, *branches])[0]

    settle(ab.run(ab.Sequential(fan(pay.call), ask), GO, id="r"))
    with pytest.raises(ab.Diverged, match="no longer makes"):
        ab.run(moved := ab.Sequential(fan(), ask, pay.call), id="r")
    assert (ab.run(moved, id="r", upgrade=True).status, log) == ("done", ["pay 1"])


def test_an_upgrade_ends_though_a_task_has_lost_its_only_call(log):
    def build(tools):
        def part(tool):
            async def step(session):
                if tool is None:
                    return session
                await asyncio.sleep(0.01)
                return await tool.acall(session)

            return ab.workflow(step)

        async def both(session):
            return session.merge(*await asyncio.gather(*(part(t).acall(session) for t in tools)))

        def flow(session):
            return ab.ask(part(None)(ab.workflow(both)(session)), "More?")

        return ab.workflow(flow)

    pay, ship = effect(log), effect(log, "ship")
    settle(ab.run(build([pay, ship]), GO, id="r"))
    assert ab.run(build([None, ship]), id="r", upgrade=True).status == "done"
    assert sorted(log) == ["pay 1", "ship 1"]


def test_an_answer_never_goes_to_a_question_that_took_the_place_of_its_own():
    ab.run(form("Newsletter?", "Name?"), GO, id="r")
    talk(form("Newsletter?", "Name?"), "yes")
    run = ab.run(form("Charge 500?", "Name?"), id="r", upgrade=True)
    assert {item.question for item in run.pending} == {"Charge 500?", "Name?"}


def test_questions_that_change_places_keep_their_answers():
    ab.run(form("Name?", "Age?", "Town?"), GO, id="r")
    settle(talk(form("Name?", "Age?", "Town?"), "Ada", "36"), "Ely")
    run = ab.run(new := form("Age?", "Name?", "Town?"), id="r", upgrade=True)
    assert run.result.text == str({"Age?": "36", "Name?": "Ada", "Town?": "Ely"})
    assert ab.replay(new, "r").result == run.result


def test_a_message_typed_just_before_the_chat_s_prompt_is_reworded_is_kept():
    ab.run(chat(), GO, id="r", model=ScriptedModel(fresh))
    talk(chat(), "one")
    run = talk(new := chat(question=lambda session: "Anything else?"), "two", upgrade=True)
    assert [item.question for item in run.pending] == ["Anything else?"]
    assert {"one", "two"} <= set(texts(run := talk(new, "bye")))
    assert ab.replay(new, "r").result == run.result


def test_a_question_is_asked_again_if_its_answer_is_not_of_the_new_type():
    def flow(kind):
        return ab.workflow(lambda s: ab.ask(ab.ask(s, "Age?", output=kind), "Ok?"))

    ab.run(flow(str), GO, id="r")
    talk(flow(str), "old")
    run = ab.run(flow(int), id="r", upgrade=True)
    assert [item.question for item in run.pending] == ["Age?"]
    assert talk(flow(int), 36, "yes").status == "done"


@pytest.mark.parametrize("is_mapped", [False, True])
def test_the_same_question_about_several_people_keeps_each_one_s_answer(is_mapped):
    one = ab.workflow(lambda session: ab.ask(session, "Refund?"))

    def flow(*people):
        def forward(session):
            sessions = [ab.Session(person) for person in people]
            answers = one.map(sessions) if is_mapped else [one(each) for each in sessions]
            return ab.ask(session, "Ok?").say(" ".join(answer.text for answer in answers))

        return ab.workflow(forward)

    def finish(flow, run, until=None):
        while run.pending and run.pending[0].question != until:
            for item in run.pending:
                run.answer(item.id, f"for-{item.session.text}")
            run = ab.run(flow, id="r")
        return run

    finish(old := flow("Ann", "Bob", "Cid"), ab.run(old, GO, id="r"), until="Ok?")
    new = flow("Dan", "Bob", "Cid") if is_mapped else flow("Bob", "Cid")
    run = finish(new, ab.run(new, id="r", upgrade=True))
    assert run.result.text == "for-Dan " * is_mapped + "for-Bob for-Cid"


class Panel(ab.Workflow):
    def __init__(self, *instructions):
        self.critics = [ab.Agent(one) for one in instructions]

    def forward(self, session):
        answers = [critic(session).text for critic in self.critics]
        return ab.ask(session, "Ok?").say("|".join(answers))


@pytest.mark.parametrize("panel", ["xabc", "axbc", "bc", "cab", "xbc"])
def test_agents_in_a_list_keep_their_own_answers(panel):
    settle(ab.run(Panel(*"abc"), GO, id="r", model=(model := ScriptedModel(fresh))))
    run = ab.run(Panel(*panel), id="r", upgrade=True)
    is_an_edit = panel == "xbc"  # of a's instructions
    assert [one[0] for one in run.result.text.split("|")] == list("abc" if is_an_edit else panel)
    assert len(model.requests) == 3 + (len(panel) > 3)


def test_a_renamed_agent_keeps_its_turns_though_another_is_inserted_before_it():
    def flow(**agents):
        layers = [ab.Agent(text, name=name) for name, text in agents.items()]
        return ab.Sequential(*layers, lambda session: ab.ask(session, "Ok?"))

    settle(ab.run(flow(bot="Chat."), GO, id="r", model=ScriptedModel(fresh)))
    run = ab.run(flow(guard="Guard.", helper="Chat."), id="r", upgrade=True)
    said = {chunk.author: chunk.text.split()[0] for chunk in run.result.chunks}
    assert (said["guard"], said["helper"], run.usage.requests) == ("Guard.", "Chat.", 2)


def test_a_step_with_other_arguments_is_called_anew_but_not_for_another_session():
    @ab.step
    def balance(session: ab.Session, who: str) -> str:
        return f"{who} {next(numbers)}"

    def flow(who, note):
        return ab.workflow(lambda s: ab.ask(s.say(balance(s.say(note), who)), "Ok?"))

    first = ab.run(flow("ann", "old"), GO, id="r").pending[0].session.text
    assert first in texts(ab.run(flow("ann", "new"), id=settle(ab.load_run("r")), upgrade=True))
    settle(ab.run(flow("ann", "old"), GO, id="s"))
    assert texts(ab.run(flow("bob", "old"), id="s", upgrade=True))[1].startswith("bob")


def test_an_inserted_decision_is_not_given_the_answer_of_another():
    judge = ab.Selector(model=ScriptedModel(lambda r: "yes" if "Valid" in last(r).text else "no"))

    def flow(is_guarded):
        def forward(session):
            if is_guarded and judge.decide(session, "Fraud?"):
                return session.say("Refused.")
            return ab.ask(session, "Ok?") if judge.decide(session, "Valid?") else session

        return ab.workflow(forward)

    settle(ab.run(flow(False), GO, id="r"), "fine")
    assert ab.run(flow(True), id="r", upgrade=True).result.text == "fine"


@pytest.mark.parametrize(
    ("prepare", "type", "said"),
    [
        (lambda session: session.fork("desk"), str, "- branch: desk\n  + branch: main"),
        (lambda session: session.write("a", "b").write("a", "a"), str, "other steps"),
        (lambda session: session, int, "the answer's type"),
    ],
)
def test_a_rollback_says_what_differs_though_the_text_is_the_same(prepare, type, said):
    def build(prepare=lambda session: session, type=str):
        return ab.Sequential(
            lambda session: ab.ask(prepare(session), "How many?", output=type),
            lambda session: ab.ask(session, "More?"),
        )

    ab.run(build(), ab.Session("go", files={"a": "a"}), id="r")
    run = ab.run(build(prepare, type), id="r", upgrade=True)
    run.answer(run.pending[0].id, "3")
    ab.run(build(prepare, type), id="r")
    with pytest.raises(ab.Diverged) as raised:
        ab.run(build(), id="r")
    assert said in str(raised.value)


def test_a_renamed_agent_that_is_a_tool_keeps_its_answers(log):
    def model(request):
        log.append(request.instructions)
        if request.tools and request.messages[-1].role != "tool":
            return call(request.tools[0].name, task="Look.")
        return "ok"

    def flow(name):
        helper = ab.Agent("Help.", ScriptedModel(model), name=name)
        boss = ab.Agent("Lead.", ScriptedModel(model), name="boss", tools=[helper])
        return ab.Sequential(boss, lambda session: ab.ask(session, "Ok?"))

    settle(ab.run(flow("scout"), GO, id="r"))
    assert ab.run(flow("finder"), id="r", upgrade=True).status == "done"
    assert log == ["Lead.", "Help.", "Lead."]


def test_an_inserted_call_does_not_make_late_what_was_in_time(log):
    pay = effect(log)

    @ab.step
    def slow() -> None:
        time.sleep(1.2)

    def flow(before, seconds):
        @ab.workflow
        def part(session):
            before()
            return pay.call(session)

        def forward(session):
            with suppress(ab.Timeout), ab.timeout(seconds):
                session = part(session)
            return ab.ask(session, "Ok?")

        return ab.workflow(forward)

    settle(ab.run(flow(lambda: None, 60), GO, id="r"))
    run = ab.run(new := flow(slow, 1), id="r", upgrade=True)
    assert (run.status, log, "pay done" in texts(run)) == ("done", ["pay 1"], True)
    assert ab.replay(new, "r").result == run.result


def test_nor_does_an_inserted_call_make_wait_for_give_up(log):
    @ab.step
    async def slow() -> None:
        await asyncio.sleep(0.1)

    def flow(steps, seconds):
        @ab.workflow
        async def part(session):
            for step in steps:
                await step()
            return session.say("in time")

        async def forward(session):
            with suppress(TimeoutError):
                session = await asyncio.wait_for(part.acall(session), seconds)
            return await ab.aask(await effect(log).acall(session), "Ok?")

        return ab.workflow(forward)

    settle(ab.run(flow([], 60), GO, id="r"))
    run = ab.run(new := flow([slow], 0.02), id="r", upgrade=True)
    assert ("in time" in texts(run), log) == (True, ["pay 1"])
    assert ab.replay(new, "r").result == run.result
