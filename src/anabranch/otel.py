"""OpenTelemetry spans in the GenAI conventions. It needs the `otel` extra."""

from __future__ import annotations

import json
import re
from typing import Any

from anabranch import _plugins
from anabranch._objects import canonical
from anabranch._run import events
from anabranch._run.events import Event, ReplyListener
from anabranch._secrets import scrub
from anabranch.models._protocol import Reply

with _plugins.extra("otel", "Tracing"):
    from opentelemetry import context, trace

__all__ = ["instrument", "uninstrument"]

_PROVIDERS = {"google": "gcp.gemini", "azure": "azure.ai.openai", "mistral": "mistral_ai"}
_PROVIDERS |= {"bedrock": "aws.bedrock", "vertex": "gcp.vertex_ai", "xai": "x_ai"}
_ENDS = {
    "run_end": "run_start",
    "agent_end": "agent_start",
    "usage": "request",
    "tool_result": "tool_call",
}
_NO_FAULT = {"Paused": "paused", "CancelledError": "stopped"}
_EXCEPTION = re.compile(r"[A-Z]\w*(?:Error|Exception)(?=:|$)")
_INNERMOST = context.create_key("anabranch")


def instrument(
    tracer_provider: trace.TracerProvider | None = None, *, content: bool = False
) -> None:
    """Traces the runs and bare calls that start from now on. A second call replaces the first.

    Args:
        tracer_provider: By default the global one.
        content: Whether spans hold replies, tools' arguments and results, and error messages.
    """
    uninstrument()
    events.everywhere.append(_Spans(trace.get_tracer("anabranch", None, tracer_provider), content))


def uninstrument() -> None:
    """Stops tracing the runs that start from now on."""
    events.everywhere[:] = [one for one in events.everywhere if not isinstance(one, _Spans)]


class _Open:
    """A span that has started. It is the current one, so that a tool's own spans go below it."""

    def __init__(self, start: Event, span: trace.Span, parent: _Open | None) -> None:
        self.start = start
        self.span = span
        self.parent = parent
        self.before = context.get_current()
        self.children: set[_Open] = set()
        self.said: dict[str, list[str]] = {"reasoning": [], "text": []}
        self.reply = Reply()
        self.ended = False
        self.is_agent = False
        if parent is not None and parent.start.run == start.run:
            parent.children.add(self)
        context.attach(context.set_value(_INNERMOST, self, trace.set_span_in_context(span)))

    def end(self) -> None:
        if not self.ended:
            self.ended = True
            # A call that paused or was cancelled has no last event of its own.
            for child in list(self.children):
                child.span.set_attribute("anabranch.unfinished", True)
                child.end()
            if self.parent is not None:
                self.parent.children.discard(self)
            self.span.end()


class _Spans(ReplyListener):
    """Events arrive in the task that they are about, so its context says which span is open.

    Their run and scope cannot: those of two bare calls may be equal.
    """

    def __init__(self, tracer: trace.Tracer, content: bool) -> None:
        self._tracer = tracer
        self._content = content
        self._speaking: dict[tuple[str, str], _Open] = {}

    def __call__(self, event: Event) -> None:
        inner: Any = context.get_value(_INNERMOST)
        if event.type in ("text", "reasoning", "retry"):
            self._hear(inner, event)
            return
        inner = _end_those_left(inner, event)
        if event.type in _ENDS.values():
            self._start(inner, event)
        elif _is(inner, _ENDS.get(event.type), event):
            self._finish(inner, event)
            inner.end()
            # Not `detach`: spans that were left open above this one were never detached.
            context.attach(inner.before)
        elif inner and event.type == "usage":
            _mark_as_agent(inner)  # the call came from a record, so it gets no span
        elif inner and event.type in ("decision", "pause", "message", "progress", "handoff"):
            self._remark(inner, event)

    def take_reply(self, run: str, scope: str, reply: Reply) -> None:
        inner: Any = context.get_value(_INNERMOST)
        is_this_call = inner is not None and inner.start.type == "request"
        if call := inner if is_this_call else self._speaking.get((run, scope)):
            call.reply = reply

    def _start(self, parent: _Open | None, event: Event) -> None:
        title, attributes = self._describe(event)
        attributes["anabranch.branch"] = event.branch
        if event.run:
            attributes["gen_ai.conversation.id"] = event.run
        provider = attributes.get("gen_ai.provider.name")
        if provider is not None and parent is not None:
            _mark_as_agent(parent)
            parent.span.set_attribute("gen_ai.provider.name", provider)
        kind = trace.SpanKind.INTERNAL if provider in (None, "local") else trace.SpanKind.CLIENT
        span = self._tracer.start_span(title, kind=kind, attributes=attributes)
        opened = _Open(event, span, parent)
        if event.type == "request":
            self._speaking[event.run, event.scope] = opened

    def _describe(self, start: Event) -> tuple[str, dict[str, str]]:
        """A span's name, and the attributes that depend on what starts."""
        if start.type == "run_start":
            return f"run {start.agent}", {}
        if start.type == "request":
            provider, _, model = start.name.partition(":")
            model = model or provider
            return f"chat {model}", {
                "gen_ai.operation.name": "chat",
                "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
                "gen_ai.request.model": model,
                "gen_ai.agent.name": start.agent,
            }
        if start.type == "tool_call":
            attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": start.name,
                "gen_ai.tool.type": "function",
            }
            if self._content:
                attributes["gen_ai.tool.call.arguments"] = start.text
            return f"execute_tool {start.name}", attributes
        return f"invoke_workflow {start.agent}", {"gen_ai.operation.name": "invoke_workflow"}

    def _hear(self, inner: _Open | None, event: Event) -> None:
        call = inner
        if not _is(inner, "request", event):  # a back end may speak from its own task or thread
            call = self._speaking.get((event.run, event.scope))
        if call is None or event.replayed:
            return
        if event.type == "retry":
            call.said = {"reasoning": [], "text": []}
            self._remark(call, event)
        elif self._content:
            call.said[event.type].append(event.text)

    def _remark(self, opened: _Open, event: Event) -> None:
        attributes = {"name": event.name, "text": event.text if self._content else ""}
        given = {f"anabranch.{key}": value for key, value in attributes.items() if value}
        opened.span.add_event(f"anabranch.{event.type}", given)

    def _finish(self, opened: _Open, event: Event) -> None:
        span = opened.span
        put = span.set_attribute
        if event.type == "run_end":
            put("anabranch.status", event.name)
        elif event.type == "usage":
            self._speaking.pop((event.run, event.scope), None)
            self._account(opened, event)
        elif event.type == "tool_result":
            put("anabranch.replayed", event.replayed)
            if self._content and not event.error:
                put("gen_ai.tool.call.result", event.text)
        elif not opened.is_agent:
            put("gen_ai.workflow.name", event.agent)
        if status := _NO_FAULT.get(event.error.partition(":")[0]):
            put("anabranch.status", status)
        elif event.error:
            named = _EXCEPTION.match(event.error)
            put("error.type", named[0] if named else "_OTHER")
            # A message may quote a prompt, an argument or an answer.
            span.set_status(trace.StatusCode.ERROR, event.error if self._content else None)

    def _account(self, call: _Open, event: Event) -> None:
        put = call.span.set_attribute
        if (usage := event.usage) is not None:
            put("gen_ai.usage.input_tokens", usage.input_tokens)
            put("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens)
            put("gen_ai.usage.output_tokens", usage.output_tokens)
            if usage.cost is not None:
                put("anabranch.cost", usage.cost)
        reply = call.reply
        served = reply.served or {}
        reason = "tool_call" if reply.calls else "stop"
        if event.error:
            reason = "error"
        else:
            asked = event.name.partition(":")[2] or event.name
            put("gen_ai.response.model", served.get("model", asked))
        put("gen_ai.response.finish_reasons", [reason])
        if "id" in served:
            put("gen_ai.response.id", served["id"])
        if written := (reply.billed or {}).get("cache_write_tokens"):
            put("gen_ai.usage.cache_creation.input_tokens", written)
        parts = [{"type": k, "content": "".join(v)} for k, v in call.said.items() if v]
        for made in reply.calls if self._content else ():
            arguments = scrub(canonical(made.arguments))
            parts.append(
                {"type": "tool_call", "name": canonical(made.name), "arguments": arguments}
            )
        if parts:
            message = {"role": "assistant", "parts": parts, "finish_reason": reason}
            put("gen_ai.output.messages", json.dumps([message], ensure_ascii=False))


def _end_those_left(inner: _Open | None, event: Event) -> _Open | None:
    """Ends the spans that this event is no longer inside, and gives the innermost that remains."""
    while inner is not None:
        is_of_this_run = inner.start.run == event.run
        if not is_of_this_run or event.scope.startswith(inner.start.scope):
            break
        if not inner.ended:
            inner.span.set_attribute("anabranch.unfinished", True)
        inner.end()
        context.attach(inner.before)
        inner = inner.parent
    return inner


def _is(opened: _Open | None, start: str | None, event: Event) -> bool:
    """Whether this span began with such an event, at this event's place."""
    if opened is None or opened.start.type != start:
        return False
    return opened.start.run == event.run and opened.start.scope == event.scope


def _mark_as_agent(opened: _Open) -> None:
    """Events do not tell an agent from a workflow: an agent is one that calls a model itself."""
    if opened.start.type == "agent_start" and not opened.is_agent:
        opened.is_agent = True
        name = opened.start.agent
        opened.span.update_name(f"invoke_agent {name}")
        opened.span.set_attribute("gen_ai.operation.name", "invoke_agent")
        opened.span.set_attribute("gen_ai.agent.name", name)
