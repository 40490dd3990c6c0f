"""Cache marks, stable prefixes, and sending one branch ahead."""

import asyncio
import json
from dataclasses import replace

import pytest
from support import wire_rules
from support.provider import APIS, Raw, Say, asking, sse

import anabranch as ab
from anabranch.models import Message, Request, _remote
from anabranch.models._responses import Responses

LONG = "A long shared brief. " * 400


def look(step: int) -> str:
    """Looks something up."""
    return f"found {step}"


def marked(request):
    blocks = [block for turn in request.body["messages"] for block in turn["content"]]
    return [b.get("text") or b["content"][0]["text"] for b in blocks if "cache_control" in b]


def fan_out(model, text=LONG, width=5):
    agent = ab.Agent("Work.", model)
    brief = ab.Session(text)
    return agent.map([brief.say(f"Part {i}") for i in range(width)], errors="collect")


@pytest.mark.parametrize("api", APIS)
def test_each_request_of_a_loop_extends_the_last_byte_for_byte(provider, api):
    provider.script = [Say("", [("look", f'{{"step": {i}}}')], f"think{i}") for i in range(3)]
    ab.Agent("Work.", provider.model(api), tools=[look])(ab.Session("Go."))
    mark = b',"cache_control":{"type":"ephemeral"}'
    bodies = [request.raw.replace(mark, b"") for request in provider.requests]
    assert len(bodies) == 4
    assert all(bodies[i + 1].startswith(bodies[i].rstrip(b"]}")) for i in range(3))
    thoughts = [text for kind, text in wire_rules.check(provider.requests[-1]) if kind == "thought"]
    assert thoughts == ["signedthink0", "signedthink1", "signedthink2"]


def test_anthropic_is_marked_at_the_preamble_the_fork_and_the_ends_of_two_requests(provider):
    provider.script = [Say("", [("look", f'{{"step": {i}}}')]) for i in range(3)]
    agent = ab.Agent("Work.", provider.model("messages"), tools=[look])
    agent(ab.Session("Shared.").fork().say("Mine."))
    assert marked(provider.requests[0]) == ["Shared.", "Mine."]
    assert marked(provider.requests[-1]) == ["Shared.", "found 1", "found 2"]
    assert "cache_control" in provider.last["system"][0]
    wire_rules.check(provider.requests[-1])


def test_the_mark_is_where_branches_really_part(provider):
    def marks_of(work):
        provider.requests.clear()
        work()
        return [marked(request) for request in provider.requests]

    model = provider.model("messages")
    agent, brief = ab.Agent("Work.", model), ab.Session("Brief.").say("Shared.")
    assert marks_of(lambda: fan_out(model, "Shared.", 2)) == [["Shared."]] * 2
    assert marks_of(lambda: ab.parallel(brief, [agent] * 2)) == [["Shared."]] * 2
    assert marks_of(lambda: agent.map([ab.Session("One."), ab.Session("Two.")])) == [[], []]


def test_a_single_question_does_not_pay_for_a_cache_write(provider):
    ab.Agent("Work.", provider.model("messages"))(ab.Session(LONG))
    assert marked(provider.requests[0]) == []


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_caching_can_be_switched_off(provider, api):
    fan_out(provider.model(api, cache=False))
    assert not any(b"cache" in request.raw for request in provider.requests)


def test_forks_share_openais_cache_key(provider):
    fan_out(provider.model("responses"))
    assert len({request.body["prompt_cache_key"] for request in provider.requests}) == 1


@pytest.mark.parametrize(("name", "marks"), [("gpt-5.5", 0), ("gpt-5.6", 1), ("gpt-6-mini", 1)])
def test_only_newer_openai_models_get_a_breakpoint(name, marks):
    endpoint = replace(_remote.resolve(ab.Model("openai:m", api_key="k")), name=name)
    turns = [Message("user", "Shared."), Message("assistant", "Yes."), Message("user", "Mine.")]
    body = Responses(endpoint, {}).body(Request("", turns, shared=2), True)
    wire_rules.check_types("responses", json.loads(body))
    assert body.count(b'"Shared.","prompt_cache_breakpoint"') == marks


def test_one_branch_goes_ahead_until_its_reply_starts(provider):
    seen = []

    async def lead():
        await asyncio.sleep(0.2)
        seen.append(len(provider.requests))
        first, *rest = Say("Fine.").events("messages")
        yield sse(first)
        while len(provider.requests) < 5:  # the others must not wait for the reply's end
            await asyncio.sleep(0.01)
        yield sse(*rest)

    provider.script = [Raw(lead())]
    assert [s.text for s in fan_out(provider.model("messages"))] == ["Fine."] * 5
    assert seen == [1]


def test_the_other_branches_go_on_if_the_first_fails(provider):
    provider.script = [Raw({"error": "No."}, 400)]
    results = fan_out(provider.model("messages"))
    assert [isinstance(result, ab.Failure) for result in results].count(True) == 1


async def test_a_branch_that_is_cancelled_as_its_wait_ends_stays_cancelled(provider):
    model = provider.model("messages")
    for rounds in range(12):
        request = asking(LONG, shared=1, shared_key=f"brief {rounds}")
        first, second = (asyncio.ensure_future(model.complete(request)) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        for _ in range(rounds):
            await asyncio.sleep(0)
        was_under_way = second.cancel()
        await asyncio.wait([first, second])
        assert second.cancelled() == was_under_way, rounds


@pytest.mark.parametrize(
    ("api", "text"), [("messages", "Short."), ("chat", LONG), ("gemini", LONG)], ids=range(3)
)
def test_nobody_waits_where_it_would_not_pay(provider, api, text):
    async def when_all_are_here(request):
        while len(provider.requests) < 5:
            await asyncio.sleep(0.01)
        return Say("Fine.")

    provider.answer = when_all_are_here
    results = fan_out(provider.model(api, timeout=20, retries=0), text)
    assert [session.text for session in results] == ["Fine."] * 5
