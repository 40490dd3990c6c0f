"""Chunks from message lists in OpenAI's or Anthropic's style.

Both styles tie a tool's result to its call by an id that the provider chose. A chunk holds the
call's position in its turn instead, so results are collected and put in the order of their calls.

The helpers raise Python's own errors, and `read_messages` adds which message was at fault.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from anabranch._editions import in_force
from anabranch._objects import canonical
from anabranch._session.attachment import MAX_BYTES, File
from anabranch._session.chunk import PLAIN, ChunkData, Detail, Kind
from anabranch._session.citing import citations_in
from anabranch._session.message import ToolCall
from anabranch._text import folded
from anabranch.errors import UsageError

_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("thinking", "redacted_thinking", "reasoning", "step-start")
_OTHER_PARTS = ("image_url", "file", "image", "document", "tool_use", "tool_result")
_KEYS = {
    folded(key): key
    for key in (
        *("role", "name", "content", "parts", "refusal"),
        *("tool_calls", "tool_call_id", "function_call"),
    )
}
_CALLS_OR_FILES = re.compile("call|invocation|use$|attachments$|^images$|^files$")
_NOT_CONTENT = re.compile(
    "annotations|reason|think|usage|meta|created|time|model|status|^type$|id$"
)


def read_messages(messages: Iterable[Mapping[str, object]]) -> list[ChunkData]:
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise UsageError(
            f"from_messages takes a list of messages, not {type(messages).__name__}. "
            "Parse JSON first, and pass the list itself."
        )
    importer = _Importer()
    for number, message in enumerate(messages):
        try:
            importer.read(_respelt(_mapping(message)))
        except KeyError as error:
            raise UsageError(f"Message {number} cannot be read: {error} is missing.") from None
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"Message {number} cannot be read: {error}") from None
    importer.flush()
    return importer.chunks


def _mapping(value: Any) -> Mapping[str, Any]:
    if hasattr(value, "model_dump"):  # an object of an official SDK
        value = value.model_dump(exclude_none=True)
    if not isinstance(value, Mapping):
        raise TypeError(f"expected an object, found {type(value).__name__}.")
    return value


def _respelt(message: Mapping[str, Any]) -> dict[str, Any]:
    """The message with the keys that we read in one spelling, and its `parts` as its content."""
    found: dict[str, Any] = {}
    for key, value in message.items():
        name = _KEYS.get(folded(str(key)), key)
        if found.get(name) and value and found[name] != value:
            raise ValueError(f"{name!r} is given twice, with different values. Remove one.")
        found[name] = found.get(name) or value
    if parts := found.pop("parts", None):
        # Some clients keep the text in both, and everything else in the parts alone.
        parts = list(_parts(parts))
        if not found.get("content") or any(part.get("type") != "text" for part in parts):
            found["content"] = [_typed(part) for part in parts if not part.get("thought")]
    _check_nothing_is_lost(found)
    return found


def _typed(part: Mapping[str, Any]) -> Mapping[str, Any]:
    if part.get("type") in (*_TEXT, *_REASONING, *_OTHER_PARTS):
        return part
    if "type" not in part and "text" in part:
        return {"type": "text", "text": part["text"]}
    kind = part.get("type") or next(iter(part), "")
    raise ValueError(f"'parts' holds {kind!r:.40}, which is not supported. Convert it to text.")


def _check_nothing_is_lost(message: Mapping[str, Any]) -> None:
    is_empty = not any(map(message.get, ("content", "refusal", "tool_calls", "function_call")))
    for key, value in message.items():
        name = folded(str(key))
        if name in _KEYS or not value or _NOT_CONTENT.search(name):
            continue
        is_content = isinstance(value, list | Mapping) and _CALLS_OR_FILES.search(name)
        if is_content or (is_empty and isinstance(value, str | list | Mapping)):
            raise ValueError(
                f"{key!r:.40} is not understood. "
                "Put text and attachments in 'content', and calls in 'tool_calls'."
            )


def _first(given: Mapping[str, Any], *keys: str) -> Any:
    return next((given[key] for key in keys if key in given), None)


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected text, found {type(value).__name__}.")
    return canonical(value)


def _parts(content: Any) -> Iterator[Mapping[str, Any]]:
    if content is None:
        return
    for part in content if isinstance(content, list | tuple) else [content]:
        yield {"type": "text", "text": part} if isinstance(part, str) else _mapping(part)


def _attachment(data: str, media_type: str | None, name: Any) -> File:
    if data.startswith("data:"):
        header, _, data = data.partition(",")
        media_type = header[5:].split(";")[0]
    elif media_type is None and "://" in data[:16]:
        raise ValueError("an attachment is a URL, and nothing is fetched. Inline it as base64.")
    if len(data) > MAX_BYTES * 3 // 2:
        raise ValueError(f"an attachment is over the limit of {MAX_BYTES >> 20} MB.")
    content = base64.b64decode("".join(data.split()), validate=True)
    return File(content, media_type=media_type, name=name and _string(name))


def _content(parts: Iterable[Mapping[str, Any]]) -> tuple[str, tuple[File, ...]]:
    texts = []
    files = []
    for part in parts:
        kind = part["type"]
        if kind in _TEXT:
            texts.append(_string(part["refusal" if kind == "refusal" else "text"]))
        elif kind == "image_url":
            url = part["image_url"]
            url = url if isinstance(url, str) else _mapping(url)["url"]
            files.append(_attachment(_string(url), None, None))
        elif kind == "file":
            file = _mapping(part["file"])
            files.append(_attachment(_string(file["file_data"]), None, file.get("filename")))
        elif kind in ("image", "document"):
            source = _mapping(part["source"])
            if source["type"] == "text":
                texts.append(_string(source["data"]))
            else:
                data = _string(source.get("url") or source["data"])
                media_type = source.get("media_type") and _string(source["media_type"])
                files.append(_attachment(data, media_type, part.get("title")))
        elif kind not in _REASONING:  # which is valid only where it was made
            raise ValueError(f"content of type {kind!r:.40} is not supported. Convert it to text.")
    return "\n\n".join(texts), tuple(files)


def _call(name: Any, arguments: Any) -> ToolCall:
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False)
    return ToolCall(_string(name), _string(arguments))


class _Importer:
    """Takes messages one at a time, and holds results back until their round is over."""

    def __init__(self) -> None:
        self.chunks: list[ChunkData] = []
        self._caller = ""
        self._open: dict[int, tuple[Any, ToolCall]] = {}
        """The calls that have no result yet, with the provider's ids, by their position."""
        self._results: dict[int, ChunkData] = {}

    def flush(self) -> None:
        """Ends a round of tool results, putting them in the order of their calls."""
        self.chunks += [self._results[index] for index in sorted(self._results)]
        self._open = {}
        self._results = {}

    def read(self, message: Mapping[str, Any]) -> None:
        role = message["role"]
        name = _string(message.get("name") or "")
        if role == "assistant":
            self._assistant(message, name or "assistant")
        elif role in ("tool", "function"):
            self._result(message.get("tool_call_id"), message.get("content"), failed=False)
        elif role == "user":
            self._said(message, "message", name or role)
        elif role in ("system", "developer"):
            self._said(message, "system", name or role)
        else:
            raise ValueError(f"the role {role!r:.40} is not user, assistant, system or tool.")

    def _said(self, message: Mapping[str, Any], kind: Kind, author: str) -> None:
        """A turn that is not the assistant's. In Anthropic's style, it carries tools' results."""
        parts = list(_parts(message["content"]))
        rest = []
        for part in parts:
            if part["type"] == "tool_result":
                failed = bool(part.get("is_error"))
                self._result(part["tool_use_id"], part.get("content"), failed)
            else:
                rest.append(part)
        if rest or not parts:
            self.flush()
            text, files = _content(rest)
            self.chunks.append(ChunkData(kind, author, text, PLAIN, files))

    def _assistant(self, message: Mapping[str, Any], author: str) -> None:
        self.flush()
        parts = list(_parts(message.get("content") or message.get("refusal")))
        calls = [(p["id"], _call(p["name"], p["input"])) for p in parts if p["type"] == "tool_use"]
        listed = message.get("tool_calls") or []
        if legacy := message.get("function_call"):
            listed = [{"function": legacy}]
        for call in map(_mapping, listed):
            function = _mapping(call.get("function", call))
            name = function.get("toolName") or function["name"]
            arguments = _first(function, "arguments", "args", "input", "parameters")
            calls.append((_first(call, "id", "toolCallId"), _call(name, arguments)))
        text, files = _content(part for part in parts if part["type"] != "tool_use")
        notes = [one.get("annotations") or one.get("citations") for one in (message, *parts)]
        cited = citations_in(notes) if in_force.get().messages_keep_citations else ()
        detail = Detail(calls=tuple(call for _, call in calls), imported=True, citations=cited)
        kind: Kind = "tool_call" if calls else "answer"
        self.chunks.append(ChunkData(kind, author, text, detail, files))
        self._caller = author
        self._open = dict(enumerate(calls))

    def _result(self, id: Any, content: Any, failed: bool) -> None:
        text, files = _content(_parts(content))
        index = next((at for at, (call_id, _) in self._open.items() if call_id == id), None)
        if index is None:  # its call was trimmed away, so it stays as text
            detail = Detail(tool="unknown", failed=failed)
            taken = [*self._open, *self._results]
            place = max([len(taken), *taken]) + 1
            self._results[place] = ChunkData("tool_result", "assistant", text, detail, files)
            return
        _, call = self._open.pop(index)
        detail = Detail(tool=call.name, index=index, failed=failed, imported=True)
        self._results[index] = ChunkData("tool_result", self._caller, text, detail, files)
