"""Requests in Amazon Bedrock's Converse API, which serves the models of many makers.

They differ in what they take beside a tool's result. So a request has the one form that all take:
results have a turn to themselves, and files that a result cannot hold come in the next user turn.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from anabranch._session.attachment import File
from anabranch._session.message import Message
from anabranch.models import _schemas, _wire
from anabranch.models._anthropic import IMAGES, Messages, cache_marks
from anabranch.models._converse_reader import ConverseReader
from anabranch.models._endpoint import Endpoint
from anabranch.models._profiles import Profile
from anabranch.models._protocol import Request, ToolSpec
from anabranch.models._wire import Json

_SAMPLING = {"temperature": "temperature", "top_p": "topP", "stop": "stopSequences"}
_ACKNOWLEDGED = Message("assistant", "OK")

_log = logging.getLogger("anabranch.models")


class Converse(_wire.Dialect):
    def __init__(
        self, endpoint: Endpoint, settings: Mapping[str, Any], profile: Profile | None = None
    ) -> None:
        super().__init__(endpoint, settings, profile)
        self._key += f" {self.profile.images_in_results}"
        self.caches = self.caches and self.profile.cache_points
        self.warm_tokens = 1024 if self.caches else 0
        lifetime = self.extra.pop("cache_control", {}).get("ttl")
        self._mark = {"cachePoint": {"type": "default", **({"ttl": lifetime} if lifetime else {})}}
        self._hosted_tools = self.extra.pop("tools", [])
        self._sampling = {
            theirs: self.extra.pop(ours) for ours, theirs in _SAMPLING.items() if ours in self.extra
        }
        if isinstance(stop := self._sampling.get("stopSequences"), str):
            self._sampling["stopSequences"] = [stop]
        given = self.take_own_reasoning()
        self._claude: Messages | None = None
        if self.vendor == "anthropic":
            self._claude = Messages(endpoint, settings, self.profile)
            self.extra.pop("thinking", None)
            given = {}
        elif isinstance(settings.get("reasoning"), str) and not self.profile.levels:
            _log.warning(
                "%s is sent no reasoning level. Pass its maker's own fields as reasoning={...}.",
                endpoint.spec,
            )
        # Converse's own fields are in camel case, and any other is meant for the model.
        for_model = {name: self.extra.pop(name) for name in list(self.extra) if name.islower()}
        self._for_model = _wire.merged(self._reasoning() | given, for_model)

    def _reasoning(self) -> Json:
        level = self.effort
        if self._claude or not level or level == "none":
            return {}
        if "nova" in self.name:
            return {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": level}}
        return {"reasoning_config" if "qwen" in self.name else "reasoning_effort": level}

    def body(self, request: Request, stream: bool) -> bytes:
        contents: list[tuple[bytes, list[bytes]]] = []
        marks = cache_marks(request) if self.caches else set()
        documents = count(1)
        for index, message in self._spaced(request):
            if message.files:  # not kept, since its documents are numbered through the request
                turn = _wire.listed(self._blocks(message, documents))
            else:
                turn = message.wire.get(self._key) or self.turn(message)
            # No mark may follow a document, or a turn that may end in reasoning.
            if index in marks and not message.files and not self.own(message):
                turn += b"," + _wire.encode(self._mark)
            role = b"assistant" if message.role == "assistant" else b"user"
            if contents and contents[-1][0] == role:
                contents[-1][1].append(turn)
            else:
                contents.append((role, [turn]))
        encoded = b",".join(
            b'{"role":"%b","content":[%b]}' % (role, b",".join(turns)) for role, turns in contents
        )
        changes: Json = {}
        if self._claude and self._claude.must_not_think(request):
            changes["additionalModelRequestFields"] = self._for_model or None
        return b'%b"messages":[%b]}' % (self.head(request, stream, **changes), encoded)

    def _spaced(self, request: Request) -> Iterator[tuple[int | None, Message]]:
        """The turns with their positions, and those that must come between them."""
        messages = request.messages
        if not request.tools and not self._hosted_tools:
            messages = [_in_words(message) for message in messages]
        if messages[0].role == "assistant":
            yield None, _wire.OPENING
        shown: list[Message] = []
        for index, message in enumerate(messages):
            yield index, message
            if not message.call:
                continue
            if files := tuple(f for f in message.files if not self._fits_result(f, message)):
                label = f"Files from the call {message.call.id} of {message.call.name}:"
                shown.append(Message("user", label, files))
            following = messages[index + 1].role if index + 1 < len(messages) else None
            if following == "user" or (shown and following != "tool"):
                yield from ((None, turn) for turn in (_ACKNOWLEDGED, *shown))
                shown = []

    def _fits_result(self, file: File, result: Message) -> bool:
        if file.media_type in IMAGES:
            return self.profile.images_in_results and not result.failed
        return file.media_type != "application/pdf"

    def fields(self, request: Request, stream: bool) -> Json:
        inference = dict(self._sampling)
        for_model = self._for_model
        if self._claude:
            own = self._claude.fields(Request("", ()), stream)
            inference["maxTokens"] = own["max_tokens"]
            reasoning: Json = {key: own[key] for key in ("thinking", "output_config") if key in own}
            for_model = _wire.merged(reasoning, for_model)
        elif self.max_tokens:
            inference["maxTokens"] = self.max_tokens
        fields: Json = {"inferenceConfig": inference, "additionalModelRequestFields": for_model}
        if request.instructions.strip():
            fields["system"] = [{"text": request.instructions}] + [self._mark] * self.caches
        if tools := [*map(self._tool, request.tools), *self._hosted_tools]:
            fields["toolConfig"] = {"tools": tools}
        may_constrain = request.output and (self._claude or not request.tools)
        if may_constrain and (
            schema := _schemas.strict(request.output or {}, unions=16, recursion=False)
        ):
            structure = {"jsonSchema": {"name": "answer", "schema": json.dumps(schema)}}
            fields["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": structure}}
        return {name: value for name, value in fields.items() if value}

    def _tool(self, tool: ToolSpec) -> Json:
        schema = tool.parameters if self.profile.references else _schemas.inlined(tool.parameters)
        described = {"description": tool.description} if tool.description.strip() else {}
        inputs = {"json": _schemas.for_tool(schema)}
        return {"toolSpec": {"name": tool.name, **described, "inputSchema": inputs}}

    def items(self, message: Message) -> list[Json]:
        return self._blocks(message, count(1))

    def _blocks(self, message: Message, documents: Iterator[int]) -> list[Json]:
        if message.role == "assistant":
            return self._assistant(message) or [{"text": _wire.EMPTY}]
        text = message.text if message.text.strip() else _wire.EMPTY
        files = message.files
        if not message.call:
            return [{"text": text}, *(b for file in files for b in _attached(file, documents))]
        # Not every model takes a result's `status`.
        content = [{"text": f"The call failed.\n{text}" if message.failed else text}]
        for file in files:
            if self._fits_result(file, message):
                content += _attached(file, documents)
        return [{"toolResult": {"toolUseId": message.call.id, "content": content}}]

    def _assistant(self, message: Message) -> list[Json]:
        blocks: list[Json] = []
        for kind, value, fields in self.pieces(message):
            if kind == "call":
                use = {"toolUseId": value.id, "name": value.name, "input": _wire.object_of(value)}
                blocks.append({"toolUse": use})
            elif kind == "opaque":
                blocks.append(fields)
            elif value.strip():
                blocks.append({"text": value})
        return blocks

    def reader(self, request: Request) -> ConverseReader:
        return ConverseReader(self.origin)


def _attached(file: File, documents: Iterator[int]) -> list[Json]:
    if file.media_type not in (*IMAGES, "application/pdf"):
        return [{"text": _wire.as_text(file)}]
    content = {
        "format": file.media_type.partition("/")[2],
        "source": {"bytes": _wire.base64_of(file)},
    }
    if file.media_type in IMAGES:
        return [{"image": content}]
    # A document's name must be unique, and may not hold so much as a dot.
    name = f"Document {next(documents)}"
    return [{"text": f"{name} is {file.name!r}."}, {"document": {"name": name, **content}}]


def _in_words(message: Message) -> Message:
    """A call or a result as plain text. A request that offers no tools may hold neither."""
    if message.call:
        return Message("user", f"Result of {message.call.name}:\n{message.text}", message.files)
    if not message.calls:
        return message
    calls = [f"I called {call.name} with {call.arguments}." for call in message.calls]
    return Message("assistant", "\n".join([message.text, *calls]).strip())
