"""What real servers refuse although their SDKs' types allow it, with words like their own."""

import base64
import json
import re

from support.provider import Raw, Say

CORRUPT = b"\x89PNG corrupt"
LEVELS = {
    "gpt-5": "minimal low medium high",
    "gpt-5.4": "none low medium high xhigh",
    "gpt-5.6-sol": "none low medium high xhigh max",
    "o3": "low medium high",
    "claude-opus-4-6": "low medium high max",
    "claude-opus-5-5": "low medium high xhigh max",
    "claude-sonnet-5-5": "low medium high xhigh max",
    "gemini-3-pro-preview": "low high",
    "gemini-3.7-flash": "low medium high",
    "qwen/qwen3-32b": "none default",
    "openai/gpt-oss-120b": "low medium high",
}


def strict(model):
    """An `answer` for a Provider that serves this model, under whatever name it is asked for."""

    def answer(request):
        complaint = next(complaints(model, request), None)
        return Raw({"error": {"message": complaint}}, 400) if complaint else Say("Fine.")

    return answer


def complaints(model, request):
    body = request.body
    level = level_of(body)
    if request.api == "chat":
        yield from _chat(model, body, level)
    if request.api == "messages":
        yield from _claude(model, body)
    if request.api == "gemini":
        yield from _gemini(model, body)
    if level and model in LEVELS and level not in LEVELS[model].split():
        if request.api == "gemini":
            yield f"Thinking level {level.upper()} is not supported for this model."
        yield f"This model does not support effort '{level}'. Supported values: {LEVELS[model]}."
    if request.api == "responses" and "summary" in body.get("reasoning", {}) and model == "o3":
        yield "Your organization must be verified to generate reasoning summaries."
    for index, tool in enumerate(body.get("tools", ())):
        schema = tool.get("input_schema") or tool.get("function", tool).get("parameters", {})
        if schema.keys() & {"anyOf", "oneOf", "allOf"}:
            yield f"tools.{index}.custom.input_schema: no oneOf, allOf, or anyOf at the top level"
        if '"type": "decimal"' in json.dumps(schema):
            yield f"tools.{index}.custom.input_schema: JSON schema is invalid."
    if base64.b64encode(CORRUPT) in request.raw:
        yield "Could not process image"


def level_of(body):
    thinking = body.get("generationConfig", {}).get("thinkingConfig", {})
    effort = (body.get("reasoning") or body.get("output_config", {})).get("effort")
    return effort or body.get("reasoning_effort") or thinking.get("thinkingLevel", "").lower()


def _chat(model, body, level):
    if "max_tokens" in body and re.match(r"gpt-5|o3", model):
        yield "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    allowed = {"gpt-5.4": ("", "none"), "gpt-5.6-sol": ("none",)}.get(model, (level,))
    if "tools" in body and level not in allowed:
        yield "Function tools with reasoning_effort are not supported in /v1/chat/completions."
    lists = [turn["content"] for turn in body["messages"] if isinstance(turn["content"], list)]
    for part in (part["type"] for parts in lists for part in parts):
        if model == "deepseek-chat" and part != "text":
            yield f"Failed to deserialize: unknown variant `{part}`, expected `text`"
        if model == "llama3" and part == "file":
            yield "invalid message format"


def _claude(model, body):
    thinking = body.get("thinking", {})
    kind = thinking.get("type")
    if "reasoning" in body:
        yield "reasoning: Extra inputs are not permitted"
    if kind == "adaptive" and "4-5" in model:
        yield "adaptive thinking is not supported on this model"
    if kind == "disabled" and model == "claude-opus-5-5":
        yield '"thinking.type.disabled" is not supported for this model.'
    if kind == "disabled" and model == "claude-sonnet-5-5":
        yield '"thinking.type.disabled" is not supported for this model. Use "between_tools".'
    if body["max_tokens"] <= thinking.get("budget_tokens", 0):
        yield "`max_tokens` must be greater than `thinking.budget_tokens`."
    if body["max_tokens"] > 64000 and "4-5" in model:
        yield f"max_tokens: {body['max_tokens']} > 64000, which is the maximum allowed"
    for block in (block for turn in body["messages"] for block in turn["content"]):
        if block.get("is_error") and any(part["type"] != "text" for part in block["content"]):
            yield "all content must be type `text` if `is_error` is true"


def _gemini(model, body):
    thinking = body.get("generationConfig", {}).get("thinkingConfig", {})
    if "reasoning" in body:
        yield 'Unknown name "reasoning": Cannot find field.'
    if model == "gemini-2.5-pro" and thinking.get("thinkingBudget") == 0:
        yield "Budget 0 is invalid. This model only works in thinking mode."
    if len(body.get("tools", ())) > 1 and "toolConfig" not in body:
        yield "Please enable tool_config.include_server_side_tool_invocations."
