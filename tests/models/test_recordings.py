"""Real replies, cut at random bytes, against what each provider's own SDK reads in them."""

import base64
import json
import random
import re
from contextlib import closing

import pytest
from support import public_data
from support.provider import Raw, asking

from anabranch.errors import ModelError, Refused, Truncated
from anabranch.models._http import EndpointClient

APIS = {"openai-chat": "chat", "openai-responses": "responses", "anthropic": "messages"}
APIS |= {"gemini": "gemini", "converse": "converse", "vertex": "vertex"}
CLOUDS = {"converse": "bedrock:m", "vertex": "vertex:gemini-3-flash-preview"}
HELLO = [{"role": "user", "content": "Hello"}]


class Failed(Exception):
    """The SDK's reading of a reply that is no answer: the error that we should raise."""


def chat_oracle(url):
    import openai

    client = openai.OpenAI(base_url=url, api_key="k", max_retries=0)

    def read(stream):
        try:
            result = client.chat.completions.create(model="m", messages=HELLO, stream=stream)
            documents = [d.to_dict(warnings=False) for d in (result if stream else [result])]
        except openai.APIError as error:
            written = (error.body or {}).get("failed_generation")
            if not written:
                raise Failed(ModelError, getattr(error, "status_code", None)) from None
            if not written.startswith("{"):
                return written, [], (0, 0, 0)
            return "", [tuple(json.loads(written).values())], (0, 0, 0)
        choices = [choice for document in documents for choice in document.get("choices") or ()]
        if not choices:
            raise Failed(ModelError, None)
        if any(choice.get("finish_reason") == "length" for choice in choices):
            raise Failed(Truncated, None)
        message = {}
        for choice in choices:
            part = choice.get("delta") or choice.get("message") or {}
            if isinstance(part.get("content"), list):
                part["content"] = "".join(piece.get("text", "") for piece in part["content"])
            kept = {key: part[key] for key in ("content", "tool_calls") if part.get(key)}
            openai.lib.streaming._deltas.accumulate_delta(message, kept)
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [(f["name"], json.loads(f.get("arguments") or "{}")) for f in functions]
        holders = [holder for d in documents for holder in (d.get("x_groq") or {}, d)]
        usage = next((h["usage"] for h in reversed(holders) if h.get("usage")), {})
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        cached = cached or usage.get("num_cached_tokens") or usage.get("cached_tokens") or 0
        read, total = usage.get("prompt_tokens", 0), usage.get("total_tokens", 0)
        written = max(usage.get("completion_tokens", 0), total - read)
        # The SDK leaves reasoning in the text.
        text = re.sub(r"(?s)\A\s*<think>.*?</think>\s*", "", message.get("content", ""))
        return text, calls, (read, cached, written)

    return client, read


def responses_oracle(url):
    import openai

    client = openai.OpenAI(base_url=url, api_key="k", max_retries=0)

    def read(stream):
        try:
            response = client.responses.create(model="m", input="Hello", stream=stream)
        except openai.APIStatusError as error:
            raise Failed(ModelError, error.status_code) from None
        if stream:
            [response] = [e.response for e in response if e.type == "response.completed"]
        if response.status == "queued":
            raise Failed(ModelError, None)
        items = [item for item in response.output if item.type == "function_call"]
        usage = response.usage
        counts = usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens
        return response.output_text, [(c.name, json.loads(c.arguments)) for c in items], counts

    return client, read


def messages_oracle(url):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key="k", max_retries=0)

    def read(stream):
        arguments = {"model": "m", "max_tokens": 9, "messages": HELLO}
        try:
            if stream:
                with client.beta.messages.stream(**arguments) as events:
                    message = events.get_final_message()
            else:
                message = client.beta.messages.create(**arguments)
        except anthropic.APIStatusError as error:
            raise Failed(ModelError, error.status_code) from None
        text = "".join(block.text for block in message.content if block.type == "text")
        calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
        usage = message.usage
        cached = usage.cache_read_input_tokens
        read = usage.input_tokens + cached + usage.cache_creation_input_tokens
        return text, calls, (read, cached, usage.output_tokens)

    return client, read


def converse_oracle(url):
    from botocore.config import Config
    from botocore.exceptions import ClientError
    from botocore.session import Session

    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
    config = Config(retries={"total_max_attempts": 1}, proxies={})
    client = Session().create_client(
        "bedrock-runtime", "us-east-1", endpoint_url=url, config=config, **keys
    )

    def read(stream):
        try:
            result = (client.converse_stream if stream else client.converse)(modelId="m")
        except ClientError as error:
            raise Failed(ModelError, error.response["ResponseMetadata"]["HTTPStatusCode"]) from None
        if stream:
            result = gathered(result["stream"])
        if result["stopReason"] == "max_tokens":
            raise Failed(Truncated, None)
        blocks = result["output"]["message"]["content"]
        uses = [block["toolUse"] for block in blocks if "toolUse" in block]
        calls = [(u["name"], u["input"]) for u in uses if u.get("type") != "server_tool_use"]
        usage = result["usage"]
        written = usage["outputTokens"]
        counts = usage["totalTokens"] - written, usage.get("cacheReadInputTokens", 0), written
        text = "".join(block.get("text", "") for block in blocks)
        text = re.sub(r"(?s)\A\s*<(think|thinking)>.*?(</\1>\s*|\Z)", "", text)
        if not text and not calls:
            raise Failed("only reasoning")
        return text, calls, counts

    return closing(client), read


def gathered(events):
    """A stream of Converse as a whole reply, which botocore leaves to its caller."""
    result, blocks = {}, {}
    for body in (body for event in events for body in event.values()):
        result |= body
        block = blocks.setdefault(body.get("contentBlockIndex"), {"text": "", "input": ""})
        block |= body.get("start", {})
        block["text"] += body.get("delta", {}).get("text", "")
        block["input"] += body.get("delta", {}).get("toolUse", {}).get("input", "")
    for block in blocks.values():
        block.get("toolUse", {})["input"] = json.loads(block["input"] or "{}")
    return result | {"output": {"message": {"content": list(blocks.values())}}}


def vertex_oracle(url):
    from google.oauth2.credentials import Credentials

    place = {"project": "p", "location": "global"}
    return gemini_oracle(url, vertexai=True, api_key=None, credentials=Credentials("t"), **place)


def gemini_oracle(url, **options):
    from google import genai

    options = {"api_key": "k", "vertexai": False, **options}
    client = genai.Client(http_options={"base_url": url}, **options)
    config = {"automatic_function_calling": {"disable": True}}

    def read(stream):
        call = client.models.generate_content_stream if stream else client.models.generate_content
        try:
            result = call(model="m", contents="Hello", config=config)
            pieces = list(result) if stream else [result]
        except genai.errors.APIError as error:
            raise Failed(ModelError, error.code) from None
        if not pieces[-1].candidates and pieces[-1].prompt_feedback.block_reason:
            raise Failed(Refused, None)
        if (reason := pieces[-1].candidates[0].finish_reason.name) != "STOP":
            kinds = {"MAX_TOKENS": Truncated, "SAFETY": Refused, "MODEL_ARMOR": Refused}
            raise Failed(kinds.get(reason, ModelError), None)
        calls = [(c.name, c.args or {}) for piece in pieces for c in piece.function_calls or ()]
        usage = pieces[-1].usage_metadata
        read = usage.prompt_token_count + (usage.tool_use_prompt_token_count or 0)
        counts = read, usage.cached_content_token_count or 0, usage.total_token_count - read
        return "".join(piece.text or "" for piece in pieces), calls, counts

    return client, read


@pytest.fixture
def cut_at_random(monkeypatch):
    """Cuts after the socket, which would join small writes again."""
    chance, whole, unread = random.Random(5), EndpointClient.read, {}

    async def read(line, response):
        data = unread.pop(response, b"") or await whole(line, response)
        size = chance.choice([1, 2, 3, chance.randint(1, 60), chance.randint(1, 3000)])
        if data[size:]:
            unread[response] = data[size:]
        return data[:size]

    monkeypatch.setattr(EndpointClient, "read", read)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("api", APIS)
async def test_every_recorded_reply_reads_as_in_the_official_sdk(api, provider, cut_at_random):
    lines = (
        public_data(f"{'cloud' if api in CLOUDS else 'provider'}-replies.jsonl")
        .read_text()
        .split("\n")
    )
    records = [record for record in map(json.loads, filter(None, lines)) if record["api"] == api]
    assert len(records) > (100 if api == "vertex" else 200)
    client, oracle = globals()[f"{APIS[api]}_oracle"](provider.url)
    model = provider.model(CLOUDS.get(api, APIS[api]), retries=0)
    wrong, heard = {}, []
    with client:
        for record in records:
            body = record.get("body") or base64.b64decode(record.get("body_base64", ""))
            reply = Raw(body, record["status"], {"content-type": record["content_type"]})
            provider.script[:] = [reply, reply]
            heard.clear()
            try:
                expected = oracle("stream" in record["content_type"])
            except Failed as failure:
                expected = failure.args
            try:
                reply = await model.complete(asking(), lambda *piece: heard.append(piece))
            except ModelError as error:
                found = type(error), error.status if record["status"] != 200 else None
            else:
                calls = [(call.name, json.loads(call.arguments)) for call in reply.calls]
                usage = reply.usage
                counts = usage.input_tokens, usage.cached_tokens, usage.output_tokens
                found = reply.text, calls, counts
                assert "".join(text for kind, text in heard if kind == "text") == reply.text, (
                    record["name"]
                )
                if api == "converse":
                    sent = body if isinstance(body, bytes) else body.encode()
                    assert len(reply.hosted) == sent.count(b'"server_tool_use"'), record["name"]
                if api == "converse" and reply.text == "Fine.":  # the answer to a second request
                    found = ("only reasoning",)
            if found != expected:
                wrong[record["name"]] = found, expected
    assert not wrong, "\n".join(f"{name}: {str(pair)[-400:]}" for name, pair in wrong.items())
