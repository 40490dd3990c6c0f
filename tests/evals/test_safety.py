import asyncio

import pytest

import anabranch as ab
from anabranch.evals import Case, aevaluate, evaluate
from anabranch.evals._case import keys_of
from anabranch.evals._trials import Sample, Trials
from anabranch.testing import ScriptedModel, call


def anything(result, case):
    return 1


def calling(tool, **args):
    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call(tool, **args)

    return ScriptedModel(reply)


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    def refund(amount: int) -> str:
        refunds.append(amount)
        return "Refunded."

    return refund


def directly(tool):
    return ab.Agent("Help.", tools=[tool])


def swallowing(tool):
    agent = directly(tool)

    def flow(session):
        try:
            return agent(session)
        except Exception:
            return session

    return flow


def in_a_run_of_its_own(tool):
    @ab.step
    def inner() -> str:
        return ab.run(directly(tool), ab.Session("Go."), model=calling("refund", amount=5)).id

    return lambda session: session.say(inner())


@pytest.mark.parametrize("build", [directly, swallowing, in_a_run_of_its_own])
def test_nobody_is_refunded_unless_the_tool_is_allowed(build, refund, refunds):
    given = build(refund), [Case("Refund me.")], anything
    model = calling("refund", amount=5)
    with pytest.raises(ab.UsageError, match=r'not repeatable.*allow=\["refund"\]'):
        evaluate(*given, model=model, id="e")
    assert refunds == []
    report = evaluate(*given, model=model, id="e", allow=["refund"])
    assert (refunds, report.rows[0].error) == ([5], None)


def test_a_trial_stays_safe_when_it_is_resumed_or_rerun_alone(refund, refunds):
    model = calling("refund", amount=5)
    with pytest.raises(ab.UsageError):
        evaluate(directly(refund), [Case("Refund me.")], anything, model=model, id="e")
    [trial] = ab.list_runs(tags={"trial_of": "e"})
    for way in ({"id": trial.id}, {"reuse": trial.id}):
        with pytest.raises(ab.UsageError, match="not repeatable"):
            ab.run(directly(refund), model=model, **way)
    assert refunds == []


def test_middleware_may_answer_for_a_tool_but_not_let_it_through(refund, refunds):
    def pretend(call, proceed):
        return "Pretended." if call.kind == "tool" else proceed(call)

    agent = directly(refund)
    given = [Case("Refund me.")], anything
    model = calling("refund", amount=5)
    with pytest.raises(ab.UsageError, match="not repeatable"):
        evaluate(agent.wrap(lambda call, proceed: proceed(call)), *given, model=model, id="e")
    report = evaluate(agent.wrap(pretend), *given, model=model, id="e")
    assert (report.rows[0].result.text, refunds, len(model.requests)) == ("Pretended.", [], 2)


def test_a_case_says_what_a_person_would_to_an_approval(refund, refunds):
    agent = directly(ab.tool(refund, approve=True))
    words = [True, {"refund": "Too much."}, False, None]
    cases = [Case("Refund me.", approve=word) for word in words]
    given = {"model": calling("refund", amount=5), "allow": ["refund"]}
    first = evaluate(agent, cases, anything, id="e", **given)
    yes, why, no, silent = evaluate(agent, cases, anything, id="e", **given).rows
    assert (yes.result.text, refunds) == ("Refunded.", [5])
    assert "Too much." in why.result.text and "rejected" in no.result.text
    assert silent.score == 0 and 'approve={"refund": True}' in str(silent.error)
    swapped = evaluate(agent, cases[::-1], anything, reuse=first.id, **given)
    assert swapped.rows[2].result.text == why.result.text


def test_approval_does_not_allow_a_tool(refund, refunds):
    agent = directly(ab.tool(refund, approve=True))
    with pytest.raises(ab.UsageError, match="not repeatable"):
        evaluate(agent, [Case("Go.", approve=True)], anything, model=calling("refund", amount=5))
    assert refunds == []


def test_an_allowed_call_that_was_cut_off_waits_for_a_persons_word():
    begun = []

    async def refund(amount: int) -> str:
        begun.append(amount)
        await asyncio.sleep(60)

    given = directly(refund), [Case("Go.")], anything
    options = {"model": calling("refund", amount=5), "allow": ["refund"], "id": "e"}

    async def interrupt():
        evaluating = asyncio.ensure_future(aevaluate(*given, **options))
        while not begun:
            await asyncio.sleep(0.01)
        evaluating.cancel()
        await asyncio.wait([evaluating])

    asyncio.run(interrupt())
    with pytest.raises(ab.UsageError, match=r"began in trial .* with no result"):
        evaluate(*given, **options)
    [trial] = ab.list_runs(tags={"trial_of": "e"})
    trial.answer(trial.pending[0].id, "Refunded.")
    assert (evaluate(*given, **options).rows[0].result.text, begun) == ("Refunded.", [5])


def test_a_case_answers_questions():
    def flow(session):
        seat = ab.ask(session, "Which seat?")
        bags = ab.ask(seat, "How many bags?", output=int)
        return bags.say(f"{seat.output} {bags.output + 1}")

    answers = [["12A", 1], {"bags": 1, "SEAT": "12A"}, ["12A"], ["12A", "many"]]
    report = evaluate(flow, [Case("Book.", answers=one) for one in answers], anything)
    assert [row.result.text for row in report.rows[:2]] == ["12A 2"] * 2
    assert "has no answer" in str(report.rows[2].error)
    assert "does not fit" in str(report.rows[3].error)


def test_trials_read_a_memory_and_keep_their_writes_to_themselves(tmp_path):
    memory = ab.Memory(tmp_path, scope="ada", embeddings=False)
    tea = memory.add("Ada drinks tea.")
    cat = memory.add("Ada has a cat.")

    @ab.tool(repeatable=True)
    def note(drink: str) -> str:
        return memory.add(f"Ada drinks {drink}.", supersedes=tea.id).id

    def flow(session):
        noted = note.call(session, drink=session.text)
        assert memory.forget(cat.id) and not memory.forget(cat.id)
        ab.ask(noted, "Go on?")  # a pause, after which the tool is not run again
        found = memory.search("What does Ada drink?")
        history = memory.history(tea.id)
        return session.say(" ".join(fact.text for fact in [*found, *memory.facts(), *history]))

    cases = [Case(drink, answers=["Yes."]) for drink in ("milk", "rum")]
    report = evaluate(flow, cases, anything, limit=1)
    for row in report.rows:
        own = f"Ada drinks {row.case.input}."
        assert row.result.text == f"{own} {own} Ada drinks tea. {own}"
    assert memory.facts() == [tea, cat]


def test_an_agent_with_a_memory_commits_nothing(tmp_path):
    memory = ab.Memory(tmp_path, scope="ada", embeddings=False, extract=False)
    agent = ab.Agent("Chat.", memory=memory)
    model = ScriptedModel(lambda request: "Noted.")
    first = evaluate(agent, [Case("I like figs.")], anything, repeats=2, limit=1, model=model)
    assert [len(request.messages) for request in model.requests] == [1, 1]
    assert evaluate(agent, [Case("I like figs.")], anything, reuse=first.id).usage.requests == 0
    assert memory.facts() == []


def test_a_run_of_its_own_can_make_trials_that_draw_on_all_earlier_ones():
    cases = [Case("a"), Case("b")]
    samples = list(map(Sample, cases, keys_of(cases)))
    model = ScriptedModel(lambda request: request.instructions)

    @ab.workflow
    async def tune(session):
        trials = Trials(anything)
        for name in ("ax", "by", "ay", "bx", "ax", "cz"):
            candidate = ab.Sequential(*(ab.Agent(one, name="agent") for one in name))
            try:
                rows = await trials.run(candidate, samples, name=name)
            except ab.BudgetExceeded:
                break
            session = session.say(f"{name} {sum(one.tried.usage.requests for one in rows)}")
        return session

    run = ab.run(tune, ab.Session(), model=model, budget=ab.Budget(requests=13))
    said = [chunk.text for chunk in run.result.chunks]
    assert said == ["ax 4", "by 4", "ay 2", "bx 2", "ax 0"]
    assert ab.replay(tune, run.id).result == run.result
    assert run.usage.requests == len(model.requests) == 13


def starting_a_run(inner, model):
    @ab.tool(repeatable=True)
    def delegate() -> str:
        return ab.run(inner, ab.Session("Go."), model=model).result.text

    return ab.Agent("Delegate.", calling("delegate"), tools=[delegate])


def test_a_refusal_in_a_run_that_a_tool_starts_is_no_wrong_answer(refund, refunds):
    flow = starting_a_run(directly(refund), calling("refund", amount=5))
    with pytest.raises(ab.UsageError, match="would call refund"):
        evaluate(flow, [Case("a")], anything, id="e")
    assert refunds == []
    report = evaluate(flow, [Case("a")], anything, id="e", allow=["refund"])
    assert (report.rows[0].result.text, refunds) == ("Refunded.", [5])


def test_an_outage_in_a_run_that_a_tool_starts_is_no_wrong_answer():
    flow = starting_a_run(ab.Agent("Help."), ScriptedModel(ab.ModelError("HTTP 503."), "Up."))
    with pytest.raises(ab.ModelError, match="503"):
        evaluate(flow, [Case("a")], anything, id="e")
    assert evaluate(flow, [Case("a")], anything, id="e").rows[0].result.text == "Up."
