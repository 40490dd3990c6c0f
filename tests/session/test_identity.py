"""A Session is a face on a node. None of that may show in how Python treats it."""

import gc
import pickle
import weakref
from pathlib import Path

import anabranch as ab
from anabranch.testing import ScriptedModel

COUNTER = ab.Agent("Count.", ScriptedModel(lambda request: {"value": [1]}), output=set[int])


def test_ancestors_keep_the_types_of_their_outputs():
    later = COUNTER(ab.Session("Go.")).say("More.").fork()
    assert later.parents[0].parents[0].output == later.lineage()[1].output == {1}
    merged = ab.Session().merge(COUNTER(ab.Session("Go.")))
    assert merged.parents[1].output == {1}


def test_a_parent_is_the_object_that_it_was_and_lives_as_long_as_its_child():
    parent = ab.Session("One.")
    child = parent.say("Two.")
    assert child.parents[0] is parent is child.lineage()[0]
    held = weakref.ref(parent)
    del parent
    gc.collect()
    assert held() is child.parents[0]
    del child
    assert held() is None


def test_a_loaded_ancestor_is_one_object_on_every_path():
    start = ab.Session("Start.")
    loaded = ab.load_session(ab.save_session(start.fork("a").merge(start.fork("b"))))
    left, right = loaded.parents
    assert left.parents[0] is right.parents[0] is loaded.lineage()[0]


def test_a_session_can_be_built_through_its_generic_form():
    assert ab.Session[int]("Hi.") == ab.Session("Hi.")


def test_values_that_the_first_release_pickled_open_whole():
    released = pickle.loads(Path(__file__).with_name("released.pickle").read_bytes())
    for values in released, pickle.loads(pickle.dumps(released)):
        session, chunks, files, image, sandbox, lines, usage = values
        assert (session.output, session.conflicts) == ("Seen.", ("a.txt",))
        assert (session.chunks, session.files, session.sandbox) == (chunks, files, sandbox)
        assert (session.blame("a.txt"), session.usage) == (lines, usage)
        assert chunks[0].files == (image,) and image.data == b"\x89PNG...."


def test_a_step_tells_sessions_chunks_and_files_apart():
    seen = []

    @ab.step
    def look(value: object) -> int:
        seen.append(value)
        return 0

    def flow_of(pick):
        return ab.workflow(lambda session: (look(pick(session)), session)[1])

    for pick in (lambda s: s), (lambda s: s.chunks[0]), (lambda s: s.files):
        seen.clear()
        first = ab.run(flow_of(pick), ab.Session("a", files={"a": "a"}))
        ab.run(flow_of(pick), ab.Session("a", files={"a": "a"}), reuse=first.id)
        assert len(seen) == 1
        ab.run(flow_of(pick), ab.Session("b", files={"a": "b"}), reuse=first.id)
        assert len(seen) == 2
