"""A run and what it waits for, as data and as text."""

from __future__ import annotations

import json
from typing import Any

from anabranch._cli.commands import Args, spell
from anabranch._cli.output import indented
from anabranch._run import faults
from anabranch._run.run import Pending, Run, stored_of
from anabranch._run.stored import status_of
from anabranch._session.session import Session, node_of
from anabranch._text import one_line


def listing(run: Run[Any]) -> dict[str, Any]:
    """What is known of a run from its row alone, as it was when it was loaded."""
    row = stored_of(run).row
    return {
        "id": run.id,
        "status": status_of(row),
        "flow": run.flow,
        "created": run.created.isoformat(),
        "usage": row.usage,
    }


def summary(run: Run[Any]) -> dict[str, Any]:
    state = stored_of(run).refresh().state
    return {
        **listing(run),
        "source": state.source,
        "model": (state.model or {}).get("spec"),
        "budget": state.budget or {},
        "reuse": state.reuse,
        "reused": state.reused,
        "input": state.input,
        "error": state.fault and faults.describe(faults.revive(state.fault)),
        "pending": run.pending,
        "result": outcome(run.result) if run.status == "done" else None,
    }


def outcome(session: Session) -> dict[str, Any]:
    return {
        "id": session.id,
        "text": session.text,
        "output": json.loads(node_of(session).output_json or "null"),
        "branch": session.branch,
        "conflicts": session.conflicts,
    }


def what_is_asked(item: Pending) -> str:
    """All that a person needs to decide. Arguments are never shortened."""
    who, tool = one_line(item.agent or "The workflow"), one_line(item.tool or "")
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


def describe_pending(args: Args, run: Run[Any], item: Pending) -> str:
    ways = {
        "approval": [["approve"], ["reject"]],
        "question": [["answer", "VALUE"]],
        "unknown": [["approve"], ["reject"], ["answer", "RESULT"]],
    }[item.kind]
    commands = [f"  {spell(args, verb, run.id, item.id, *rest)}" for verb, *rest in ways]
    if item.kind == "unknown":
        commands[0] += "  # runs it again"
    return "\n".join([what_is_asked(item), *commands])
