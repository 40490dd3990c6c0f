"""Retries, limits, typed errors and fallbacks."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest
from support import free_port
from support.provider import APIS, DROP, Raw, Say, asking, chunk, sse

from anabranch.errors import ContextOverflow, ModelError, Refused, Truncated
from anabranch.models import Model, ToolCall


def failure(status, message="No.", headers=None, **fields):
    return Raw({"error": {"message": message, **fields}}, status, headers or {})


@pytest.fixture
def waits(monkeypatch):
    """The delays that calls choose. None of them is really waited for."""
    from anabranch.models._caller import _Route

    chosen, choose = [], _Route._delay

    def record(*arguments, **keywords):
        if (delay := choose(*arguments, **keywords)) is not None:
            chosen.append(delay)
            return 0
        return None

    monkeypatch.setattr(_Route, "_delay", record)
    return chosen


@pytest.mark.parametrize("status", [408, 409, 429, 500, 502, 503, 529])
async def test_a_passing_fault_is_retried(provider, status):
    provider.script = [failure(status), DROP]
    reply = await provider.model().complete(asking())
    assert (reply.text, reply.usage.requests, len(provider.requests)) == ("Fine.", 1, 3)
    assert len({request.raw for request in provider.requests}) == 1


async def test_back_off_doubles_up_to_a_bound_and_then_gives_up(provider, waits, monkeypatch):
    monkeypatch.setattr("anabranch._net.backoff.FIRST_DELAY", 0.5)
    provider.answer = lambda request: Raw("<html>Bad gateway</html>", 502)
    with pytest.raises(ModelError, match=r"some-model: HTTP 502.*after 7 tries") as caught:
        await provider.model(retries=6).complete(asking())
    assert type(caught.value) is ModelError and caught.value.status == 502
    assert all(0.75 * top <= w <= top for w, top in zip(waits, [0.5, 1, 2, 4, 8, 8], strict=True))


@pytest.mark.parametrize(
    ("reply", "seconds"),
    [
        (failure(429, headers={"retry-after": "2"}), 2),
        (failure(429, headers={"retry-after": "9", "retry-after-ms": "1500"}), 1.5),
        (failure(429, details=[{"@type": "google.rpc.RetryInfo", "retryDelay": "34s"}]), 34),
        (failure(400, headers={"x-should-retry": "true", "retry-after": "3"}), 3),
        (failure(429, headers={"retry-after": "nan"}), 0.0015),
        (failure(429, headers={"retry-after": "-5"}), 0.0015),
    ],
)
async def test_the_servers_hint_sets_the_wait(provider, waits, reply, seconds):
    provider.script = [reply]
    await provider.model().complete(asking())
    assert len(waits) == 1 and seconds <= waits[0] <= seconds * 1.1 + 0.001


def limited(message):
    return {"type": "error", "error": {"code": "rate_limit_exceeded", "message": message}}


FAILED = {"type": "response.failed", "response": {"error": None}}
TOO_MANY = {"type": "error", "error": {"type": "too_many_requests", "message": "Slow down."}}


@pytest.mark.parametrize(
    ("reply", "seconds"),
    [
        (Raw(sse(limited("Please try again in 40s. Visit our site."))), 40),
        (Raw(sse(limited("Please try again in 1m3.5s."))), 63.5),
        (Raw(sse(limited("Please try again in 250ms."))), 0.25),
        (Raw(sse(limited("Please retry after 20 seconds."))), 20),
        (Raw(sse(FAILED, TOO_MANY), headers={"retry-after": "7"}), 7),
    ],
)
async def test_a_rate_limit_inside_a_200_is_honoured(provider, waits, reply, seconds):
    provider.script = [reply, reply]
    with pytest.raises(ModelError) as caught:
        await provider.model("responses", retries=1).complete(asking())
    assert caught.value.status == 429 and seconds <= waits[0] <= seconds * 1.1


async def test_a_primary_that_is_down_is_skipped_until_it_is_back(provider, monkeypatch):
    async def asked():
        provider.requests.clear()
        model = provider.model(fallbacks=[provider.model("gemini", retries=0)], retries=2)
        assert (await model.complete(asking())).text == "Fine."
        return [request.api for request in provider.requests]

    now, down = [1000], {"chat"}
    monkeypatch.setattr("anabranch.models._caller.monotonic", lambda: now[0])
    provider.answer = lambda request: failure(503) if request.api in down else Say("Fine.")
    assert await asked() == ["chat"] * 3 + ["gemini"]
    assert await asked() == ["gemini"]
    now[0] += 31
    assert await asked() == ["chat", "gemini"]
    assert await asked() == ["gemini"]
    down = {"gemini"}
    assert await asked() == ["gemini", "chat"]
    assert await asked() == ["chat"]


@pytest.mark.parametrize(
    ("api", "filler"),
    [
        ("chat", ": PROCESSING\n\n"),
        ("chat", "\n"),
        ("chat", sse(chunk(role="assistant", content=""))),
        ("messages", sse({"type": "ping"})),
        ("responses", sse({"type": "keepalive"})),
        ("gemini", sse({"candidates": [{"content": {"parts": [{"text": ""}]}}]})),
    ],
)
async def test_keep_alives_do_not_put_off_the_time_out(provider, api, filler):
    async def idling():
        for _ in range(1000):
            yield filler
            await asyncio.sleep(0.01)

    provider.script = [Raw(idling())]
    with pytest.raises(ModelError, match=r"sent nothing for 0\.1 s.*timeout="):
        await provider.model(api, timeout=0.1, retries=0).complete(asking())


async def test_a_hint_may_be_a_date(provider, waits):
    provider.script = [failure(503, headers={"retry-after": formatdate(time.time() + 100)})]
    await provider.model().complete(asking())
    assert 30 < waits[0] <= 101


PER_DAY = [{"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]}]
WHOLE_BUDGET = {"x-ratelimit-tokens-query-cost": "900", "x-ratelimit-limit-tokens-minute": "500"}


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (failure(429, code="insufficient_quota"), ModelError, "quota or credit"),
        (failure(429, details={"error_code": "enforced_spend_limit_reached"}), ModelError, "quota"),
        (failure(429, details=PER_DAY), ModelError, "quota or credit"),
        (failure(400, "Your credit balance is too low"), ModelError, "quota or credit"),
        (failure(429, headers=WHOLE_BUDGET), ModelError, "Send less"),
        (failure(429, headers={"retry-after": "3600"}), ModelError, "wait of 3,600 s"),
        (failure(500, headers={"x-should-retry": "false"}), ModelError, "HTTP 500"),
        (failure(401), ModelError, "Set OPENAI_API_KEY"),
        (failure(404), ModelError, "does not know the model 'some-model'"),
        (failure(400, code="model_not_found"), ModelError, "Check the model's name"),
        (Raw("", 307, {"location": "/elsewhere"}), ModelError, "redirects to /elsewhere"),
        (Raw("<html>Welcome</html>"), ModelError, "web page"),
        (failure(400, "a\x1b[2Jb\n" + "c" * 9000, code=None), ModelError, r"a\?\[2Jb c{9,600}\."),
        (failure(400, code="content_filter"), Refused, "declined"),
        (failure(400, code="context_length_exceeded"), ContextOverflow, "ab.Compressor"),
        (failure(400, "prompt is too long: 3 > 2"), ContextOverflow, "3 > 2"),
        (failure(400, "The input token count (9) exceeds"), ContextOverflow, "window"),
        (failure(400, "This model's maximum context length is 8"), ContextOverflow, "window"),
        (failure(400, "Please reduce the length of the messages"), ContextOverflow, "window"),
        (Raw({"error": "exceeded max context length"}, 400), ContextOverflow, "window"),
        (Raw({"type": "invalid_request_prompt_too_long"}, 400), ContextOverflow, "window"),
        (failure(200, code="context_length_exceeded"), ContextOverflow, "window"),
    ],
)
async def test_a_lasting_fault_fails_at_once_and_names_the_fix(provider, reply, kind, words):
    provider.script = [reply]
    with pytest.raises(kind, match=words) as caught:
        await provider.model().complete(asking())
    assert type(caught.value) is kind and len(provider.requests) == 1


def ending(api, reason):
    """A reply that holds a tool call, and ends for this reason."""
    events = Say("Half", [("pay", "{}")]).events(api)
    if api == "chat":
        events[-3] = chunk(reason)
    elif api == "responses":
        events[-1]["type"] = "response.incomplete"
        events[-1]["response"]["incomplete_details"] = {"reason": reason}
    elif api == "messages":
        events[-2]["delta"]["stop_reason"] = reason
    else:
        events[-1]["candidates"][0]["finishReason"] = reason
    return Raw(sse(*events))


@pytest.mark.parametrize(
    ("api", "reason", "kind"),
    [
        ("chat", "length", Truncated),
        ("chat", "content_filter", Refused),
        ("chat", "error", ModelError),
        ("responses", "max_output_tokens", Truncated),
        ("responses", "content_filter", Refused),
        ("messages", "max_tokens", Truncated),
        ("messages", "refusal", Refused),
        ("messages", "model_context_window_exceeded", ContextOverflow),
        ("messages", "schema_enforcement_failed", ModelError),
        ("messages", "something_new", ModelError),
        ("gemini", "MAX_TOKENS", Truncated),
        ("gemini", "PROHIBITED_CONTENT", Refused),
        ("gemini", "MALFORMED_FUNCTION_CALL", ModelError),
        ("gemini", "SOMETHING_NEW", ModelError),
    ],
)
async def test_a_reply_that_ends_badly_gives_no_calls_but_its_cost(provider, api, reason, kind):
    provider.script = [ending(api, reason)]
    with pytest.raises(kind, match=reason) as caught:
        await provider.model(api, retries=0).complete(asking())
    assert type(caught.value) is kind and caught.value.usage.tokens == 110


@pytest.mark.parametrize(
    ("api", "event"),
    [
        ("chat", {"error": {"code": 502, "message": "upstream"}, **chunk("stop")}),
        ("responses", {"type": "error", "code": "server_error", "message": "oops"}),
        ("responses", {"type": "response.failed", "response": {"error": {"code": None}}}),
        ("messages", {"type": "error", "error": {"type": "overloaded_error"}}),
        ("gemini", {"error": {"code": 503, "status": "UNAVAILABLE"}}),
    ],
)
async def test_an_error_inside_a_200_is_retried_and_voids_what_was_heard(provider, api, event):
    heard = []
    provider.script = [
        Raw(sse(*Say("Wrong").events(api)[:-1], event), headers={"retry-after": "999"})
    ]
    reply = await provider.model(api).complete(asking(), lambda *piece: heard.append(piece))
    retry = [kind for kind, _ in heard].index("retry")
    assert "".join(text for _, text in heard[retry + 1 :]) == reply.text == "Fine."


async def test_a_failed_try_that_was_billed_counts(provider):
    provider.script = [ending("gemini", "MALFORMED_FUNCTION_CALL")]
    model = provider.model("gemini")
    twice, once = [(await model.complete(asking())).usage for _ in range(2)]
    assert (twice.requests, twice.tokens, twice.cost) == (1, 220, pytest.approx(2 * once.cost))


@pytest.mark.parametrize("api", APIS)
async def test_a_stream_cut_anywhere_is_whole_or_an_error(provider, api):
    said = Say("Paying.", [("pay", '{"sum": 100}')], "hm")
    body, model, failures = sse(*said.events(api)), provider.model(api, retries=0), 0
    for length in range(0, len(body), 7):
        provider.script = [Raw(body[:length], broken=length % 2)]
        try:
            reply = await model.complete(asking())
        except ModelError:
            failures += 1
        else:
            assert reply.text == "Paying." and "100}" in reply.calls[0].arguments
    assert failures > len(body) / 7 / 2


async def test_silence_times_out_but_a_slow_stream_does_not(provider):
    async def stalled():
        yield sse(chunk(content="Lost"))
        await asyncio.Event().wait()

    async def slow():
        for _ in range(30):
            yield sse(chunk(reasoning_content="hm"))
            await asyncio.sleep(0.02)
        yield sse(chunk(content="Late"), "[DONE]")
        await asyncio.Event().wait()  # the connection stays open after the last event

    provider.script = [Raw(stalled())]
    with pytest.raises(ModelError, match=r"sent nothing for 0\.3 s.*timeout="):
        await provider.model(timeout=0.3, retries=0).complete(asking())
    provider.answer = lambda request: Raw(slow())
    assert (await provider.model(timeout=0.4).complete(asking())).text == "Late"


async def test_an_unreachable_server_is_not_waited_for(waits):
    url = f"http://127.0.0.1:{free_port()}/v1"
    with pytest.raises(ModelError, match=f"Cannot reach {url} .connection refused.*base_url"):
        await Model("openai:m", base_url=url).complete(asking())
    assert len(waits) == 1


async def test_an_error_of_the_listener_is_not_taken_for_the_servers(provider):
    def listener(kind, piece):
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        await provider.model().complete(asking(), listener)
    assert len(provider.requests) == 1


async def test_a_call_that_groq_rejects_comes_back_to_be_corrected(provider):
    written = '{"name": "add", "arguments": {"c": 1}}'
    provider.script = [failure(400, code="tool_use_failed", failed_generation=written)]
    reply = await provider.model("groq:m").complete(asking())
    assert reply.calls == (ToolCall("add", '{"c":1}'),)


async def test_ollama_cutting_the_prompt_is_noticed(provider):
    with pytest.warns(RuntimeWarning, match="OLLAMA_CONTEXT_LENGTH"):
        await provider.model("ollama:m").complete(asking("word " * 9000))


async def test_fallbacks_are_tried_in_order(provider):
    others = [provider.model("messages"), provider.model("gemini")]
    model = provider.model(fallbacks=others, retries=1)
    provider.script = [failure(500), failure(500), failure(401)]
    reply = await model.complete(asking())
    assert (reply.text, reply.model) == ("Fine.", others[1].spec)
    assert [request.api for request in provider.requests] == ["chat", "chat", "messages", "gemini"]

    provider.script = [failure(400, "First"), failure(400, "Second"), failure(400, "Third")]
    with pytest.raises(ModelError, match=r"(?s)First.*claude.*Second.*gemini.*Third"):
        await model.complete(asking())
    provider.script = [ending("chat", "content_filter")]
    with pytest.raises(Refused):
        await model.complete(asking())


class Crowded:
    """Serves `capacity` calls at a time, and turns the rest away."""

    def __init__(self, capacity):
        self.capacity, self.serving, self.peak, self.refused = capacity, 0, 0, 0

    async def __call__(self, request):
        if self.serving >= self.capacity:
            self.refused += 1
            return failure(429)
        self.serving += 1
        self.peak = max(self.peak, self.serving)
        await asyncio.sleep(0.02)
        self.serving -= 1
        return Say("Fine.")


async def many(model, count):
    replies = await asyncio.gather(*(model.complete(asking()) for _ in range(count)))
    return [reply.text for reply in replies]


def test_the_limit_is_shared_by_models_and_event_loops(provider):
    provider.answer = server = Crowded(4)
    with ThreadPoolExecutor(4) as pool:
        batches = pool.map(lambda _: asyncio.run(many(provider.model(), 50)), range(4))
        assert list(batches) == [["Fine."] * 50] * 4
    assert server.refused < 400  # each is turned away once at first; a stampede makes thousands


async def test_the_limit_opens_again(provider):
    provider.answer = server = Crowded(1)
    await many(provider.model(), 5)
    server.capacity = 1000
    await many(provider.model(), 200)
    assert server.peak >= 10


async def test_a_server_that_never_relents_fails_every_call(provider):
    provider.answer = Crowded(0)
    calls = [provider.model(retries=2).complete(asking()) for _ in range(50)]
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {error.status for error in errors} == {429} and len(provider.requests) == 150


async def test_a_fixed_limit_holds_and_cancelled_calls_give_their_place_back(provider):
    provider.answer = server = Crowded(1000)
    model = provider.model(limit=3)
    await many(model, 20)
    assert server.peak == 3
    tasks = [asyncio.create_task(model.complete(asking())) for _ in range(30)]
    for task in tasks[::2] + tasks[1::2]:
        task.cancel()
        await asyncio.sleep(0.001)
    await asyncio.wait(tasks)
    assert await many(model, 6) == ["Fine."] * 6
