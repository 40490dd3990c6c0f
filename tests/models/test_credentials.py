"""Keys that come from a function, and expire."""

import asyncio

import pytest
from support.provider import Raw, Say, asking

import anabranch as ab


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_token_is_asked_for_again_when_it_expires(provider, is_async):
    issued, valid = [], "eyJ-access-token-1"

    def token():
        issued.append(f"eyJ-access-token-{len(issued) + 1}")
        return issued[-1]

    async def later():
        return token()

    def answer(request):
        given = request.headers["authorization"]
        return Say("Fine.") if given == f"Bearer {valid}" else Raw(f"Expired: {given}", 401)

    provider.answer = answer
    model = provider.model("azure:prod", api_key=later if is_async else token)
    await asyncio.gather(*(model.complete(asking()) for _ in range(5)))
    valid = "eyJ-access-token-2"
    await asyncio.gather(*(model.complete(asking()) for _ in range(5)))
    assert len(issued) == 2
    valid = "none"
    with pytest.raises(ab.ModelError, match="HTTP 401") as caught:
        await model.complete(asking())
    assert len(issued) == 3 and "access-token" not in str(caught.value)


def test_a_run_takes_an_ordinary_key_from_a_function(provider):
    model = provider.model("anthropic:m", api_key=lambda: "key-from-a-vault")
    assert ab.run(ab.Agent("Be brief."), ab.Session("Hi"), model=model).result.text == "Fine."
    assert provider.requests[0].headers["x-api-key"] == "key-from-a-vault"


async def test_a_function_that_gives_no_key_is_named(provider):
    with pytest.raises(ab.UsageError, match=r"api_key.*NoneType"):
        await provider.model(api_key=lambda: None).complete(asking())


async def test_xai_has_a_prefix(provider, monkeypatch):
    monkeypatch.setenv("XAI_API_KEY", "xai-some-key")
    await provider.model("xai:m", api_key=None).complete(asking())
    sent = provider.requests[0]
    assert (sent.api, sent.headers["authorization"]) == ("chat", "Bearer xai-some-key")


def test_a_header_may_be_a_secret_that_is_read_anew(provider, monkeypatch):
    monkeypatch.setenv("GATEWAY", "first-gateway-pass")
    headers = {"X-Pass": ab.Secret.env("GATEWAY"), "X-Fixed": ab.Secret("fixed-gateway-pass")}
    model = provider.model(api_key=None, headers=headers)
    agent = ab.Agent("Be brief.")
    ab.run(agent, ab.Session("Hi"), model=model)
    monkeypatch.setenv("GATEWAY", "second-gateway-pass")
    provider.script = [Raw("No credit for second-gateway-pass.", 402)]
    with pytest.raises(ab.ModelError) as caught:
        ab.run(agent, ab.Session("Hi"), id="a", model=model)
    assert "gateway-pass" not in str(caught.value)
    ab.run(agent, id="a")  # with the model from the record
    sent = [request.headers["x-pass"].partition("-")[0] for request in provider.requests]
    assert sent == ["first", "second", "second"]
    assert provider.requests[0].headers["x-fixed"] == "fixed-gateway-pass"
