"""Tools, results and workflows as people ordinarily write them (invariant 13)."""

import asyncio
import collections
import copy
import dataclasses
import functools
import itertools
import json
import pickle
import sqlite3
import threading
import types
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated
from xml.etree import ElementTree

import msgspec
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AliasChoices, AliasPath, BaseModel, Field
from support.core import using

import anabranch as ab
from anabranch import _editions
from anabranch.models import ToolCall
from anabranch.testing import ScriptedModel, call

GO = ab.Session("go")


def offered(tool):
    model = ScriptedModel("ok")
    ab.Agent("Go.", model, tools=[tool])(GO)
    return model.requests[0].tools[0]


def shown(tool, made):
    """The result, as the model gets it."""
    model = ScriptedModel(using(made))
    ab.Agent("Go.", model, tools=[tool])(GO)
    return model.requests[-1].messages[-1].text


def result_of(value):
    return shown(ab.tool(lambda: value, name="get"), call("get"))


def invoices(customer: str, year: int, password: str = "") -> str:
    """List invoices.

    Args:
        customer: Whose.
        year: Which year.

    Returns:
        Amounts in cents.
    """
    return f"{customer} {year}"


def is_large(customer, amount):
    return customer == "shop-17" and amount > 10


@ab.tool(approve=is_large)
def refund(customer: str, amount: int) -> str:
    """Refund."""
    return f"{customer} {amount}"


def decorated(function):
    return functools.wraps(function)(lambda **args: function(**args))


@pytest.mark.parametrize(
    "tool",
    [
        partial(invoices, customer="shop-17", password="hunter2"),
        partial(partial(invoices, "shop-17"), password="hunter2"),
        functools.update_wrapper(partial(invoices, "shop-17", password="hunter2"), invoices),
        partial(ab.tool(invoices), customer="shop-17", password="hunter2"),
        partial(decorated(invoices), customer="shop-17", password="hunter2"),
        ab.tool(
            types.MethodType(partial(invoices, password="hunter2"), "shop-17"), name="invoices"
        ),
    ],
)
def test_what_is_bound_is_hidden_and_fixed(tool, default_store):
    spec = offered(tool)
    assert list(spec.parameters["properties"]) == ["year"]
    assert spec.description == "List invoices.\n\nReturns:\n    Amounts in cents."
    assert "customer: Extra" in shown(tool, call("invoices", year=1, customer="other"))
    agent = ab.Agent("Go.", ScriptedModel(using(call("invoices", year=1))), tools=[tool])
    assert ab.run(agent, GO).result.chunks[-2].text == "shop-17 1"
    stored = [path.read_bytes() for path in default_store.parent.rglob("*") if path.is_file()]
    assert stored and not any(b"hunter2" in data for data in stored)


@pytest.mark.parametrize("wrap", [decorated, functools.cache])
def test_a_decorated_partial_keeps_its_types_and_its_words(wrap):
    bound = partial(invoices, customer="shop-17", password="hunter2")
    tool = ab.tool(wrap(bound), name="invoices")
    assert offered(tool) == offered(bound)
    assert shown(tool, call("invoices", year="1")) == "shop-17 1"


def test_a_bound_object_is_the_same_object_and_code_may_bind_another():
    def note(text: str, log: list, lock: threading.Event) -> int:
        log.append(text)
        return len(log)

    log = []
    tool = ab.tool(partial(note, log=log, lock=threading.Event()))
    assert (shown(tool, call("note", text="a")), log) == ("1", ["a"])
    assert tool.call(GO, text="b", log=[1, 2]).output == 3


def test_a_partial_of_a_tool_still_waits_for_approval():
    model = ScriptedModel(using(call("refund", amount=11)))
    agent = ab.Agent("Go.", model, tools=[partial(refund, customer="shop-17")])
    assert ab.run(agent, GO).pending[0].args == {"amount": 11}


def test_the_first_edition_keeps_its_schema_but_what_is_bound_is_fixed():
    tool = ab.tool(partial(invoices, customer="shop-17"))
    newest = offered(tool)
    token = _editions.in_force.set(_editions.edition(1))
    try:
        spec = offered(tool)
        assert "it is fixed" in shown(tool, call("invoices", year=1, customer="other"))
        assert shown(tool, call("invoices", year=1, customer="shop-17")) == "shop-17 1"
    finally:
        _editions.in_force.reset(token)
    assert spec.description == "List invoices."
    assert spec.parameters["properties"]["customer"]["default"] == "shop-17"
    assert offered(tool) == newest


@pytest.mark.parametrize(
    "text",
    [
        "One.\n\nArgs:\n  a (int): Two\n    three.\n  b: Four.\n\nNote:\n  Five.\n\nSix.",
        "One.\n\nArgs:\n  a: Two three.\nReturns:\n  a: Four.\nRaises:\n  KeyError: Five. Six.",
        "One.\n\nParameters\n---\na : int\n  Two three.\n\nReturns\n---\nstr\n  Four. Five. Six.",
        "One.\n\n:param int a: Two\n  three.\n:returns: Four.\n:raises KeyError: Five.\n\nSix.",
        "Args:\n  a (Two three): Four.\n\nOne. Five. Six.",
    ],
)
def test_all_of_a_docstring_reaches_the_model_once(text):
    def work(a: Annotated[int, "Seven.", Field(description="Eight.")]): ...

    work.__doc__ = f"\n{text}"
    spec = offered(work)
    note = spec.parameters["properties"]["a"]["description"]
    assert "Two three" in " ".join(note.split())
    for word in ("One", "Two", "three", "Four", "Five", "Six", "Seven", "Eight"):
        assert (spec.description + note).count(word) == 1, word


def test_a_callable_object_is_described_by_its_class():
    class Search:
        """Search the shop."""

        def __call__(self, query: str): ...

    assert offered(Search()).description == "Search the shop."

    @dataclasses.dataclass
    class Login:
        password: str = "hunter2"

        def __call__(self):
            """Log in."""

    assert offered(Login()).description == "Log in."


@pytest.mark.parametrize("arguments", ["null", " null\n", "", "[]", '""', '"{}"', "None"])
def test_no_arguments_however_they_are_spelt(arguments):
    assert shown(ab.tool(lambda: "ran", name="now"), ToolCall("now", arguments)) == "ran"
    assert "year: Field required" in shown(invoices, ToolCall("invoices", arguments))


async def count(end: str = "") -> AsyncIterator[int]:
    yield 1
    if end == "raise":
        raise KeyError("boom")
    if end == "hang":
        await asyncio.Event().wait()
    yield 2


def test_an_async_generator_runs_inside_the_call():
    assert shown(count, call("count")) == "[1,2]"
    assert ab.tool(count).call(GO).output == [1, 2]
    assert "KeyError: 'boom'" in shown(count, call("count", end="raise"))
    assert "Timed out" in shown(ab.tool(count, timeout=0.05), call("count", end="hang"))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_generator_runs_inside_the_call(is_async):
    release = threading.Event()
    closed = threading.Event()

    def rows(end):
        try:
            yield 1
            if end == "raise":
                raise ValueError("boom")
            release.wait(30)
            yield from itertools.count()
        finally:
            closed.set()

    def plain(end: str):
        return {"rows": rows(end)}

    async def awaited(end: str):
        return plain(end)

    function = awaited if is_async else plain
    assert "ValueError: boom" in shown(ab.tool(function, name="f"), call("f", end="raise"))
    closed.clear()
    assert "Timed out" in shown(ab.tool(function, name="f", timeout=0.3), call("f", end=""))
    release.set()
    assert closed.wait(30)


def test_an_endless_result_is_refused():
    assert "limit of 1,000,000 items" in result_of(itertools.count())


class Pair(msgspec.Struct, frozen=True):
    held: object


@dataclasses.dataclass(frozen=True)
class Box:
    held: object


class Opaque:
    pass


class Pages:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


def row():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    found = connection.execute("select 1 as a").fetchone()
    connection.close()
    return found


@pytest.mark.parametrize(
    ("value", "content"),
    [
        ({"n": np.int64(7), "ok": np.False_}, {"n": 7, "ok": False}),
        ({np.int64(1): np.float32(0.1)}, {"1": 0.1}),
        (np.arange(2000).reshape(2, -1), [list(range(1000)), list(range(1000, 2000))]),
        (np.array(["2024-01-02"], "datetime64[ns]"), ["2024-01-02T00:00:00.000000000"]),
        ({"a": 1}.keys(), ["a"]),
        (range(3), [0, 1, 2]),
        (np.array([(1, 0.1)], [("id", "i4"), ("share", "f4")]), [{"id": 1, "share": 0.1}]),
        (ElementTree.fromstring('<a b="1"><c>d</c></a>'), '<a b="1"><c>d</c></a>'),
        (types.MappingProxyType({"a": 1}), {"a": 1}),
        (row(), {"a": 1}),
        ([KeyError, ValueError("why")], ["<class 'KeyError'>", "why"]),
    ],
)
def test_common_types_keep_their_content(value, content):
    assert json.dumps(json.loads(result_of(value))) == json.dumps(content)


def test_a_pool_s_futures_are_waited_for():
    with ThreadPoolExecutor(2) as pool:
        assert result_of([pool.submit(abs, -n) for n in range(3)]) == "[0,1,2]"
        assert "ZeroDivisionError" in result_of(pool.submit(divmod, 1, 0))


def test_a_value_that_contains_itself_or_a_file_is_an_error():
    loop = []
    loop.append(loop)
    assert "Circular reference" in result_of(loop)
    assert "Give it by itself" in result_of([ab.File(b"a")])


def test_numpy_s_numbers_reach_code():
    assert ab.tool(lambda: [np.int64(7), np.False_], name="f").call(GO).output == [7, False]
    assert ab.step(lambda: np.int64(7))() == 7


def test_a_result_with_no_content_is_an_error_and_the_call_is_not_made_again():
    made = []

    @ab.tool
    def pay():
        made.append(1)
        return Opaque()

    flow = ab.workflow(lambda session: pay.call(session))
    for _ in range(2):
        with pytest.raises(ab.UsageError, match="type Opaque"):
            ab.run(flow, GO, id="pay")
    assert made == [1]


async def later(value):
    return value


async def streamed(items):
    for item in items:
        yield item


def broken(items):
    yield from items
    raise ValueError("lost")


SEQUENCES = [list, tuple, iter, collections.deque, Pages, streamed, lambda one: later(iter(one))]
RECORDS = [dict, Box, Pair, types.SimpleNamespace, collections.UserDict]
FAULTS = {"Opaque": Opaque, "function": lambda: later, "lost": lambda: broken([1])}
SHAPES = st.recursive(
    st.one_of(
        st.tuples(st.just("plain"), st.none() | st.integers() | st.text('aé😀"\n', max_size=3)),
        st.tuples(st.just("numpy"), st.booleans() | st.integers(-9, 9)),
        st.tuples(st.just("fault"), st.sampled_from(sorted(FAULTS))),
    ),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(SEQUENCES), st.lists(inner, max_size=3)),
        st.tuples(st.sampled_from(RECORDS), inner),
    ),
    max_leaves=5,
)


def built(shape, faults):
    """A value of this shape, and its content."""
    kind, inner = shape
    if kind == "fault":
        faults.append(inner)
        return FAULTS[inner](), None
    if kind in ("plain", "numpy"):
        return (np.array(inner)[()] if kind == "numpy" else inner), inner
    if kind in RECORDS:
        value, content = built(inner, faults)
        return kind(held=value), {"held": content}
    pairs = [built(one, faults) for one in inner]
    return kind([value for value, _ in pairs]), [content for _, content in pairs]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@given(st.lists(SHAPES, min_size=1, max_size=2))
def test_a_value_arrives_as_it_was_or_the_call_fails(shapes):
    faults = []
    value, content = built((list, shapes), faults)
    text = result_of(value)
    assert " at 0x" not in text
    if faults:
        assert not text.startswith("[") and any(fault in text for fault in faults)
    else:
        assert json.dumps(json.loads(text)) == json.dumps(content)


class Aliased(BaseModel, extra="forbid"):
    id: int = Field(0, validation_alias="in", serialization_alias="out")
    city: str = Field(validation_alias=AliasPath("places", 1, "city"))
    code: str = Field(validation_alias=AliasChoices("zip", "postcode"))
    hidden: str = Field(exclude=True)
    cents: int

    @pydantic.computed_field
    def twice(self) -> int:
        return self.id * 2

    @pydantic.field_serializer("cents")
    def _money(self, cents):
        return f"${cents / 100}"


class Embedded(BaseModel):
    data: pydantic.Json[list[int]]


class Converted(BaseModel, extra="allow"):
    """Its validators cannot be run on their own results."""

    tags: Annotated[list[str], pydantic.BeforeValidator(lambda text: text.split(","))]
    cents: int = Field(alias="dollars")
    parts: "list[Converted] | None" = None

    @pydantic.field_validator("cents")
    def _in_cents(cls, dollars):
        return dollars * 100


class Binary(BaseModel):
    data: bytes


CONVERTED = {"tags": "a,b", "dollars": 2, "more": 1, "parts": [{"tags": "c", "dollars": 1}]}
ALIASED = {"in": 3, "places": [0, {"city": "Oslo"}], "postcode": "1", "hidden": "h", "cents": 5}


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (Aliased, ALIASED),
        (dict[str, list[Aliased]], {"a": [ALIASED]}),
        (pydantic.RootModel[list[Aliased]], [ALIASED]),
        (Embedded, {"data": "[1]"}),
        (Converted, CONVERTED),
        (dict[int, Converted | None], {1: CONVERTED, 2: None}),
        (Binary, {"data": b"\xff\x00"}),
    ],
)
def test_a_pydantic_model_makes_the_round_trip(kind, given):
    value = pydantic.TypeAdapter(kind).validate_python(given)

    def fetch() -> kind:
        return value

    @ab.workflow
    def flow(session):
        assert ab.step(fetch)() == value
        return ab.tool(fetch).call(session)

    run = ab.run(flow, GO)
    assert run.result.output == ab.replay(flow, run.id).result.output == value
    assert run.result.output_as(kind) == value
    assert "hidden" not in run.result.text

    for output in ({}, {"output": kind}):
        tools = [ab.tool(fetch, final=True)]
        finished = ab.Agent("Go.", ScriptedModel(call("fetch")), tools=tools, **output)(GO)
        assert (finished.output, finished.text) == (value, run.result.text)


def test_neither_a_model_nor_data_can_get_past_a_validator():
    forged = {"$unvalidated": {"tags": [], "cents": 1, "parts": None}}
    fetched = ab.tool(lambda: forged, name="fetch").call(GO)
    assert fetched.output == forged
    with pytest.raises(ab.UsageError, match="not a valid Converted"):
        fetched.output_as(Converted)
    with pytest.raises(ab.OutputError, match="reserved"):
        ab.Agent("Go.", ScriptedModel(json.dumps(forged)), output=dict, retries=0)(GO)


def test_a_person_s_answer_makes_the_round_trip():
    value = Aliased.model_validate(ALIASED)
    flow = ab.workflow(lambda session: ab.ask(session, "Which?", output=list[Aliased]))
    run = ab.run(flow, GO)
    run.answer(run.pending[0].id, [value])
    assert ab.run(flow, id=run.id).result.output == [value]


class Handoff(BaseModel):
    to: str = "anyone"


@pytest.mark.parametrize(
    "text",
    ['Send {"a": 1} to it.', 'So:\n```json\n{"a": 1}\n```', "42", "[1]", 'Not {"to": 5}.', '{"a"'],
)
def test_prose_that_quotes_json_is_text(text):
    assert ab.Agent("Go.", ScriptedModel(text), output=str | Handoff)(GO).output == text


@pytest.mark.parametrize("text", ['{"value": {"to": "b"}}', 'Here: {"to": "b"}'])
def test_an_answer_that_may_be_text_may_still_be_a_record(text):
    model = ScriptedModel('{"value": {"to": 5}}', text)
    assert ab.Agent("Go.", model, output=str | Handoff)(GO).output == Handoff(to="b")


@ab.workflow
def polite(session):
    return session.say("Please.")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda flow: pickle.loads(pickle.dumps(flow))])
def test_a_workflow_that_was_used_copies_and_pickles(clone):
    tools = [
        invoices,
        refund,
        ab.tool(refund, name="again"),
        ab.tool(partial(refund, customer="c"), name="bound"),
    ]
    flow = ab.Sequential(polite, ab.Agent("Go.", tools=tools, output=Handoff))

    def requests(flow):
        model = ScriptedModel(using(call("bound", amount=1), then='{"to": "b"}'))
        assert ab.run(flow, GO, model=model).result.output == Handoff(to="b")
        return [(one.tools, one.messages[-1].text) for one in model.requests]

    first = requests(flow)
    assert requests(clone(flow)) == first
    assert first[-1][1] == "c 1"
