"""What real servers refuse although their SDKs' types allow it, with words like their own."""

import base64
import io
import json
import re
from functools import cache

import jsonschema
from PIL import Image

from support.provider import Raw, Say

CORRUPT = b"\x89PNG corrupt"
STARTS = {
    "image/png": b"\x89PNG",
    "image/jpeg": b"\xff\xd8",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
    "application/pdf": b"%PDF",
}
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


def strict(model, otherwise=lambda request: Say("Fine.")):
    """An `answer` for a Provider that serves this model, under whatever name it is asked for."""

    def answer(request):
        if not (complaint := next(complaints(model, request), None)):
            return otherwise(request)
        error = {"message": complaint}
        return Raw(error if request.api == "converse" else {"error": error}, 400)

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
    if request.api == "converse":
        yield from _bedrock(model, request)
    if level and model in LEVELS and level not in LEVELS[model].split():
        if request.api == "gemini":
            yield f"Thinking level {level.upper()} is not supported for this model."
        yield f"This model does not support effort '{level}'. Supported values: {LEVELS[model]}."
    if request.api == "responses" and "summary" in body.get("reasoning", {}) and model == "o3":
        yield "Your organization must be verified to generate reasoning summaries."
    yield from _schemas(request.api, body)
    yield from _attachments(request.api, body)


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects_in(item)


@cache
def _is_json_schema(text):
    return jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA).is_valid(
        json.loads(text)
    )


def _schemas(api, body):
    keys = ("input_schema", "parameters", "parametersJsonSchema", "inputSchema")
    tools = [
        one for one in objects_in([body.get("tools"), body.get("toolConfig")]) if "name" in one
    ]
    for index, tool in enumerate(tool for tool in tools if tool.keys() & keys):
        schema = next(tool[key] for key in keys if key in tool)
        schema = schema["json"] if api == "converse" else schema
        is_sound = _is_json_schema(json.dumps(schema)) and schema.get("type") == "object"
        is_sound = is_sound and not schema.keys() & {"anyOf", "oneOf", "allOf"}
        nodes = list(objects_in(schema)) if is_sound else []
        references = {node["$ref"] for node in nodes if "$ref" in node}
        is_sound = is_sound and references <= {f"#/$defs/{n}" for n in schema.get("$defs", ())}
        if api == "messages" and is_sound:
            is_sound = all(re.fullmatch(r"[\w.-]{1,64}", n, re.A) for n in schema["properties"])
        if api in ("chat", "responses") and is_sound:
            is_sound = all("items" in node for node in nodes if node.get("type") == "array")
        if not is_sound:
            yield {
                "messages": f"tools.{index}.custom.input_schema: JSON schema is invalid.",
                "gemini": "Request contains an invalid argument.",
                "converse": f"The json schema definition at toolConfig.tools.{index}.toolSpec"
                ".inputSchema is invalid.",
            }.get(api, f"Invalid schema for function '{tool['name']}'.")


def attachments_of(body):
    """The media type and the content of each, in any protocol."""
    for found in objects_in([body.get(key) for key in ("messages", "input", "contents")]):
        url = found.get("url") or found.get("image_url") or found.get("file_data")
        if isinstance(url, str) and url.startswith("data:"):
            kind, data = url.removeprefix("data:").split(";base64,")
        elif kind := found.get("media_type") or found.get("mimeType"):
            data = found["data"]
        elif "format" in found and "source" in found:
            kind = "application/pdf" if found["format"] == "pdf" else f"image/{found['format']}"
            data = found["source"]["bytes"]
        else:
            continue
        yield kind, base64.b64decode(data)


def _longest_side(data):
    try:
        return max(Image.open(io.BytesIO(data)).size)
    except (OSError, ValueError):
        return 0


def _attachments(api, body):
    files = list(attachments_of(body))
    for kind, data in files:
        is_sound = data.startswith(STARTS.get(kind, b"")) and not data.endswith(b"corrupt")
        if kind == "application/pdf" and not is_sound:
            yield {
                "gemini": "The document has no pages.",
                "messages": "The PDF specified was not valid.",
                "converse": "The PDF specified was not valid.",
            }.get(api, "The file you uploaded is badly formatted or corrupted.")
        elif api == "gemini" and not is_sound:
            yield "Request contains an invalid argument."
        elif kind.startswith("image/") and kind not in STARTS:
            formats = "You uploaded an unsupported image. The formats are png, jpeg, gif and webp."
            yield f"Unsupported MIME type: {kind}" if api == "gemini" else formats
        elif not is_sound:
            yield "Could not process image"
        elif api == "converse" and kind in STARTS and len(data) > 3_750_000:
            yield "The image exceeds the maximum size."
        elif api in ("messages", "converse") and (side := _longest_side(data)) > 2000:
            exceeds = "At least one of the image dimensions exceed max allowed size"
            if side > 8000:
                yield f"{exceeds}: 8000 pixels"
            elif len(files) > 20:
                yield f"{exceeds} for many-image requests: 2000 pixels"
    documents = sum(kind == "application/pdf" for kind, _ in files)
    if api == "converse" and documents > 5:
        yield "You can't include more than 5 documents in a request."
    if api == "converse" and len(files) - documents > 20:
        yield f"too many images and documents: {len(files) - documents} + {documents} > 20"


def _bedrock(model, request):
    body = request.body
    found = list(objects_in(body))
    for_model = body.get("additionalModelRequestFields", {})
    if "claude" in model:
        yield from _claude(model, {"max_tokens": body["inferenceConfig"]["maxTokens"], **for_model})
    elif for_model.keys() - {"reasoningConfig" if "nova-2" in model else "reasoning_effort"}:
        yield "Malformed input request: extraneous key is not permitted."
    if not re.search("claude|nova", model):
        if any("cachePoint" in one for one in found):
            yield "You invoked an unsupported model or your request did not allow prompt caching."
        if "outputConfig" in body:
            yield "This model doesn't support the outputConfig field. Remove outputConfig."
    if "llama3" in model:
        if "toolConfig" in body and request.path.endswith("-stream"):
            yield "This model doesn't support tool use in streaming mode."
        if any("image" in one for one in found):
            yield "This model doesn't support the image content block that you provided."
        if body.get("inferenceConfig", {}).get("maxTokens", 0) > 8192:
            yield "The maximum tokens you requested exceeds the model limit of 8192."


def level_of(body):
    body = body.get("additionalModelRequestFields", body)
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
    for block in (block for turn in body.get("messages", ()) for block in turn["content"]):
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
