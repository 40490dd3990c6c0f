"""Google's Gemini API."""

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
from anabranch.models._protocol import Reply, Request, Transient
from anabranch.models._wire import Json, count

_SAMPLING = {
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "seed": "seed",
    "stop": "stopSequences",
    "presence_penalty": "presencePenalty",
    "frequency_penalty": "frequencyPenalty",
}
_BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192}
_BLOCKED = re.compile(r"SAFETY|RECITATION|BLOCKLIST|PROHIBITED|SPII|MODEL_ARMOR|LANGUAGE")
_SLIPS = ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "MALFORMED_RESPONSE")


class Gemini(_wire.Dialect):
    def __init__(
        self, endpoint: Endpoint, settings: Mapping[str, Any], profile: Profile | None = None
    ) -> None:
        super().__init__(endpoint, settings, profile)
        self._old = bool(re.search(r"gemini-[12]\.", self.name))
        self._thinking = self.take_own_reasoning()
        self._shows_thoughts = settings.get("reasoning") != "none"
        self._sampling = {
            theirs: self.extra.pop(ours) for ours, theirs in _SAMPLING.items() if ours in self.extra
        }
        if isinstance(stop := self._sampling.get("stopSequences"), str):
            self._sampling["stopSequences"] = [stop]

    def body(self, request: Request, stream: bool) -> bytes:
        turns = list(zip(request.messages, self.encoded(request), strict=True))
        if request.messages[0].role == "assistant":
            turns.insert(0, (_wire.OPENING, self.turn(_wire.OPENING)))
        # Results have a content to themselves, with as many parts as there were calls.
        contents: list[tuple[str, list[bytes]]] = []
        files: list[File] = []
        for index, (message, turn) in enumerate(turns, 1):
            if contents and contents[-1][0] == message.role:
                contents[-1][1].append(turn)
            else:
                contents.append((message.role, [turn]))
            if message.role == "tool":
                files += message.files
                if files and (index == len(turns) or turns[index][0].role != "tool"):
                    shown = Message("user", "Files from these calls:", tuple(files))
                    contents.append(("user", [self.turn(shown)]))
                    files = []
        encoded = b",".join(
            b'{"role":"%b","parts":[%b]}'
            % (b"model" if role == "assistant" else b"user", b",".join(parts))
            for role, parts in contents
        )
        return b'%b"contents":[%b]}' % (self.head(request, stream), encoded)

    def fields(self, request: Request, stream: bool) -> Json:
        fields: Json = {}
        config = dict(self._sampling)
        if request.instructions:
            fields["systemInstruction"] = {"parts": [{"text": request.instructions}]}
        if request.tools:
            declarations = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "parametersJsonSchema": _schemas.for_gemini(_schemas.for_tool(tool.parameters)),
                }
                for tool in request.tools
            ]
            fields["tools"] = [{"functionDeclarations": declarations}]
            if self.extra.get("tools") and not self._old:
                fields["toolConfig"] = {"includeServerSideToolInvocations": True}
        if self.max_tokens:
            config["maxOutputTokens"] = self.max_tokens
        if self.effort:
            thinking: Json = {"thinkingLevel": self.effort.upper()}
            if self.profile.budgeted:
                thinking = {"thinkingBudget": _BUDGETS.get(self.effort, 24576)}
            config["thinkingConfig"] = {**thinking, "includeThoughts": self._shows_thoughts}
        if self._thinking:
            config["thinkingConfig"] = config.get("thinkingConfig", {}) | self._thinking
        if request.output and not (self._old and request.tools):
            config["responseMimeType"] = "application/json"
            config["responseJsonSchema"] = _schemas.for_gemini(request.output)
        return fields | ({"generationConfig": config} if config else {})

    def items(self, message: Message) -> list[Json]:
        if call := message.call:
            # As text, because Gemini takes a "$ref" in a structured result for its own.
            response = {"error" if message.failed else "output": message.text}
            return [{"functionResponse": {"id": call.id, "name": call.name, "response": response}}]
        parts: list[Json] = []
        if message.role == "user":
            parts += [{"text": message.text}] * bool(message.text)
            parts += map(_part, message.files)
            return parts or [{"text": _wire.EMPTY}]
        for kind, value, fields in self.pieces(message):
            if kind == "call":
                if value is message.calls[0] and not self._old:
                    fields = {"thoughtSignature": _wire.FOREIGN_SIGNATURE, **fields}
                named = {"id": value.id, "name": value.name, "args": _wire.object_of(value)}
                parts.append({"functionCall": named, **fields})
            else:
                parts.append(fields if kind == "opaque" else {"text": value, **fields})
        return parts or [{"text": _wire.EMPTY}]

    def reader(self, request: Request) -> GeminiReader:
        return GeminiReader(self.origin, pays_by_prompt=self._old)


def _part(file: File) -> Json:
    if _wire.kind_of(file) in ("image", "pdf") or file.media_type.startswith(("audio/", "video/")):
        return {"inlineData": {"mimeType": file.media_type, "data": _wire.base64_of(file)}}
    return {"text": _wire.as_text(file)}


class GeminiReader(_wire.Reader):
    def __init__(self, origin: str, *, pays_by_prompt: bool) -> None:
        super().__init__(origin)
        self._pays_by_prompt = pays_by_prompt
        self._queries: dict[str, None] = {}
        self._pages: list[Json] = []
        self._hosted_arguments: dict[Any, Any] = {}
        """Of the calls of Google's own tools, by their ids."""
        self._draft = _wire.Draft()
        self._thought: list[str] = []
        self._reason = self._explanation = ""

    def is_filler(self, event: Json) -> bool:
        contents = (candidate.get("content") or {} for candidate in event.get("candidates") or ())
        parts = (part for content in contents for part in content.get("parts") or ())
        return not any(any(part.values()) for part in parts)

    def whole(self, document: Json) -> None:
        self.event(document)
        if not document.keys() & {"candidates", "usageMetadata"}:
            raise _wire.not_a_reply("Gemini")

    def event(self, event: Json) -> None:
        if count(event, "usageMetadata", "promptTokenCount"):
            self.counts = event["usageMetadata"]
        self.note(event, id="responseId", model="modelVersion")
        self.note(self.counts, service_tier="serviceTier")
        if event.get("error"):
            raise _faults.Reported(event)
        feedback = event.get("promptFeedback") or {}
        if feedback.get("blockReason"):
            said = (feedback["blockReason"], feedback.get("blockReasonMessage"))
            raise _faults.refused(": ".join(filter(None, said)))
        for candidate in event.get("candidates") or ():
            if not candidate.get("index"):
                self._reason = candidate.get("finishReason") or self._reason
                self._note_sources(candidate)
                self._explanation = candidate.get("finishMessage") or self._explanation
                for part in (candidate.get("content") or {}).get("parts") or ():
                    self._part(part)

    def _note_sources(self, candidate: Json) -> None:
        grounding = candidate.get("groundingMetadata") or {}
        self._queries |= dict.fromkeys(filter(None, grounding.get("webSearchQueries") or ()))
        self._pages += (candidate.get("urlContextMetadata") or {}).get("urlMetadata") or ()
        recited = (candidate.get("citationMetadata") or {}).values()
        self.cited += [grounding.get("groundingChunks"), *recited]

    def _note_hosted(self, part: Json) -> None:
        if code := part.get("executableCode"):
            self._hosted_arguments[code.get("id")] = {"code": code.get("code")}
        elif call := part.get("toolCall"):
            self._hosted_arguments[call.get("id")] = call.get("args")
        elif ran := part.get("codeExecutionResult"):
            arguments = self._hosted_arguments.get(ran.get("id"))
            failed = ran.get("outcome") != "OUTCOME_OK"
            self.ran(hosted_call("code_execution", arguments, ran.get("output"), failed=failed))
        elif answer := part.get("toolResponse"):
            name = answer.get("toolType", "tool").lower()
            arguments = self._hosted_arguments.get(answer.get("id"))
            self.ran(hosted_call(name, arguments, answer.get("response")))

    def _note_unshown_calls(self) -> None:
        """Unless it is asked to show its calls, Gemini only says afterwards what it looked up."""
        shown = {call.name for call in self.hosted}
        if self._queries and "google_search_web" not in shown:
            self.ran(hosted_call("google_search_web", {"queries": list(self._queries)}, None))
        if self._pages and "url_context" not in shown:
            urls = [page.get("retrievedUrl") for page in self._pages]
            self.ran(hosted_call("url_context", {"urls": urls}, self._pages))

    def _part(self, part: Json) -> None:
        draft = self._draft
        signature = part.get("thoughtSignature")
        signed = {"thoughtSignature": signature} if signature else {}
        if call := part.get("functionCall"):
            draft.call(call["name"], call.get("args"), signed)
        elif "text" not in part:
            draft.opaque(part)
            self._note_hosted(part)
        elif part.get("thought"):
            self._thought.append(self.hear("reasoning", part["text"]))
            if signed:
                draft.opaque(part)
        elif (text := self.hear("text", part["text"])) or signed:
            if not signed and draft.layout and draft.layout[-1][::2] == ["text", {}]:
                draft.texts.append(text)
                draft.layout[-1][1] += len(text)
            else:
                draft.text(text, signed)

    def usage(self) -> tuple[Usage, dict[str, int]]:
        def total(*names: str) -> int:
            return sum(count(self.counts, f"{name}TokenCount") for name in names)

        read, written = total("prompt", "toolUsePrompt"), total("candidates", "thoughts")
        searches = min(len(self._queries), 1) if self._pays_by_prompt else len(self._queries)
        return Usage(1, read, total("cachedContent"), written, None), {"web_searches": searches}

    def finish(self) -> Reply:
        reason = self._reason
        said = ": ".join(filter(None, (reason, self._explanation)))
        if not reason:
            raise _faults.cut_short()
        if reason == "MAX_TOKENS":
            raise _faults.truncated(said)
        if _BLOCKED.search(reason):
            raise _faults.refused(said)
        if reason != "STOP":
            kind = Transient if reason in _SLIPS else ModelError
            raise kind(f"The reply failed ({_faults.shown(said)}).")
        self._note_unshown_calls()
        self._draft.thoughts = ["".join(self._thought)]
        return self._draft.reply(self.origin)
