"""A run's graph as plain data, and its export."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from anabranch._audit.report import Report, escaped, short, table, to_json
from anabranch._audit.trace import Role, Trace, spent, wording
from anabranch._session import graph
from anabranch._session.usage import NOTHING
from anabranch._text import brief

_STYLES = {
    "kept": "fill:#d7f5ee,stroke:#0b8a73,color:#10231f",
    "discarded": "fill:#f1f1f1,stroke:#b5b5b5,color:#6b6b6b",
    "aside": "stroke-dasharray:4 3",
}
_MERMAID_SYNTAX = re.compile(r"[^\w .,/-]|_")


@dataclass
class Node:
    """One Session of a run."""

    id: str
    parents: tuple[str, ...]
    op: str
    """What made it: `root`, `say`, `fork`, `call`, `tool`, `answer`, `merge`, `summary`, …"""
    name: str
    """The author, the tool, the option that was chosen or the branch that was started."""
    branch: str
    role: Role
    text: str
    """The start of what it adds to the conversation."""
    failed: bool
    wrote: bool
    """Whether its files differ from its first parent's."""
    tokens: int
    cost: float | None
    """What the model call that made it spent."""


@dataclass(frozen=True)
class Lineage(Report):
    """Every Session of a run, discarded ones too, parents before children."""

    run: str
    input: str
    result: str | None
    nodes: tuple[Node, ...]

    def to_jsonl(self) -> str:
        """One JSON object for each node, one to a line."""
        return "".join(f"{to_json(node)}\n" for node in self.nodes)

    def to_mermaid(self) -> str:
        """A flowchart, with the result's lineage drawn bold."""
        names = {node.id: f"n{at}" for at, node in enumerate(self.nodes)}
        lines = ["flowchart TD"]
        for node in self.nodes:
            label = escaped(brief(f"{node.op} {node.name}", 60))
            label = _MERMAID_SYNTAX.sub(lambda match: f"#{ord(match[0])};", label)
            style = f":::{node.role}" if node.role in _STYLES else ""
            arrow = {"kept": "==>", "aside": "-.->"}.get(node.role, "-->")
            lines.append(f'{names[node.id]}["{label}"]{style}')
            lines += [f"{names[parent]} {arrow} {names[node.id]}" for parent in node.parents]
        lines += [f"classDef {role} {style}" for role, style in _STYLES.items()]
        return "\n    ".join(lines) + "\n"

    def _lines(self) -> Iterator[str]:
        rows = [[short(n.id), n.role, n.branch, n.op, n.name, n.text] for n in self.nodes]
        yield from table(rows)


def lineage(trace: Trace) -> Lineage:
    nodes = tuple([describe_node(trace, session) for session in trace.nodes])
    return Lineage(trace.id, trace.input.id, trace.state.node, nodes)


def describe_node(trace: Trace, session: graph.Node) -> Node:
    step = session.step
    entry = trace.made_by.get(session.id)
    usage = spent(entry.record) if entry else NOTHING
    name, text = _name_and_text(session)
    holds_a_failure = bool(step.chunks) and step.chunks[-1].detail.failed
    notes = trace.notes.get(session.id)
    a_call_on_it_failed = notes is not None and any(note.record.fault for note in notes)
    return Node(
        id=session.id,
        parents=tuple([parent.id for parent in trace.parents(session)]),
        op=step.op,
        name=step.branch or name,
        branch=session.branch,
        role=trace.roles[session.id],
        text=brief(text, 80),
        failed=holds_a_failure or a_call_on_it_failed,
        wrote=step.tree is not None and bool(session.parents),
        tokens=usage.tokens,
        cost=usage.cost,
    )


def _name_and_text(session: graph.Node) -> tuple[str, str]:
    step = session.step
    if step.op == "decision":
        return str(session.meta["choice"]), session.meta["reason"]
    if step.op in ("recall", "commit"):
        facts = " ".join(item["text"] for item in session.meta.get("items", ()))
        return session.meta.get("scope", ""), facts
    if step.op == "set":
        changes = session.meta.get("state", {})
        return " ".join(changes), " ".join(held["value"] for held in changes.values())
    if step.chunks:
        chunk = step.chunks[-1]
        return chunk.detail.tool or chunk.author, wording(chunk)
    return "", ""
