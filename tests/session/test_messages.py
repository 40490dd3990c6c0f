import copy
import random

import pytest
from support.core import assert_valid, request_for

import anabranch as ab


def tool_call(id, name, arguments="{}"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


PNG = "data:image/png;base64,iVBORw0KGgo="
OPENAI = [
    {"role": "system", "content": "Be brief."},
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "Hi"},
            {"type": "image_url", "image_url": {"url": PNG}},
        ],
    },
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [tool_call("c00000000", "a", '{"x": 1}'), tool_call("c00000001", "b")],
    },
    {"role": "tool", "tool_call_id": "c00000000", "content": "A"},
    {"role": "tool", "tool_call_id": "c00000001", "content": "B"},
    {"role": "assistant", "content": "Done."},
    {"role": "user", "content": "Thanks.", "name": "ada"},
]
ANTHROPIC = [
    {"role": "user", "content": "Hi"},
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "x"},
            {"type": "tool_use", "id": "t1", "name": "a", "input": {"x": 1}},
            {"type": "tool_use", "id": "t2", "name": "b", "input": {}},
        ],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "t2", "content": "B", "is_error": True},
            {
                "type": "tool_result",
                "tool_use_id": "t1",
                "content": [{"type": "text", "text": "A"}],
            },
            {"type": "text", "text": "Go on."},
        ],
    },
]


def test_openai_messages_come_back_as_they_were():
    assert ab.Session.from_messages(OPENAI).to_messages() == OPENAI


def test_anthropic_results_are_paired_with_their_calls():
    request = request_for(ab.Session.from_messages(ANTHROPIC))
    assert_valid(request)
    results = [(m.call.name, m.text, m.failed) for m in request.messages if m.role == "tool"]
    assert results == [("a", "A", False), ("b", "B", True)]
    assert request.messages[-1].text == "Go on."


@pytest.mark.parametrize("start", range(len(OPENAI)))
@pytest.mark.parametrize("end", range(1, len(OPENAI) + 1))
def test_any_slice_of_a_history_makes_a_valid_request(start, end):
    session = ab.Session.from_messages(OPENAI[start:end])
    assert_valid(request_for(session))
    assert_valid(request_for(ab.Session.from_messages(session.to_messages())))


def test_branches_that_used_the_same_call_id_have_unique_ids_once_merged():
    def branch(text):
        called = {"role": "assistant", "tool_calls": [tool_call("call_0", "a")]}
        return ab.Session.from_messages(
            [
                {"role": "user", "content": text},
                called,
                {"role": "tool", "tool_call_id": "call_0", "content": text},
            ]
        )

    merged = branch("one").merge(branch("two"))
    assert_valid(request_for(merged))
    ids = [m["tool_call_id"] for m in merged.to_messages() if m["role"] == "tool"]
    assert len(set(ids)) == 2


def test_an_attachment_by_url_is_refused_not_fetched():
    part = {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}
    with pytest.raises(ab.UsageError, match=r"Message 0.*nothing is fetched"):
        ab.Session.from_messages([{"role": "user", "content": [part]}])


def test_damaged_messages_are_read_or_refused_clearly():
    chance = random.Random(1)
    junk = [None, 0, 1.5, True, "", "x\ud800", [], {}, [[]], {"type": 1}, b"x", "data:,", ["a", 1]]

    def damage(value):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        key = chance.choice(keys)
        if isinstance(value[key], list | dict) and value[key] and chance.random() < 0.8:
            damage(value[key])
        elif chance.random() < 0.3:
            del value[key]
        else:
            value[key] = copy.deepcopy(chance.choice(junk))

    read = 0
    for _ in range(1500):
        messages = copy.deepcopy(chance.choice([OPENAI, ANTHROPIC]))
        for _ in range(chance.randint(1, 2)):
            damage(messages)
        try:
            session = ab.Session.from_messages(messages)
        except ab.UsageError as error:
            assert "cannot be read" in str(error)
        else:
            read += 1
            assert_valid(request_for(session))
    assert 100 < read < 1400


@pytest.mark.parametrize(
    "turn",
    [
        {"parts": [{"type": "step-start"}, {"type": "text", "text": "Hello."}]},
        {"parts": [{"text": "Hm.", "thought": True}, {"text": "Hello."}]},
        {"content": "", "parts": ["Hello."]},
        {"Content": "Hello.", "id": "m1"},
    ],
)
def test_an_answer_in_another_spelling(turn):
    assert ab.Session.from_messages([{"role": "assistant", **turn}]).text == "Hello."


@pytest.mark.parametrize(
    "made",
    [
        {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}},
        {"toolCallId": "1", "toolName": "f", "args": {"a": 1}},
    ],
)
def test_calls_in_another_spelling(made):
    clean = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
    camel = [{"role": "assistant", "toolCalls": [made]}, {"role": "tool", "toolCallId": "1"}]
    snake = [{"role": "assistant", "tool_calls": [clean]}, {"role": "tool", "tool_call_id": "1"}]
    assert ab.Session.from_messages(camel).id == ab.Session.from_messages(snake).id


@pytest.mark.parametrize(
    ("turn", "key"),
    [
        ({"text": "Hello."}, "text"),
        ({"content": "See.", "images": ["aGk="]}, "images"),
        ({"content": "See.", "experimental_attachments": [{"url": "data:,"}]}, "attachments"),
        ({"content": "Hello.", "toolInvocations": [{"toolName": "f"}]}, "toolInvocations"),
        ({"parts": [{"functionCall": {"name": "f"}}]}, "parts.*functionCall"),
    ],
)
def test_content_under_an_unknown_key_is_named(turn, key):
    with pytest.raises(ab.UsageError, match=f"Message 0.*{key}"):
        ab.Session.from_messages([{"role": "assistant", **turn}])
