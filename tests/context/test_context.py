import re
from itertools import pairwise

import pytest
from support.core import assert_valid, last, request_for, sent, using

import anabranch as ab
from anabranch.testing import ScriptedModel, call

GO = ab.Session("the task")


async def read(n: int) -> str:
    return f"file {n} " * 300


def reader(steps, window=None):
    made = iter(range(steps))

    def reply(request):
        if window and len(sent(request)) > window:
            return ab.ContextOverflow("too long")
        return next((call("read", n=n) for n in made), "done")

    return ScriptedModel(reply)


def test_with_no_view_nothing_is_hidden():
    model = reader(30)
    ab.Agent("x", model, tools=[read])(GO)
    assert all(f"file {n} " * 300 in sent(model.requests[-1]) for n in range(30))


def test_old_output_is_masked_in_batches_so_that_prefixes_hold():
    model = reader(40)
    ab.Agent("x", model, tools=[read], view=ab.View(max_tokens=8000))(GO)
    texts = [sent(request) for request in model.requests]
    breaks = sum(not after.startswith(before) for before, after in pairwise(texts))
    assert 1 <= breaks <= 6 and max(map(len, texts)) < 8000 * 4
    assert texts[-1].startswith("the task") and "file 39 " * 300 in texts[-1]
    assert len({tuple(tool.name for tool in request.tools) for request in model.requests}) == 1


def test_masked_output_can_be_expanded():
    long = ab.Agent("x", reader(10), name="a", tools=[read])(GO)

    def expand(request):
        return call("read_hidden", ref=re.search(r'ref="(\w+)"', sent(request))[1])

    model = ScriptedModel(expand, "done")
    ab.Agent("x", model, name="a", view=ab.View(max_tokens=2000))(long)
    assert "file 0 " not in sent(model.requests[0])
    assert last(model.requests[1]).text == "file 0 " * 300


def test_a_view_of_answers_hides_others_work_but_not_one_s_own():
    def agent(name, n):
        return ab.Agent("x", ScriptedModel(using(call("read", n=n))), name=name, tools=[read])

    session = agent("b", 2)(agent("a", 1)(GO))
    text = sent(request_for(session, name="a", view=ab.View(others="answers")))
    assert "file 1" in text and "file 2" not in text and '<message from="b">' in text


def test_on_overflow_an_agent_with_a_view_shrinks_it_and_one_without_raises():
    agent = ab.Agent("x", tools=[read], view=ab.View())
    run = ab.run(agent, GO, model=(model := reader(20, window=9000)))
    assert run.result.text == "done" and len(model.requests) < 26
    assert ab.replay(agent, run.id).result == run.result
    with pytest.raises(ab.ContextOverflow):
        ab.Agent("x", reader(20, window=9000), tools=[read])(GO)
    with pytest.raises(ab.ContextOverflow):
        ab.Agent("x", reader(1, window=100), view=ab.View())(ab.Session("x" * 5000))


@pytest.mark.parametrize("keep", range(5))
def test_a_summary_replaces_old_chunks_and_the_lineage_keeps_them(keep):
    long = ab.Agent("x", reader(5), name="a", tools=[read])(GO)
    short = ab.Compressor(ScriptedModel("In short."), keep=keep)(long)
    assert (short.chunks[0].kind, short.chunks[0].text) == ("summary", "In short.")
    kept = short.chunks[1:]
    assert len(kept) in (keep, keep + 1) and kept == long.chunks[len(long.chunks) - len(kept) :]
    assert short.parents[0] == long and short.usage.requests == 7
    assert ab.load_session(ab.save_session(short)).chunks == short.chunks
    assert_valid(request_for(short, name="a"))


def test_a_history_larger_than_the_summariser_s_window_is_read_whole():
    long, seen = ab.Agent("x", reader(12), tools=[read])(GO), set()

    def summarise(request):
        if len(sent(request)) > 5000:
            return ab.ContextOverflow("too long")
        seen.update(re.findall(r"file (\d+) ", sent(request)))
        return f"saw {len(seen)}"

    run = ab.run(ab.Compressor(keep=0), long, model=ScriptedModel(summarise))
    assert run.result.text == "saw 12"
    assert ab.replay(ab.Compressor(keep=0), run.id).result == run.result


def test_a_short_conversation_is_left_alone():
    assert ab.Compressor(ScriptedModel(), keep=0, max_tokens=100)(GO) == GO
    assert ab.Compressor(ScriptedModel())(GO) == GO
