"""What a user expects of `ab.Memory`, for running on every back end."""

import json
import secrets
import subprocess
import sys

import pytest

import anabranch as ab
from anabranch.testing import ScriptedModel


def texts(found):
    return [fact.text for fact in found]


def facts(*found):
    """A model's reply when it is asked to extract."""
    return {"facts": [{"text": text} for text in found]}


def first_is(relation):
    """A model's reply when it is asked to compare one new fact with one old one."""
    return {"matches": [{"new": 1, "old": 1, "relation": relation}]}


class MemoryCases:
    """Override `where` with the arguments of `ab.Memory` that name the back end."""

    @pytest.fixture
    def settings(self, where):
        return where | {"scope": secrets.token_hex(6)}

    @pytest.mark.parametrize(
        ("old", "new", "question"),
        [
            ("The user's name is Ada", "The user's name is Grace", "What is the user's name?"),
            ("The user likes olives", "The user hates olives", "Olives for the user?"),
        ],
    )
    def test_a_correction_in_conversation(self, settings, old, new, question):
        replies = facts(old), facts(new), first_is("replaces"), facts(new)
        reworded = facts(f"Indeed {new.lower()}"), first_is("same")
        model = ScriptedModel(*replies, *reworded)
        memory = ab.Memory(**settings, model=model)
        for turn in "first", "second", "third", "fourth":
            memory.commit(ab.Session(turn))
        [fact] = memory.facts()
        assert texts(memory.history(fact.id)) == [old, new]
        assert memory.recall(ab.Session(question)).text == f"- {new}"
        assert old in model.requests[2].messages[-1].text
        assert len(model.requests) == 6

    @pytest.mark.parametrize("extract", [True, False])
    def test_fifty_turns_that_recall_and_commit_add_nothing(self, settings, extract):
        parrot = ScriptedModel(lambda request: facts("Ada prefers green tea."))
        memory = ab.Memory(**settings, model=parrot, extract=extract)
        fact = memory.add("Ada prefers green tea")
        model = ScriptedModel(*[f"As I said {n} times, Ada prefers green tea." for n in range(50)])
        agent, session = ab.Agent("Help.", model, memory=memory), ab.Session()
        for _ in range(50):
            session = agent(session.say("Which tea does Ada prefer?"))
        assert all(fact.text in request.messages[-1].text for request in model.requests)
        assert memory.facts() == memory.history(fact.id) == [fact]

    def test_another_process_finds_a_fact(self, settings):
        code = (
            "import json, sys, anabranch as ab;"
            "ab.Memory(**json.loads(sys.argv[1])).add('The dog is called Biscuit')"
        )
        memory = ab.Memory(**settings)
        assert memory.search("dog called") == []
        subprocess.run([sys.executable, "-c", code, json.dumps(settings)], check=True)
        assert texts(memory.search("dog called")) == ["The dog is called Biscuit"]
