"""Requests that servers take: at once for a model that we know, and after a refusal otherwise."""

import base64
import json
import random

import pytest
from support.provider import Raw, Say, asking
from support.refusals import CORRUPT, level_of, strict

import anabranch as ab
from anabranch._session.attachment import File
from anabranch.models import Message, Request, ToolCall, ToolSpec
from anabranch.models._settings import EFFORTS

SPECS = [
    *(f"{prefix}:{name}" for prefix in ("openai", "azure") for name in ("gpt-5", "gpt-5.4")),
    "openai:gpt-5.6-sol",
    "azure:gpt-5.6-sol",
    "openai:o3",
    *(f"anthropic:claude-{name}" for name in ("haiku-4-5", "opus-4-6", "opus-5-5", "sonnet-5-5")),
    *(f"google:gemini-{name}" for name in ("2.5-pro", "3-pro-preview", "3.7-flash")),
    "groq:qwen/qwen3-32b",
    "groq:openai/gpt-oss-120b",
    "deepseek:deepseek-chat",
    "ollama:llama3",
    *(
        f"{cloud}:claude-{name}"
        for cloud in ("bedrock", "vertex")
        for name in ("haiku-4-5", "opus-5-5")
    ),
    "bedrock:us.amazon.nova-2-lite-v1:0",
    "bedrock:openai.gpt-oss-120b-1:0",
    "vertex:gemini-3.7-flash",
]
PNG, PDF, BAD = File(b"\x89PNG picture"), File(b"%PDF paper", name="paper.pdf"), File(CORRUPT)
PAGE = {"type": "object", "properties": {"page": {"type": "string"}}, "required": ["page"]}
BLOCK = {"properties": {"page": {"type": "integer"}, "up": {"$ref": "#/$defs/Block"}}}
SCHEMAS = [
    PAGE,
    {"anyOf": [PAGE, {"$ref": "#/$defs/Block"}], "$defs": {"Block": BLOCK}},
    {**PAGE, "oneOf": [{"required": ["page"]}, True]},
    {"allOf": [PAGE, {"anyOf": [PAGE]}]},
]
ODD = {"type": "object", "properties": {"sum": {"type": "decimal"}}}


def random_request(chance, files, schemas):
    def some(items):
        return tuple(chance.sample(items, chance.randint(0, len(items))))

    turns = [Message("user", "Look.", some(files))]
    for number in range(chance.randint(0, 2)):
        call = ToolCall("t0", "{}", f"call0000{number}")
        turns.append(Message("assistant", "", calls=(call,)))
        turns.append(Message("tool", "Seen.", some(files), call=call, failed=chance.random() < 0.5))
    tools = tuple(ToolSpec(f"t{i}", "Does.", schema) for i, schema in enumerate(some(schemas)))
    return Request("Be brief.", turns, tools)


@pytest.mark.parametrize("spec", SPECS)
async def test_a_known_model_takes_any_request_at_once(provider, spec):
    provider.answer = strict(spec.partition(":")[2])
    chance = random.Random(spec)
    for level in [None, *EFFORTS] * 2:
        model = provider.model(spec, reasoning=level, max_tokens=chance.choice([None, 1000, 99000]))
        await model.complete(random_request(chance, [PNG, PDF], SCHEMAS))
    assert len(provider.requests) == 16


@pytest.mark.parametrize("spec", [*SPECS, "azure:o3", "bedrock:meta.llama3-3-70b"])
async def test_an_unknown_model_is_refused_only_until_it_is_learnt(provider, spec):
    prefix, _, name = spec.partition(":")
    provider.answer = strict(name)
    chance = random.Random(spec)
    # At a cloud, the name chooses the protocol, and Claude's fields.
    alias = "claude-prod" if prefix in ("bedrock", "vertex") and "claude" in name else "prod"
    for level in [None, *EFFORTS]:
        limit = chance.choice([None, 1000, 99000])
        model = provider.model(f"{prefix}:{alias}", reasoning=level, max_tokens=limit)
        request = random_request(chance, [PNG, PDF, BAD], [*SCHEMAS, ODD])
        await model.complete(request)
        provider.requests.clear()
        assert (await model.complete(request)).text == "Fine." and len(provider.requests) == 1


@pytest.mark.parametrize(
    ("spec", "asked", "sent"),
    [
        ("azure:gpt-5", "none", "minimal"),
        ("azure:gpt-5.6-sol", "minimal", "low"),
        ("anthropic:claude-opus-4-6", "xhigh", "max"),
        ("anthropic:claude-opus-5-5", "none", "low"),
        ("google:gemini-3.7-flash", "minimal", "low"),
    ],
)
async def test_a_level_becomes_the_nearest_that_the_model_has(provider, spec, asked, sent, caplog):
    prefix, _, name = spec.partition(":")
    provider.answer = strict(name)
    for called in (spec, f"{prefix}:prod"):
        await provider.model(called, reasoning=asked).complete(asking())
        assert level_of(provider.last) == sent
    [record] = caplog.records
    assert f"level {sent} for" in record.getMessage()


@pytest.mark.parametrize(
    "name",
    [
        "us.anthropic.claude-haiku-4-5-20251001-v1:0",
        "claude-haiku-4-5@20251001",
        "claude-haiku-4.5",
    ],
)
async def test_a_model_is_known_under_a_resellers_name(provider, name):
    await provider.model(f"anthropic:{name}", reasoning="low").complete(asking())
    assert provider.last["thinking"] == {"type": "enabled", "budget_tokens": 2048}


async def test_settings_go_where_each_protocol_has_them(provider):
    await provider.model("messages", reasoning={"budget_tokens": 2000}).complete(asking())
    assert provider.last["thinking"] == {"type": "enabled", "budget_tokens": 2000}
    await provider.model("anthropic:claude-opus-5-5", reasoning={"effort": "max"}).complete(
        asking()
    )
    assert (provider.last["max_tokens"], level_of(provider.last)) == (64000, "max")
    provider.answer = strict("gemini")
    model = provider.model("gemini", reasoning={"thinkingBudget": 9}, tools=[{"googleSearch": {}}])
    await model.complete(asking(tools=(ToolSpec("t", "Does.", PAGE),)))
    assert provider.last["generationConfig"] == {"thinkingConfig": {"thinkingBudget": 9}}


async def test_schemas_keep_their_fields(provider):
    tools = (ToolSpec("t", "Does.", SCHEMAS[1]),)
    await provider.model("ollama:m").complete(asking(tools=tools))
    schema = provider.last["tools"][0]["function"]["parameters"]
    page = {"anyOf": [{"type": "string"}, {"type": "integer"}]}
    assert schema["properties"] == {"page": page, "up": {"type": "object"}}
    assert schema["required"] == [] and "$ref" not in json.dumps(schema)


async def test_ollama_is_sent_only_keywords_that_it_reads(provider):
    fields = {"kind": {"oneOf": [{"const": "a"}]}, "page": {"allOf": [{"$ref": "#/$defs/Page"}]}}
    tools = (ToolSpec("t", "Does.", {"properties": fields, "$defs": {"Page": PAGE}}),)
    await provider.model("ollama:m").complete(asking(tools=tools))
    sent = provider.last["tools"][0]["function"]["parameters"]["properties"]
    assert sent == {"kind": {"anyOf": [{"enum": ["a"]}]}, "page": PAGE}


async def test_only_the_file_and_the_schema_at_fault_are_put_into_words(provider):
    provider.answer = strict("claude")
    tools = ToolSpec("odd", "Does.", ODD), ToolSpec("page", "Does.", PAGE)
    await provider.model("messages").complete(Request("", [Message("user", "", (BAD, PNG))], tools))
    odd, page = provider.last["tools"]
    assert "decimal" in odd["description"] and page["input_schema"] == PAGE
    sent = provider.requests[-1].raw
    assert base64.b64encode(PNG.data) in sent and b"cannot be shown" in sent


async def test_a_request_that_is_too_large_loses_its_largest_file_or_overflows(provider):
    provider.answer = lambda request: Raw("", 413) if len(request.raw) > 5000 else Say("Fine.")
    large = File(b"\x89PNG" + bytes(9000))
    await provider.model().complete(Request("", [Message("user", "Look.", (large, PNG))]))
    assert base64.b64encode(PNG.data) in provider.requests[1].raw
    with pytest.raises(ab.ContextOverflow):
        await provider.model().complete(asking("x" * 9000))


async def test_a_wrong_guess_is_not_kept(provider):
    provider.script = [Raw({"error": {"message": "Unsupported parameter: 'temperature'"}}, 400)] * 2
    model = provider.model(temperature=0)
    with pytest.raises(ab.ModelError, match="temperature"):
        await model.complete(asking())
    await model.complete(asking())
    assert ["temperature" in request.body for request in provider.requests] == [True, False, True]


@pytest.mark.parametrize(
    "words",
    [
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens",
        "Input is too long for requested model.",
        "The input (9 tokens) is longer than the model's context length (8 tokens).",
        "Range of input length should be [1, 30720]",
        "Your request exceeded model token limit: 262144",
    ],
)
async def test_an_overflow_is_known_by_each_providers_words(provider, words):
    provider.script = [Raw({"error": {"message": words}}, 400)]
    with pytest.raises(ab.ContextOverflow):
        await provider.model().complete(asking())


async def test_a_rotated_key_is_used(provider, monkeypatch):
    model = provider.model(api_key=ab.Secret.env("ROTATED"))
    for key in ("first-rotated-key", "second-rotated-key"):
        monkeypatch.setenv("ROTATED", key)
        await model.complete(asking())
        assert provider.requests[-1].headers["authorization"] == f"Bearer {key}"
