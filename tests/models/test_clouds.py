"""Bedrock and Vertex AI, with their makers' libraries, against servers on loopback."""

import asyncio
import base64
import hashlib
import hmac
import json
import re
import socket
import sys
from urllib.parse import parse_qs, quote

import pytest
from support import wire_rules
from support.provider import Provider, Raw, Say, asking, frames

import anabranch as ab
from anabranch.models._resolving import resolve

CLAUDE = "bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0"
PROFILE = "bedrock:arn:aws:bedrock:eu-west-3:000000000000:application-inference-profile/abc"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Fails the test, before anything is sent, if a library looks for any other host."""
    look_up, others = socket.getaddrinfo, []

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            others.append(host)
            raise OSError(f"{host} is not loopback")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    yield
    assert not others


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


def adding(request):
    if wire_rules.check(request)[-1][0] == "result":
        return Say("Five.")
    return Say("", [("add", '{"a": 2, "b": 3}')], "Summed")


def is_signed(request, secret, region):
    """Signature Version 4, worked out from what arrived."""
    found = re.fullmatch(
        rf"AWS4-HMAC-SHA256 Credential=\w+/(\d+/{region}/bedrock/aws4_request), "
        r"SignedHeaders=(\S+), Signature=(\w+)",
        request.headers["authorization"],
    )
    scope, names, signature = found.groups()
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    lines = [
        "POST",
        quote(request.path),
        "",
        headers,
        names,
        hashlib.sha256(request.raw).hexdigest(),
    ]
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    key = f"AWS4{secret}".encode()
    stated = "\n".join(["AWS4-HMAC-SHA256", request.headers["x-amz-date"], scope, digest])
    for part in [*scope.split("/"), stated]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature


@pytest.fixture
def aws_keys(provider, tmp_path, monkeypatch):
    """Writes an AWS profile with this secret key."""

    def write(secret):
        keys = f"aws_access_key_id=AKIDTEST\naws_secret_access_key={secret}"
        (tmp_path / "keys").write_text(f"[work]\n{keys}\naws_session_token=token-of-{secret}\n")

    (tmp_path / "config").write_text("[profile work]\nregion=eu-central-1\n")
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", provider.url)
    write("first-aws-secret")
    return write


@pytest.mark.parametrize(
    ("spec", "region", "cost"), [(CLAUDE, "eu-central-1", 330e-6), (PROFILE, "eu-west-3", None)]
)
def test_a_run_at_bedrock_is_signed_priced_and_replayed(provider, aws_keys, spec, region, cost):
    provider.answer = adding
    agent, events = ab.Agent("Add.", tools=[add]), []
    run = ab.run(agent, ab.Session("2 + 3?"), model=spec, on_event=events.append)
    assert run.result.text == "Five." and run.usage.cost == pytest.approx(cost)
    assert [event.text for event in events if event.type == "reasoning"] == ["Summed"]
    assert ("thought", "signedSummed") in wire_rules.check(provider.requests[1])
    for request in provider.requests:
        assert is_signed(request, "first-aws-secret", region)
        assert request.headers["x-amz-security-token"] == "token-of-first-aws-secret"
        assert re.fullmatch("/model/[^/]+/converse-stream", request.path)
    assert ab.replay(agent, run.id).result == run.result and len(provider.requests) == 2


async def test_keys_that_were_replaced_in_their_file_are_read_again(provider, aws_keys):
    valid = "first-aws-secret"

    def answer(request):
        expired = {"message": f"The token {request.headers['x-amz-security-token']} is expired"}
        return Say("Fine.") if is_signed(request, valid, "eu-central-1") else Raw(expired, 403)

    provider.answer = answer
    model = ab.Model(CLAUDE)
    await model.complete(asking())
    aws_keys(valid := "second-aws-secret")
    await asyncio.gather(*(model.complete(asking()) for _ in range(5)))
    valid = "third-aws-secret"
    with pytest.raises(ab.ModelError, match=r"HTTP 403.*Sign in") as caught:
        await model.complete(asking())
    assert "aws-secret" not in str(caught.value)


async def test_a_bedrock_key_needs_no_signature(provider, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "a-bedrock-key")
    await provider.model(CLAUDE, api_key=None).complete(asking())
    assert provider.requests[0].headers["authorization"] == "Bearer a-bedrock-key"


@pytest.fixture
def google_tokens(provider, tmp_path, monkeypatch):
    """A service account whose tokens come from this server. Each lasts for `seconds`."""
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import rsa

    def issue(request):
        claims = parse_qs(request.raw.decode())["assertion"][0].split(".")[1]
        assert "cloud-platform" in json.loads(base64.urlsafe_b64decode(claims + "=="))["scope"]
        return Raw(
            {"access_token": f"ya29.token-{len(server.requests)}", "expires_in": server.seconds}
        )

    server = Provider()
    server.answer, server.seconds = issue, 3600
    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
    account = {"type": "service_account", "client_email": "a@example.org", "project_id": "shop"}
    account |= {"private_key": pem.decode(), "token_uri": f"{server.url}/token"}
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "shop")
    monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", provider.url)
    yield server
    server.close()


@pytest.mark.parametrize(
    ("name", "cost"), [("gemini-3-flash-preview", 160e-6), ("claude-haiku-4-5@20251001", 300e-6)]
)
def test_a_run_at_vertex_has_a_token_and_a_price(provider, google_tokens, name, cost):
    provider.answer = adding
    run = ab.run(ab.Agent("Add.", tools=[add]), ab.Session("2 + 3?"), model=f"vertex:{name}")
    assert run.result.text == "Five." and run.usage.cost == pytest.approx(cost)
    assert [sent.headers["authorization"] for sent in provider.requests] == [
        "Bearer ya29.token-1"
    ] * 2


async def test_a_google_token_is_renewed_when_it_expires_or_is_revoked(provider, google_tokens):
    model = ab.Model("vertex:gemini-3-flash-preview")
    google_tokens.seconds = 1  # which is within the library's margin
    await model.complete(asking())
    google_tokens.seconds = 3600
    await model.complete(asking())
    assert len(google_tokens.requests) == 2

    def answer(request):
        return Raw("", 401) if request.headers["authorization"].endswith("-2") else Say("Fine.")

    provider.answer = answer
    await asyncio.gather(*(model.complete(asking()) for _ in range(5)))
    assert len(google_tokens.requests) == 3

    google_tokens.answer = lambda request: Raw({"error": "invalid_grant"}, 400)
    with pytest.raises(ab.ModelError, match=r"invalid_grant.*gcloud auth"):
        await ab.Model("vertex:gemini-3-flash-preview").complete(asking())


@pytest.mark.parametrize("stream", [True, False])
def test_vertex_is_asked_where_the_makers_sdks_ask(provider, monkeypatch, stream):
    import anthropic
    from google import genai
    from google.oauth2.credentials import Credentials

    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "shop")
    provider.answer = lambda request: Raw({"error": {"message": "No."}}, 400)
    for location in ("global", "eu", "europe-west4"):
        monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", location)
        options = {"project_id": "shop", "region": location, "access_token": "t"}
        host = str(anthropic.AnthropicVertex(**options).base_url).removesuffix("/v1/")
        claude = anthropic.AnthropicVertex(**options, base_url=f"{provider.url}/v1")
        with claude, pytest.raises(anthropic.BadRequestError):
            claude.messages.create(model="claude-x@1", max_tokens=9, messages=[], stream=stream)
        ours = resolve(ab.Model("vertex:claude-x@1", stream=stream))
        assert ours.url == host + provider.requests[-1].path

        address = {"base_url": provider.url}
        gemini = genai.Client(
            vertexai=True,
            credentials=Credentials("t"),
            http_options=address,
            project="shop",
            location=location,
        )
        call = gemini.models.generate_content_stream if stream else gemini.models.generate_content
        with gemini, pytest.raises(genai.errors.ClientError):
            list(call(model="gemini-x", contents="Hi"))
        ours = resolve(ab.Model("vertex:gemini-x", stream=stream))
        assert ours.url == host + provider.requests[-1].path


def test_an_address_may_name_the_region_and_the_project():
    host = "https://bedrock-runtime.us-gov-west-1.amazonaws.com"
    assert resolve(ab.Model(CLAUDE, base_url=host)).region == "us-gov-west-1"
    assert resolve(ab.Model(PROFILE)).base == "https://bedrock-runtime.eu-west-3.amazonaws.com"
    place = "https://us-east5-aiplatform.googleapis.com/v1/projects/p/locations/us-east5"
    open_model = resolve(ab.Model("vertex:meta/llama-4", base_url=place))
    assert open_model.url == f"{place}/endpoints/openapi/chat/completions"
    express = resolve(ab.Model("vertex:gemini-x", api_key="AQ.an-express-key"))
    assert "/v1beta1/publishers/" in express.url and not express.is_signed


@pytest.mark.parametrize(
    ("spec", "variables", "words"),
    [
        (CLAUDE, {}, "Set AWS_REGION"),
        (CLAUDE, {"AWS_REGION": "us east/1"}, "AWS_REGION must hold"),
        (CLAUDE, {"AWS_PROFILE": "gone"}, "gone.*AWS_PROFILE"),
        (CLAUDE, {"AWS_REGION": "us-east-1"}, "no credentials.*AWS_BEARER_TOKEN_BEDROCK"),
        ("vertex:gemini-x", {}, "Set GOOGLE_CLOUD_PROJECT"),
        ("vertex:gemini-x", {"GOOGLE_CLOUD_PROJECT": "shop"}, "no credentials.*gcloud auth"),
    ],
)
async def test_what_is_missing_is_named(provider, monkeypatch, tmp_path, spec, variables, words):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "missing.json"))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ab.ModelError, match=words):
        await ab.Model(spec, base_url=provider.url).complete(asking())
    assert not provider.requests


@pytest.mark.parametrize(
    ("spec", "module"), [(PROFILE, "botocore.exceptions"), ("vertex:m", "google.auth.exceptions")]
)
async def test_a_missing_extra_is_named(provider, monkeypatch, spec, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ab.UsageError, match=rf"pip install .*\[{spec.partition(':')[0]}\]"):
        await provider.model(spec, api_key=None).complete(asking())


async def test_settings_go_where_converse_has_them(provider):
    settings = {"temperature": 0, "stop": "END", "top_k": 5, "serviceTier": {"type": "flex"}}
    model = provider.model("converse", reasoning="high", max_tokens=99, **settings)
    await model.complete(asking(output={"type": "object", "properties": {}}))
    wire_rules.check(provider.requests[0])
    body = provider.last
    assert body["inferenceConfig"] == {"temperature": 0, "stopSequences": ["END"], "maxTokens": 99}
    for_model = body["additionalModelRequestFields"]
    assert (for_model["top_k"], for_model["output_config"]) == (5, {"effort": "high"})
    assert body["serviceTier"] and body["outputConfig"] and "cachePoint" in body["system"][-1]


async def test_a_stream_that_is_cut_damaged_or_throttled_is_tried_again(provider):
    events = Say("Fine.", [("add", "{}")]).events("converse")
    whole = frames(*events)
    model = provider.model("converse", retries=1)
    for broken in [whole[:end] for end in range(1, len(whole), 53)] + [
        whole.replace(b"Fine", b"Dine")
    ]:
        provider.script = [Raw(broken), Say("Again.")]
        assert (await model.complete(asking())).text == "Again."
    provider.script = [Raw(frames(*events[:2], ("throttlingException", {"message": "Wait."})))] * 2
    with pytest.raises(ab.ModelError, match="HTTP 429: Wait"):
        await model.complete(asking())


@pytest.mark.parametrize(
    ("reason", "kind"),
    [
        ("max_tokens", ab.Truncated),
        ("guardrail_intervened", ab.Refused),
        ("model_context_window_exceeded", ab.ContextOverflow),
    ],
)
async def test_a_reply_that_ends_badly_is_an_error_with_its_cost(provider, reason, kind):
    events = Say("", [("add", "{}")]).events("converse")
    events[-2] = ("messageStop", {"stopReason": reason})
    provider.script = [Raw(frames(*events))]
    with pytest.raises(kind) as caught:
        await provider.model("converse").complete(asking())
    assert caught.value.usage.input_tokens == 100


async def test_bedrocks_citations_are_read(provider):
    events = Say("Noon.").events("converse")
    cited = {
        "citation": {"location": {"web": {"url": "https://a.example/b", "domain": "a.example"}}}
    }
    events.insert(2, ("contentBlockDelta", {"contentBlockIndex": 0, "delta": cited}))
    provider.script = [Raw(frames(*events))]
    [source] = (await provider.model("converse").complete(asking())).citations
    assert (source.url, source.title) == ("https://a.example/b", "a.example")
