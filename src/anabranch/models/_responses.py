"""OpenAI's Responses API, used without state on the server."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from anabranch._session.attachment import File
from anabranch._session.message import Message
from anabranch._session.usage import Usage
from anabranch.errors import ModelError
from anabranch.models import _faults, _schemas, _wire
from anabranch.models._endpoint import Endpoint
from anabranch.models._hosted import hosted_call
from anabranch.models._profiles import Profile
from anabranch.models._protocol import Reply, Request
from anabranch.models._wire import Json, count

_REASONS = re.compile(r"o\d|codex|gpt-(?!3|4|.*chat)")
_ENDS = ("response.completed", "response.incomplete", "response.failed")
_THOUGHTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class Responses(_wire.Dialect):
    def __init__(
        self, endpoint: Endpoint, settings: Mapping[str, Any], profile: Profile | None = None
    ) -> None:
        super().__init__(endpoint, settings, profile)
        self._official = self.vendor in ("openai", "azure")
        # From GPT-5.6 on, a cache write is charged for. Earlier models reject the marks.
        version = re.match(r"gpt-(\d+)(?:\.(\d+))?", self.name)
        charged = version and (5, 6) <= (int(version[1]), int(version[2] or 0)) < (35, 0)
        self.warm_tokens = 1024 if charged and self.vendor == "openai" and self.caches else 0

    def body(self, request: Request, stream: bool) -> bytes:
        turns = self.encoded(request)
        if self.warm_tokens:
            # Only input can carry a mark.
            before = reversed(range(min(request.shared, len(turns))))
            index = next((i for i in before if request.messages[i].role != "assistant"), None)
            if index is not None:
                turns[index] = _wire.encode(self._input(request.messages[index], mark=True))
        keyed = self.caches and self._official and request.cache_key
        changes = {"prompt_cache_key": request.cache_key[-64:]} if keyed else {}
        turns[0] = self.head(request, stream, **changes) + b'"input":[' + turns[0]
        turns[-1] += b"]}"
        return b",".join(turns)

    def fields(self, request: Request, stream: bool) -> Json:
        fields: Json = {"model": self.name, "stream": stream, "store": False}
        if request.instructions:
            fields["instructions"] = request.instructions
        if self.max_tokens:
            fields["max_output_tokens"] = self.max_tokens
        if self.effort:
            has_summary = self.profile.summaries and self.effort != "none"
            summary = {"summary": "auto"} if has_summary else {}
            fields["reasoning"] = {"effort": self.effort, **summary}
        if self.effort or "reasoning" in self.extra or _REASONS.match(self.name):
            fields["include"] = ["reasoning.encrypted_content"]
        if request.tools:
            fields["tools"] = [
                {
                    "type": "function",
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": _schemas.for_tool(tool.parameters),
                    "strict": False,
                }
                for tool in request.tools
            ]
        if request.output and (self._official or not request.tools):
            output = {"type": "json_schema", **_schemas.for_openai(request.output)}
            fields["text"] = {"format": output}
        return fields

    def items(self, message: Message) -> list[Json]:
        if message.role != "assistant":
            return [self._input(message)]
        items = []
        for kind, value, fields in self.pieces(message):
            if kind == "call":
                call = {"call_id": value.id, "name": value.name, "arguments": value.arguments}
                items.append({"type": "function_call", **call, **fields})
            elif kind == "opaque":
                items.append(fields)
            elif "id" in fields:
                content = [{"type": "output_text", "text": value, "annotations": []}]
                said = {"role": "assistant", "status": "completed", "content": content}
                items.append({"type": "message", **said, **fields})
            elif value:
                items.append({"type": "message", "role": "assistant", "content": value, **fields})
        while items and items[-1].get("type") == "reasoning":
            items.pop()  # it is refused without the item that it led to
        if not self._official:
            items.sort(key=lambda item: item.get("type") == "function_call")
        return items or [{"type": "message", "role": "assistant", "content": _wire.EMPTY}]

    def _input(self, message: Message, *, mark: bool = False) -> Json:
        content: Any = message.text if message.call else message.text or _wire.EMPTY
        if message.files or mark:
            text = message.text or ("" if message.files else _wire.EMPTY)
            content = [{"type": "input_text", "text": text}] if text else []
            content += map(_part, message.files)
            if mark:
                content[-1]["prompt_cache_breakpoint"] = {"mode": "explicit"}
        if message.call:
            return {"type": "function_call_output", "call_id": message.call.id, "output": content}
        return {"type": "message", "role": "user", "content": content}

    def reader(self, request: Request) -> ResponsesReader:
        # llama.cpp calls a reply complete that it cut at the limit, so only the count shows it.
        limit = None if self._official else self.max_tokens
        return ResponsesReader(self.origin, typed=request.output is not None, limit=limit)


def _part(file: File) -> Json:
    kind = _wire.kind_of(file)
    if kind == "image":
        return {"type": "input_image", "image_url": _wire.data_url(file), "detail": "auto"}
    if kind == "pdf":
        name = file.name if file.name.lower().endswith(".pdf") else f"{file.name}.pdf"
        return {"type": "input_file", "filename": name, "file_data": _wire.data_url(file)}
    return {"type": "input_text", "text": _wire.as_text(file)}


class ResponsesReader(_wire.Reader):
    def __init__(self, origin: str, *, typed: bool, limit: int | None) -> None:
        super().__init__(origin)
        self._typed, self._limit = typed, limit
        self._items: list[Json] = []
        self._response: Json = {}

    def event(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            self.hear("text", event["delta"])
        elif kind in _THOUGHTS:
            self.hear("reasoning", event["delta"])
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
            self._note_hosted(event["item"])
        elif kind == "response.failed" and not event["response"].get("error"):
            # Azure gives the cause in the next event.
            self._response = {**event["response"], "status": "failed"}
            self.counts = self._response.get("usage") or {}
        elif kind in _ENDS:
            self._end({"status": kind.removeprefix("response."), **event["response"]})
        elif kind == "error" or event.get("error"):
            raise _faults.Reported(event)

    def whole(self, document: Json) -> None:
        self._end(document)
        reply = self.finish()
        self.hear("reasoning", reply.reasoning and reply.reasoning.text)
        self.hear("text", reply.text)

    def _end(self, response: Json) -> None:
        self._response, self.done = response, True
        self.note(response, id="id", model="model", service_tier="service_tier")
        self.counts = response.get("usage") or {}
        if response.get("error") or response.get("status") == "failed":
            raise _faults.Reported(response.get("error") or "The response failed.")
        if not self._items:
            for item in response.get("output") or ():
                self._note_hosted(item)

    def _note_hosted(self, item: Json) -> None:
        kind = item["type"]
        # A call with a `call_id` waits for a result from us.
        if not kind.endswith("_call") or kind == "function_call" or item.get("call_id"):
            return
        given = {key: item[key] for key in ("queries", "code", "revised_prompt") if item.get(key)}
        arguments = item.get("arguments") or item.get("action") or given
        result = next(filter(None, map(item.get, ("error", "output", "outputs", "results"))), None)
        name = item.get("name") or kind.removesuffix("_call")
        failed = item.get("status") == "failed" or bool(item.get("error"))
        self.ran(hosted_call(name, arguments, result, failed=failed))

    def usage(self) -> tuple[Usage, dict[str, int]]:
        counts = self.counts
        cached = count(counts, "input_tokens_details", "cached_tokens")
        read, written = count(counts, "input_tokens"), count(counts, "output_tokens")
        stored = count(counts, "input_tokens_details", "cache_write_tokens")
        usage = Usage(1, read, cached, written, _wire.stated_cost(counts))
        items = self._response.get("output") or self._items
        return usage, {
            "cache_write_tokens": stored,
            "web_searches": sum(map(_is_web_search, items)),
            "storage_searches": sum(item["type"] == "file_search_call" for item in items),
        }

    def finish(self) -> Reply:
        if self._response.get("status") == "failed":
            raise _faults.Reported("The response failed.")
        if not self.done:
            raise _faults.cut_short()
        self._check_status()
        items = self._response.get("output") or self._items
        # Remarks on the way to a typed answer would spoil its JSON.
        only_final = self._typed and any(item.get("phase") == "final_answer" for item in items)
        # An item's id matters only beside reasoning, which names the items that followed it.
        linked = any(_can_return(item) for item in items if item["type"] == "reasoning")
        kept = ("id", "phase", "namespace") if linked else ("phase", "namespace")
        draft = _wire.Draft()
        for item in items:
            fields = {key: item[key] for key in kept if item.get(key)}
            if item["type"] == "function_call":
                draft.call(item["name"], item.get("arguments"), fields)
            elif item["type"] == "reasoning":
                parts = item.get("summary") or item.get("content") or ()
                draft.thoughts += [part["text"] for part in parts]
                if _can_return(item):
                    keys = ("type", "id", "content", "encrypted_content")
                    opaque = {key: item[key] for key in keys if item.get(key)}
                    draft.opaque({**opaque, "summary": item.get("summary") or []})
            elif item["type"] != "message" or (only_final and item.get("phase") == "commentary"):
                draft.opaque(item)
            else:
                parts = item.get("content") or ()
                if refusal := "".join(part.get("refusal") or "" for part in parts):
                    raise _faults.refused(refusal)
                self.cited += [part.get("annotations") for part in parts]
                draft.text("".join(part.get("text") or "" for part in parts), fields)
        return draft.reply(self.origin)

    def _check_status(self) -> None:
        status = self._response.get("status")
        if "output" not in self._response and not self._items:
            raise _wire.not_a_reply("Responses")
        if status == "incomplete":
            reason = (self._response.get("incomplete_details") or {}).get("reason") or status
            raise (_faults.refused if reason == "content_filter" else _faults.truncated)(reason)
        if self._limit and count(self.counts, "output_tokens") == self._limit:
            raise _faults.truncated("max_output_tokens")
        if status in ("queued", "in_progress", "cancelled"):
            raise ModelError(
                f"The response is {status}, not complete. Leave out the background setting."
            )


def _is_web_search(item: Json) -> bool:
    """To open a page, or to look in one, is not charged for."""
    action = (item.get("action") or {}) if item["type"] == "web_search_call" else None
    return action is not None and action.get("type", "search") == "search"


def _can_return(reasoning: Json) -> bool:
    """Whether the item holds its content. The server keeps none, so an id alone is refused."""
    return bool(reasoning.get("encrypted_content") or reasoning.get("content"))
