"""Embeddings and OpenViking travel as a model's requests do."""

import asyncio
import subprocess
import sys

import pytest
from support import embeddings
from support.provider import Raw, provider  # noqa: F401

import anabranch as ab
from anabranch.memory import open_memory


@pytest.fixture
def endpoint():
    with embeddings.serving() as server:
        yield server


@pytest.fixture
def proxy(monkeypatch):
    """It answers by itself, so a name behind it is never looked up."""
    with embeddings.serving() as server:
        for name in ("no_proxy", "NO_PROXY", "http_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTP_PROXY", server.url.removesuffix("/v1"))
        yield server


def memory_at(url, folder):
    model = ab.Model("openai:words", base_url=url, api_key="sk-embedding-key")
    return ab.Memory(folder, scope="ada", embeddings=model)


def test_embeddings_wait_as_long_as_the_server_asks(endpoint, tmp_path):
    endpoint.faults, endpoint.retry_after = [(429, {})], "1"
    memory = memory_at(endpoint.url, tmp_path)
    fact = memory.add("green tea")
    assert endpoint.times[1] - endpoint.times[0] >= 1
    assert [found.id for found in memory.search("beverage")] == [fact.id]


def test_embeddings_give_up_at_once_on_a_wait_of_an_hour(endpoint, tmp_path):
    endpoint.faults, endpoint.retry_after = [(429, {})], "3600"
    with pytest.raises(ab.ModelError, match=r"HTTP 429.*a wait of 3,600 s") as caught:
        memory_at(endpoint.url, tmp_path).add("green tea")
    assert (caught.value.status, len(endpoint.times)) == (429, 1)


def test_embeddings_are_tried_three_times(endpoint, tmp_path):
    endpoint.faults, endpoint.retry_after = [(503, {})] * 9, "0.001"
    with pytest.raises(ab.ModelError, match="HTTP 503"):
        memory_at(endpoint.url, tmp_path).add("green tea")
    assert len(endpoint.times) == 3


def test_a_key_for_loopback_does_not_go_through_the_proxy(endpoint, proxy, tmp_path):
    memory_at(endpoint.url, tmp_path).add("green tea")
    assert (set(endpoint.keys), proxy.keys) == ({"Bearer sk-embedding-key"}, [])


def test_another_host_is_reached_through_the_proxy(proxy, tmp_path):
    memory_at("http://model.invalid/v1", tmp_path).add("green tea")
    assert set(proxy.paths) == {"http://model.invalid/v1/embeddings"}


def test_a_back_end_may_be_called_from_async_code(endpoint, tmp_path):
    memory_at(endpoint.url, tmp_path).add("green tea")
    backend = open_memory(tmp_path, ab.Model("openai:words", base_url=endpoint.url))

    @ab.tool
    async def look() -> str:
        await asyncio.sleep(0)
        return backend.search("ada", "beverage", 1)[0].text

    assert look.call(ab.Session("Go.")).chunks[-1].text == "green tea"


def test_a_forked_child_embeds_and_no_connection_is_left_open(endpoint, tmp_path):
    code = """
import os, sys, anabranch as ab
from anabranch.memory import Fact, open_memory
model = ab.Model("openai:words", base_url=sys.argv[1])
open_memory(sys.argv[2], model).add("ada", [Fact("0" * 16, "green tea")])
if not os.fork():
    os._exit(len(open_memory(sys.argv[2], model).search("ada", "beverage", 5)))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    warnings = ["-W", "ignore", "-W", "error::ResourceWarning"]
    command = [sys.executable, *warnings, "-c", code, endpoint.url, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "1\n" and "Unclosed" not in done.stderr


def test_an_openviking_that_is_too_old_is_named(provider):  # noqa: F811
    def answer(request):
        if "batch-write" in request.path:
            return Raw({"error": {"message": "body.defer_processing: Extra inputs"}}, 400)
        if not request.raw:
            return Raw({"error": {"message": "Not found: viking://user"}}, 404)
        return Raw({"result": {}})

    provider.answer = answer
    with pytest.raises(ab.StoreError, match=r"0\.5\.2 or later"):
        ab.Memory(f"openviking+{provider.url}", scope="ada").add("Ada likes tea.")
