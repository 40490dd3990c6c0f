import asyncio
import enum
import gc
import re
import sys
import weakref
from dataclasses import dataclass
from typing import Literal

import pydantic
import pytest
from support.core import assert_valid, last, sent, using
from support.work import lines_run

import anabranch as ab
from anabranch.models import ToolCall
from anabranch.testing import ScriptedModel, call

GO = ab.Session("go")


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: int


class Verdict(pydantic.BaseModel):
    result: Literal["pass", "fail"]


def results(model):
    return [message for message in model.requests[-1].messages if message.role == "tool"]


def test_a_tool_s_schema_and_arguments_come_from_its_signature():
    got = []

    def paint(colour: Colour, at: Point, verdict: Verdict, json: int = 3) -> str:
        """Paint a point.

        Args:
            colour: Which paint.
        """
        got.append((colour, at, verdict, json))
        return "painted"

    made = call("paint", colour="red", at={"x": 1}, verdict={"result": "pass"})
    model = ScriptedModel(using(made))
    assert ab.Agent("Go.", model, tools=[paint])(GO).output == "done"
    assert got == [(Colour.RED, Point(1), Verdict(result="pass"), 3)]
    (spec,) = model.requests[0].tools
    assert spec.description == "Paint a point."
    assert spec.parameters["required"] == ["colour", "at", "verdict"]
    assert spec.parameters["properties"]["colour"]["description"] == "Which paint."


def test_an_agent_has_no_tools_unless_given_them():
    model = ScriptedModel("ok")
    ab.Agent("Go.", model)(GO)
    assert model.requests[0].tools == ()


@pytest.mark.parametrize(
    ("made", "words"),
    [
        (ToolCall("work", "{"), "Invalid JSON"),
        (ToolCall("work", "[" * 5000), "Invalid JSON"),
        (call("work", how=1), "how: Input should be a valid string"),
        (call("work", how="x", extra=1), "extra: Extra inputs"),
        (call("nope"), "no tool 'nope'. The tools are: work"),
        (call("work", how="raise"), "KeyError: 'boom'"),
        (call("work", how="exit"), "SystemExit: 3"),
        (call("work", how="hang"), "Timed out after 0.2 seconds"),
    ],
)
def test_a_failed_call_is_a_result_that_the_model_can_act_on(made, words):
    @ab.tool(timeout=0.2)
    async def work(how: str) -> str:
        if how == "exit":
            sys.exit(3)
        await asyncio.sleep(60 * (how == "hang"))
        raise KeyError("boom")

    model = ScriptedModel(using(made))
    assert ab.Agent("Go.", model, tools=[work])(GO).text == "done"
    assert_valid(model.requests[-1])
    assert results(model)[0].failed and words in results(model)[0].text


def test_calls_of_one_turn_run_at_once_and_come_back_in_order():
    arrived = asyncio.Barrier(3)

    async def meet(n: int) -> int:
        await arrived.wait()
        await asyncio.sleep(0.01 * (3 - n))
        return n

    model = ScriptedModel(using(*(call("meet", n=n) for n in range(3))))
    ab.Agent("Go.", model, tools=[meet])(GO)
    assert [message.text for message in results(model)] == ["0", "1", "2"]


def test_calls_that_use_files_see_each_other_s_changes():
    def append(ctx: ab.ToolContext, text: str) -> None:
        ctx.workspace.write("log", ctx.workspace.files.get("log", b"") + text.encode())

    calls = [call("append", text="a"), call("other"), call("append", text="b")]
    done = ab.Agent("Go.", ScriptedModel(using(*calls)), tools=[append])(GO)
    assert done.files == {"log": b"ab"}


def test_two_million_characters_are_bounded_kept_and_paged():
    whole = "".join(f"{n:09d}\n" for n in range(200_000))

    def page(request):
        ref, offset = re.search(r'ref="(\w+)", offset=(\d+)', last(request).text).groups()
        return call("read_hidden", ref=ref, offset=int(offset))

    model = ScriptedModel(call("dump"), page, page, "done")
    done = ab.Agent("Go.", model, tools=[ab.tool(lambda: whole, name="dump")])(GO)
    first, second, third = (message.text for message in results(model))
    assert len(first) < 30_000 and done.chunks[2].text == whole
    assert first[:20_000] + second[:20_000] + third[:20_000] == whole[:60_000]


@pytest.mark.parametrize(
    ("output", "reply", "value"),
    [
        (Verdict, '{"result": "pass"}', Verdict(result="pass")),
        (Verdict, 'Sure:\n```json\n{"result": "fail"}\n```', Verdict(result="fail")),
        (Point, {"x": 2}, Point(2)),
        (list[Point], {"value": [{"x": 2}]}, [Point(2)]),
        (dict[str, int], {"value": {"a": 1}}, {"a": 1}),
        (int, "7", 7),
        (Colour, "red", Colour.RED),
    ],
)
def test_typed_output(output, reply, value):
    assert ab.Agent("Go.", ScriptedModel(reply), output=output)(GO).output == value


def test_a_wrong_answer_is_retried_a_bounded_number_of_times():
    model = ScriptedModel(lambda request: {"result": "maybe"})
    with pytest.raises(ab.OutputError, match="3 tries") as raised:
        ab.Agent("Go.", model, output=Verdict)(GO)
    assert "'pass' or 'fail'" in last(model.requests[-1]).text
    assert raised.value.session.usage.requests == len(model.requests) == 3


def test_prose_in_place_of_the_answer_is_retried_and_the_tool_runs_once():
    ran = []
    model = ScriptedModel(call("check"), "It passed.", {"result": "pass"})
    check = ab.tool(lambda: ran.append(1), name="check")
    assert ab.Agent("Go.", model, tools=[check], output=Verdict)(GO).output.result == "pass"
    assert ran == [1]


def raises_if_small(n):
    if n < 5:
        raise ValueError("Too small.")


@pytest.mark.parametrize(
    "validate",
    [
        lambda n: "Too small." if n < 5 else None,
        raises_if_small,
        lambda n, s: n > 4 or "Too small.",
    ],
)
def test_validate_rejects_with_a_reason(validate):
    model = ScriptedModel("1", "9")
    assert ab.Agent("Go.", model, output=int, validate=validate)(GO).output == 9
    assert last(model.requests[1]).text == "Too small."


def test_the_step_limit_carries_the_work_so_far():
    agent = ab.Agent("Go.", ScriptedModel(lambda request: call("x")), max_steps=3)
    with pytest.raises(ab.StepLimit, match="max_steps") as raised:
        agent(GO)
    assert len(raised.value.session.chunks) == 7


def test_an_agent_as_a_tool_gets_the_task_and_gives_back_its_answer_and_files():
    def note(ctx: ab.ToolContext, path: str) -> None:
        ctx.workspace.write(path, "noted\n")

    inner = ScriptedModel(lambda r: using(call("note", path=r.messages[0].text), then="wrote")(r))
    outer = ScriptedModel(using(call("writer", task="a"), call("writer", task="b")))
    writer = ab.Agent("Write.", inner, name="writer", tools=[note])
    done = ab.Agent("Lead.", outer, tools=[writer.as_tool()])(ab.Session("private"))
    assert "private" not in "".join(map(sent, inner.requests))
    assert [message.text for message in results(outer)] == ["wrote", "wrote"]
    assert sorted(done.files) == ["a", "b"] and done.usage.requests == 6
    assert [(line.author, line.tool) for line in done.blame("b")] == [("writer", "note")]


def test_a_tool_as_a_step_gives_its_value_or_raises():
    @ab.tool
    def halve(point: Point) -> Point:
        return Point(10 // point.x)

    assert halve(Point(2)) == halve.call(GO, point=Point(2)).output == Point(5)
    with pytest.raises(ab.ToolError, match="ZeroDivisionError") as raised:
        halve.call(GO, point=Point(0))
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    with pytest.raises(ab.ToolError, match="point: Field required"):
        halve.call(GO)


def test_deps_reach_tools_and_not_the_store(default_store):
    def whoami(ctx: ab.ToolContext[dict]) -> str:
        return f"{len(ctx.deps['user'])} {ctx.run_id}"

    agent, model = ab.Agent("Go.", tools=[whoami]), ScriptedModel(using(call("whoami")))
    ab.run(agent, GO, id="r", model=model, deps={"user": "marker-of-deps"})
    assert results(model)[0].text == "14 r"
    assert model.requests[0].tools[0].parameters["properties"] == {}
    assert all(b"marker-of-deps" not in f.read_bytes() for f in default_store.glob("*.db*"))


def test_a_method_can_be_a_tool():
    class Shop:
        stock = 4

        @ab.tool
        def count(self, extra: int) -> int:
            return self.stock + extra

    assert Shop().count.call(GO, extra=1).output == 5
    other = Shop()
    other.stock = 7
    tools = [Shop().count, other.count]
    assert [count.call(GO, extra=1).output for count in tools] == [5, 8]
    assert [count(2) for count in tools] == [6, 9]
    gone = weakref.ref(other)
    del other, tools
    gc.collect()
    assert gone() is None


async def test_a_tool_that_is_a_method_costs_what_a_function_does():
    @ab.tool
    async def count(ctx: ab.ToolContext, extra: int) -> str:
        return ctx.run_id

    class Shop:
        @ab.tool
        async def count(self, ctx: ab.ToolContext, extra: int) -> str:
            return ctx.run_id

    async def work(tool):
        await tool().acall(GO, extra=1)
        with lines_run() as tally:
            await tool().acall(GO, extra=1)
        return tally.count

    assert await work(lambda: Shop().count) < 1.2 * await work(lambda: count)
