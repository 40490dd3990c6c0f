"""What each agent did in a trial, read from the trial's own record."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from anabranch._audit.trace import Trace, wording
from anabranch._flow.agent.examples import input_of
from anabranch._flow.reach import Reached
from anabranch._run.journal.paths import positions
from anabranch._run.journal.trails import Entry
from anabranch._run.run import Run
from anabranch._run.states import Kind
from anabranch._session import graph
from anabranch._session.chunk import ChunkData
from anabranch._session.graph import Node


class Turn(NamedTuple):
    """One call of an agent, with all its steps."""

    owner: str
    """The agent's dotted name, as its parameters have it."""
    author: str
    given: str
    work: tuple[ChunkData, ...]
    answer: Any
    """As JSON data; None if it gave none."""
    led_to_the_end: bool
    """Whether the result, or the failure, descends from it or was decided by it."""
    is_last: bool
    """Whether it is the last that did."""

    @property
    def had_trouble(self) -> bool:
        return any(chunk.detail.failed or chunk.kind == "feedback" for chunk in self.work)

    def steps(self) -> list[str]:
        return [f"{_VERBS.get(one.kind, 'It said')}: {wording(one)}" for one in self.work]


_VERBS = {"tool_call": "It called", "tool_result": "The tool gave", "feedback": "It was told"}


def turns_of(run: Run[Any], flows: Mapping[str, Reached]) -> list[Turn]:
    """In the order of the code. It blocks."""
    trace = Trace(run)
    by_scope: dict[str, list[Entry]] = {}
    for entry in trace.results:
        is_about_memory = ":memory." in entry.scope
        if entry.record.kind is Kind.MODEL and entry.record.node and not is_about_memory:
            by_scope.setdefault(entry.scope, []).append(entry)

    lineage = {node.id: place for place, node in enumerate(trace.lineage(trace.ends))}
    places = [lineage.get(calls[-1].record.node or "", -1) for calls in by_scope.values()]
    last = max([0, *places])
    turns = []
    for scope in sorted(by_scope, key=positions):
        calls = by_scope[scope]
        owner = _owner_of(calls[0].record.agent, flows)
        if owner is None:
            continue
        start = trace.sessions[calls[0].record.input or ""]
        end = trace.sessions[calls[-1].record.node or ""]
        author = end.step.chunks[0].author
        turn = Turn(
            owner,
            author,
            input_of(start, author),
            _work(trace, start, end),
            _answer(end),
            led_to_the_end=end.id in lineage or trace.roles.get(end.id) == "aside",
            is_last=lineage.get(end.id) == last,
        )
        turns.append(turn)
    return turns


def _owner_of(agent: str, flows: Mapping[str, Reached]) -> str | None:
    """None for an agent that was built on the way, which has no parameters."""
    fitting = [name for name, one in flows.items() if f".{agent}".endswith(f".{one.agent}")]
    return max(fitting, key=lambda name: len(flows[name].agent), default=None)


def _work(trace: Trace, start: Node, end: Node) -> tuple[ChunkData, ...]:
    entries = graph.conversation(end)[len(graph.conversation(start)) :]
    work = [entry.chunk for entry in entries]
    if end.step.op == "call":  # it handed over, ran out of steps or called a final tool
        results = (node for node in trace.nodes if node.step.op == "tool")
        work += [node.step.chunks[0] for node in results if node.parents[0] is end]
    return tuple(work)


def _answer(end: Node) -> Any:
    text = end.output_json if end.step.op == "answer" else None
    return None if text is None else json.loads(text)
