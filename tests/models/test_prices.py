"""What a reply says of its model, its tier and its hosted tools bears on its cost."""

import pytest
from support.provider import Raw, asking

USAGE = {"input_tokens": 1000, "output_tokens": 100}
GPT_5 = (1000 * 1.25 + 100 * 10) / 1e6
SEARCH = {"type": "web_search_call", "action": {"type": "search"}}
OPEN = {"type": "web_search_call", "action": {"type": "open_page"}}


def response(*items, **fields):
    said = {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}
    return {"output": [*items, said], "usage": USAGE, **fields}


def grounded(*queries):
    candidate = {"finishReason": "STOP", "groundingMetadata": {"webSearchQueries": queries}}
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100}
    return {"candidates": [candidate], "usageMetadata": usage}


@pytest.mark.parametrize(
    ("spec", "reply", "dollars"),
    [
        ("openai:gpt-5", response(service_tier="default"), GPT_5),
        ("openai:gpt-5", response(service_tier="priority"), GPT_5 * 2),
        ("openai:gpt-5", response(service_tier="flex"), GPT_5 / 2),
        ("openai:gpt-5", response(*[SEARCH] * 5, OPEN), GPT_5 + 0.05),
        ("openai:gpt-5", response({"type": "file_search_call"}), GPT_5 + 0.0025),
        ("azure:prod-chat", response(model="gpt-5-2025-08-07"), GPT_5),
        ("openai:gpt-5-nano", response(model="gpt-5"), GPT_5),
        ("openai:gpt-5", response(model="an-alias"), GPT_5),
        ("openai:my-model", response(model="gpt-3.5-turbo"), None),
        ("anthropic:claude-opus-5", {"content": [], "usage": USAGE | {"speed": "fast"}}, 0.015),
        ("google:gemini-3-flash-preview", grounded("a", "b", ""), 0.0008 + 2 * 0.014),
        ("google:gemini-2.5-flash", grounded("a", "b"), 0.00055 + 0.035),
    ],
)
async def test_the_cost_follows_the_reply(provider, spec, reply, dollars):
    provider.script = [Raw(reply)]
    model = provider.model(spec, api="responses" if "output" in reply else None)
    assert (await model.complete(asking())).usage.cost == pytest.approx(dollars)
