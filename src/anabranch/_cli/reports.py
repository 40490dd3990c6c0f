"""A run and what it waits for, as data and as text."""

from __future__ import annotations

import json
from typing import Any

from anabranch._cli.commands import Args, spell
from anabranch._cli.output import indented, say_json
from anabranch._run import faults
from anabranch._run.run import Pending, Run, stored_of
from anabranch._run.summary import Outline, Summary, output_of, summary_of
from anabranch._session.session import Session
from anabranch._text import one_line


def summarise(run: Run[Any]) -> Summary:
    """The run as it stands now."""
    return summary_of(stored_of(run).refresh())


def listing(run: Outline) -> dict[str, Any]:
    return {
        "id": run.id,
        "status": run.status,
        "flow": run.state.flow,
        "created": run.created_at.isoformat(),
        "usage": run.usage,
        "tags": run.state.tags,
        "thread": run.state.thread,
    }


def report(run: Summary) -> dict[str, Any]:
    """What `--json` prints of a run."""
    state = run.state
    return {
        **listing(run),
        "source": state.source,
        "model": (state.model or {}).get("spec"),
        "budget": state.budget or {},
        "reuse": state.reuse,
        "reused": state.reused,
        "input": state.input,
        "error": None if run.fault is None else faults.describe(faults.revive(run.fault)),
        "pending": run.pending,
        "result": None if run.result is None else outcome(run.result),
    }


def say_report(run: Run[Any]) -> None:
    say_json(report(summarise(run)))


def outcome(session: Session) -> dict[str, Any]:
    return {
        "id": session.id,
        "text": session.text,
        "output": output_of(session),
        "branch": session.branch,
        "conflicts": session.conflicts,
    }


def what_is_asked(item: Pending) -> str:
    """All that a person needs to decide. Arguments are never shortened."""
    who = one_line(item.agent or "The workflow")
    tool = one_line(item.tool or "")
    heading = {
        "approval": f"{who} wants to call {tool}:",
        "unknown": f"The outcome of {who}'s call to {tool} is unknown:",
        "question": f"{who} asks:",
    }[item.kind]
    details = [item.question] if item.question else []
    if item.args is not None:
        details.insert(0, json.dumps(item.args, indent=2, ensure_ascii=False))
    if item.kind == "question" and item.schema != {"type": "string"}:
        details.append(f"(An answer fits this schema: {json.dumps(item.schema)})")
    return "\n".join([heading, *map(indented, details)])


def describe_pending(args: Args, run: str, item: Pending) -> str:
    ways = {
        "approval": [["approve"], ["reject"]],
        "question": [["answer", "VALUE"]],
        "unknown": [["approve"], ["reject"], ["answer", "RESULT"]],
    }[item.kind]
    if item.kind == "question" and item.tool:
        ways.append(["reject"])
    commands = [f"  {spell(args, verb, run, item.id, *rest)}" for verb, *rest in ways]
    if item.kind == "unknown":
        commands[0] += "  # runs it again"
    return "\n".join([what_is_asked(item), *commands])
