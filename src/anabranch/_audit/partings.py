"""Where two runs part, and why.

Once they have parted, most of what follows differs for that reason alone. So a difference is told
only if nothing before it explains it. Other instructions, or another answer to the very same
request, are always told. Another input, or another call, is told only if the runs agreed up to
there. Calls that ran at once, as in `ab.parallel` or `asyncio.gather`, do not come before each
other.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, Literal, NamedTuple, TypeAlias

from anabranch._audit import calls, pairing
from anabranch._audit.calls import Call
from anabranch._audit.pairing import Group, Item
from anabranch._audit.trace import Trace, failure, wording
from anabranch._run.journal.trails import Entry
from anabranch._run.record import Record, normal_arguments
from anabranch._run.states import Kind
from anabranch._run.summary import stated
from anabranch._session import graph
from anabranch._session.attachment import blob_of
from anabranch._session.chunk import ChunkData
from anabranch._session.graph import Node
from anabranch._text import unified_diff

Cause: TypeAlias = Literal[
    "input", "instructions", "model", "tools", "answer", "result", "person", "chance", "flow"
]

_SETUP: dict[Cause, str] = {
    "instructions": "{agent} has other instructions or examples.",
    "model": "{agent} has another model, or other settings.",
    "tools": "{agent} has other tools, or another type of output.",
}
_CHANCES = {
    Kind.FIRST: "Another branch won a race in {agent}.",
    Kind.TIMEOUT: "Time ran out in {agent} in only one of the runs.",
    Kind.RANDOM: "{agent} drew another random number.",
    Kind.NOW: "{agent} read another time from the clock.",
}
_PREPARE_A_REQUEST = ("instructions", "examples")
"""Steps whose differences are told at the model call that they serve."""


@dataclass(frozen=True)
class Side:
    """One run's part in a parting: the `text` that differs, and its call if it has one there."""

    text: str
    call: Call | None


@dataclass(frozen=True)
class Parting:
    """A difference that no earlier one explains. `diff` leads from the text of `a` to `b`'s."""

    cause: Cause
    summary: str
    a: Side
    b: Side
    diff: str


class Reading:
    """One of the two runs, with its effects as text."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.tree = pairing.tree_of(trace)
        self._spec = cache(lambda id: calls.spec_of(trace, Record(kind=Kind.MODEL, spec=id)))

    @cached_property
    def calls(self) -> dict[str, Call]:
        """By their keys."""
        made = calls.calls_of(self.trace, list(pairing.entries_in(self.tree)))
        return {entry.key: call for entry, call in made}

    def side(self, entry: Entry | None, text: str) -> Side:
        return Side(text, self.calls[entry.key] if entry else None)

    def asked(self, entry: Entry) -> Record:
        """Its record from when it was made, which an upgrade may since have carried."""
        return self.trace.original(entry).record

    def _made(self, entry: Entry) -> Node | None:
        return self.trace.sessions[entry.record.node] if entry.record.node else None

    def outcome(self, entry: Entry) -> str:
        item = entry.record
        made = self._made(entry)
        if item.fault is not None:
            return failure(item) or ""
        if item.kind is Kind.MEMORY:  # the facts' ids and origins differ in any two runs
            facts = made.meta["items"] if made else item.value
            listed = facts if isinstance(facts, list) else [facts]
            return "\n".join(fact["text"] for fact in listed if isinstance(fact, dict))
        if made is not None:
            return "\n".join(map(text_of, made.step.chunks))
        if item.kind is Kind.FIRST:
            return f"branch {item.value}, counting from 0"
        return "" if item.value is None else str(item.value)

    def written(self, entry: Entry) -> list[str]:
        """What a tool did to files and state."""
        made = self._made(entry)
        return _changes(made.parents[0], made) if made and made.parents else []

    def approval(self, entry: Entry) -> tuple[str | None, str | None]:
        made = self._made(entry)
        meta = made.meta if made else {}
        return meta.get("approval", {}).get("action"), meta.get("args")

    def arguments(self, entry: Entry) -> str:
        """The record has only their start. The result of a workflow's own call has them all."""
        made = self._made(entry)
        whole = made.step.chunks[0].detail.calls if made and made.step.chunks else ()
        info = self.asked(entry).info or {}
        noted = info.get("args") or info.get("question") or ""
        return normal_arguments(info.get("sent") or (whole[0].arguments if whole else noted))

    def setup(self, entry: Entry) -> dict[Cause, str]:
        """All of a model call's request but its messages."""
        item = self.asked(entry)
        spec = self._spec(item.spec) | (calls.sent_of(item) or {})
        examples = [f"example: {given} → {reply}" for given, reply in spec.get("examples", ())]
        tools = [_tool_text(tool) for tool in spec["tools"]]
        output = [f"output {json.dumps(spec['output'])}"] if spec["output"] else []
        model = spec.get("model") or self.trace.state.model or ""
        return {
            "instructions": "\n".join([spec["instructions"], *examples]),
            "model": f"{item.name}\n{json.dumps(model)}",
            "tools": "\n".join(tools + output),
        }

    def model_mark(self, entry: Entry) -> object:
        """The run's state has only its latest model, but each record has a digest of its own."""
        item = self.asked(entry)
        changed = (calls.sent_of(item) or {}).get("model")
        return changed or self._spec(item.spec).get("model") or item.variant

    def messages(self, entry: Entry) -> str:
        examples = 2 * len(self._spec(self.asked(entry).spec).get("examples", ()))
        lines = []
        for said in calls.request_of(self.trace, entry).messages[examples:]:
            lines.append(f"{said.role}: {said.text}")
            lines += [f"attachment {name}" for name in said.files]
            lines += [f"{call.name}({call.arguments})" for call in said.calls]
        return "\n".join(lines)


def text_of(chunk: ChunkData) -> str:
    files = [f"attachment {file.name} {blob_of(file).id}" for file in chunk.files]
    return "\n".join([wording(chunk), *files])


def _tool_text(tool: dict[str, Any]) -> str:
    return f"{tool['name']} {json.dumps(tool['parameters'])}\n{tool['description']}"


def _changes(old: Node, new: Node) -> list[str]:
    """A line for each file and value of state that `new` has otherwise than `old`."""
    files = sorted(new.tree.changes(old.tree), key=lambda change: change[0])
    lines = [f"file {path} {entry.blob.id if entry else 'absent'}" for path, _, entry in files]
    held = {name: one.value for name, one in new.state.items() if old.state.get(name) != one}
    return lines + [f"state {name} {value}" for name, value in sorted(held.items())]


def _content(node: Node, other: Node) -> str:
    """Its conversation, and whatever else it has that the other lacks."""
    said = [f"{one.chunk.author}: {text_of(one.chunk)}" for one in graph.conversation(node)]
    return "\n".join(said + _changes(other, node))


class Pair(NamedTuple):
    a: Entry | None
    b: Entry | None


class Walk:
    """Goes through both runs in step. Making one finds the `pairs` and the `partings`."""

    def __init__(self, a: Reading, b: Reading) -> None:
        self._a = a
        self._b = b
        self.pairs: list[Pair] = []
        self.partings: list[Parting] = []
        self._told: set[tuple[str, ...]] = set()
        inputs = a.trace.input, b.trace.input
        has_parted = self._sessions("input", "They were given other inputs.", *inputs)
        if not self._groups(a.tree, b.tree, has_parted):
            self._ends()

    def _tell(self, cause: Cause, summary: str, at: Pair, a: str, b: str) -> None:
        sides = self._a.side(at.a, a), self._b.side(at.b, b)
        self.partings.append(Parting(cause, summary, *sides, unified_diff(a, b)))

    def _sessions(self, cause: Cause, summary: str, a: Node, b: Node) -> bool:
        texts = _content(a, b), _content(b, a)
        if texts[0] != texts[1]:
            self._tell(cause, summary, Pair(None, None), *texts)
        return texts[0] != texts[1]

    def _ends(self) -> None:
        a = self._a.trace
        b = self._b.trace
        if a.result is not None and b.result is not None:
            summary = "Their calls gave the same, and the workflow's own code made another result."
            self._sessions("flow", summary, a.result, b.result)
        elif (ends := (_ending(a), _ending(b)))[0] != ends[1]:
            summary = "Their calls gave the same, but they did not end alike."
            self._tell("flow", summary, Pair(None, None), *ends)

    def _groups(self, a: Group, b: Group, had_parted: bool) -> bool:
        """Like the methods below, it says whether the runs have parted by its end."""
        has_parted = had_parted
        for left, right in pairing.aligned(a.items, b.items, pairing.name_of):
            if not pairing.runs_alongside(left) and not pairing.runs_alongside(right):
                had_parted = has_parted
            has_parted |= self._items(left, right, had_parted)
        return has_parted

    def _items(self, a: Item | None, b: Item | None, has_parted: bool) -> bool:
        if a is None or b is None or not pairing.correspond(a, b):
            return self._unpaired(a, b, has_parted)
        if isinstance(a, Group) and isinstance(b, Group):
            # Later agents are told who spoke, so a new name is a new input to them.
            return self._groups(a, b, has_parted) or a.name != b.name
        assert isinstance(a, Entry) and isinstance(b, Entry)
        self.pairs.append(Pair(a, b))
        if a.record.kind is Kind.MODEL:
            return self._model_calls(a, b, has_parted) or has_parted
        return self._other_effects(a, b, has_parted) or has_parted

    def _unpaired(self, a: Item | None, b: Item | None, has_parted: bool) -> bool:
        lefts = list(pairing.entries_in(a))
        rights = list(pairing.entries_in(b))
        self.pairs += [Pair(one, None) for one in lefts] + [Pair(None, one) for one in rights]
        if has_parted:
            return True
        at = Pair(next(iter(lefts), None), next(iter(rights), None))
        first = (lefts + rights)[0].record
        texts = ("\n".join(map(_doing, entries)) for entries in (lefts, rights))
        if first.kind is Kind.TIMEOUT:
            self._tell("chance", _CHANCES[first.kind].format(agent=first.agent), at, *texts)
        else:
            self._tell("flow", self._other_way(at), at, *texts)
        return True

    def _other_way(self, at: Pair) -> str:
        if at.a and at.b:
            return f"They go on otherwise: in A {_doing(at.a)}, and in B {_doing(at.b)}."
        only, other, trace = ("A", "B", self._b.trace) if at.a else ("B", "A", self._a.trace)
        entry = at.a or at.b
        assert entry is not None
        remark = "" if trace.result else f" {other} has no result ({trace.row.status})."
        return f"Only in {only}, {_doing(entry)}.{remark}"

    def _model_calls(self, a: Entry, b: Entry, has_parted: bool) -> bool:
        at = Pair(a, b)
        agent = b.record.agent
        answers = self._a.outcome(a), self._b.outcome(b)
        is_answered_alike = answers[0] == answers[1]
        is_set_up_alike = True
        for cause, old, new in self._setup_changes(a, b):
            is_set_up_alike = False
            if (cause, agent, old, new) not in self._told:
                self._told.add((cause, agent, old, new))
                self._tell(cause, _SETUP[cause].format(agent=agent), at, old, new)

        requests = [
            (one.digest, calls.sent_of(one)) for one in (self._a.asked(a), self._b.asked(b))
        ]
        if requests[0] != requests[1]:
            if has_parted:
                return True
            shown = self._a.messages(a), self._b.messages(b)
            if shown[0] != shown[1]:
                self._tell("input", f"{agent} was shown other messages.", at, *shown)
                return True
        if is_set_up_alike and not is_answered_alike:
            summary = f"The model gave {agent} another answer to the same messages."
            self._tell("answer", summary, at, *answers)
        return not is_answered_alike

    def _setup_changes(self, a: Entry, b: Entry) -> Iterator[tuple[Cause, str, str]]:
        old = self._a.setup(a)
        new = self._b.setup(b)
        # A reply names the model that gave it, a fallback perhaps. A failure has only the spec.
        both_replied = a.record.fault is None and b.record.fault is None
        is_other_model = self._a.model_mark(a) != self._b.model_mark(b)
        is_other_model |= both_replied and a.record.name != b.record.name
        for cause in _SETUP:
            if is_other_model if cause == "model" else old[cause] != new[cause]:
                yield cause, old[cause], new[cause]

    def _other_effects(self, a: Entry, b: Entry, has_parted: bool) -> bool:
        tell = partial(self._tell, at=Pair(a, b))
        old = self._a.asked(a)
        new = self._b.asked(b)
        if new.kind is Kind.MCP or (new.kind is Kind.STEP and new.name in _PREPARE_A_REQUEST):
            return False
        name = new.name or new.kind
        arguments = self._a.arguments(a), self._b.arguments(b)
        labels_differ = bool(old.label and new.label) and old.label != new.label
        if arguments[0] != arguments[1] or labels_differ:
            if not has_parted:
                summary = f"{new.agent} gave {name} other arguments."
                tell("input", summary, a=arguments[0], b=arguments[1])
            return True

        ours = "\n".join([self._a.outcome(a), *self._a.written(a)])
        theirs = "\n".join([self._b.outcome(b), *self._b.written(b)])
        if ours == theirs:
            return False
        if new.kind in _CHANCES:
            tell("chance", _CHANCES[new.kind].format(agent=new.agent), a=ours, b=theirs)
        elif new.kind is Kind.ASK:
            tell("person", f"A person gave {new.agent} another answer.", a=ours, b=theirs)
        elif self._a.approval(a) != self._b.approval(b):
            tell("person", f"A person settled the call of {name} otherwise.", a=ours, b=theirs)
        elif _code_of(old) != _code_of(new):
            tell("tools", f"{name} has other code, and gave another result.", a=ours, b=theirs)
        elif old.digest == new.digest:
            tell("result", f"{name} gave another result for the same arguments.", a=ours, b=theirs)
        elif not has_parted:
            tell("input", f"{name} was given other files, state or text.", a=ours, b=theirs)
        return True


def _code_of(item: Record) -> object:
    return item.spec if item.kind is Kind.TOOL else (item.info or {}).get("source")


def _doing(entry: Entry) -> str:
    item = entry.record
    if item.kind is Kind.MODEL:
        return f"{item.agent} asks its model"
    return f"{item.agent} calls {item.name or item.kind}"


def _ending(trace: Trace) -> str:
    return "\n".join(filter(None, [trace.row.status, stated(trace.state.fault)]))
