import copy
import pickle
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.core import request_for

import anabranch as ab
from anabranch.testing import ScriptedModel

AGENT = ab.Agent("Answer.", ScriptedModel(lambda request: "same"), name="a")
OPS = st.lists(
    st.tuples(
        st.sampled_from(["say", "write", "fork", "merge", "detach", "to", "agent"]),
        st.integers(0, 99),
        st.integers(0, 99),
    ),
    max_size=25,
)


def snapshot(session):
    return session.id, session.chunks, dict(session.files), session.usage, session.sandbox


def grow(ops):
    sessions = [ab.Session("start", files={"a.txt": "a\n"})]
    for number, (op, i, j) in enumerate(ops):
        one, other = sessions[i % len(sessions)], sessions[j % len(sessions)]
        made = {
            "say": lambda s=one, n=number: s.say(f"turn {n}"),
            "write": lambda s=one, n=number: s.write(f"f{n}.txt", str(n)),
            "fork": lambda s=one, n=number: s.fork(f"b{n}"),
            "merge": lambda s=one, o=other: s.merge(o),
            "detach": one.detach,
            "to": lambda s=one: s.to("local:unconfined"),
            "agent": lambda s=one: AGENT(s),
        }[op]()
        sessions.append(made)
        yield sessions


@given(OPS)
def test_a_session_never_changes(ops):
    seen = []
    for sessions in grow(ops):
        seen += [snapshot(session) for session in sessions[len(seen) :]]
        assert [snapshot(session) for session in sessions] == seen


@given(OPS.map(lambda ops: [op for op in ops if op[0] != "detach"]))
def test_shared_history_appears_and_counts_once(ops):
    for *_, session in grow(ops):
        said = [chunk.text for chunk in session.chunks if chunk.kind == "message"]
        steps = [node for node in session.lineage() if node.parents]
        grew = [
            n for n in steps if len(n.parents) == 1 and len(n.chunks) > len(n.parents[0].chunks)
        ]
        assert len(said) == len(set(said))
        assert len(session.chunks) == 1 + len(grew)
        assert session.usage.requests == sum(chunk.kind == "answer" for chunk in session.chunks)


@given(OPS)
def test_pickle_gives_the_same_session(ops):
    for *_, session in grow(ops):
        assert snapshot(pickle.loads(pickle.dumps(session))) == snapshot(session)


def test_fork_and_append_take_space_that_does_not_depend_on_size():
    def bytes_per_fork(size):
        base = ab.Session("x", files={f"f{i}": "x" for i in range(size)})
        for number in range(size):
            base = base.say(str(number))
        tracemalloc.start()
        forks = [base.fork().say(f"task {i}") for i in range(200)]
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return used / len(forks)

    assert bytes_per_fork(5000) < 1.5 * bytes_per_fork(1)


def test_a_history_of_100_000_chunks_is_compared_printed_stored_and_loaded():
    session = ab.Session("0")
    for number in range(1, 100_000):
        session = session.say(str(number))
    loaded = ab.load_session(ab.save_session(session))
    assert loaded == session == copy.deepcopy(session) != session.parents[0]
    assert "100,000 chunks" in repr(loaded)
    assert [chunk.text for chunk in loaded.chunks] == list(map(str, range(100_000)))
    assert len(request_for(loaded).messages) == 100_000


def test_five_rounds_of_fork_and_merge_add_only_the_new_messages():
    session = ab.Session()
    for number in range(20):
        session = session.say(f"shared {number}")
    for round in range(5):
        session = session.merge(*(session.fork(name).say(f"{name} {round}") for name in "ab"))
        assert len(session.chunks) == 20 + 2 * (round + 1)


def test_two_equal_answers_are_two_samples():
    start = ab.Session("hi")
    one, two = AGENT(start), AGENT(start)
    assert one != two and one.chunks == two.chunks
    assert one.merge(two, two).usage.requests == 2


def test_merging_answers_shows_each_branch_s_last_answer():
    start = ab.Session("hi")
    branches = [AGENT(start.fork(name).say("detail")).say("after") for name in "xy"]
    merged = start.merge(*branches, chunks="answers")
    assert [chunk.text for chunk in merged.chunks] == ["hi", "same", "same"]
    assert 'branch="y"' in request_for(merged).messages[-1].text
    assert merged.usage.requests == 2


def test_merge_takes_the_files_asked_for_and_the_receiver_s_placement():
    start = ab.Session(files={"a": "0"})
    one, two = start.write("a", "1"), start.write("a", "2").to("local:unconfined")
    assert start.merge(one, two, files="ours").files["a"] == b"0"
    assert start.merge(one, two, files=two).files["a"] == b"2"
    assert start.merge(two).sandbox == "local"
    conflicted = start.merge(one, two)
    assert conflicted.conflicts == ("a",)
    assert 'in conflict: ["a"]' in request_for(conflicted).messages[-1].text


def test_detach_keeps_the_content_and_drops_the_ancestry():
    start = ab.Session("hi", files={"a": "1"})
    session = AGENT(start.merge(start.fork("x").say("aside")))
    detached = session.detach()
    assert (detached.chunks, detached.files, detached.output) == (
        session.chunks,
        session.files,
        "same",
    )
    assert (detached.lineage(), detached.usage) == ([detached], ab.Usage())
    assert [m.text for m in request_for(detached).messages] == [
        m.text for m in request_for(session).messages
    ]


def test_output_is_never_stale_and_cannot_change_the_session():
    answered = ab.Agent("List.", ScriptedModel({"value": [1]}), output=list[int])(ab.Session("go"))
    answered.output.append(2)
    assert answered.fork().write("a", "b").output == [1]
    assert ab.load_session(ab.save_session(answered)).output_as(tuple[int]) == (1,)
    for later in (answered.say("more"), answered.merge(answered), ab.Session("new")):
        with pytest.raises(ab.UsageError, match="no output"):
            _ = later.output


def test_lone_surrogates_and_nul_have_one_encoding():
    session = ab.Session("a\ud800\0b\ud83d\ude00")
    assert session == ab.Session("a\ufffd\0b😀")
    assert ab.load_session(ab.save_session(session)).text == "a\ufffd\0b😀"


def test_attachments_are_stored_and_sent():
    image = ab.File(b"\x89PNG\r\n\x1a\n....", name="a.png")
    loaded = ab.load_session(ab.save_session(ab.Session("Look.", image)))
    assert request_for(loaded).messages[0].files == (image,)
    assert loaded.chunks[0].files[0].data == image.data and image.media_type == "image/png"


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda s: ab.Session([{"role": "user"}]), "from_messages"),
        (lambda s: ab.Session(files=3), "folder or a mapping"),
        (lambda s: s.say(), "text and ab.File"),
        (lambda s: s.merge([s]), r"merge\(\*branches\)"),
        (lambda s: s.merge(s, files=s.say("other")), "being merged"),
        (lambda s: s.merge(s, chunks="some"), "answers"),
        (lambda s: s.to(3), "ab.Sandbox"),
        (lambda s: ab.File("/no/such/file"), "Cannot attach"),
        (lambda s: ab.load_session("s2-abc"), "no Session"),
    ],
)
def test_a_mistake_names_its_fix(mistake, words):
    with pytest.raises(ab.UsageError, match=words):
        mistake(ab.Session("hi"))
