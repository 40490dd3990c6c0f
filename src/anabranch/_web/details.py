"""What the viewer shows of one Session."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import Literal

from anabranch._audit import why
from anabranch._audit.calls import Call, ToolCall, calls_of
from anabranch._audit.evidence import MemoryEvent, Omission, memory_event, omitted_at
from anabranch._audit.report import Spent
from anabranch._audit.trace import Trace
from anabranch._files.entry import Entry
from anabranch._files.patch import patch
from anabranch._files.tree import EMPTY
from anabranch._session import graph
from anabranch._session.graph import Node

_PAGE, _MAX_FILES, _MAX_PATCHED = 60, 200, 1 << 20


@dataclass(frozen=True)
class Turn:
    """A chunk in its place. `block` is the branch that a merge brought it from."""

    node: str
    block: str
    kind: str
    author: str
    text: str
    tool: str
    calls: list[ToolCall]
    failed: bool
    reasoning: str | None
    files: list[str]


@dataclass(frozen=True)
class Conversation:
    """The turns from position `start` on."""

    start: int
    turns: list[Turn]


@dataclass(frozen=True)
class Detail:
    """What happened at a Session. `calls` are the one that made it, and those that failed on it."""

    id: str
    turns: list[Turn]
    calls: list[Call]
    remarks: list[why.Step]
    memory: MemoryEvent | None
    omission: Omission | None
    conflicts: tuple[str, ...]
    usage: Spent
    """Of its whole lineage."""


@dataclass(frozen=True)
class Change:
    """A changed file. `patch` is None if the file is too large to show."""

    path: str
    status: Literal["added", "changed", "deleted"]
    patch: str | None


@dataclass(frozen=True)
class Changes:
    """The first changed files, and whether there are more."""

    node: str
    files: list[Change]
    more: bool


def _turn(trace: Trace, entry: graph.PlacedChunk) -> Turn:
    chunk, detail = entry.chunk, entry.chunk.detail
    return Turn(
        trace.final(entry.node),
        entry.block,
        chunk.kind,
        chunk.author,
        chunk.text,
        detail.tool,
        [ToolCall("", call.name, call.arguments) for call in detail.calls],
        detail.failed,
        detail.reasoning.text if detail.reasoning else None,
        [file.name for file in chunk.files],
    )


def conversation(trace: Trace, node: Node, before: int | None) -> Conversation:
    entries = graph.conversation(node)[:before]
    start = max(0, len(entries) - _PAGE)
    return Conversation(start, [_turn(trace, entry) for entry in entries[start:]])


def detail(trace: Trace, node: Node) -> Detail:
    made, op = trace.made_by.get(node.id), node.step.op
    failed = [entry for entry in trace.notes.get(node.id, ()) if entry.record.fault]
    calls = list(calls_of(trace, [made, *failed] if made else failed))
    remarks = [step for words in why.verdicts(trace) for step in words.get(node.id, ())]
    remarks += why.remarks(trace, node)
    if op == "merge":
        remarks.insert(0, why.Step("merge", "", node.branch, node.id, why.merged(node)))
    elif op == "decision":
        remarks.insert(0, why.decision(node, dict(node.meta)))
    turns = [_turn(trace, graph.PlacedChunk(chunk, node.id)) for chunk in node.step.chunks[-_PAGE:]]
    if op == "tool" and (index := node.step.chunks[0].detail.index) is not None:
        asking = node
        while asking.step.op == "tool":
            asking = asking.parents[0]
        asked = _turn(trace, graph.PlacedChunk(asking.step.chunks[0], asking.id))
        turns[0].calls.extend(asked.calls[index : index + 1])
    return Detail(
        node.id,
        turns,
        [call for _, call in calls],
        remarks,
        memory_event(trace, *calls[0]) if made and made.record.kind == "memory" else None,
        omitted_at(trace, node),
        node.tree.conflicts,
        graph.usage(node),
    )


def changes(trace: Trace, node: Node, since: Literal["parent", "input"]) -> Changes:
    old = trace.input.tree
    if since == "parent":
        old = node.parents[0].tree if node.parents else EMPTY
    found = sorted(islice(node.tree.changes(old), _MAX_FILES + 1), key=lambda one: one[0])
    return Changes(node.id, [_change(*one) for one in found[:_MAX_FILES]], len(found) > _MAX_FILES)


def _change(path: str, old: Entry | None, new: Entry | None) -> Change:
    text = None
    if all(entry.blob.size <= _MAX_PATCHED for entry in (old, new) if entry):
        text = patch(EMPTY.replace({path: old}), EMPTY.replace({path: new}))
    return Change(path, "changed" if old and new else "deleted" if old else "added", text)
