import asyncio
import collections
import enum
import itertools
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.core import last, shuffled, using
from support.windows import slow_on_windows

import anabranch as ab
from anabranch.testing import ScriptedModel, call

GO = ab.Session("go")
numbers = itertools.count()


@ab.tool(repeatable=True)
async def draw(ctx: ab.ToolContext) -> int:
    number = next(numbers)
    ctx.workspace.write(f"n{number}", "x")
    return number


@ab.step
async def fetch(what: str) -> list[int]:
    if (number := next(numbers)) % 3 == 0:
        raise LookupError(what, number)
    return [number]


def sample(request):
    if last(request).role == "tool":
        return f"sample {next(numbers)}"
    return ab.ModelError("down") if next(numbers) % 7 == 0 else [call("draw"), call("draw")]


def build(shape):
    """A workflow whose siblings ask for the same things and are given different ones."""
    if not isinstance(shape, tuple):
        return ab.Agent("Sample.", tools=[draw])
    how, children = shape[0], [build(child) for child in shape[1]]

    async def forward(session):
        try:
            if how == "race":
                return await ab.arace(session, children)
            if how == "gather":
                return session.merge(*await asyncio.gather(*(c.acall(session) for c in children)))
            if how == "steps":
                session = session.say(f"{await fetch('x')} {ab.now()} {ab.random()}")
                return await ab.Sequential(*children).acall(session)
            done = await ab.aparallel(session, children, errors=how, limit=2)
            return session.merge(*(getattr(one, "session", one) for one in done))
        except (ab.ModelError, LookupError) as error:
            return session.say(type(error).__name__ if how == "gather" else repr(error))

    return ab.workflow(forward)


HOW = st.sampled_from(["race", "gather", "steps", "raise", "collect"])
SHAPES = st.recursive(
    st.none(), lambda s: st.tuples(HOW, st.lists(s, min_size=1, max_size=3)), max_leaves=6
)


@settings(max_examples=80)
@given(st.tuples(HOW, st.lists(SHAPES, min_size=2, max_size=3)), st.integers())
@slow_on_windows
def test_replay_gives_the_same_ids_under_any_scheduling(shape, seed):
    model = shuffled(seed, sample)
    run = ab.run(build(shape), GO, model=model)
    before = next(numbers)
    assert ab.replay(build(shape), run.id).result == run.result == ab.load_run(run.id).result
    assert next(numbers) == before + 1


def test_divergence_shows_a_diff_and_cannot_be_swallowed():
    def flow(instructions):
        def forward(session):
            try:
                return ab.Agent(instructions, name="coder")(session)
            except Exception:
                return session

        return ab.workflow(forward)

    ab.run(flow("Fix it."), GO, id="fix-42", model=ScriptedModel("ok"))
    with pytest.raises(ab.Diverged) as raised:
        ab.replay(flow("Fix it. Be brief."), "fix-42")
    assert str(raised.value).splitlines()[1:] == [
        "  - instructions: Fix it.",
        "  + instructions: Fix it. Be brief.",
        "To keep what is unchanged and compute the rest: anabranch rerun fix-42",
    ]


def test_another_result_or_one_more_call_is_a_divergence():
    agent = ab.Agent("x", name="a")
    run = ab.run(ab.workflow(lambda s: agent(s)), GO, model=ScriptedModel("ok"))
    with pytest.raises(ab.Diverged, match="another result"):
        ab.replay(ab.workflow(lambda s: agent(s).say("!")), run.id)
    with pytest.raises(ab.Diverged, match="not in the record"):
        ab.replay(ab.workflow(lambda s: agent(agent(s))), run.id)


def test_a_timeout_is_met_at_the_same_point_and_sleep_is_skipped():
    async def reply(request):
        await asyncio.sleep(60 * (len(request.messages) > 2))
        return "quick"

    agent = ab.Agent("x", name="a")

    @ab.workflow
    def flow(session):
        try:
            with ab.timeout(1):
                session = agent(session)
                session = agent(session)
        except TimeoutError:
            session = session.say("too slow")
        return session

    run = ab.run(flow, GO, model=ScriptedModel(reply))
    assert [chunk.text for chunk in run.result.chunks] == ["go", "quick", "too slow"]
    assert ab.replay(flow, run.id).result == run.result


def test_a_race_takes_the_first_acceptable_result():
    async def reply(request):
        await asyncio.sleep({"bad": 0, "good": 0.01, "slow": 60}[request.instructions])
        return request.instructions

    agents = [ab.Agent(word) for word in ("slow", "bad", "good")]
    flow = ab.workflow(lambda s: ab.race(s, agents, accept=lambda one: one.text != "bad"))
    model = ScriptedModel(reply)
    run = ab.run(flow, GO, model=model)
    assert run.result.text == "good"
    assert ab.replay(flow, run.id).result == ab.run(flow, reuse=run.id).result == run.result
    assert len(model.requests) == 3
    with pytest.raises(ab.OutputError, match="None of the 1"):
        ab.race(GO, [lambda s: s], accept=lambda one: False)


class Odd(Exception):
    def __init__(self, code, *, thing):
        super().__init__(f"code {code}")
        self.code, self.thing = code, thing

    def __str__(self):
        return f"odd {type(self.thing).__name__}"


@pytest.mark.parametrize(
    "error", [KeyError("k"), FileNotFoundError(2, "gone", "a.txt"), Odd(7, thing=object())]
)
def test_a_caught_failure_is_the_same_on_replay(error):
    @ab.step
    def risky():
        raise error

    @ab.workflow
    def flow(session):
        try:
            risky()
        except type(error) as caught:
            return session.say(
                f"{caught} {getattr(caught, 'code', '')} {getattr(caught, 'errno', '')}"
            )

    run = ab.run(flow, GO)
    assert ab.replay(flow, run.id).result == run.result


class Shade(enum.Enum):
    DARK = 1


@dataclass
class Derived:
    a: int
    b: int = field(init=False, default=0)


def derived():
    value = Derived(1)
    value.b = 5
    return value


@pytest.mark.parametrize("as_step", [False, True])
@pytest.mark.parametrize("annotated", [False, True])
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (set[tuple[int, str]], lambda: {(1, "a")}),
        (dict[str, list[Shade]], lambda: {"a": [Shade.DARK]}),
        (collections.defaultdict[str, list[int]], lambda: collections.defaultdict(list, a=[1])),
        (Derived, derived),
        (dict[int, bytes], lambda: {1: b"\xff"}),
    ],
)
def test_live_and_replayed_code_get_the_same_value_or_the_live_call_raises(
    kind, make, annotated, as_step
):
    def source():
        return make()

    source.__annotations__ = {"return": kind} if annotated else {}
    got = []

    @ab.workflow
    def flow(session):
        got.append(ab.step(source)() if as_step else ab.tool(source).call(session).output)
        return session

    try:
        run = ab.run(flow, GO)
    except ab.UsageError as error:
        assert "return type" in str(error) and not got
        assert not annotated or kind in (Derived, dict[int, bytes])
    else:
        ab.replay(flow, run.id)
        assert got == [make()] * 2 and {type(value) for value in got} == {type(make())}


def chain(prompts, model=None):
    return ab.Sequential(*(ab.Agent(prompt, model) for prompt in prompts))


def test_editing_the_eighth_prompt_of_ten_makes_three_calls_and_serves_nothing_stale():
    prompts = [f"prompt {n}" for n in range(10)]
    first = ab.run(chain(prompts), GO, model=ScriptedModel(lambda r: f"old {r.instructions}"))
    prompts[7] = "edited"
    model = ScriptedModel(lambda request: f"new {request.instructions}")
    second = ab.run(chain(prompts), reuse=first.id, model=model)
    assert [request.instructions for request in model.requests] == prompts[7:]
    assert [chunk.text[:3] for chunk in second.result.chunks[1:]] == ["old"] * 7 + ["new"] * 3
    assert (second.usage.requests, second.reused.requests) == (3, 7)
    assert second.result.usage == second.usage + second.reused
    assert ab.replay(chain(prompts), second.id).result == second.result


def test_a_rerun_notices_the_model_and_the_input_but_not_a_move():
    flow, reply = chain(["a", "b"]), lambda request: "ok"
    first = ab.run(flow, GO, model=ScriptedModel(reply))

    def calls(flow, session=None, name=""):
        return ab.run(flow, session, reuse=first.id, model=ScriptedModel(reply, name=name)).usage

    assert calls(flow, name="other").requests == calls(flow, ab.Session("new")).requests == 2
    assert calls(ab.workflow(lambda s: ab.parallel(s, [flow])[0])).requests == 0
    assert calls(ab.workflow(lambda s: ab.parallel(s, [flow] * 3)[0])).requests <= 4


def test_a_changed_tool_is_run_again_but_one_that_is_not_repeatable_needs_redo():
    ran = []

    def agent(**options):
        return ab.Agent("x", tools=[ab.tool(lambda: ran.append(1), name="send", **options)])

    model = ScriptedModel(using(call("send")))
    first = ab.run(agent(), GO, model=model)
    ab.run(agent(), reuse=first.id)
    with pytest.raises(ab.Diverged, match=r'redo=\["send"\]'):
        ab.run(agent(version=2), reuse=first.id, id="second")
    assert len(ran) == 1
    ab.run(agent(version=2), id="second", redo=["send"])
    ab.run(agent(version=3, repeatable=True), reuse=first.id)
    assert (len(ran), len(model.requests)) == (3, 2)


def test_a_tool_s_own_source_counts():
    def flow(function):
        return ab.workflow(lambda s: ab.tool(function, name="t", repeatable=True).call(s))

    def old() -> int:
        return 1

    def new() -> int:
        return 2

    assert ab.run(flow(new), reuse=ab.run(flow(old), GO).id).result.output == 2
