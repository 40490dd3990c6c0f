"""A conversation as a list of OpenAI-style messages."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any

from anabranch._session import rendering
from anabranch._session.attachment import File
from anabranch._session.chunk import ChunkData
from anabranch._session.graph import PlacedChunk
from anabranch._session.message import Citation, ToolCall


def write_messages(entries: Iterable[PlacedChunk]) -> list[dict[str, Any]]:
    """Every agent's turn is `assistant` here. Nothing is hidden, and every call has a result."""
    messages: list[dict[str, Any]] = []
    call_count = 0
    # The latest turn with calls: its author and block, and the ids of those with no result yet.
    caller = ("", "")
    open_calls: dict[int, str] = {}

    def close_calls() -> None:
        for id in open_calls.values():
            messages.append(_result(id, rendering.INTERRUPTED))
        open_calls.clear()

    for chunk, _, block in entries:
        index = chunk.detail.index
        if index in open_calls and caller == (chunk.author, block):
            content = openai_content(rendering.with_sources(chunk, chunk.text), chunk.files)
            messages.append(_result(open_calls.pop(index), content))
            continue
        close_calls()
        message = _message(chunk, block)
        if chunk.kind == "tool_call":
            numbered = enumerate(chunk.detail.calls, call_count)
            calls = [rendering.wire_call(call, number) for number, call in numbered]
            message["content"] = message["content"] or None
            message["tool_calls"] = [openai_call(call) for call in calls]
            open_calls.update((index, call.id) for index, call in enumerate(calls))
            call_count += len(calls)
            caller = (chunk.author, block)
        messages.append(message)
    close_calls()
    return messages


def _message(chunk: ChunkData, block: str) -> dict[str, Any]:
    role = "user"
    text = chunk.text
    if chunk.kind in ("answer", "tool_call"):
        role = "assistant"
    elif chunk.kind == "system":
        role = "developer" if chunk.author == "developer" else "system"
    elif chunk.kind not in ("message", "feedback"):
        text = rendering.attributed(chunk, text, block)
    message: dict[str, Any] = {"role": role, "content": openai_content(text, chunk.files)}
    if role == "assistant" and chunk.detail.citations:
        message["annotations"] = [_annotation(one, text) for one in chunk.detail.citations]
    came_from_outside = chunk.kind == "message" or chunk.detail.imported
    if came_from_outside and chunk.author != role:
        message["name"] = chunk.author
    return message


def _annotation(citation: Citation, text: str) -> dict[str, Any]:
    cited = {"url": citation.url, "title": citation.title, "start_index": 0, "end_index": len(text)}
    return {"type": "url_citation", "url_citation": cited}


def openai_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _result(id: str, content: object) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": id, "content": content}


def openai_content(text: str, files: tuple[File, ...]) -> str | list[dict[str, Any]]:
    if not files:
        return text
    parts: list[dict[str, Any]] = [{"type": "text", "text": text}] if text else []
    for file in files:
        url = f"data:{file.media_type};base64,{base64.b64encode(file.data).decode()}"
        if file.media_type.startswith("image/"):
            parts.append({"type": "image_url", "image_url": {"url": url}})
        else:
            parts.append({"type": "file", "file": {"filename": file.name, "file_data": url}})
    return parts
