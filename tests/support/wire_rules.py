"""What each provider demands of a request: its official SDK's types, and its rules of order."""

import json
import re
import types
import typing
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import pairwise

import typing_extensions as tx


@cache
def _fields(kind):
    hints = tx.get_type_hints(kind, include_extras=True)
    return hints, {name for name, hint in hints.items() if tx.get_origin(hint) is tx.Required}


def mismatch(value, kind, path="body"):
    """Why the value is not of this type, or None. Unlike Pydantic, it refuses unknown keys."""
    origin, arguments = tx.get_origin(kind), tx.get_args(kind)
    wrong = f"{path}: {str(value)[:80]} does not fit"
    if origin in (tx.Required, tx.NotRequired, tx.Annotated):
        return mismatch(value, arguments[0], path)
    if origin in (typing.Union, types.UnionType):
        reasons = []
        for option in arguments:
            if not (reason := mismatch(value, option, path)):
                return None
            reasons.append(reason)
        return max(reasons, key=lambda reason: len(reason.partition(":")[0]))
    if origin in (typing.Literal, tx.Literal):
        return None if value in arguments else wrong
    if tx.is_typeddict(kind):
        hints, required = _fields(kind)
        if not isinstance(value, dict) or not required <= value.keys() <= hints.keys():
            return wrong
        parts = ((item, hints[name], f"{path}.{name}") for name, item in value.items())
    elif origin and issubclass(origin, Mapping):
        if not isinstance(value, dict):
            return wrong
        parts = ((item, arguments[1], f"{path}.{name}") for name, item in value.items())
    elif origin and issubclass(origin, Iterable):
        if not isinstance(value, list):
            return wrong
        parts = ((item, arguments[0], f"{path}[{i}]") for i, item in enumerate(value))
    else:
        kind = int | float if kind is float else origin or kind
        return None if kind is typing.Any or isinstance(value, kind) else wrong
    return next(filter(None, (mismatch(*part) for part in parts)), None)


@cache
def _converse_shape():
    from botocore.session import Session

    service = Session().get_service_model("bedrock-runtime")
    return service.operation_model("ConverseStream").input_shape


def check_types(api, body):
    if api == "converse":
        from botocore.validate import validate_parameters

        validate_parameters({"modelId": "m", **body}, _converse_shape())
        return
    if api == "gemini":
        from google.genai import types as genai

        known = {"contents", "systemInstruction", "tools", "toolConfig", "generationConfig"}
        assert body.keys() <= known
        genai.ToolConfig.model_validate(body.get("toolConfig", {}))
        for content in [*body["contents"], body.get("systemInstruction", {})]:
            genai.Content.model_validate(content)
        for tool in body.get("tools", ()):
            genai.Tool.model_validate(tool)
        genai.GenerationConfig.model_validate(body.get("generationConfig", {}))
        return
    if api == "chat":
        from openai.types.chat.completion_create_params import CompletionCreateParams as Params

        # Not OpenAI's: it goes back only to a server that sent it.
        turns = [{k: v for k, v in m.items() if k != "reasoning_content"} for m in body["messages"]]
        body = {**body, "messages": turns}
    elif api == "responses":
        from openai.types.responses.response_create_params import ResponseCreateParams as Params
    else:
        from anthropic.types.message_create_params import MessageCreateParams as Params

        if "anthropic_version" in body:  # Vertex AI has that in place of the model
            assert "model" not in body
            body = {"model": "m"} | {k: v for k, v in body.items() if k != "anthropic_version"}
    assert mismatch(body, Params) is None, mismatch(body, Params)


def steps(api, body):
    """The conversation as (kind, value), where kind is user, said, thought, call or result."""
    if api == "chat":
        for turn in body["messages"]:
            if turn["role"] == "tool":
                yield "result", turn["tool_call_id"]
            elif turn["role"] == "user":
                yield "user", turn["content"]
            elif turn["role"] == "assistant":
                assert turn["content"] or turn["tool_calls"]
                if turn.get("reasoning_content"):
                    yield "thought", "signed" + turn["reasoning_content"]
                if turn["content"]:
                    yield "said", turn["content"]
                for call in turn.get("tool_calls", ()):
                    yield "call", (call["id"], json.loads(call["function"]["arguments"]))
    elif api == "responses":
        ids = [item["id"] for item in body["input"] if "id" in item]
        assert len(ids) == len(set(ids))
        for item, after in pairwise([*body["input"], {}]):
            if item["type"] == "reasoning":
                assert "id" in after
                yield "thought", item["encrypted_content"]
            elif item["type"] == "function_call":
                yield "call", (item["call_id"], json.loads(item["arguments"]))
            elif item["type"] == "function_call_output":
                yield "result", item["call_id"]
            elif item["type"] == "message":
                yield "user" if item["role"] == "user" else "said", item["content"]
    elif api == "messages":
        yield from _anthropic_steps(body)
    elif api == "converse":
        yield from _converse_steps(body)
    else:
        yield from _gemini_steps(body)


def _converse_steps(body):
    assert json.dumps(body).count('"cachePoint":') <= 4
    names = []
    for index, turn in enumerate(body["messages"]):
        assert turn["role"] == ("user", "assistant")[index % 2]
        kinds = {kind for block in turn["content"] for kind in block} - {"cachePoint"}
        assert kinds and ("toolConfig" in body or not kinds & {"toolUse", "toolResult"})
        assert "toolResult" not in kinds or len(kinds) == 1, "Llama and Mistral want results alone"
        assert "document" not in kinds or "text" in kinds
        for before, block in pairwise([{}, *turn["content"]]):
            if use := block.get("toolUse"):
                yield "call", (use["toolUseId"], use["input"])
            elif result := block.get("toolResult"):
                assert all(part.get("text", "x").strip() for part in result["content"])
                yield "result", result["toolUseId"]
            elif "reasoningContent" in block:
                yield "thought", block["reasoningContent"]["reasoningText"]["signature"]
            elif "cachePoint" in block:
                assert not before.keys() & {"document", "reasoningContent"}
            else:
                names += [block["document"]["name"]] if "document" in block else []
                yield "said" if index % 2 else "user", block.get("text", "file").strip()
    assert len(names) == len(set(names)) and all(re.fullmatch(r"[\w ()-]+", n) for n in names)


def _anthropic_steps(body):
    assert json.dumps(body).count('"cache_control":') <= 4
    for index, turn in enumerate(body["messages"]):
        assert turn["role"] == ("user", "assistant")[index % 2] and turn["content"]
        for block in turn["content"]:
            if block["type"] == "tool_use":
                yield "call", (block["id"], block["input"])
            elif block["type"] == "tool_result":
                assert block["content"] and all(
                    b.get("text", "x").strip() for b in block["content"]
                )
                yield "result", block["tool_use_id"]
            elif block["type"] == "thinking":
                yield "thought", block["signature"]
            else:
                yield "said" if index % 2 else "user", block.get("text", "file").strip()


def _gemini_steps(body):
    assert body["contents"][0]["role"] == "user"
    for content, after in pairwise([*body["contents"], None]):
        assert content["parts"]
        if calls := [part for part in content["parts"] if "functionCall" in part]:
            assert calls[0]["thoughtSignature"]
            names = [part["functionResponse"]["name"] for part in after["parts"]]
            assert names == [part["functionCall"]["name"] for part in calls]
        for part in content["parts"]:
            if part.get("thoughtSignature", "").startswith("signed"):
                yield "thought", part["thoughtSignature"]
            if call := part.get("functionCall"):
                yield "call", (call["id"], call["args"])
            elif "functionResponse" in part:
                yield "result", part["functionResponse"]["id"]
            elif part.get("text") or "thoughtSignature" not in part:
                yield "user" if content["role"] == "user" else "said", part.get("text", "file")


def check(request, types=True):
    """Fails unless the provider would accept the request. Returns its steps."""
    if types:
        check_types(request.api, request.body)
    found = list(steps(request.api, request.body))
    waiting, used, answering = [], set(), False
    for kind, value in found:
        assert value, f"an empty {kind}"
        if kind == "result":
            assert waiting and waiting.pop(0) == value, "a result without its call"
            answering = bool(waiting)
            continue
        assert not answering and not (waiting and kind == "user"), "a call without its result"
        if kind == "call":
            assert re.fullmatch("[A-Za-z0-9]{9}", value[0]) and value[0] not in used
            assert isinstance(value[1], dict)
            waiting.append(value[0])
            used.add(value[0])
    assert not waiting and found[-1][0] in ("user", "result")
    return found
