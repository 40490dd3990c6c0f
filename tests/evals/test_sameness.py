"""The same id, after a change that no replay can see."""

import sys
from dataclasses import dataclass
from types import ModuleType

import pytest

import anabranch as ab
from anabranch.evals import Case, evaluate
from anabranch.optim import optimize
from anabranch.testing import ScriptedModel, call

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CASES = [Case("a"), Case("b")]
HELPERS = """
from functools import cache
LIMIT = 1
WORDS = {"good": ["yes"]}
PROMPT = "Look."
def near(text): return 2
@cache
def imported(text): return 3
def price(): return 4
def rate(): return 5
def stock(): return 7
class Grader:
    def grade(self, text): return 6
"""
PROGRAM = """
import anabranch as ab
import helpers
from anabranch.testing import ScriptedModel
from helpers import WORDS, Grader, imported

def score(result, case):
    marks = helpers.near(result.text) + imported(result.text) + Grader().grade(result.text)
    return marks + helpers.LIMIT + len(WORDS["good"])

@ab.tool(repeatable=True)
def look() -> int:
    return helpers.price()

@ab.step
def fetch() -> int:
    return helpers.rate()

agent = ab.Agent(lambda session: helpers.PROMPT, name="agent", tools=[look])

@ab.tool(repeatable=True)
def ask() -> int:
    return helpers.stock()

lead = ab.Agent("Lead.", ScriptedModel(lambda request: "No."), tools=[
    ab.Agent("Ask.", name="clerk", tools=[ask]).as_tool()
])

def flow(session):
    return agent(lead(session.say(str(fetch()))))
"""


@dataclass
class Shop:
    discount: int


def looking(request):
    return "Done." if request.messages[-1].role == "tool" else call("look")


@pytest.fixture(params=[evaluate, optimize])
def measure(request, monkeypatch):
    def measure(old="", new="", discount=1):
        helpers = ModuleType("helpers")
        exec(HELPERS.replace(old, new), vars(helpers))
        monkeypatch.setitem(sys.modules, "helpers", helpers)
        program = {"__name__": "program"}
        exec(PROGRAM, program)
        options = {"model": ScriptedModel(looking), "deps": Shop(discount), "id": "e"}
        return request.param(program["flow"], CASES, program["score"], **options)

    measure()
    return measure


def test_a_change_in_the_code_that_a_score_uses_is_refused(measure):
    for number in "1236":
        with pytest.raises(ab.Diverged, match="code in its score"):
            measure(number, "9")
    measure()


def test_a_change_in_deps_data_or_a_tools_helpers_is_warned_of(measure):
    in_helpers = [(old, "9") for old in ("yes", "Look.", "4", "5", "7")]
    for change in [*in_helpers, ("", "", 2)]:
        with pytest.warns(RuntimeWarning, match="stored result"):
            measure(*change)


def test_what_an_evaluation_itself_changes_is_no_change():
    cache = {}

    def score(result, case):
        return cache.setdefault(case.input, 1)

    for _ in range(2):
        evaluate(lambda session: session, CASES, score, id="e")
    cache.clear()
    evaluate(lambda session: session, CASES, score, id="e")


def test_middleware_that_it_was_finished_with_is_no_change():
    def look() -> int:
        raise AssertionError

    def answering(text):
        return lambda call, proceed: text if call.name == "look" else proceed(call)

    agent = ab.Agent("Look.", ScriptedModel(looking), tools=[look])
    given = CASES, lambda result, case: 1
    with pytest.raises(ab.UsageError, match="not repeatable"):
        evaluate(agent, *given, id="e")
    for _ in range(2):
        assert evaluate(agent.wrap(answering("1")), *given, id="e").mean == 1
    with pytest.raises(ab.Diverged, match="middleware"):
        evaluate(agent.wrap(answering("2")), *given, id="e")


def test_a_change_after_the_last_effect_is_refused():
    evaluate(lambda session: session.say("Old."), CASES, lambda result, case: 1, id="e")
    with pytest.raises(ab.Diverged, match="other code"):
        evaluate(lambda session: session.say("New."), CASES, lambda result, case: 1, id="e")
