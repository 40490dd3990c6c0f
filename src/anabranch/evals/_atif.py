"""A trial in the Agent Trajectory Interchange Format, which Harbor specifies.

A trajectory is one list of steps, and a run is a graph. So each branch is listed in one piece, and
a step's `extra` says whose it is, on which branch, and whether that was kept.
"""

from __future__ import annotations

import json
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from anabranch._audit.calls import spec_of
from anabranch._audit.trace import Trace
from anabranch._run.record import Record
from anabranch._run.states import Kind
from anabranch._session import rendering
from anabranch._session.chunk import ChunkData
from anabranch._session.graph import Node
from anabranch._session.usage import Usage
from anabranch.evals._row import Trial
from anabranch.evals._training import Json, tool_definition

_SOURCES = {"message": "user", "answer": "agent", "tool_call": "agent"}


def trajectory_of(trial: Trial) -> Json:
    trace = Trace(trial.run)
    steps = _Steps(trace)
    for node in trace.nodes:
        steps.add(node)
    listed = steps.listed or [{"step_id": 1, "source": "user", "message": ""}]
    agent = {
        "name": trace.state.flow,
        "version": f"anabranch {version('anabranch')}",
        "model_name": (trace.state.model or {}).get("spec"),
        "tool_definitions": list(steps.tools.values()) or None,
    }
    totals = _metrics(trace.row.usage + trace.state.reused)
    outcome = {"score": trial.marked.value, "feedback": trial.marked.feedback}
    return {
        "schema_version": "ATIF-v1.7",
        "session_id": trace.id,
        "agent": agent,
        "steps": listed,
        "final_metrics": {f"total_{k}": v for k, v in totals.items()}
        | {"total_steps": len(listed)},
        "extra": outcome | {"error": trial.problem or None, "repeat": trial.tried.repeat},
    }


class _Steps:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.listed: list[Json] = []
        self.tools: dict[str, Json] = {}
        self._call_count = 0
        self._instructions: dict[str, str] = {}
        """By agent, the latest that were listed."""
        self._turns: dict[str, Json | None] = {}
        """By Session, the latest step with calls that leads to it."""

    def add(self, node: Node) -> None:
        entry = self._trace.made_by.get(node.id)
        item = entry.record if entry else None
        parents = self._trace.parents(node)
        turn = self._turns.get(parents[0].id) if parents else None
        if item is not None and item.kind is Kind.MODEL:
            self._introduce(node, item)
        for chunk in node.step.chunks:
            index = chunk.detail.index
            if turn is not None and index is not None and index < len(turn["tool_calls"]):
                _observe(turn, index, chunk)
                continue
            step = self._step(node, chunk, item)
            if chunk.kind == "tool_call":
                turn = step
        self._turns[node.id] = turn

    def _introduce(self, node: Node, item: Record) -> None:
        """A system step, wherever an agent's instructions are new."""
        spec = spec_of(self._trace, item) | (item.info or {}).get("sent", {})
        self.tools |= {tool["name"]: tool_definition(tool) for tool in spec["tools"]}
        if self._instructions.get(item.agent, "") != spec["instructions"]:
            self._instructions[item.agent] = spec["instructions"]
            self._append(node, "system", spec["instructions"], spec["agent"])

    def _append(self, node: Node, source: str, message: str, author: str) -> Json:
        extra = {"author": author, "branch": node.branch, "role": self._trace.roles[node.id]}
        step = {"step_id": len(self.listed) + 1, "source": source, "message": message}
        self.listed.append(step | {"extra": extra})
        return self.listed[-1]

    def _step(self, node: Node, chunk: ChunkData, item: Record | None) -> Json:
        is_called_by_code = chunk.kind == "tool_result" and bool(chunk.detail.calls)
        if is_called_by_code:
            step = self._append(node, "agent", "", chunk.author)
        else:
            step = self._append(node, _SOURCES.get(chunk.kind, "system"), chunk.text, chunk.author)
        if item is not None:
            step["timestamp"] = datetime.fromtimestamp(item.started, UTC).isoformat()
        if chunk.files:
            step["extra"]["attachments"] = [file.name for file in chunk.files]
        if step["source"] != "agent":
            return step

        if is_called_by_code or chunk.kind == "tool_call":
            step["tool_calls"] = self._calls(chunk)
        if is_called_by_code:
            step["llm_call_count"] = 0
            _observe(step, 0, chunk)
        elif item is not None and item.kind is Kind.MODEL and item.usage is not None:
            step |= {"model_name": item.name, "metrics": _metrics(item.usage)}
        if chunk.detail.reasoning is not None and chunk.detail.reasoning.text:
            step["reasoning_content"] = chunk.detail.reasoning.text
        return step

    def _calls(self, chunk: ChunkData) -> list[Json]:
        numbered = enumerate(chunk.detail.calls, self._call_count)
        calls = [rendering.wire_call(call, number) for number, call in numbered]
        self._call_count += len(calls)
        return [
            {"tool_call_id": c.id, "function_name": c.name, "arguments": json.loads(c.arguments)}
            for c in calls
        ]


def _observe(step: Json, index: int, chunk: ChunkData) -> None:
    result = {"source_call_id": step["tool_calls"][index]["tool_call_id"], "content": chunk.text}
    if chunk.detail.failed:
        result["extra"] = {"failed": True}
    step.setdefault("observation", {"results": []})["results"].append(result)


def _metrics(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "cached_tokens": usage.cached_tokens,
        "cost_usd": usage.cost,
    }
