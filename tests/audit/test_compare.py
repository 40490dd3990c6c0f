"""Where two runs part, for each thing that can make them."""

import asyncio
import json
from itertools import count, pairwise

import pytest
from support import ROOT, audited
from support.audited import HOSTILE, priced
from support.cli import shell  # noqa: F401

import anabranch as ab
from anabranch import audit
from anabranch.stores import care
from anabranch.testing import ScriptedModel, call
from anabranch.tools import write_file

WORLD = {}


@pytest.fixture(autouse=True)
def world():
    WORLD.update(price="5")


@ab.tool(repeatable=True)
def price(item: str) -> str:
    """Looks up a price."""
    return WORLD["price"]


def quoting(instructions, messages):
    if instructions.startswith("Quote") and messages[-1].role != "tool":
        return [call("price", item="tea")]
    return f"{instructions} {messages[-1].text}"


def desk(quote="Quote.", sign="Sign.", tools=(price,), named=True):
    quoter = ab.Agent(quote, name="quoter" if named else None, tools=tools)
    return ab.Sequential(quoter, ab.Agent(sign, name="signer" if named else None))


def run(flow, prompt="Tea?", script=quoting, **options):
    return ab.run(flow, ab.Session(prompt), **{"model": priced(script)} | options)


def causes(a, b):
    found = [parting.cause for parting in audit.compare(a, b).partings]
    assert found == [parting.cause for parting in audit.compare(b, a).partings]
    return found


def test_runs_that_did_the_same_do_not_part():
    found = audit.compare(run(desk()), run(desk()))
    assert not found.partings and not found.files
    assert [pair.same for pair in found.calls] == [True] * 4
    assert [pair.same for pair in found.conversation] == [True] * 5
    assert "They do not part" in str(found)


def test_another_input_explains_all_that_follows():
    (parting,) = audit.compare(run(desk()), run(desk(), "Coffee?")).partings
    assert (parting.cause, parting.a.text, parting.b.text) == (
        "input",
        "user: Tea?",
        "user: Coffee?",
    )


def test_other_files_are_another_input():
    a, b = (
        ab.run(desk(), ab.Session("Tea?", files={"menu": text}), model=priced(quoting))
        for text in ("tea\n", "coffee\n")
    )
    found = audit.compare(a, b)
    assert causes(a, b) == ["input"] and "file menu" in found.partings[0].diff
    assert "-tea\n+coffee\n" in found.files[0].patch


@pytest.mark.parametrize("named", [True, False])
def test_each_edit_of_instructions_is_told_once(named):
    a = run(desk(named=named))
    b = run(desk("Quote in euros.", "Sign warmly.", named=named))
    first, second = audit.compare(a, b).partings
    assert (first.cause, first.a.text, first.b.text) == (
        "instructions",
        "Quote.",
        "Quote in euros.",
    )
    assert (second.cause, second.b.text) == ("instructions", "Sign warmly.")
    assert audit.request(b, first.b.call.id).instructions == "Quote in euros."


def test_a_tools_result():
    a = run(desk())
    WORLD["price"] = "6"
    (parting,) = audit.compare(a, run(desk())).partings
    assert (parting.cause, parting.a.call.name) == ("result", "price")
    assert parting.diff.endswith("-5\n+6")


def test_the_models_own_answer_does_not_hide_a_later_edit():
    def sampled(instructions, messages):
        return "Free." if messages[-1].role == "tool" else quoting(instructions, messages)

    a = run(desk())
    assert causes(a, run(desk(), script=sampled)) == ["answer"]
    assert causes(a, run(desk(sign="Sign warmly."), script=sampled)) == ["answer", "instructions"]


def test_other_tools_and_other_code_in_one():
    @ab.tool(name="price", repeatable=True)
    def doubled(item: str) -> str:
        """Looks up a price."""
        return WORLD["price"] * 2

    a = run(desk())
    (parting,) = audit.compare(a, run(desk(tools=[price, write_file]))).partings
    assert parting.cause == "tools" and "+write_file" in parting.diff
    (parting,) = audit.compare(a, run(desk(tools=[doubled]))).partings
    assert (parting.cause, parting.b.text) == ("tools", "55")


def test_other_settings_of_the_model(shell):  # noqa: F811
    agent = ab.Agent("Greet.", name="greeter")
    a, b = (run(agent, model=shell.model.model(temperature=heat)) for heat in (0.25, 0.75))
    (parting,) = audit.compare(a, b).partings
    assert parting.cause == "model" and "0.25" in parting.a.text and "0.75" in parting.b.text


def test_an_inserted_agent_leaves_the_others_paired():
    quoter, signer = ab.Agent("Quote.", name="q", tools=[price]), ab.Agent("Sign.", name="s")
    a = run(ab.Sequential(quoter, signer))
    found = audit.compare(a, run(ab.Sequential(quoter, ab.Agent("Check.", name="c"), signer)))
    (parting,) = found.partings
    assert parting.cause == "flow" and parting.summary.startswith("Only in B")
    assert [(bool(p.a), bool(p.b)) for p in found.calls[-2:]] == [(False, True), (True, True)]


def test_the_workflows_own_code():
    signer = ab.Agent("Sign.", name="signer")

    def saying(before, after):
        return run(ab.workflow(lambda session: signer(session.say(before)).say(after)))

    def failing(session):
        return {}[signer(session.say("x")).text]

    assert causes(saying("x", "y"), saying("z", "y")) == ["input"]
    assert causes(saying("x", "y"), saying("x", "z")) == ["flow"]
    with pytest.raises(KeyError):
        run(ab.workflow(failing), id="failed")
    (parting,) = audit.compare(saying("x", "y"), ab.load_run("failed")).partings
    assert parting.cause == "flow" and "KeyError" in parting.b.text


def in_turn(order, changed=()):
    """Four branches answer in this order, and those that are `changed` say something else."""
    turn = count()
    now = [next(turn)]

    async def script(instructions, messages):
        if instructions == "Sum up.":
            return "\n".join(message.text for message in messages)
        while order[now[0]] != int(instructions):
            await asyncio.sleep(0.001)
        now[0] = next(turn)
        return f"{instructions} {int(instructions) in changed}"

    workers = [ab.Agent(str(n), name="worker") for n in range(4)]
    summer = ab.Agent("Sum up.", name="summer")
    return run(ab.workflow(lambda s: summer(s.merge(*ab.parallel(s, workers)))), script=script)


def test_branches_pair_by_place_however_they_were_scheduled():
    a = in_turn([0, 1, 2, 3])
    assert causes(a, in_turn([3, 1, 0, 2])) == []
    found = audit.compare(a, in_turn([3, 2, 1, 0], changed=(1, 3))).partings
    assert [(one.cause, one.b.text) for one in found] == [
        ("answer", "1 True"),
        ("answer", "3 True"),
    ]
    assert found[0].b.call.branch != found[1].b.call.branch


async def gathered(calls):
    return await asyncio.gather(*(make() for make in calls))


async def grouped(calls):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(make()) for make in calls]
    return [task.result() for task in tasks]


async def one_by_one(calls):
    return [await make() for make in calls]


@pytest.mark.parametrize(
    ("together", "told"), [(gathered, "xz"), (grouped, "xz"), (one_by_one, "x")]
)
def test_calls_that_async_code_made_at_once_part_by_themselves(together, told):
    def asking(word):
        @ab.workflow
        async def flow(session):
            def ask(name, text):
                return lambda: ab.Agent("Say.", name=name).acall(session.say(text))

            await ask("before", "Begin.")()
            found = await together([ask("x", word), ask("y", "Same."), ask("z", word)])
            await together([ask("later", found[0].text), ask("last", found[2].text)])
            return found[0]

        return run(flow)

    found = audit.compare(asking("Tea?"), asking("Coffee?")).partings
    assert [(one.cause, one.b.call.agent) for one in found] == [
        ("input", f"flow.{name}") for name in told
    ]


def test_a_race_is_decided_by_chance():
    def won_by(winner):
        async def script(instructions, messages):
            await asyncio.sleep(0 if instructions == winner else 600)
            return instructions

        runners = [ab.Agent(name, name=name) for name in "xy"]
        return run(ab.workflow(lambda session: ab.race(session, runners)), script=script)

    assert causes(won_by("x"), won_by("y")) == ["chance"]


def test_a_persons_word_and_a_run_that_still_waits():
    @ab.tool(name="price", approve=True)
    def guarded(item: str) -> str:
        """Looks up a price."""
        return "5"

    flow = desk(tools=[guarded])
    approved, rejected, waiting = (run(flow) for _ in range(3))
    approved.approve(approved.pending[0].id)
    rejected.reject(rejected.pending[0].id, "No.")
    a, b = (ab.run(flow, id=one.id, model=priced(quoting)) for one in (approved, rejected))
    assert causes(a, b) == ["person"]
    (parting,) = audit.compare(a, waiting).partings
    assert parting.summary.endswith("calls price. B has no result (paused).")


def test_a_failure_that_a_resume_got_over_is_no_parting():
    def down(request):
        raise ab.ModelError("Down.")

    with pytest.raises(ab.ModelError):
        run(desk(), model=ScriptedModel(down), id="resumed")
    assert causes(run(desk()), ab.load_run("resumed")) == ["answer"]
    assert causes(run(desk()), ab.run(desk(), id="resumed", model=priced(quoting))) == []


def test_a_rerun_shows_what_it_reused_and_what_it_paid():
    a = run(desk())
    found = audit.compare(a, run(desk(sign="Sign warmly."), reuse=a.id))
    assert [parting.cause for parting in found.partings] == ["instructions"]
    assert [pair.b.call.reused for pair in found.calls] == [True, True, True, False]
    assert [pair.b.reused for pair in found.conversation] == [False, True, True, True, False]
    assert (found.b.usage.cost, found.b.reused.cost) == pytest.approx((0.01, 0.02))
    assert "4 turns alike, 3 reused" in str(found)


def test_runs_that_the_release_stored(tmp_path):
    packs = sorted((ROOT / "tests/stores/format-1").rglob("*.pack"))
    stores = {pack: tmp_path / pack.stem for pack in packs}
    runs = {p.stem: ab.load_run(care.unpack(p, store=s), store=s) for p, s in stores.items()}
    for one in runs.values():
        assert causes(one, one) == []
    for a, b in pairwise(runs.values()):
        found = audit.compare(a, b)
        assert b.id in str(found) and json.loads(found.to_json())["a"]["run"] == a.id
    assert causes(runs["retried"], runs["rerun"]) == []
    assert causes(runs["retried"], runs["everything"])[0] == "input"
    assert any(pair.b.call.reused for pair in audit.compare(runs["rerun"], runs["rerun"]).calls)


def test_the_command_keeps_text_as_text(shell):  # noqa: F811
    run(desk(), id="a")
    run(desk(sign=HOSTILE), id="b")
    shown = shell("compare", "a", "b").out
    assert "(instructions)" in shown and "\\x1b[2J" in shown
    assert not {"\x1b", "\x9b", "\u202e"} & set(shown)
    assert shell("compare", "a", "b", "--json").json["partings"][0]["b"]["text"] == HOSTILE
    shell("compare", "a", "nowhere").refused(2, "nowhere")


def test_a_run_with_memory_selection_and_approvals_agrees_with_its_twin(tmp_path):
    a, b = (audited.release(tmp_path / name)[0] for name in "ab")
    assert causes(a, b) == []
    assert all(pair.same for pair in audit.compare(a, b).calls)


def test_what_middleware_changed_is_compared_as_it_was_sent():
    def shout(call, proceed):
        return proceed(call.map_text(str.upper) if call.kind == "model" else call)

    signer = ab.Agent("SIGN.", name="signer")
    (parting,) = audit.compare(run(signer), run(signer.wrap(shout))).partings
    assert (parting.cause, parting.b.text) == ("input", "user: TEA?")


def test_an_upgraded_run_parts_only_where_the_new_code_governs():
    def flow(sign, quote="Quote."):
        quoter, signer = ab.Agent(quote, name="q", tools=[price]), ab.Agent(sign, name="s")
        return ab.Sequential(quoter, lambda session: ab.ask(session, "Go on?"), signer)

    def answered(first, then):
        paused = run(first)
        paused.answer(paused.pending[0].id, "Yes.")
        return ab.run(then, id=paused.id, model=priced(quoting), upgrade=True)

    edited = flow("Sign warmly.", "Quote in euros.")
    found = audit.compare(answered(flow("Sign."), flow("Sign.")), answered(flow("Sign."), edited))
    assert [parting.b.text for parting in found.partings] == ["Sign warmly."]
    assert [pair.b.call.before_upgrade for pair in found.calls[:3]] == [True] * 3
