"""A Session as a notebook shows it. Styles are inline and colours inherited, to suit any theme."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from itertools import islice

from anabranch._session import graph
from anabranch._session.graph import Node, PlacedChunk
from anabranch._text import printable

_ROWS = 30
_CHARACTERS = 2000
_CELL = "text-align:left;vertical-align:top;padding:3px 14px 3px 0;white-space:pre-wrap"
_BOX = "border-left:3px solid #14b8a6;padding:2px 0 2px 12px;margin:8px 0"
# Notebooks typeset whatever stands between dollar signs, unless it is in one of these.
_NO_MATHS = "tex2jax_ignore mathjax_ignore"


def _text(text: str) -> str:
    cut = f"… ({len(text):,} characters)" if len(text) > _CHARACTERS else ""
    return escape(printable(text[:_CHARACTERS]) + cut)


def box(title: str, about: str, rows: Sequence[Sequence[str]]) -> str:
    """A heading, and the last rows of a table. All that it is given is text."""
    left_out = len(rows) - _ROWS
    if left_out > 0:
        rows = [[f"{left_out:,} earlier"], *rows[left_out:]]
    return (
        f'<div class="{_NO_MATHS}" style="{_BOX}"><b>{_text(title)}</b> '
        f'<span style="opacity:.7">{_text(about)}</span>'
        f"<table>{''.join(map(_table_row, rows))}</table></div>"
    )


def _table_row(row: Sequence[str]) -> str:
    cells = "".join(f'<td style="{_CELL}">{_text(cell)}</td>' for cell in row)
    return f"<tr>{cells}</tr>"


def session_html(node: Node) -> str:
    rows = [_row(entry) for entry in graph.conversation(node)]
    html = box(f"Session {node.id[:11]}", f"on {node.branch}: {graph.usage(node)}", rows)
    tree = node.tree
    if tree.count:
        names = [path for path, _ in islice(tree.items(), _ROWS)]
        if tree.count > _ROWS:
            names.append("…")
        conflicts = [["in conflict", path] for path in tree.conflicts]
        html += box(f"Files: {tree.count:,}", ", ".join(names), conflicts)
    return html


def _row(entry: PlacedChunk) -> list[str]:
    chunk = entry.chunk
    who = f"{chunk.author} on {entry.block}" if entry.block else chunk.author
    calls = [f"{call.name}({call.arguments})" for call in chunk.detail.calls]
    attachments = [file.name for file in chunk.files]
    said = "\n".join(filter(None, [*calls, chunk.text, *attachments]))
    return [who, chunk.kind, said]
