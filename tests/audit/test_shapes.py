"""What counts as kept, discarded and aside, for each way in which branches can win or lose."""

import random
from contextlib import suppress

import pytest
from support.audited import priced, publish

import anabranch as ab
from anabranch import audit
from anabranch.testing import ScriptedModel, call
from anabranch.tools import read_file, write_file

TASK = ab.Session("Go.", files={"a": "a\n"})
one, two = ab.Agent("One.", name="one"), ab.Agent("Two.", name="two")


def echo(instructions, messages):
    if "Selection" in instructions:
        return '{"reason": "Enough.", "answer": false}'
    return f"{instructions} {len(messages)}"


def ran(function, session=TASK, **options):
    return ab.run(ab.workflow(function), session, **{"model": priced(echo), **options})


def path(run):
    return [(step.kind, step.by) for step in audit.why(run).path]


def test_a_fork_needs_no_label():
    why = audit.why(ran(lambda session: [one(session), two(session)][1]))
    assert [step.by for step in why.path] == ["two"]
    assert [(lost.text, lost.usage.requests) for lost in why.discarded] == [("One. 1", 1)]


def test_a_check_and_a_decision_are_no_branches():
    def flow(session):
        read_file.call(read_file.call(session, path="a"), path="a")
        ab.Selector([one]).decide(session, "More?")
        return one(session)

    why = audit.why(ran(flow))
    assert not why.discarded
    assert (why.path[0].text, why.path[0].reason) == ("More? no", "Enough.")


def test_a_merge_says_what_it_left():
    def flow(session):
        left, right = (one(session.fork(n).write(n, n).say("Think.")) for n in ("left", "right"))
        return session.merge(left, right, files=right, chunks="answers")

    run = ran(flow)
    assert audit.why(run).path[-1].text == "answers only; files only from right; merged left, right"
    (omission,) = audit.dropped(run).omissions
    assert (omission.how, [chunk.text for chunk in omission.chunks]) == ("merged", ["Think."] * 2)


def test_what_was_detached_from_is_not_discarded():
    run = ran(lambda session: two(one(session).detach()))
    assert path(run) == [("agent", "one"), ("agent", "two")]
    assert not audit.why(run).discarded


def test_the_history_of_the_input_is_not_the_runs():
    run = ran(two, ran(one).result.say("Again."))
    assert path(run) == [("agent", "two")]
    assert [node.role for node in audit.lineage(run).nodes] == ["earlier"] * 2 + ["kept"] * 2


def test_a_failed_branch_has_its_error_and_its_request():
    broken = ab.Agent("Break.", ScriptedModel(ab.ModelError("No.")), name="broken")
    run = ran(lambda session: ab.parallel(session, [broken, one], errors="collect")[1])
    assert [lost.error for lost in audit.why(run).discarded] == ["ModelError: No."]
    (failed,) = [call for call in audit.timeline(run).calls if call.error]
    assert audit.request(run, failed.id).instructions == "Break."


def test_a_run_that_failed_and_was_resumed():
    flow, model = ab.Sequential(one, two), ScriptedModel("Fine.", ab.ModelError("Down."), "Up.")
    with pytest.raises(ab.ModelError):
        ab.run(flow, TASK, id="r", model=model)
    stopped = audit.why(ab.load_run("r"))
    assert (stopped.result, stopped.path[-1].text) == (None, "ModelError: Down.")
    _, failure, last = audit.why(ab.run(flow, id="r", model=model)).path
    assert (failure.reason, last.text) == ("tried afresh on resume", "Up.")


def test_a_rerun_spends_only_on_what_changed():
    model = priced(echo)
    first = ran(lambda session: one(session), model=model)
    run = ran(lambda session: two(one(session)), reuse=first.id, model=model)
    calls = audit.timeline(run).calls
    assert [(call.reused, call.usage.requests) for call in calls] == [(True, 0), (False, 1)]
    assert all(audit.request(run, call.id).verified for call in calls)


def test_peoples_words_are_on_the_path():
    def flow(session):
        session = ab.ask(session, "Which?")
        with suppress(ab.ToolError):
            publish.call(session, version="1")
        return publish.call(session, version="2")

    run = ran(flow, id="r")
    run.answer(run.pending[0].id, "This.", by="ada")
    run = ran(flow, id="r")
    run.reject(run.pending[0].id, "Too soon.")
    run = ran(flow, id="r")
    run.approve(run.pending[0].id, args={"version": "3"}, by="bob")
    steps = audit.why(ran(flow, id="r")).path
    assert [(s.by, s.text, s.reason) for s in steps if s.kind == "approval"] == [
        ("ada", "answered Which?", "This."),
        ("a person", 'rejected publish({"version": "1"})', "Too soon."),
        ("bob", 'approved publish({"version":"3"})', "the arguments were changed"),
    ]


def test_steps_and_searches_belong_to_their_branch():
    memory = ab.Memory(scope="s", embeddings=False)

    def note(session):
        memory.add("Tea is green.")
        memory.search("tea")
        return one(session)

    run = ran(lambda session: ab.parallel(session, [one, note])[1])
    events = [(e.action, e.branch, e.facts[0].text) for e in audit.recalled(run).events]
    assert events == [("add", "note[1]", "Tea is green."), ("search", "note[1]", "Tea is green.")]


def test_long_output_and_old_turns_are_found():
    def flood() -> str:
        """Says a lot."""
        return "x" * 40_000

    reader = ab.Agent("Read.", ScriptedModel(call("flood"), "Done."), name="reader", tools=[flood])
    narrow = ab.Agent("Last.", name="narrow", view=ab.View(max_tokens=1))
    clipped, left = audit.dropped(ran(lambda s: narrow(reader(s).say("Now?")))).omissions
    assert (clipped.how, clipped.by, clipped.chunks[0].text) == ("clipped", "reader", flood())
    assert (left.how, left.by, left.chunks[-1].text) == ("dropped", "narrow", "Done.")


def _busy(instructions, messages):
    if instructions == "Busy." and messages[-1].role != "tool":
        writes = [call("write_file", path=f"{len(messages)}-{n}", content="x\n") for n in range(2)]
        return [writes[0], call("one", task="Help."), writes[1], call("one", task="Help.")]
    return echo(instructions, messages)


@pytest.mark.parametrize("seed", range(12))
def test_every_call_is_accounted_for_once(seed):
    busy = ab.Agent("Busy.", name="busy", tools=[write_file, one])

    def grow(session):
        chance, pool = random.Random(seed), [session]
        for _ in range(10):
            start, others = chance.choice(pool), chance.choices(pool, k=2)
            if layer := chance.choice([one, busy, ab.Compressor(keep=1), None, None]):
                pool += (
                    ab.parallel(start, [layer, two]) if chance.random() < 0.5 else [layer(start)]
                )
            else:
                ab.Selector([one]).decide(start, "Merge?")
                pool.append(start.merge(*others))
        return pool[-1]

    run = ran(grow, model=priced(_busy))
    nodes, why, calls = audit.lineage(run).nodes, audit.why(run), audit.timeline(run).calls

    def tokens(*roles):
        return sum(node.tokens for node in nodes if node.role in roles)

    assert {n.id for n in nodes if n.role == "kept"} == {s.id for s in run.result.lineage()}
    assert tokens("kept") == run.result.usage.tokens == sum(s.usage.tokens for s in why.path)
    assert tokens("discarded") == why.discarded_usage.tokens
    assert tokens("kept", "discarded", "aside") == run.usage.tokens
    written = {c.node for c in calls if c.name == "write_file"}
    assert written == {node.id for node in nodes if node.name == "write_file"}
    assert {c.node for c in calls} <= {node.id for node in nodes}
