"""What is sent: valid for the official SDKs' types, and bent to each provider's quirks."""

import base64
import json
from typing import Literal

import jsonschema
import pydantic
import pytest
from support import wire_rules
from support.provider import APIS, Raw, Say, asking, chunk, sse

from anabranch._session.attachment import File
from anabranch.models import Message, Request, ToolCall, ToolSpec

ADD = ToolSpec("add", "Adds.", {"type": "object", "properties": {"title": {"const": 1}}})
CALLS = ToolCall("add", '{"a": 1}', "call00001"), ToolCall("add", "{}", "call00002")
PNG, PDF = File(b"\x89PNG picture"), File(b"%PDF paper", name="paper.pdf")


class Verdict(pydantic.BaseModel):
    title: str = pydantic.Field(min_length=2)
    grade: Literal["pass"]
    notes: list[str] | None = None


class Tree(pydantic.BaseModel):
    children: list["Tree"]


class Forest(pydantic.BaseModel):
    tree: Tree


class Counts(pydantic.BaseModel):
    counts: dict[str, int]


def after(reply=None, *more):
    """A conversation in which the model, or else another, has made two calls."""
    text, reasoning = (reply.text, reply.reasoning) if reply else ("", None)
    turns = [Message("user", "Hello"), Message("assistant", text, calls=CALLS, reasoning=reasoning)]
    turns += [
        Message("tool", "3", call=CALLS[0]),
        Message("tool", "no", call=CALLS[1], failed=True),
    ]
    return Request("Be brief.", [*turns, *more], (ADD,))


def test_the_checker_refuses_a_wrong_request():
    body = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    wire_rules.check_types("messages", body)
    for change in (
        {"max_token": 1},
        {"messages": [{"role": "user", "content": [{"type": "txt"}]}]},
    ):
        with pytest.raises(AssertionError):
            wire_rules.check_types("messages", body | change)


@pytest.mark.parametrize("api", APIS)
async def test_a_request_with_everything_is_valid(provider, api):
    notes, blob = File("né".encode(), name="notes.txt"), File(b"\0\1", name="blob.bin")
    shot = File(b"\x89PNG screenshot")
    messages = [
        Message("assistant", "Imported."),
        Message("user", "", (PNG, PDF, notes, blob)),
        Message("user", "lone \ud800, nul \0"),
        Message("assistant", "", calls=CALLS),
        Message("tool", '{"$ref": "x"}', (shot,), call=CALLS[0]),
        Message("tool", "", call=CALLS[1], failed=True),
        Message("user", "Go on."),
    ]
    request = Request("Judge.", messages, (ADD,), Verdict.model_json_schema(), 5, "s", "c")
    await provider.model(api, max_tokens=9000, reasoning="low").complete(request)
    wire_rules.check(sent := provider.requests[0])
    for file in (PNG, PDF, shot):
        assert base64.b64encode(file.data) in sent.raw
    assert all(word.encode() in sent.raw for word in ("né", "blob.bin", "9000", "Judge."))
    assert b"temperature" not in sent.raw and b"tool_choice" not in sent.raw


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("other", APIS)
async def test_reasoning_goes_back_only_to_its_maker(provider, api, other):
    provider.script = [Say("Adding.", [("add", "{}")] * 2, "hmmmmm")]
    reply = await provider.model(api).complete(asking())
    assert reply.reasoning.text == "hmmmmm"
    request = after(reply)
    await provider.model(other).complete(request)
    assert (("thought", "signedhmmmmm") in wire_rules.check(provider.requests[-1])) == (
        api == other
    )
    for stranger in (
        provider.model(provider.model(api).spec + "x"),
        provider.model(api, base_url=provider.url + "/other"),
    ):
        await stranger.complete(request)
        assert b"hmmmmm" not in provider.requests[-1].raw


async def test_opaque_parts_keep_their_place(provider):
    content = [
        {"type": "thinking", "thinking": "", "signature": "one"},
        {"type": "text", "text": "First."},
        {"type": "tool_use", "id": "call00001", "name": "add", "input": {"a": 1}},
        {"type": "redacted_thinking", "data": "two"},
        {"type": "text", "text": "Second."},
        {"type": "tool_use", "id": "call00002", "name": "add", "input": {}},
    ]
    unsigned = {"type": "thinking", "thinking": "cut", "signature": ""}
    provider.script = [Raw({"content": [*content, unsigned], "stop_reason": "tool_use"})]
    model = provider.model("messages")
    await model.complete(after(await model.complete(asking())))
    assert provider.last["messages"][1]["content"] == content


async def test_gemini_keeps_a_signature_on_empty_text(provider):
    provider.script = [Say("Hi", thought="hmmmmm")]
    model = provider.model("gemini")
    reply = await model.complete(asking())
    turn = Message("assistant", reply.text, reasoning=reply.reasoning)
    await model.complete(Request("", [Message("user", "a"), turn, Message("user", "b")]))
    parts = [{"text": "Hi"}, {"text": "", "thoughtSignature": "signedhmmmmm"}]
    assert provider.last["contents"][1]["parts"] == parts


async def test_responses_keeps_the_phase_and_leaves_remarks_out_of_a_typed_answer(provider):
    output = [
        {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text}]}
        for phase, text in [("commentary", "Let me see."), ("final_answer", "{}")]
    ]
    provider.script = [Raw({"output": output}), Say("Adding.", [("add", "{}")] * 2)]
    model = provider.model("responses")
    assert (await model.complete(asking(output={"type": "object"}))).text == "{}"
    await model.complete(after(await model.complete(asking())))
    assert provider.last["input"][1]["phase"] == "commentary"
    assert (
        provider.last["include"] == ["reasoning.encrypted_content"] and not provider.last["store"]
    )


async def test_openrouters_details_and_geminis_extra_content_go_back(provider):
    detail = {"type": "reasoning.text", "index": 0}
    calls = [{"id": id, "function": {"name": "add"}} for id in "ab"]
    calls[0]["extra_content"] = {"google": {"thought_signature": "sig"}}
    events = [chunk(reasoning=text, reasoning_details=[{**detail, "text": text}]) for text in "hm"]
    events += [
        chunk(reasoning_details=[{**detail, "signature": "s"}]),
        chunk("stop", tool_calls=calls),
    ]
    provider.script = [Raw(sse(*events))]
    model = provider.model("openrouter:some/model")
    await model.complete(after(await model.complete(asking())))
    turn = provider.last["messages"][2]
    assert turn["reasoning_details"] == [{**detail, "text": "hm", "signature": "s"}]
    assert turn["tool_calls"][0]["extra_content"] == calls[0]["extra_content"]


async def test_stale_reasoning_that_is_refused_is_left_out(provider):
    complaint = {"error": {"message": "Invalid `signature` in `thinking` block"}}
    provider.script = [Say("", [("add", "{}")] * 2, "hmmmmm"), Raw(complaint, 400)]
    model = provider.model("messages", reasoning="low")
    assert (await model.complete(after(await model.complete(asking())))).text == "Fine."
    assert [b"hmmmmm" in request.raw for request in provider.requests] == [False, True, False]
    assert ["thinking" in request.body for request in provider.requests] == [True, True, False]


async def test_deepseek_gets_empty_reasoning_and_no_schema(provider):
    model = provider.model("deepseek:deepseek-reasoner")
    await model.complete(after())
    assert provider.last["messages"][2]["reasoning_content"] == ""
    await model.complete(asking(output=Verdict.model_json_schema()))
    assert provider.last["response_format"] == {"type": "json_object"}


async def test_mistral_gets_no_user_turn_straight_after_a_result(provider):
    await provider.model("mistral:m").complete(after(None, Message("user", "More", (PDF,))))
    assert [m["role"] for m in provider.last["messages"][-3:]] == ["tool", "assistant", "user"]
    assert provider.last["messages"][-1]["content"][1]["type"] == "document_url"


@pytest.mark.parametrize(
    ("spec", "settings", "expected"),
    [
        ("azure:o3", {"api": "chat", "max_tokens": 5}, {"max_completion_tokens": 5}),
        ("azure:mistral-large", {"api": "chat", "max_tokens": 5}, {"max_tokens": 5}),
        ("ollama:m", {"max_tokens": 5, "top_k": 3}, {"max_tokens": 5, "top_k": 3}),
        ("vllm:m", {"max_tokens": 5, "extra_body": {"max_tokens": None}}, {"max_tokens": None}),
        ("vllm:m", {"extra_body": {"timeout": 3}, "timeout": 9}, {"timeout": 3}),
        ("groq:m", {"reasoning": "low"}, {"reasoning_effort": "low"}),
        ("openrouter:m", {"reasoning": "low"}, {"reasoning": {"effort": "low"}}),
        ("openrouter:m", {"reasoning": {"max_tokens": 9}}, {"reasoning": {"max_tokens": 9}}),
        ("azure:gpt-4o", {}, {"include": None}),
        (
            "anthropic:claude-sonnet-4-5",
            {"reasoning": "high", "stop": "x"},
            {"thinking": {"type": "enabled", "budget_tokens": 16384}, "max_tokens": 32000},
        ),
        (
            "anthropic:claude-opus-4-7",
            {"reasoning": "high"},
            {
                "thinking": {"type": "adaptive", "display": "summarized"},
                "output_config": {"effort": "high"},
            },
        ),
        (
            "google:gemini-2.5-flash",
            {"top_p": 0.5, "generationConfig": {"seed": 1}},
            {"generationConfig": {"topP": 0.5, "seed": 1}},
        ),
    ],
)
async def test_settings_take_each_providers_spelling(provider, spec, settings, expected):
    await provider.model(spec, **settings).complete(asking())
    assert {key: provider.last.get(key) for key in expected} == expected


async def test_a_providers_own_tools_join_ours(provider):
    await provider.model("responses", tools=[{"type": "web_search"}]).complete(after())
    assert [tool["type"] for tool in provider.last["tools"]] == ["function", "web_search"]


async def test_output_schemas_are_strict_only_where_that_keeps_their_meaning(provider):
    async def sent(api, kind, tools=()):
        await provider.model(api).complete(asking(output=kind.model_json_schema(), tools=tools))
        return provider.last

    strict = (await sent("responses", Verdict))["text"]["format"]
    assert strict["strict"] and strict["schema"]["required"] == ["title", "grade", "notes"]
    assert strict["schema"]["additionalProperties"] is False and "minLength" not in str(strict)
    jsonschema.validate({"title": "ab", "grade": "pass", "notes": None}, strict["schema"])
    assert not (await sent("responses", Counts))["text"]["format"]["strict"]
    assert (await sent("responses", Forest))["text"]["format"]["strict"]
    assert "output_config" in await sent("messages", Verdict)
    assert "output_config" not in await sent("messages", Forest)
    assert "response_format" in await sent("chat", Verdict)
    assert "response_format" not in await sent("chat", Verdict, (ADD,))
    schema = (await sent("gemini", Verdict))["generationConfig"]["responseJsonSchema"]
    assert "title" not in schema and "title" in schema["properties"]
    assert schema["properties"]["grade"] == {"enum": ["pass"], "type": "string"}


async def test_a_server_without_output_schemas_is_asked_without_from_then_on(provider):
    provider.script = [Raw({"error": {"message": "response_format is not supported"}}, 400)]
    model = provider.model()
    for _ in range(2):
        await model.complete(asking(output=Verdict.model_json_schema()))
    assert ["response_format" in r.body for r in provider.requests] == [True, False, False]


async def test_a_large_request_arrives_whole(provider, recwarn):
    await provider.model().complete(asking("x" * 3_000_000))
    assert len(json.loads(provider.requests[0].raw)["messages"][1]["content"]) == 3_000_000
    assert not [warning for warning in recwarn if "large body" in str(warning.message)]
