"""Explains how a request differs from the one on record."""

from __future__ import annotations

import json
from typing import Any

from anabranch import _objects
from anabranch._objects import Blob, Stored
from anabranch._run.journal import Entry
from anabranch._run.record import Record
from anabranch._run.scope import Scope
from anabranch._session import graph
from anabranch._session.decoding import load_graph
from anabranch._session.graph import Node
from anabranch._session.session import Session, node_of
from anabranch.errors import Diverged
from anabranch.stores._transfer import reader

_MAX_LINES, _MAX_WIDTH = 24, 300


def _lines(scope: str, item: Record, spec: bytes | None, node: Node | None) -> list[str]:
    fields: dict[str, Any] = {"place": scope, "effect": f"{item.kind} {item.name}".strip()}
    if item.kind == "model":
        fields["effect"] = "model"
    fields |= json.loads(spec or "{}") | (item.info or {})
    fields.pop("from", None)
    lines = []
    for name, value in fields.items():
        values = value if name == "tools" else [value]
        texts = [v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
        lines += [f"{name}: {line}" for text in texts for line in text.splitlines()]
    if node is not None:
        chunks = [entry.chunk for entry in graph.conversation(node)]
        lines += [f"{c.author}: {line}" for c in chunks for line in c.text.splitlines()]
        lines.append(f"files: {node.tree.id}")
    return lines


def diverged(
    scope: Scope, item: Record, session: Session | None, roots: list[Stored], other: Entry | None
) -> Diverged:
    """The error for a request, with its spec in `roots`, where `other` is recorded."""
    import difflib

    context = scope.context
    assert context.journal is not None
    number = sum(n for what, n in scope.counts.items() if what[0] == item.kind)
    what = f"{item.kind} call {number}" + (f" ({item.name})" if item.name else "")
    branch = "" if scope.branch == "main" else f" in {scope.branch}"
    lines = [f"run {context.id}, {scope.agent}{branch}, {what}"]
    if other is None:
        lines[0] += " is not in the record."
    else:
        read, old = reader(context.journal.store), other.record
        was = _lines(
            other.scope,
            old,
            _objects.decode(read([old.spec])[old.spec])[2] if old.spec else None,
            load_graph([old.input], read, None)[old.input] if old.input else None,
        )
        spec = next((root.read() for root in roots if isinstance(root, Blob)), None)
        now = _lines(scope.path, item, spec, None if session is None else node_of(session))
        diff = list(difflib.unified_diff(was, now, n=0, lineterm=""))[2:]
        changes = [f"  {line[0]} {line[1:_MAX_WIDTH]}" for line in diff if line[0] != "@"]
        lines[0] += " differs from the record."
        lines += changes[:_MAX_LINES] + ["  ..."] * (len(changes) > _MAX_LINES)
    lines.append(f"To keep what is unchanged and compute the rest: anabranch rerun {context.id}")
    return Diverged("\n".join(lines), session=session)
