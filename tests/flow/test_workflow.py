import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.core import last, sent

import anabranch as ab
from anabranch.testing import ScriptedModel

GO = ab.Session("go")


def echo_model():
    return ScriptedModel(lambda request: request.instructions)


class Pair(ab.Workflow):
    """Two in a row."""

    def __init__(self):
        self.first = ab.Agent("one")
        self.rest = {"last": [ab.Agent("two")]}

    async def forward(self, session, note="", *, loud=False):
        session = await self.first.acall(session.say(note.upper() if loud else note))
        return await self.rest["last"][0].acall(session)


class Outer(ab.Workflow):
    def __init__(self):
        self.pair = Pair()

    def forward(self, session):
        return self.pair(session, "note", loud=True)


def test_children_have_dotted_names_and_a_tree():
    assert list(Outer().named_children()) == ["pair", "pair.first", "pair.rest.last.0"]
    assert repr(Outer()) == (
        "Outer(\n  (pair): Pair(\n    (first): Agent('one')\n"
        "    (rest.last.0): Agent('two')\n  )\n)"
    )
    assert (Pair().description, Outer().description) == ("Two in a row.", "")


def test_an_agent_s_identity_does_not_change_with_nesting():
    events = []
    nested = ab.run(Outer(), GO, model=echo_model(), on_event=events.append).result
    alone = ab.run(Pair(), GO, model=echo_model()).result
    assert nested.chunks[1].text == "NOTE"
    assert nested.chunks[2:] == alone.chunks[2:] and nested.chunks[2].author == "first"
    assert next(e.agent for e in events if e.type == "usage") == "Outer.pair.first"


def test_sequential_chains_agents_and_functions():
    model = echo_model()
    chain = ab.Sequential(ab.Agent("a", model), lambda s: s.say("between"), ab.Agent("b", model))
    assert [chunk.text for chunk in chain(GO).chunks] == ["go", "a", "between", "b"]
    assert {message.role for message in model.requests[1].messages} == {"user"}


def test_500_agents_nested_three_deep_with_limits_at_every_level():
    agent = ab.Agent("leaf")

    def team(inner, size):
        return ab.workflow(lambda s: s.merge(*ab.parallel(s, [inner] * size, limit=4)))

    flow = team(team(team(agent, 10), 10), 5)
    run = ab.run(flow, GO, model=echo_model())
    assert run.usage.requests == run.result.usage.requests == 500
    assert len({node.branch for node in run.result.lineage()}) == 1 + 5 + 50 + 500
    assert ab.replay(flow, run.id).result == run.result


def test_map_keeps_order_and_its_limit():
    running, peak = 0, 0

    async def reply(request):
        nonlocal running, peak
        running += 1
        peak = max(peak, running)
        await asyncio.sleep(0.001 * (9 - int(last(request).text)))
        running -= 1
        return last(request).text

    done = ab.Agent("x", ScriptedModel(reply)).map([GO.say(str(n)) for n in range(9)], limit=3)
    assert ([session.text for session in done], peak) == (list("012345678"), 3)


def test_branches_of_later_rounds_have_labels_of_their_own():
    agent, labels = ab.Agent("x", echo_model(), name="a"), []

    @ab.workflow
    def rounds(session):
        for _ in range(3):
            session = ab.parallel(session, [agent] * 2)[1]
            labels.append(session.branch)
        labels.append(ab.parallel(session.fork("mine"), [agent])[0].branch)
        return session

    rounds(GO)
    assert labels == ["a[1]", "a#2[1]", "a#3[1]", "mine/a[0]"]


def test_a_failure_is_collected_while_its_siblings_finish():
    agent = ab.Agent("fine", echo_model())
    broken = ab.Sequential(agent, ab.Agent("x", ScriptedModel(ab.ModelError("down"))))
    good, bad = ab.parallel(GO, [agent, broken], errors="collect")
    assert good.text == bad.session.text == "fine" and isinstance(bad.error, ab.ModelError)


def test_a_failure_stops_its_siblings():
    stopped = []

    async def slow(session):
        try:
            await asyncio.sleep(60)
        finally:
            stopped.append(True)

    with pytest.raises(ZeroDivisionError):
        ab.parallel(GO, [slow, lambda session: 1 / 0])
    assert stopped == [True]


async def test_an_async_caller_s_own_loop_and_context_are_used():
    variable, loop = contextvars.ContextVar("variable"), asyncio.get_running_loop()
    variable.set("mine")

    async def inner(session):
        return session.say(f"{variable.get()} {asyncio.get_running_loop() is loop}")

    done = await ab.workflow(lambda session: ab.workflow(inner)(session)).acall(GO)
    assert done.text == "mine True"


async def test_a_sync_call_works_in_a_notebook():
    assert ab.Agent("hi", echo_model())(GO).text == "hi"


def test_a_sync_call_in_async_forward_names_acall():
    async def forward(session):
        return ab.Agent("hi", echo_model(), name="a")(session)

    with pytest.raises(ab.UsageError, match=r"await a\.acall"):
        ab.workflow(forward)(GO)


def test_an_effect_from_a_task_or_thread_with_no_scope_names_the_fix():
    agent = ab.Agent("hi", echo_model())

    async def helper(session):
        return await agent.acall(session)

    async def tasks(session):
        return (await asyncio.gather(helper(session)))[0]

    def threads(session):
        with ThreadPoolExecutor() as pool:
            return pool.submit(agent, session.say("more")).result()

    for flow in (tasks, threads):
        with pytest.raises(ab.UsageError, match=r"ab\.parallel"):
            ab.run(ab.workflow(flow), GO)
    assert agent(GO).text == "hi"


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ab.Agent("x")("text"), r"ab.Session\(text\)"),
        (lambda: ab.workflow(lambda s: "text")(GO), "returns a Session"),
        (lambda: ab.Workflow()(GO), "forward"),
        (lambda: ab.run(Outer, GO), "Make an instance"),
        (lambda: ab.run(Outer(), GO, modle="x"), "no option 'modle'"),
        (lambda: ab.parallel(GO, [Outer()], limit=0), "above zero"),
        (lambda: ab.Agent("x", tools=["shell"]), "A tool is a function"),
        (lambda: ab.Agent("x", tools=[lambda: 1]), "name="),
        (lambda: ab.Agent("x", tools=[echo_model, echo_model])(GO), "two tools"),
    ],
)
def test_a_mistake_names_its_fix(mistake, words):
    with pytest.raises(ab.UsageError, match=words):
        mistake()


def test_endless_recursion_is_refused():
    @ab.workflow
    async def again(session):
        return await again.acall(session)

    with pytest.raises(ab.UsageError, match="nested more than"):
        again(GO)


class Desk(ab.Workflow):
    def __init__(self, model):
        self.billing = ab.Agent("billing", description="Money.")
        self.tech = ab.Agent("tech")
        self.router = ab.Selector([self.billing, self.tech], model)

    def forward(self, session):
        while step := self.router.choose(session):
            session = step(session)
        return session


def test_a_selector_steers_a_while_loop_off_the_conversation():
    router = ScriptedModel({"reason": "An error.", "choice": "tech"}, "billing", "none")
    run = ab.run(Desk(router), GO, model=echo_model())
    assert [(c.author, c.text) for c in run.result.chunks[1:]] == [("tech",) * 2, ("billing",) * 2]
    assert "- billing: Money." in router.requests[0].instructions
    assert (run.usage.requests, run.result.usage.requests) == (5, 2)
    assert ab.replay(Desk(router), run.id).result == run.result


@pytest.mark.parametrize("reply", ["7", "", "I think option 2", "null", {"choice": None}, "done"])
def test_a_selector_asks_again_then_raises_and_never_reads_nonsense_as_done(reply):
    model = ScriptedModel(lambda request: reply)
    with pytest.raises(ab.OutputError):
        ab.Selector({name: ab.Agent(name) for name in "abc"}, model).choose(GO)
    assert len(model.requests) == 3


def test_a_selector_that_is_called_must_pick():
    selector = ab.Selector({"a": lambda s: s.say("ran a")}, ScriptedModel("none", "a"))
    assert selector(GO).text == "ran a"


@pytest.mark.parametrize(("reply", "value"), [({"answer": True}, True), ("No.", False)])
def test_decide(reply, value):
    model = ScriptedModel({"answer": 1}, reply)
    assert ab.Selector(model=model).decide(GO, "Is it late?") is value
    assert "Is it late?" in sent(model.requests[0])


def test_a_workflow_s_own_private_names_are_its_own():
    class Report(ab.Workflow):
        def __init__(self):
            self._title = self._source = self._label = self._tree = self._place = "mine"
            self._members = self._places = self._summary = [ab.workflow(lambda s: s.say("done"))]

        def _call(self, session):
            return self._members[0](session)

        def _forward(self, session):
            return self._call(session)

        def forward(self, session):
            return self._forward(session)

    assert ab.run(Report(), ab.Session("go")).result.text == "done"
    assert repr(Report()).startswith("Report(\n")
