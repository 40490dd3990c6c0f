"""Trials as data for fine-tuning, in the shapes of OpenAI's chat and preference formats."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from anabranch._audit.calls import rebuilt
from anabranch._audit.trace import Trace
from anabranch._flow.agent.intercept import NO_MODEL, described
from anabranch._run.journal.trails import Entry
from anabranch._run.states import Kind
from anabranch._session import rendering
from anabranch._session.attachment import File
from anabranch._session.exporting import openai_call, openai_content
from anabranch._session.message import Message, ToolCall
from anabranch._session.step import REFUSAL
from anabranch.evals._row import Trial

Json = dict[str, Any]


class _Exchange(NamedTuple):
    """One model call that got a reply."""

    request: Json
    reply: Json
    agent: str
    is_accepted: bool
    is_discarded: bool


def examples_of(trials: Iterable[Trial], *, only_kept: bool) -> Iterator[Json]:
    for trial in trials:
        for exchange in _exchanges(trial):
            if not exchange.is_accepted or (only_kept and exchange.is_discarded):
                continue
            about = {"run": trial.tried.run, "agent": exchange.agent, "score": trial.marked.value}
            messages = [*exchange.request["messages"], exchange.reply]
            yield {**exchange.request, "messages": messages, "metadata": about}


def preferences_of(trials: Iterable[Trial], min_score: float | None) -> Iterator[Json]:
    """For each request with replies of unequal worth, the best and the worst.

    A reply is worth the mean score of the trials that went on from it. Only the trials of one case
    are compared, since scores on two cases differ for other reasons.
    """
    by_case: dict[str, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.marked.fault is None:
            by_case[trial.tried.key].append(trial)
    for repeats in by_case.values():
        for request, worths in _worths(repeats).items():
            best = max(worths, key=worths.__getitem__)
            worst = min(worths, key=worths.__getitem__)
            is_good_enough = min_score is None or worths[best] >= min_score
            if worths[best] > worths[worst] and is_good_enough:
                yield {
                    "input": json.loads(request),
                    "preferred_output": [json.loads(best)],
                    "non_preferred_output": [json.loads(worst)],
                }


def _worths(repeats: Sequence[Trial]) -> dict[str, dict[str, float]]:
    """By request and then by reply, both as JSON. A rejected reply is worth less than any."""
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trial in repeats:
        for exchange in _exchanges(trial):
            score = trial.marked.value if exchange.is_accepted else float("-inf")
            if not exchange.is_discarded:
                scores[json.dumps(exchange.request)][json.dumps(exchange.reply)].append(score)
    return {
        request: {reply: fmean(each) for reply, each in replies.items()}
        for request, replies in scores.items()
    }


def _exchanges(trial: Trial) -> Iterator[_Exchange]:
    trace = Trace(trial.run)
    nodes = trace.sessions.values()
    objections = (node for node in nodes if node.step.op in ("feedback", REFUSAL))
    rejected = {node.parents[0].id for node in objections}
    for entry in trace.results:
        item = entry.record
        if item.kind is not Kind.MODEL or item.node is None or item.name == NO_MODEL:
            continue
        request = _request(trace, entry)
        chunk = trace.sessions[item.node].step.chunks[0]
        so_far = sum(len(message.get("tool_calls", ())) for message in request["messages"])
        calls = [
            rendering.wire_call(call, at) for at, call in enumerate(chunk.detail.calls, so_far)
        ]
        yield _Exchange(
            request,
            _message(Message("assistant", chunk.text, calls=tuple(calls))),
            item.agent,
            is_accepted=item.node not in rejected and entry.key not in trace.state.retry,
            is_discarded=trace.roles.get(item.node) == "discarded",
        )


def _request(trace: Trace, entry: Entry) -> Json:
    item = trace.original(entry).record
    spec, projected, _ = rebuilt(trace, item)
    sent = (item.info or {}).get("sent", {})
    spec |= sent
    messages: list[Message] = []
    for note in sent.get("messages", [[0, len(projected)]]):
        messages += (
            [_changed(note, projected)] if isinstance(note, dict) else projected[slice(*note)]
        )
    system = [{"role": "system", "content": spec["instructions"]}] if spec["instructions"] else []
    request: Json = {"messages": [*system, *map(_message, messages)]}
    if spec["tools"]:
        request["tools"] = list(map(tool_definition, spec["tools"]))
    return request


def tool_definition(tool: Json) -> Json:
    function = {name: tool[name] for name in ("name", "description", "parameters")}
    return {"type": "function", "function": function}


def _changed(note: Json, projected: Sequence[Message]) -> Message:
    """A message that middleware made. Only the Session's own attachments are on record."""
    known: dict[str, File] = {}
    for message in projected:
        known.update(zip(described(message)["files"], message.files, strict=True))
    return Message(
        note["role"],
        note["text"],
        files=tuple(known[label] for label in note["files"] if label in known),
        calls=tuple(ToolCall(**call) for call in note["calls"]),
        call=note["answers"] and ToolCall("", id=note["answers"]),
    )


def _message(message: Message) -> Json:
    written: Json = {"role": message.role, "content": openai_content(message.text, message.files)}
    if message.calls:
        written["content"] = written["content"] or None
        written["tool_calls"] = list(map(openai_call, message.calls))
    if message.call is not None:
        written["tool_call_id"] = message.call.id
    return written
