import itertools
from dataclasses import dataclass
from random import Random

import pytest

import anabranch as ab
from anabranch import audit
from anabranch.evals import Case, Judge, Score, evaluate
from anabranch.search import BestOf, TreeSearch
from anabranch.search._branching import choose_parent
from anabranch.testing import ScriptedModel

guess = ab.Agent("Guess.", name="guess")


def number(session):
    return int(session.text)


@ab.workflow
def writer(session):
    guessed = guess(session)
    earlier = guessed.files.get("log", b"").decode()
    return guessed.write("log", f"{earlier}{guessed.text}\n")


def counting():
    numbers = itertools.count(1)
    return ScriptedModel(lambda request: str(next(numbers)))


def test_best_of_keeps_one_fork_with_its_files_and_says_why():
    search = BestOf(writer, number, n=3)
    run = ab.run(search, ab.Session("Go."), model=ScriptedModel("2", "7", "4"))
    assert (run.result.output, dict(run.result.files)) == ("7", {"log": b"7\n"})
    assert [chunk.text for chunk in run.result.chunks] == ["Go.", "7"]
    assert run.result.usage == run.usage and run.usage.requests == 3
    why = audit.why(run)
    [decision] = [step for step in why.path if step.kind == "decision"]
    assert decision.text.startswith(f"chose {run.result.branch} from BestOf[0], BestOf[1]")
    assert decision.reason.startswith("It scored 7; [") and "scored 4" in decision.reason
    assert sorted(branch.text for branch in why.discarded) == ["2", "4"]
    assert ab.replay(search, run.id).result == run.result
    assert ab.run(search, reuse=run.id).usage.requests == 0


async def test_a_bare_search_keeps_the_type_and_takes_an_async_score_or_a_judge():
    @dataclass
    class Size:
        size: int

    async def score(session):
        return session.output.size

    agent = ab.Agent("Guess.", ScriptedModel({"size": 1}, {"size": 3}), output=Size)
    best = await BestOf(agent, score, n=2).acall(ab.Session("Go."))
    assert (best.output, best.usage.requests) == (Size(3), 2)

    def grade(request):
        return {"reason": "", "grade": "pass" if '"2"' in request.messages[0].text else "fail"}

    judge = Judge("It is even.", ScriptedModel(grade))
    judged = await BestOf(ab.Agent("Guess.", counting()), judge, n=3).acall(ab.Session("Go."))
    assert judged.text == "2"


@pytest.mark.parametrize("search", [BestOf(guess, number, n=3), TreeSearch(guess, number, steps=3)])
def test_a_failed_attempt_is_discarded_unless_all_fail(search):
    run = ab.run(search, ab.Session("Go."), model=ScriptedModel(ab.Refused("No."), "five", "-3"))
    assert run.result.text == "-3" and "failed (ValueError" in str(audit.why(run))
    assert ab.replay(search, run.id).result == run.result
    with pytest.raises(ab.Refused):
        ab.run(search, ab.Session("Go."), model=ScriptedModel(lambda r: ab.Refused("No.")), id="r")
    assert ab.run(search, id="r", model=counting()).status == "done"


@pytest.mark.parametrize(
    "make", [lambda s: BestOf(guess, s, n=4), lambda s: TreeSearch(guess, s, steps=4)]
)
def test_an_outage_stops_a_search_and_a_resume_repeats_nothing(make):
    scored = []

    def score(session):
        scored.append(session.text)
        return number(session)

    search = make(score)
    with pytest.raises(ab.ModelError):
        ab.run(
            search,
            ab.Session("Go."),
            model=ScriptedModel("1", "2", "3", ab.ModelError("503")),
            id="r",
        )
    run = ab.run(search, id="r", model=ScriptedModel(lambda request: "9"))
    assert (run.result.text, run.usage.requests) == ("9", 4)
    scored.clear()
    assert (ab.replay(search, "r").result, scored) == (run.result, [])


def test_a_tree_search_goes_on_from_files_and_feedback():
    def depth(session):
        lines = session.files["log"].count(b"\n")
        return Score(lines, f"It has {lines} lines.")

    model = counting()
    search = TreeSearch(writer, depth, steps=40, enough=3)
    run = ab.run(search, ab.Session("Go."), model=model)
    said = [chunk.text for chunk in run.result.chunks if chunk.author == "score"]
    assert said == [
        f"That attempt scored {n}.\nIt has {n} lines.\nMake a better one." for n in (1, 2)
    ]
    assert "It has 2 lines." in model.requests[-1].messages[-1].text
    assert run.result.usage.requests == len(model.requests)
    assert "by improving on TreeSearch[" in str(audit.why(run))
    assert ab.replay(search, run.id).result == run.result
    assert ab.run(search, reuse=run.id).result == run.result


@pytest.mark.parametrize(("new", "improved", "share"), [(0.9, 0.1, (0.7, 1)), (0.1, 0.9, (0, 0.3))])
def test_the_tree_grows_where_that_pays(new, improved, share):
    wide = 0
    for seed in range(20):
        random, parents, scores = Random(seed), [], []
        for _ in range(30):
            parents.append(choose_parent(parents, scores, random))
            scores.append(new if parents[-1] is None else improved)
        wide += parents.count(None)
    assert share[0] < wide / 600 < share[1]


def test_a_budget_block_gives_the_best_so_far():
    @ab.workflow
    def flow(session):
        with ab.budget(requests=2):
            return TreeSearch(guess, number, steps=50)(session)

    run = ab.run(flow, ab.Session("Go."), model=counting())
    assert run.result.text == "2"
    assert ab.replay(flow, run.id).result == run.result


@pytest.fixture
def memory(tmp_path):
    return ab.Memory(tmp_path / "memory", scope="s", embeddings=False)


def remembering(memory, pause=False):
    @ab.step
    def note(text: str) -> None:
        memory.add(f"Fact {text}.")

    def flow(session):
        guessed = guess(session)
        note(guessed.text)
        if pause:
            ab.ask(guessed, "Go on?")
        return guessed.write("seen", " ".join(fact.text for fact in memory.facts()))

    return flow


def known(memory):
    return [fact.text for fact in memory.facts()]


def test_only_the_chosen_branch_writes_to_a_memory_also_across_a_pause(memory):
    memory.add("Fact 0.")
    search = BestOf(remembering(memory, pause=True), number, n=3)
    run = ab.run(search, ab.Session("Go."), model=counting())
    for item in run.pending:
        run.answer(item.id, "Yes.")
    assert known(memory) == ["Fact 0."]
    run = ab.run(search, id=run.id)
    assert run.result.files["seen"] == b"Fact 0. Fact 3."
    assert known(memory) == ["Fact 0.", "Fact 3."]
    assert ab.replay(search, run.id).result == run.result


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_run_that_an_attempt_starts_is_held_back_with_it(elsewhere, tmp_path):
    memory = ab.Memory(scope="s", embeddings=False)
    options = {"store": tmp_path / "other"} if elsewhere else {}

    @ab.step
    def in_a_run(fact: str) -> str:
        def inner(session):
            if fact:
                memory.add(fact)
            return session.say(" ".join(known(memory)))

        return ab.run(ab.workflow(inner), ab.Session(), **options).result.text

    def flow(session):
        guessed = guess(session)
        in_a_run(f"Fact {guessed.text}.")
        ab.ask(guessed, "Go on?")
        return guessed.write("seen", in_a_run(""))

    search = BestOf(flow, number, n=3)
    report = evaluate(
        search, [Case("Go.", answers={"Go on": "Yes."})], lambda *_: 1, model=counting()
    )
    assert (report.rows[0].result.files["seen"], in_a_run("")) == (b"Fact 3.", "")
    run = ab.run(search, ab.Session("Go."), model=counting())
    for item in run.pending:
        run.answer(item.id, "Yes.")
    assert in_a_run("") == ""
    run = ab.run(search, id=run.id)
    assert (run.result.files["seen"], in_a_run("")) == (b"Fact 3.", "Fact 3.")
    assert ab.replay(search, run.id).result == run.result


def test_a_bare_search_holds_back_the_runs_that_async_attempts_start(memory):
    async def flow(session):
        inner = ab.workflow(remembering(memory))
        return session.say((await ab.arun(inner, session, model=model)).result.text)

    model = counting()
    assert BestOf(flow, number, n=3)(ab.Session("Go.")).text == "3"
    assert known(memory) == ["Fact 3."]


def test_a_tree_keeps_the_facts_of_the_line_that_won(memory):
    search = TreeSearch(remembering(memory), number, steps=8)
    result = ab.run(search, ab.Session("Go."), model=counting()).result
    line = [f"Fact {chunk.text}." for chunk in result.chunks if chunk.author == "guess"]
    assert known(memory) == line and result.files["seen"].decode() == " ".join(line)


def test_searches_nest_and_keep_nothing_in_a_trial(memory):
    search = BestOf(BestOf(remembering(memory), number, n=2), number, n=2)
    report = evaluate(search, [Case("Go.")], lambda result, case: number(result), model=counting())
    assert (report.mean, report.rows[0].result.usage.requests, known(memory)) == (4, 4, [])
    ab.run(search, ab.Session("Go."), model=counting())
    assert known(memory) == ["Fact 4."]


def test_a_search_has_its_workflows_parameters():
    tuned = BestOf(guess, number, n=1).with_parameters({"guess.instructions": "Guess high."})
    model = counting()
    ab.run(tuned, ab.Session("Go."), model=model)
    assert model.requests[0].instructions == "Guess high."


def test_bad_arguments_are_named():
    with pytest.raises(ab.UsageError, match="n is a whole number from 1 to 1,000"):
        BestOf(guess, number, n=0)
    with pytest.raises(ab.UsageError, match=r"function of \(session\)"):
        TreeSearch(guess, lambda result, case: 1, steps=2)
