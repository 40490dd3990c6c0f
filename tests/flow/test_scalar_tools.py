"""A tool whose parameters are scalars does without Pydantic, and nobody can tell."""

import inspect
import json
import random
import subprocess
import sys
from typing import Optional

import pytest
from support.provider import Raw, provider  # noqa: F401

import anabranch as ab
from anabranch import _editions
from anabranch._flow.tools.scalars import Scalars
from anabranch._flow.tools.signature import Signature

NAMES = ["step", "title", "default", "properties", "type", "json", "_x", "größe", "required"]
HINTS = [str, int, float, bool, str | None, None | int, Optional[float], bool | None]  # noqa: UP045
DEFAULTS = ["", "a", "é", 0, 7, 2**70, 0.5, 1e30, float("inf"), True, None]
VALUES = r"""
"a" "" "7" "\u00e9" "\ud800" "\ud83d\ude00" 0 -0 7 -7 1.0 -0.0 0.1 1e2 1e999 NaN
true false null [] {}
18446744073709551616 123456789012345678901234567890 0.1234567890123456789012
""".split()  # noqa: SIM905


def random_function(rng):
    def function():
        pass

    names = rng.sample(NAMES, rng.randrange(4))
    notes = "".join(f"    {name}: A note.\n" for name in names if rng.random() < 0.3)
    function.__doc__ = "Does it." + (f"\n\nArgs:\n{notes}" if notes else "")
    function.__annotations__ = {name: rng.choice(HINTS) for name in names}
    parameters = []
    for name in names:
        default = rng.choice(DEFAULTS) if rng.random() < 0.4 else inspect.Parameter.empty
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
    function.__signature__ = inspect.Signature(parameters)
    return function


def outcome(signature, text):
    try:
        return repr(signature.parse(text))
    except ab.UsageError as error:
        return str(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("number", [1, 2])
def test_schema_and_arguments_are_those_of_pydantic(number, monkeypatch):
    rng = random.Random(number)
    edition = _editions.edition(number)
    quick = 0
    for _ in range(200):
        function = random_function(rng)
        ours = Signature(function, "f", ab.ToolContext, edition)
        if ours._scalars is None:
            continue
        with monkeypatch.context() as patch:
            patch.setattr(Scalars, "of", lambda *_: None)
            oracle = Signature(function, "f", ab.ToolContext, edition)
        assert json.dumps(ours.schema()) == json.dumps(oracle.schema())
        names = list(function.__annotations__)
        for _ in range(60):
            keys = [name for name in [*names, *names[:1], "other"] if rng.random() < 0.6]
            text = "{" + ",".join(f'"{key}":{rng.choice(VALUES)}' for key in keys) + "}"
            assert outcome(ours, text) == outcome(oracle, text), text
            quick += bool(keys) and ours._scalars.parse(text) is not None
    assert quick > 50


PROGRAM = """
import sys, anabranch as ab

def double(n: int, unit: str | None = None) -> str:
    "Doubles a number."
    return str(2 * n)

model = ab.Model("openai:unheard-of", base_url=sys.argv[1], api_key="unused")
print(ab.Agent("Count.", model, tools=[double])(ab.Session("Twice 21?")).chunks[-2].text)
print(*sys.modules)
"""


def test_a_first_call_with_a_tool_loads_only_what_it_uses(provider):  # noqa: F811
    call = {"id": "c", "type": "function", "function": {"name": "double", "arguments": '{"n": 21}'}}
    replies = iter([{"tool_calls": [call]}, {"content": "Done."}])
    provider.answer = lambda _: Raw({"choices": [{"message": next(replies)}]})
    command = [sys.executable, "-c", PROGRAM, provider.url]
    result, *modules = subprocess.check_output(command, text=True).split()
    assert result == "42"
    dialects = [f"anabranch.models._{name}" for name in ("anthropic", "gemini", "converse")]
    assert not {"pydantic", "pydantic_core", "rich", "sqlite3", *dialects}.intersection(modules)
