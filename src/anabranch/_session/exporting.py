"""A conversation as a list of OpenAI-style messages."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any

from anabranch._session import rendering
from anabranch._session.attachment import File
from anabranch._session.graph import PlacedChunk


def write_messages(entries: Iterable[PlacedChunk]) -> list[dict[str, Any]]:
    """Every agent's turn is `assistant` here. Nothing is hidden, and every call has a result."""
    messages: list[dict[str, Any]] = []
    open_calls: dict[int, str] = {}
    count, caller = 0, ("", "")

    def close_calls() -> None:
        for id in open_calls.values():
            messages.append({"role": "tool", "tool_call_id": id, "content": rendering.INTERRUPTED})
        open_calls.clear()

    for chunk, _, block in entries:
        detail, kind = chunk.detail, chunk.kind
        if detail.index in open_calls and caller == (chunk.author, block):
            id, content = open_calls.pop(detail.index), _content(chunk.text, chunk.files)
            messages.append({"role": "tool", "tool_call_id": id, "content": content})
            continue
        close_calls()
        role, text = "user", chunk.text
        if kind in ("answer", "tool_call"):
            role = "assistant"
        elif kind == "system":
            role = "developer" if chunk.author == "developer" else "system"
        elif kind not in ("message", "feedback"):
            text = rendering.attributed(chunk, text, block)
        message: dict[str, Any] = {"role": role, "content": _content(text, chunk.files)}
        if chunk.author != role and (kind == "message" or detail.imported):
            message["name"] = chunk.author
        if kind == "tool_call":
            calls = [rendering.wire_call(call, count + i) for i, call in enumerate(detail.calls)]
            message["content"] = message["content"] or None
            message["tool_calls"] = [
                {
                    "id": c.id,
                    "type": "function",
                    "function": {"name": c.name, "arguments": c.arguments},
                }
                for c in calls
            ]
            open_calls.update((index, call.id) for index, call in enumerate(calls))
            count, caller = count + len(calls), (chunk.author, block)
        messages.append(message)
    close_calls()
    return messages


def _content(text: str, files: tuple[File, ...]) -> str | list[dict[str, Any]]:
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
