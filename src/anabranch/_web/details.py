"""What the viewer shows of one Session."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import Literal

from anabranch._audit import why
from anabranch._audit.calls import Call, ToolCall, calls_of
from anabranch._audit.changes import MOST_FILES, Change, change_of
from anabranch._audit.evidence import MemoryEvent, Omission, memory_event, omitted_at
from anabranch._audit.report import Spent
from anabranch._audit.trace import Trace
from anabranch._files.tree import EMPTY
from anabranch._run.states import Kind
from anabranch._session import graph
from anabranch._session.chunk import ChunkData
from anabranch._session.graph import Node

_PAGE = 60


@dataclass(frozen=True)
class Source:
    """What a model cited. Nothing has checked the `url`."""

    url: str
    title: str


@dataclass(frozen=True)
class Hosted:
    """A call that the model's provider ran itself."""

    name: str
    arguments: str
    result: str
    failed: bool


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
    edited: bool
    """Whether it is the result of a call whose arguments a person changed to those in `calls`."""
    citations: list[Source]
    hosted: list[Hosted]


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
class Changes:
    """The first changed files, and whether there are more."""

    node: str
    files: list[Change]
    more: bool


def sources_of(chunk: ChunkData) -> list[Source]:
    return [Source(cited.url, cited.title) for cited in chunk.detail.citations]


def _turn(trace: Trace, entry: graph.PlacedChunk) -> Turn:
    chunk = entry.chunk
    detail = chunk.detail
    calls = [ToolCall("", call.name, call.arguments) for call in detail.calls]
    edited = why.edited_arguments(trace.sessions[entry.node])
    if edited is not None:
        calls = [ToolCall("", detail.tool, edited)]
    return Turn(
        trace.final(entry.node),
        entry.block,
        chunk.kind,
        chunk.author,
        chunk.text,
        detail.tool,
        calls,
        detail.failed,
        detail.reasoning.text if detail.reasoning else None,
        [file.name for file in chunk.files],
        edited is not None,
        sources_of(chunk),
        [Hosted(call.name, call.arguments, call.result, call.failed) for call in detail.hosted],
    )


def conversation(trace: Trace, node: Node, before: int | None) -> Conversation:
    entries = graph.conversation(node)[:before]
    start = max(0, len(entries) - _PAGE)
    return Conversation(start, [_turn(trace, entry) for entry in entries[start:]])


def detail(trace: Trace, node: Node) -> Detail:
    made = trace.made_by.get(node.id)
    failed = [entry for entry in trace.notes.get(node.id, ()) if entry.record.fault]
    calls = list(calls_of(trace, [made, *failed] if made else failed))
    used_memory = made is not None and made.record.kind is Kind.MEMORY
    return Detail(
        id=node.id,
        turns=_own_turns(trace, node),
        calls=[call for _, call in calls],
        remarks=_remarks(trace, node),
        memory=memory_event(trace, *calls[0]) if used_memory else None,
        omission=omitted_at(trace, node),
        conflicts=node.tree.conflicts,
        usage=graph.usage(node),
    )


def _own_turns(trace: Trace, node: Node) -> list[Turn]:
    """What it adds. A tool's result also shows its call, which an earlier turn holds."""
    turns = [_turn(trace, graph.PlacedChunk(chunk, node.id)) for chunk in node.step.chunks[-_PAGE:]]
    lacks_its_call = node.step.op == "tool" and not turns[0].calls
    if lacks_its_call and (index := node.step.chunks[0].detail.index) is not None:
        asking = node
        while asking.step.op == "tool":
            asking = asking.parents[0]
        asked = _turn(trace, graph.PlacedChunk(asking.step.chunks[0], asking.id))
        turns[0].calls.extend(asked.calls[index : index + 1])
    return turns


def _remarks(trace: Trace, node: Node) -> list[why.Step]:
    remarks = []
    if node.step.op == "merge":
        remarks.append(why.Step("merge", "", node.branch, node.id, why.merged(trace, node)))
    elif node.step.op == "decision":
        remarks.append(why.decision(node, dict(node.meta)))
    for settled in why.verdicts(trace):
        remarks += settled.get(node.id, ())
    remarks += why.remarks(trace, node)
    return remarks


def changes(trace: Trace, node: Node, since: Literal["parent", "input"]) -> Changes:
    old = trace.input.tree
    if since == "parent":
        old = node.parents[0].tree if node.parents else EMPTY
    found = sorted(islice(node.tree.changes(old), MOST_FILES + 1), key=lambda one: one[0])
    files = [change_of(*one) for one in found[:MOST_FILES]]
    return Changes(node.id, files, len(found) > MOST_FILES)
