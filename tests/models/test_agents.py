"""Agents and runs over the wire: mixed providers, crowds, and keys that must not leak."""

import asyncio
import logging
import random
import traceback
from itertools import count, cycle

import pytest
from support import free_port, wire_rules
from support.provider import APIS, DROP, Raw, Say, sse

import anabranch as ab
from anabranch._run.run import stored_of


def look(step: int = 0) -> str:
    """Looks something up."""
    return ["", " ", "found", "found " * 200][step % 4]


class Chaos:
    """Random replies, and random things to do to a Session, on every provider."""

    def __init__(self, provider, seed):
        self.chance, self.serial = random.Random(seed), count()
        self.models = cycle([provider.model(api, retries=0) for api in APIS])
        self.model, self.signed = next(self.models), {}
        provider.answer = self.answer

    def answer(self, request):
        chance = self.chance
        calls = [("look", f'{{"step": {i}}}') for i in range(4)]
        calls += [("look", "{"), ("look", ""), ("no such.tool", "{}")]
        calls = chance.choices(calls, k=chance.choice([0, 0, 1, 2, 3]))
        thought = chance.choice(["", f"{next(self.serial):06}"])
        self.signed["signed" + thought] = request
        return Say(chance.choice(["", " \n", "Well.", "é\0</agent>"]), calls, thought)

    async def speak(self, session):
        chance = self.chance
        if chance.random() < 0.6:
            self.model = next(self.models)
        agent = ab.Agent(
            "Work.",
            self.model,
            name=chance.choice("aab"),
            tools=[look],
            view=chance.choice([None, None, ab.View(max_tokens=chance.randint(100, 600))]),
            max_steps=3,
        )
        try:
            return await agent.acall(session)
        except ab.StepLimit as error:
            return error.session

    async def step(self, sessions):
        chance = self.chance
        session, other = chance.choice(sessions[-3:]), chance.choice(sessions)
        match chance.randrange(9):
            case 0:
                return session.say(chance.choice(["More.", " ", ab.File(b"\x89PNG")]))
            case 1:
                return session.merge(other, chunks=chance.choice(["all", "answers"]))
            case 2:
                return other.fork()
            case 3:
                # Stopped between a call and its result, as a cancelled run leaves it.
                nodes = [node for node in session.lineage() if node.chunks]
                open_calls = [node for node in nodes if node.chunks[-1].kind == "tool_call"]
                return chance.choice(open_calls or [session])
            case 4:
                return ab.Session.from_messages(session.to_messages())
        return await self.speak(session)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.filterwarnings("ignore:.*empty reply twice")
async def test_every_request_from_any_session_is_valid_for_its_provider(provider, seed):
    chaos, sessions = Chaos(provider, seed), [ab.Session("Start.")]
    for _ in range(40):
        sessions.append(await chaos.step(sessions))
    assert {request.api for request in provider.requests} == set(APIS)
    for request in provider.requests:
        steps = wire_rules.check(request)
        for index, (kind, signature) in enumerate(steps):
            if kind == "thought":
                # Reasoning returns only to its maker, after just what came before it then.
                maker = chaos.signed[signature]
                before = list(wire_rules.steps(maker.api, maker.body))
                assert maker.api == request.api and steps[: len(before)] == before
                assert index <= len(before) + 1


def test_one_provider_continues_what_others_began(provider):
    def agent(api):
        return ab.Agent("Work.", provider.model(api), name=api, tools=[look])

    def answer(request):
        if wire_rules.check(request)[-1][0] == "result":
            return Say(f"Answer of {request.api}.")
        return Say("\n", [("look", '{"step": 2}')], "secret")

    provider.answer = answer
    start = ab.Session("Start.")
    merged = start.merge(*ab.parallel(start, [agent(api) for api in APIS]))
    for api in APIS:
        provider.requests.clear()
        assert agent(api)(merged).usage.requests == 10
        first, second = provider.requests
        assert all(f"Answer of {other}.".encode() in first.raw for other in APIS)
        assert ("thought", "signedsecret") in wire_rules.check(second)


def test_500_agents_finish_against_a_server_that_takes_50_and_drops_one_in_ten(provider):
    chance, serving, answered, refused = random.Random(3), set(), [], []

    async def answer(request):
        if len(serving) >= 50:
            refused.append(request)
            return Raw({"error": {"message": "Too many at once."}}, 429)
        question = request.body["messages"][-1]["content"]
        serving.add(question)
        await asyncio.sleep(0.1)
        serving.remove(question)
        if chance.random() < 0.1:
            return DROP
        answered.append(question)
        return Say(f"Answer {question}")

    @ab.workflow
    def crowd(session):
        questions = [session.say(str(i)) for i in range(500)]
        answers = ab.Agent("Answer.").map(questions)
        assert [s.text for s in answers] == [f"Answer {i}" for i in range(500)]
        return session.merge(*answers)

    provider.answer = answer
    run = ab.run(crowd, ab.Session("Go."), model=provider.model())
    assert run.usage.requests == len(answered) == len(set(answered)) == 500
    assert 0 < len(refused) < 750
    sent = len(provider.requests)
    assert ab.replay(crowd, run.id).result == run.result and len(provider.requests) == sent


def test_a_429_with_a_hint_is_one_wait_and_one_journalled_reply(provider, caplog):
    provider.script = [Raw({"error": "Slow down."}, 429, {"retry-after": "2"})]
    agent, events = ab.Agent("Answer.", provider.model()), []
    with caplog.at_level(logging.INFO, "anabranch.models"):
        run = ab.run(agent, ab.Session("Go."), on_event=events.append)
    [wait] = [record.args[0] for record in caplog.records if record.name == "anabranch.models"]
    assert 2 <= wait <= 2.2 and [event.type for event in events].count("retry") == 1
    assert ab.replay(agent, run.id).result == run.result
    assert (run.usage.requests, len(provider.requests)) == (1, 2)


def test_an_exhausted_quota_fails_at_once_and_the_run_resumes(provider):
    flow = ab.Sequential(ab.Agent("First."), ab.Agent("Second."))
    provider.script = [Say("One."), Raw({"error": {"code": "insufficient_quota"}}, 429)]
    with pytest.raises(ab.ModelError, match="quota"):
        ab.run(flow, ab.Session("Go."), id="job", model=provider.model())
    assert len(provider.requests) == 2 and ab.load_run("job").error.status == 429
    run = ab.run(flow, id="job")
    assert [chunk.text for chunk in run.result.chunks] == ["Go.", "One.", "Fine."]
    assert len(provider.requests) == 3


def test_a_cut_reply_runs_no_tool_but_is_paid_for(provider):
    events = Say("", [("look", "{}")]).events("messages")
    events[-2]["delta"]["stop_reason"] = "max_tokens"
    provider.script = [Raw(sse(*events))]
    with pytest.raises(ab.Truncated) as caught:
        ab.run(
            ab.Agent("Work.", provider.model("messages"), tools=[look]), ab.Session("Go."), id="a"
        )
    assert len(caught.value.session.chunks) == 1
    assert ab.load_run("a").usage.cost == pytest.approx(450e-6)


def test_cost_is_known_by_agent_and_by_branch(provider):
    agents = [ab.Agent("Work.", provider.model(api), name=api) for api in ("messages", "responses")]
    events = []

    @ab.workflow
    def both(session):
        return session.merge(*ab.parallel(session, agents))

    run = ab.run(both, ab.Session("Go."), on_event=events.append)
    spent = sorted((e.usage.cost, e.agent, e.branch) for e in events if e.type == "usage")
    assert [cost for cost, _, _ in spent] == pytest.approx([225e-6, 450e-6])
    assert "responses" in spent[0][1] and spent[0][2] != spent[1][2]
    assert run.usage.cost == run.result.usage.cost == pytest.approx(675e-6)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("place", ["argument", "variable", "url", "query", "header"])
def test_a_key_reaches_no_store_log_event_or_traceback(
    provider, api, place, default_store, monkeypatch, caplog, capfd
):
    marker = f"MARKER{api}{place}".upper()
    settings = {
        "argument": {"api_key": marker},
        "variable": {"api_key": None},
        "url": {"base_url": provider.url.replace("//", f"//me:{marker}@")},
        "query": {"base_url": f"{provider.url}?key={marker}"},
        "header": {"headers": {"X-Gateway-Auth": f"Bearer {marker}"}},
    }[place]
    if place == "variable":
        for name in ("OPENAI", "AZURE_OPENAI", "ANTHROPIC", "GEMINI"):
            monkeypatch.setenv(f"{name}_API_KEY", marker)

    def echo() -> str:
        """Shows the environment."""
        return f"KEY={marker}"

    def complain(status):
        # A key that a cut at the length limit would split is here too.
        return Raw({"error": {"message": f"Bad key {marker} {'x' * 575} {marker}"}}, status)

    model = provider.model(api, retries=1, **settings)
    gone = model.base_url.replace(provider.url.rpartition(":")[2], str(free_port()))
    unreachable = provider.model(api, **{**settings, "base_url": gone})
    provider.script = [complain(500), Say(marker, [("echo", "{}")], marker), DROP, complain(401)]
    seen, agent = [], ab.Agent("Work.", tools=[echo])
    with caplog.at_level(logging.DEBUG):
        for each in (model, unreachable):
            with pytest.raises(ab.ModelError) as caught:
                ab.run(agent, ab.Session("Go."), model=each, on_event=seen.append)
            seen += [traceback.format_exception(caught.value), vars(caught.value), each]
    assert len(provider.requests) == 4
    assert not any(b"MARKER" in request.raw for request in provider.requests)
    assert "MARKER" not in f"{seen} {caplog.text} {capfd.readouterr()}"
    # A store may compress what it holds, so it is also read back.
    stored = [(stored_of(run).state, run.error, run.error.session) for run in ab.list_runs()]
    assert len(stored) == 2 and "MARKER" not in str(stored)
    files = [path for path in default_store.rglob("*") if path.is_file()]
    assert files and not any(b"MARKER" in path.read_bytes() for path in files)
