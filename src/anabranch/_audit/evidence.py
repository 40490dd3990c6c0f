"""What memory brought in, and what compression and views kept out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from anabranch import _objects
from anabranch._audit.calls import Call, calls_of, cut_of, spec_of
from anabranch._audit.report import Report, quoted, short
from anabranch._audit.trace import Role, Trace, wording
from anabranch._run.journal.trails import Entry
from anabranch._run.states import Kind
from anabranch._run.stored import short_id
from anabranch._session import graph, rendering
from anabranch._session.chunk import ChunkData
from anabranch._session.graph import Node
from anabranch._session.projection import Hidden, hiding
from anabranch._text import brief, count
from anabranch.stores._transfer import reader

_VERBS = {
    "recall": "recalled",
    "commit": "committed",
    "search": "found",
    "facts": "listed",
    "add": "added",
}
_HOW = {
    "summarised": "{by} replaced {chunks} by a summary",
    "merged": "A merge of answers only left out {chunks}",
    "dropped": "{by} was not shown {chunks} in {calls}",
    "masked": "{by} saw only a reference to {chunks} in {calls}",
    "clipped": "{by} saw only the start and end of {chunks} in {calls}",
}


@dataclass(frozen=True)
class Original:
    """A chunk, with all its text."""

    id: str
    kind: str
    author: str
    tool: str | None
    text: str


def _original(chunk: ChunkData) -> Original:
    return Original(chunk.id, chunk.kind, chunk.author, chunk.detail.tool or None, wording(chunk))


def _title(chunk: Original) -> str:
    tool = f" of {chunk.tool}" if chunk.tool else ""
    return f"{chunk.kind}{tool} by {chunk.author}"


@dataclass(frozen=True)
class Fact:
    """A memory. `run` committed it, from `sources`: those of its chunks that the store has."""

    id: str
    text: str
    score: float | None
    run: str | None
    sources: tuple[Original, ...]
    supersedes: str | None


@dataclass(frozen=True)
class MemoryEvent:
    """One use of a memory. Only a recall and a commit make a Session, and so have a `node`."""

    action: str
    """The method: `recall`, `commit`, `search`, `facts` or `add`."""
    scope: str
    agent: str
    branch: str
    node: str | None
    role: Role | None
    facts: tuple[Fact, ...]


@dataclass(frozen=True)
class Recalled(Report):
    """Every fact that a run read or wrote, on any branch."""

    run: str
    events: tuple[MemoryEvent, ...]

    def _lines(self) -> Iterator[str]:
        if not self.events:
            yield f"Run {self.run} recalled and committed nothing."
        for event in self.events:
            what = f"{event.agent} {_VERBS[event.action]} {count(len(event.facts), 'fact')}"
            where = _where(event.branch, event.role)
            yield f"{short(event.node or ''):11}  {what} in scope {event.scope}, {where}"
            for fact in event.facts:
                notes = [f"from run {fact.run}" if fact.run else "from no stored run"]
                if fact.score is not None:
                    notes.append(f"score {fact.score:.2f}")
                if fact.supersedes:
                    notes.append(f"supersedes {fact.supersedes}")
                yield f"  {fact.id}: {', '.join(notes)}"
                yield from quoted(fact.text, 4)
                for source in fact.sources[-3:]:
                    yield f"    source, {_title(source)}: {brief(source.text)}"


@dataclass(frozen=True)
class Omission:
    """Chunks that models did not see whole. `node` is where that began."""

    how: Literal["summarised", "merged", "dropped", "masked", "clipped"]
    by: str
    """The compressor, or the agent whose view it was."""
    branch: str
    node: str
    role: Role
    chunks: tuple[Original, ...]
    summary: str | None = None
    calls: tuple[str, ...] = ()
    """The ids of the model calls whose view hid any of them."""


@dataclass(frozen=True)
class Dropped(Report):
    """All that was kept from the models of a run, on any branch."""

    run: str
    omissions: tuple[Omission, ...]

    def _lines(self) -> Iterator[str]:
        if not self.omissions:
            yield f"Run {self.run} kept nothing from its models."
        shown: set[str] = set()
        for item in self.omissions:
            chunks = count(len(item.chunks), "chunk")
            calls = count(len(item.calls), "call")
            what = _HOW[item.how].format(by=item.by, chunks=chunks, calls=calls)
            yield f"{short(item.node)}  {what}, {_where(item.branch, item.role)}"
            if item.calls:
                yield f"  in {brief(', '.join(item.calls), 280)}"
            if item.summary is not None:
                yield from ("  the summary", *quoted(item.summary, 4))
            for chunk in item.chunks:
                heading = f"  {short(chunk.id)}  {_title(chunk)}"
                if chunk.id in shown:
                    yield f"{heading}, as above"
                else:
                    yield heading
                    yield from quoted(chunk.text, 4)
                shown.add(chunk.id)


def _where(branch: str, role: Role | None) -> str:
    remark = " (discarded)" if role == "discarded" else ""
    return f"on branch {branch}{remark}"


def recalled(trace: Trace) -> Recalled:
    uses = [entry for entry in trace.results if entry.record.kind is Kind.MEMORY]
    told = [entry for entry in uses if entry.record.name in _VERBS and entry.record.fault is None]
    calls = calls_of(trace, told)
    return Recalled(trace.id, tuple(memory_event(trace, entry, call) for entry, call in calls))


def memory_event(trace: Trace, entry: Entry, call: Call) -> MemoryEvent:
    item = entry.record
    items = trace.sessions[item.node].meta["items"] if item.node else item.value
    if isinstance(items, dict):  # `add` gives one fact
        items = [items]
    facts = tuple(_fact(trace, one) for one in items)
    scope = (item.info or {})["scope"]
    role = trace.roles[call.node] if call.node else None
    return MemoryEvent(item.name, scope, call.agent, call.branch, call.node, role, facts)


def _fact(trace: Trace, item: dict[str, Any]) -> Fact:
    # A fact outlives its run, and may come from another store.
    ids = [id for id in item.get("chunks") or () if _objects.is_id(id)]
    found = trace.store.read(ids)
    sources = tuple(
        _original(ChunkData.stored(id, found[id], reader(trace.store), trace.store))
        for id in ids
        if found.get(id, b"").startswith(_objects.CHUNK)
    )
    return Fact(
        id=item["id"],
        text=item["text"],
        score=item.get("score"),
        run=item.get("run"),
        sources=sources,
        supersedes=item.get("supersedes"),
    )


def dropped(trace: Trace) -> Dropped:
    found = [item for node in trace.own if (item := omitted_at(trace, node))]
    found += _unseen(trace)
    order = {node.id: at for at, node in enumerate(trace.nodes)}
    return Dropped(trace.id, tuple(sorted(found, key=lambda item: order[item.node])))


def omitted_at(trace: Trace, node: Node) -> Omission | None:
    """What a summary or a merge took out of the conversation."""
    where = node.branch, node.id, trace.roles[node.id]
    if node.step.op == "summary":
        summary = node.step.chunks[0]
        old = _originals(graph.replaced(node))
        return Omission("summarised", summary.author, *where, old, summary.text)
    if node.step.op == "merge" and node.meta.get("chunks") == "answers":
        kept = set(graph.added(node))
        left = [e for e in graph.merged_entries(node.parents, False) if e not in kept]
        return Omission("merged", "", *where, _originals(left)) if left else None
    return None


def _originals(entries: Iterable[graph.PlacedChunk]) -> tuple[Original, ...]:
    return tuple(_original(entry.chunk) for entry in entries)


class _Hiding(NamedTuple):
    """What the omissions that are told as one have in common."""

    how: Hidden
    agent: str
    branch: str
    role: Role


@dataclass
class _Unseen:
    """`node` is where it began. The two dictionaries are ordered sets."""

    node: Node
    chunks: dict[ChunkData, None] = field(default_factory=dict)
    calls: dict[str, None] = field(default_factory=dict)


def _unseen(trace: Trace) -> Iterator[Omission]:
    """What agents' views hid. A record has only its view's cut, so the rest is worked out again."""
    any_is_clipped = any(rendering.is_clipped(c) for node in trace.nodes for c in node.step.chunks)
    groups: dict[_Hiding, _Unseen] = {}
    agents: dict[str | None, str] = {}
    for entry in trace.results:
        item = trace.original(entry).record
        if item.kind is not Kind.MODEL:
            continue
        cut = cut_of(item)
        if not (any(cut) or any_is_clipped):
            continue
        if item.spec not in agents:
            agents[item.spec] = spec_of(trace, item)["agent"]
        agent = agents[item.spec]
        node = trace.place(entry.record) or trace.input
        for position, said in enumerate(graph.conversation(trace.sessions[item.input or ""])):
            if how := hiding(said, position, agent, cut):
                key = _Hiding(how, agent, node.branch, trace.roles[node.id])
                hidden = groups.setdefault(key, _Unseen(node))
                hidden.chunks[said.chunk] = None
                hidden.calls[short_id(entry)] = None
    for key, hidden in groups.items():
        yield Omission(
            how=key.how,
            by=key.agent,
            branch=key.branch,
            node=hidden.node.id,
            role=key.role,
            chunks=tuple(map(_original, hidden.chunks)),
            calls=tuple(hidden.calls),
        )
