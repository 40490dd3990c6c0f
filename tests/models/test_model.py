"""Naming a model, finding its server and key, connections, prices and third-party back ends."""

import asyncio
import json
import shutil
import ssl
import subprocess
import sys

import pytest
from support.provider import Provider, Raw, Say, asking, chunk, sse

from anabranch._secrets import Secret
from anabranch.errors import ModelError, UsageError
from anabranch.models import Model, Reply
from anabranch.models._model import (
    _default,
    as_model,
    describe_model,
    model_identity,
    restore_model,
)
from anabranch.models._resolving import resolve


@pytest.mark.parametrize(
    ("spec", "url"),
    [
        ("openai:m", "https://api.openai.com/v1/responses"),
        ("anthropic:m", "https://api.anthropic.com/v1/messages"),
        (
            "google:models/a?b",
            "https://generativelanguage.googleapis.com/v1beta/models/a%3Fb:streamGenerateContent?alt=sse",
        ),
        ("ollama:qwen3:8b", "http://localhost:11434/v1/chat/completions"),
        ("vllm:m", "http://localhost:8000/v1/chat/completions"),
        ("openrouter:a/b", "https://openrouter.ai/api/v1/chat/completions"),
        ("deepseek:m", "https://api.deepseek.com/chat/completions"),
        ("groq:m", "https://api.groq.com/openai/v1/chat/completions"),
        ("mistral:m", "https://api.mistral.ai/v1/chat/completions"),
    ],
)
def test_presets_know_their_address(spec, url):
    assert resolve(Model(spec, api_key="k")).url == url


def test_a_host_brings_its_quirks_and_its_need_of_a_key():
    model = Model("openai:m", base_url="https://api.deepseek.com/", api_key="k")
    assert (resolve(model).vendor, resolve(model).api) == ("deepseek", "chat")
    with pytest.raises(ModelError, match=r"anthropic:m needs an API key\. Set ANTHROPIC_API_KEY"):
        resolve(Model("anthropic:m"))


@pytest.mark.parametrize(
    ("spec", "variables", "path", "header"),
    [
        ("openai:m", "OPENAI_BASE_URL OPENAI_API_KEY", "/chat/completions", "authorization"),
        ("anthropic:m", "ANTHROPIC_BASE_URL ANTHROPIC_API_KEY", "/v1/messages", "x-api-key"),
        (
            "google:m",
            "GOOGLE_GEMINI_BASE_URL GEMINI_API_KEY",
            "/v1beta/models/m:",
            "x-goog-api-key",
        ),
        (
            "azure:m",
            "AZURE_OPENAI_ENDPOINT AZURE_OPENAI_API_KEY",
            "/openai/v1/responses",
            "api-key",
        ),
        ("anthropic:m", "ANTHROPIC_BASE_URL ANTHROPIC_AUTH_TOKEN", "/v1/messages", "authorization"),
        ("ollama:m", "OLLAMA_HOST OLLAMA_API_KEY", "/v1/chat/completions", "authorization"),
    ],
)
async def test_the_usual_variables_are_read_at_each_call(
    provider, monkeypatch, spec, variables, path, header
):
    url_variable, key_variable = variables.split()
    model = Model(spec)
    monkeypatch.setenv(url_variable, provider.url + "/")
    for key in ("one", "two"):
        monkeypatch.setenv(key_variable, key + "\n")
        await model.complete(asking())
        assert provider.requests[-1].headers[header].endswith(key)
        assert provider.requests[-1].path.startswith(path)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"spec": ""}, "provider:name"),
        ({"spec": "gpt-5"}, 'gpt-5.*"provider:name"'),
        ({"spec": "opnai:gpt-5"}, "opnai.*Use one of: anthropic"),
        ({"spec": "openai"}, "names no model"),
        ({"base_url": "localhost:8000"}, "must be a URL"),
        ({"base_url": "http://localhost:port"}, "must be a URL"),
        ({"api_key": 5}, "text or an ab.Secret"),
        ({"retries": -1}, "retries must be"),
        ({"timeout": "9"}, "timeout must be"),
        ({"reasoning": "lots"}, "reasoning must be one of"),
        ({"headers": {"a": "b\r\nc: d"}}, "one line"),
        ({"temperature": float("nan")}, "JSON value"),
        ({"fallbacks": [5]}, "ab.Model or a name"),
        ({"spec": "anthropic:m", "api": "chat"}, "one protocol"),
    ],
)
async def test_a_wrong_model_is_refused_before_anything_is_sent(provider, arguments, words):
    with pytest.raises(UsageError, match=words):
        await Model(**{"spec": "openai:m", "base_url": provider.url, **arguments}).complete(
            asking()
        )
    assert not provider.requests


def test_identity_holds_only_what_can_change_an_answer():
    plain = Model("openai:m", temperature=0, seed=1)
    settings = {"retries": 1, "timeout": 5, "limit": 2, "headers": {"a": "b"}, "fallbacks": "a:b"}
    delivered = Model("openai:m", seed=1, temperature=0, base_url="http://localhost", **settings)
    assert json.dumps(model_identity(plain)) == json.dumps(model_identity(delivered))
    assert model_identity(plain) != model_identity(Model("openai:m", temperature=1, seed=1))


async def test_a_restored_model_does_not_send_the_providers_key_in_place_of_its_own(
    provider, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("GATEWAY_KEY", "for-the-gateway")
    provider.script = [Raw({"error": "Who?"}, 401)]
    with pytest.raises(ModelError, match="Pass the model again"):
        await restore_model(describe_model(provider.model(api_key="own"))).complete(asking())
    model = provider.model(api_key=Secret.env("GATEWAY_KEY"), seed=1, fallbacks=["a:b"])
    restored = restore_model(json.loads(json.dumps(describe_model(model))))
    await restored.complete(asking())
    keys = [request.headers.get("authorization") for request in provider.requests]
    assert keys == [None, "Bearer for-the-gateway"] and describe_model(restored) == describe_model(
        model
    )


async def test_a_credential_among_the_settings_is_sent_but_not_recorded(provider):
    servers = [{"name": "wiki", "authorization_token": "token-of-the-wiki"}]
    model = provider.model("messages", mcp_servers=servers)
    await model.complete(asking())
    assert provider.last["mcp_servers"] == servers
    assert "token-of" not in json.dumps([model_identity(model), describe_model(model)])
    assert model_identity(restore_model(describe_model(model))) == model_identity(model)


async def test_the_default_model_is_announced_once_at_its_first_call(monkeypatch, capsys):
    class Stand:
        def __init__(self, model):
            pass

        async def complete(self, request, emit):
            return Reply("Hi")

    monkeypatch.setattr("anabranch._plugins.find", lambda *names: Stand)
    model = _default.__wrapped__()
    assert as_model(None).spec == model.spec == "local" and capsys.readouterr().err == ""
    for _ in range(2):
        await model.complete(asking())
    assert capsys.readouterr().err.count("ANABRANCH_MODEL") == 1
    monkeypatch.setenv("ANABRANCH_MODEL", "a:b")
    assert as_model(None) is as_model("a:b")


def python(code, *arguments, **options):
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", code, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


ASK = """
import asyncio, gc, sys
from anabranch.models import Message, Model, Request
request = Request("", [Message("user", "Hi")])
"""


def test_nothing_heavy_is_imported_and_no_connection_outlives_its_loop(provider):
    code = """
model = Model("openai:unheard-of", base_url=sys.argv[1])
assert not {"aiohttp", "genai_prices", "pydantic"} & sys.modules.keys()
for _ in range(3):
    assert asyncio.run(model.complete(request)).usage.cost is None
gc.collect()
import aiohttp
assert not [o for o in gc.get_objects() if isinstance(o, aiohttp.ClientSession)]
assert "genai_prices" not in sys.modules
"""
    assert python(ASK + code, provider.url).stderr == ""


def test_blocking_calls_and_loops_closed_by_hand_leave_no_open_session(provider):
    code = """
import anabranch as ab
model = Model("openai:m", base_url=sys.argv[1])
loop = asyncio.new_event_loop()
loop.run_until_complete(model.complete(request))
loop.close()
print(ab.Agent("Work.", model)(ab.Session("Go.")).text)
"""
    done = python(ASK + code, provider.url)
    assert done.stdout == "Fine.\n" and "Unclosed" not in done.stderr


async def test_a_thousand_calls_are_in_flight_at_once(provider):
    everyone = asyncio.Event()

    async def wait_for_all(request):
        if len(provider.requests) >= 1000:
            everyone.set()
        await everyone.wait()
        return Say("Fine.")

    provider.answer, model = wait_for_all, provider.model()
    await asyncio.gather(*(model.complete(asking()) for _ in range(1000)))
    assert len(provider.requests) == 1000


async def test_a_proxy_is_used_but_not_for_loopback(provider, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", provider.url.replace("//", "//me:pw@"))
    # The mock plays the proxy, so this reserved name is never looked up.
    await provider.model(base_url="http://model.invalid/v1").complete(asking())
    await provider.model().complete(asking())
    proxied, direct = provider.requests
    assert proxied.path == "http://model.invalid/v1/chat/completions"
    assert "proxy-authorization" in proxied.headers and direct.path == "/chat/completions"


@pytest.fixture
def tls_server(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert "
    options += "-subj /CN=test -addext subjectAltName=IP:127.0.0.1,DNS:model.invalid"
    subprocess.run(["openssl", *options.split()], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    server = Provider(tls=context)
    yield server
    server.close()


async def test_certificates_are_checked_against_the_usual_variable(
    tls_server, tmp_path, monkeypatch
):
    with pytest.raises(ModelError, match=r"not trusted.*SSL_CERT_FILE"):
        await tls_server.model().complete(asking())
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    assert (await tls_server.model().complete(asking())).text == "Fine."


async def test_https_goes_through_a_proxy_that_sees_no_key(tls_server, tmp_path, monkeypatch):
    asked, writers = [], []

    async def relay(reader, writer):
        writers.append(writer)
        while data := await reader.read(2**16):
            writer.write(data)

    async def tunnel(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        port = tls_server.url.rpartition(":")[2]
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer))

    proxy = await asyncio.start_server(tunnel, "127.0.0.1", 0)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    model = tls_server.model(base_url="https://model.invalid/v1", api_key="key-for-the-model")
    assert (await model.complete(asking())).text == "Fine."
    assert asked[0].startswith(b"CONNECT model.invalid:443 ") and b"key-for" not in asked[0]
    for opened in (*writers, proxy):
        opened.close()


async def test_prices_count_cache_reads_and_writes(provider):
    usage = {"input_tokens": 1000, "output_tokens": 100, "cache_read_input_tokens": 10_000}
    usage |= {"cache_creation_input_tokens": 3000}
    usage |= {"cache_creation": {"ephemeral_1h_input_tokens": 1000}}
    provider.script = [Raw({"content": [], "stop_reason": "end_turn", "usage": usage})]
    spent = (await provider.model("messages").complete(asking())).usage
    assert (spent.input_tokens, spent.cached_tokens) == (14_000, 10_000)
    dollars = (1000 * 3 + 100 * 15 + 10_000 * 0.3 + 2000 * 3.75 + 1000 * 6) / 1e6
    assert spent.cost == pytest.approx(dollars)


async def test_a_price_is_stated_free_or_unknown_but_never_guessed(provider):
    async def cost(spec, *script):
        provider.script = list(script)
        return (await provider.model(spec).complete(asking())).usage.cost

    stated = Raw(sse({"usage": {"prompt_tokens": 1, "cost": 0.25}, **chunk("stop")}))
    assert await cost("openrouter:a/b", stated) == 0.25
    assert await cost("ollama:gpt-oss") == 0
    assert await cost("openai:gpt-oss-120b") is None
    assert await cost("openai:gpt-99-imaginary") is None
    assert await cost("openai:gpt-5", Raw(sse(chunk("stop")))) is None
    assert await cost("openai:gpt-5") == pytest.approx((100 * 1.25 + 10 * 10) / 1e6)


def test_a_third_party_back_end_gets_retries(tmp_path):
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text(
        "[anabranch.models]\nacme=acme:Acme"
    )
    (tmp_path / "acme.py").write_text("""
from anabranch.models import Reply, Transient

class Acme:
    def __init__(self, model):
        self.model, self.tries = model, 0

    async def complete(self, request, emit):
        self.tries += 1
        if self.tries < 3:
            raise Transient("Busy.", status=429, retry_after=0.001)
        return Reply(f"{self.model.spec} {self.model.settings['size']} {self.tries}")
""")
    code = 'print(asyncio.run(Model("acme:one", size=2).complete(request)).text)'
    assert python(ASK + code, cwd=tmp_path).stdout == "acme:one 2 3\n"
