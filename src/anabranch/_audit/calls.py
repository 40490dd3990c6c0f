"""What ran when, what it cost, and exactly what a model was sent."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from anabranch._audit.report import Report, Spent, money, quoted, table
from anabranch._audit.trace import Trace, failure, spent
from anabranch._flow.agent.intercept import described
from anabranch._flow.agent.speaker import example_turns, head_of
from anabranch._objects import TAG, Blob
from anabranch._run.journal.trails import Entry
from anabranch._run.record import Record, fingerprint
from anabranch._run.states import Kind
from anabranch._run.stored import short_id
from anabranch._session import message
from anabranch._session.projection import Audience, Cut, project
from anabranch._session.usage import NOTHING
from anabranch._text import brief
from anabranch.errors import NotFound
from anabranch.stores._transfer import reader

FAN_OUTS = (":parallel", ":map", ":race")


@dataclass(frozen=True)
class Call:
    """One effect. `node` is the Session that it made or, failing that, was given."""

    id: str
    kind: str
    """`model`, `tool`, `memory`, `step`, `ask`, `sleep`, and so on."""
    name: str
    agent: str
    branch: str
    node: str | None
    started: float
    """In seconds since the epoch."""
    seconds: float
    usage: Spent
    error: str | None
    reused: bool
    before_upgrade: bool = False
    """Whether it was made by code that the run has since been upgraded from."""
    sent: str | None = None
    """A tool's arguments as JSON, if middleware changed them."""


@dataclass(frozen=True)
class Timeline(Report):
    """A run's effects, in the order in which they started."""

    run: str
    calls: tuple[Call, ...]

    def _lines(self) -> Iterator[str]:
        rows = [["call", "at", "took", "tokens", "branch", "agent", "what"]]
        for call in self.calls:
            times = f"{call.started - self.calls[0].started:.2f} s", f"{call.seconds:.2f} s"
            tokens = f"{call.usage.tokens:,}" if call.usage.tokens else ""
            what = f"{call.kind} {call.name}{_note(call)}"
            rows.append([call.id, *times, tokens, call.branch, call.agent, what])
        yield from table(rows, right=(1, 2, 3))


def _note(call: Call) -> str:
    note = ""
    if call.error:
        note = f": {brief(call.error, 70)}"
    elif call.reused:
        note = " (reused)"
    if call.sent:
        note += f" (middleware sent {brief(call.sent, 70)})"
    if call.before_upgrade:
        note += " (before the upgrade)"
    return note


@dataclass(frozen=True)
class Share:
    """One agent's or branch's part. `seconds` adds up its calls, even those that overlapped."""

    name: str
    calls: int
    usage: Spent
    seconds: float


@dataclass(frozen=True)
class Spending(Report):
    """Tokens, cost and time, dearest first. Either list adds up to `usage`."""

    run: str
    usage: Spent
    agents: tuple[Share, ...]
    branches: tuple[Share, ...]

    def _lines(self) -> Iterator[str]:
        rows = []
        for title, shares in ("agent", self.agents), ("branch", self.branches):
            rows += [[title, "calls", "requests", "in", "cached", "out", "cost", "time"]]
            for share in shares:
                *used, cost = msgspec.structs.astuple(share.usage)
                counts = [f"{number:,}" for number in (share.calls, *used)]
                rows.append([share.name, *counts, money(cost), f"{share.seconds:.1f} s"])
            rows.append([""] * 8)
        yield from table(rows, right=range(1, 8))
        yield f"Spent {self.usage}."


@dataclass(frozen=True)
class ToolCall:
    """A call in an assistant's message."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Message:
    """One message of a request. A `tool` message `answers` the call with that id."""

    role: Literal["user", "assistant", "tool"]
    text: str
    files: tuple[str, ...]
    calls: tuple[ToolCall, ...]
    answers: str | None
    failed: bool
    reasoning: str | None


@dataclass(frozen=True)
class Request(Report):
    """A model call's input, before a provider's encoding. `verified`: its digest is on record."""

    call: str
    agent: str
    model: str
    instructions: str
    tools: tuple[dict[str, Any], ...]
    output: dict[str, Any] | None
    messages: tuple[Message, ...]
    verified: bool
    changed: tuple[str, ...] = ()
    """The fields that middleware changed. They are shown as sent; the digest is from before."""

    def _lines(self) -> Iterator[str]:
        check = "matches" if self.verified else "DOES NOT MATCH"
        yield f"Call {self.call}: {self.agent} to {self.model}. This {check} the recorded digest."
        if self.changed:
            yield f"Middleware then changed the {', '.join(self.changed)}, shown here as sent."
        yield from ("", "instructions", *quoted(self.instructions, 2))
        for tool in self.tools:
            yield f"tool {tool['name']} {json.dumps(tool['parameters'])}"
            yield from quoted(tool["description"], 2)
        for said in self.messages:
            about = f" for {said.answers}" if said.answers else ""
            failed = ", failed" if said.failed else ""
            yield f"{said.role}{about}{failed}"
            if said.text:
                yield from quoted(said.text, 2)
            yield from (f"  attachment {name}" for name in said.files)
            yield from (f"  call {call.id} {call.name}({call.arguments})" for call in said.calls)


def cut_of(item: Record) -> Cut:
    return Cut(*(item.info or {}).get("cut", ()))


def spec_of(trace: Trace, item: Record) -> dict[str, Any]:
    blob = Blob.stored(item.spec or "", 0, reader(trace.store), trace.store)
    return msgspec.json.decode(blob.read(), type=dict[str, Any])


def _call(trace: Trace, entry: Entry, branch: str) -> Call:
    item = entry.record
    node = trace.place(item)
    error = failure(item)
    made = node.step.chunks if node and item.node else ()
    if made and made[0].detail.failed:  # a failure that the agent was told of
        error = made[0].text
    return Call(
        id=short_id(entry),
        kind=item.kind.value,
        name=item.name,
        agent=item.agent,
        branch=node.branch if node else branch,
        node=node.id if node else None,
        started=item.started,
        seconds=item.seconds,
        usage=spent(item),
        error=error,
        reused=item.reused,
        before_upgrade=trace.is_before_upgrade(entry),
        sent=sent_of(trace.original(entry).record) if item.kind is Kind.TOOL else None,
    )


def calls_of(trace: Trace, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Call]]:
    branches = {} if all(entry.record.input for entry in entries) else _branches(trace)
    for entry in entries:
        scopes = () if entry.record.input else _enclosing(entry.scope)
        branch = next((branches[s] for s in scopes if s in branches), trace.input.branch)
        yield entry, _call(trace, entry, branch)


def timeline(trace: Trace) -> Timeline:
    entries = [entry for entry in trace.results if entry.is_call]
    calls = [call for _, call in calls_of(trace, entries)]
    return Timeline(trace.id, tuple(sorted(calls, key=lambda call: call.started)))


def _enclosing(scope: str) -> Iterator[str]:
    """A scope and those around it, as far as the fan-out that started its branch."""
    path = scope.rstrip("/")
    while path and not path.endswith(FAN_OUTS):
        yield path
        path = path.rpartition("/")[0]


def _branches(trace: Trace) -> dict[str, str]:
    """By scope. A step is given no Session, so its branch is that of its neighbours."""
    branches: dict[str, str] = {}
    for entry in trace.results:
        if node := trace.place(entry.record):
            for scope in _enclosing(entry.scope):
                branches.setdefault(scope, node.branch)
    return branches


def spending(trace: Trace) -> Spending:
    calls = timeline(trace).calls
    agents = _shares(calls, lambda call: call.agent)
    branches = _shares(calls, lambda call: call.branch)
    return Spending(trace.id, trace.row.usage, agents, branches)


def _shares(calls: Sequence[Call], key: Callable[[Call], str]) -> tuple[Share, ...]:
    groups: dict[str, list[Call]] = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    shares = [
        Share(name, len(own), sum((c.usage for c in own), NOTHING), sum(c.seconds for c in own))
        for name, own in groups.items()
    ]
    return tuple(sorted(shares, key=lambda s: (-(s.usage.cost or 0), -s.usage.tokens, s.name)))


def request(trace: Trace, call: str) -> Request:
    entry = next((e for e in trace.results if short_id(e) == call), None)
    if entry is None and isinstance(call, str) and call.startswith(TAG):
        entry = trace.made_by.get(trace.find(call).id)
    if entry is None or entry.record.kind is not Kind.MODEL:
        raise NotFound(
            f"{call!r} names no model call of run {trace.id}. Give a call's id from the run's "
            "timeline, or the id of the Session that holds the model's reply."
        )
    return request_of(trace, entry)


def request_of(trace: Trace, entry: Entry) -> Request:
    item = trace.original(entry).record
    spec, messages, digest = rebuilt(trace, item)
    sent = sent_of(item) or {}
    spec |= sent
    return Request(
        short_id(entry),
        item.agent,
        item.name,
        spec["instructions"],
        tuple(spec["tools"]),
        spec["output"],
        tuple(_as_sent(messages, sent.get("messages", [[0, len(messages)]]))),
        digest == item.digest,
        tuple(sent),
    )


def rebuilt(trace: Trace, item: Record) -> tuple[dict[str, Any], list[message.Message], bytes]:
    """A model call's spec, messages and digest, as they were before any middleware."""
    spec = spec_of(trace, item)
    seen_by = Audience(spec["agent"], head_of(spec), cut_of(item))
    prompt = project(trace.sessions[item.input or ""], seen_by)
    messages = example_turns(spec.get("examples", ())) + prompt.messages()
    return spec, messages, fingerprint(prompt.digest, item.spec)


def sent_of(item: Record) -> Any:
    """What middleware changed, if anything."""
    return (item.info or {}).get("sent")


def _as_sent(projected: Sequence[message.Message], noted: list[Any]) -> Iterator[Message]:
    """Each note is a message that middleware made, or a range of those that it left alone."""
    for note in noted:
        run = [note] if isinstance(note, dict) else map(described, projected[slice(*note)])
        yield from (msgspec.convert(one, Message) for one in run)
