"""What somebody sees who makes one of the usual mistakes."""

import asyncio
import subprocess
import sys
import traceback
from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic
import pytest
from support.core import last

import anabranch as ab
from anabranch.testing import ScriptedModel, call

GO = ab.Session("go")
AGENT = ab.Agent("Be brief.", ScriptedModel(lambda request: "ok"))


class Verdict(pydantic.BaseModel):
    winner: str


@dataclass
class Point:
    x: int


def frames(caught):
    return [at.name for at in traceback.extract_tb(caught.value.__traceback__)][1:]


def returning(value):
    return ab.workflow(lambda session: value)(GO)


def test_a_traceback_shows_the_users_frames_through_runs_and_branches(tmp_path):
    def inner(session):
        return 1 / 0

    def outer(session):
        return ab.parallel(session, [AGENT, inner])

    with pytest.raises(ZeroDivisionError) as caught:
        ab.run(ab.workflow(outer), GO, store=tmp_path)
    assert frames(caught) == ["run", "outer", "inner"]


async def test_an_async_run_shows_the_users_frames_too():
    def inner(session):
        return 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        await ab.arun(ab.workflow(inner), GO)
    assert frames(caught) == ["arun", "inner"]


def test_an_error_of_ours_ends_at_the_users_line():
    judge = ab.Agent("Judge.", ScriptedModel("no"), output=Verdict, retries=0)

    async def forward(session):
        return await judge.acall(session)

    with pytest.raises(ab.OutputError) as caught:
        ab.workflow(forward)(GO)
    assert frames(caught) == ["__call__", "forward"]
    with pytest.raises(ab.Error) as caught:
        asyncio.run(judge.acall(GO))
    assert "_converse" not in frames(caught)


def test_an_unexpected_exception_keeps_the_frames_that_did_the_work():
    def broken(request):
        raise KeyError("x")

    with pytest.raises(KeyError) as caught:
        ab.Agent("Go.", ScriptedModel(broken))(GO)
    assert "_converse" in frames(caught) and frames(caught)[-1] == "broken"


def test_development_mode_keeps_every_frame():
    code = "import anabranch as ab; ab.workflow(lambda s: 1 / 0)(ab.Session())"
    done = subprocess.run([sys.executable, "-X", "dev", "-c", code], capture_output=True, text=True)
    assert "_bridge.py" in done.stderr and "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: ab.Agent("openai:gpt-5"), "instructions come first"),
        (lambda: ab.Agent("ollama:qwen3:8b", output=Point), "instructions come first"),
        (lambda: ab.Selector([AGENT], "Pick who speaks next."), "provider:name"),
        (lambda: ab.Agent("Go.", output=Point(1)), "output is a type"),
        (lambda: ab.Agent("Go.", output=Verdict(winner="a")), "output is a type"),
        (lambda: ab.Agent("Go.", output={"type": "object"}), "output is a type"),
        (lambda: ab.Agent("Go.", output=[Point, Verdict]), "output is a type"),
        (lambda: AGENT.map(GO), "list of Sessions"),
        (lambda: ab.parallel(GO, {"a": AGENT}), "values"),
        (lambda: ab.Sequential([AGENT, AGENT]), "Spread the list"),
        (lambda: returning(None), "`return` missing"),
        (lambda: returning([GO, GO]), "merge"),
        (lambda: returning("text"), "say"),
        (lambda: returning(Point(1)), "output"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(mistake, advice):
    with pytest.raises(ab.UsageError, match=advice):
        mistake()


@pytest.mark.parametrize("text", ["openai: explain it", "Rule:brevity", "local", "google"])
def test_instructions_that_only_resemble_a_model_are_taken(text):
    assert ab.Agent(text).instructions == text


def test_a_forgotten_await_is_named():
    async def forward(session):
        return asyncio.ensure_future(asyncio.sleep(0))

    with pytest.raises(ab.UsageError, match="`await` missing"):
        ab.workflow(forward)(GO)


def test_the_advice_for_a_blocking_call_is_valid_python():
    class Held(ab.Workflow):
        judge = AGENT

        async def forward(self, session):
            return self.judge(session)

    async def loose(session):
        return AGENT(session)

    with pytest.raises(ab.UsageError, match=r"await judge\.acall"):
        Held()(GO)
    with pytest.raises(ab.UsageError, match=r"await flow\.acall"):
        ab.workflow(loose)(GO)


@pytest.mark.parametrize(
    ("output", "name"),
    [
        (Verdict, "Verdict"),
        (list[Point], "list[Point]"),
        (tuple[Verdict, ...] | None, "tuple[Verdict, ...] | None"),
        (dict[str, Literal["a.b", 1]], "dict[str, Literal['a.b', 1]]"),
        (Annotated[int, pydantic.AfterValidator(lambda n: n)], "int"),
    ],
)
def test_a_retry_asks_the_same_in_every_process(output, name):
    # A script's types are in `__main__`, but not when the command line resumes its run.
    model = ScriptedModel("junk", "junk")
    with pytest.raises(ab.OutputError):
        ab.Agent("Judge.", model, output=output, retries=1)(GO)
    assert f"not a valid {name}:" in last(model.requests[1]).text


def test_a_map_keeps_the_labels_of_forks():
    pages = [ab.Session("text").fork(name) for name in ("a.txt", "b.txt")]
    assert [done.branch for done in AGENT.map(pages)] == ["a.txt", "b.txt"]


def test_usage_converts_to_plain_data():
    usage = AGENT(GO).usage
    assert dict(usage)["requests"] == 1 and ab.Usage(**dict(usage)) == usage


def test_a_bug_in_a_tool_is_logged_and_an_expected_failure_is_not(caplog):
    key = ab.Secret("hunter2-hunter2")

    def buggy() -> str:
        """Has a bug."""
        raise TypeError(f"\x1b[2J{key.reveal()}")

    def refusing() -> str:
        """Fails on purpose."""
        raise ab.ToolError("No such city.")

    model = ScriptedModel(call("buggy"), call("refusing"), "Done.")
    with caplog.at_level("INFO", "anabranch.tools"):
        assert ab.Agent("Go.", model, tools=[buggy, refusing])(GO).text == "Done."
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "in buggy" in record.message
    assert "\x1b" not in record.message and "hunter2" not in record.message
