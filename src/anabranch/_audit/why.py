"""Which branch produced the result, by what decisions, and what was thrown away."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from anabranch import _editions
from anabranch._audit.report import Report, Spent, abridged, money, quoted, short, table
from anabranch._audit.trace import Trace, failure, spent, wording
from anabranch._files.tree import Tree
from anabranch._run.journal.trails import Entry
from anabranch._run.record import Site
from anabranch._run.states import VOID, Kind, Phase, Stage
from anabranch._run.stored import status_of
from anabranch._run.summary import stated
from anabranch._run.verdicts import VERBS, Verdict
from anabranch._session import graph
from anabranch._session.graph import Node
from anabranch._session.merge_files import merge_files
from anabranch._session.state import clashes_in
from anabranch._session.usage import NOTHING, Usage
from anabranch._text import brief, count
from anabranch.stores._index import spelled
from anabranch.stores._protocol import Status


@dataclass(frozen=True)
class Step:
    """One step towards the result. All of an agent's consecutive turns are one step."""

    kind: Literal[
        "agent", "tool", "decision", "approval", "merge", "summary", "recall", "commit", "failure"
    ]
    by: str
    """The agent, selector or person."""
    branch: str
    node: str
    text: str
    """What was answered, called, chosen, settled or merged."""
    reason: str = ""
    tools: tuple[str, ...] = ()
    usage: Spent = field(default_factory=Usage)


@dataclass(frozen=True)
class Discarded:
    """A branch that is not in the result's lineage. `node` and `text` are its last."""

    branch: str
    node: str
    agents: tuple[str, ...]
    text: str
    error: str | None
    usage: Spent
    seconds: float


@dataclass(frozen=True)
class Failure:
    """What ended a run. `node` is the last Session that the failing workflow had got to."""

    error: str
    agent: str
    branch: str
    node: str
    traceback: str
    """The frames of the user's code. This and `agent` are empty where they were not recorded."""


@dataclass(frozen=True)
class Why(Report):
    """The way to a run's result or, while it has none, to where it stopped."""

    run: str
    status: Status
    result: str | None
    branch: str | None
    path: tuple[Step, ...]
    discarded: tuple[Discarded, ...]
    usage: Spent
    discarded_usage: Spent
    failure: Failure | None = None
    thread: str | None = None
    tags: dict[str, str] = field(default_factory=dict)

    def _lines(self) -> Iterator[str]:
        if self.result is None:
            yield f"Run {self.run} is {self.status} and has no result. The path so far:"
        else:
            yield f"Run {self.run} gave {short(self.result)}, on branch {self.branch}."
        if self.thread is not None:
            yield f"It is a turn of thread {self.thread}."
        if self.tags:
            yield f"Its tags: {' '.join(spelled(self.tags))}"
        yield ""
        rows = [[short(s.node), s.branch, s.kind, s.by, told(s)] for s in self.path]
        yield from abridged(table(rows)) or ["No agent or tool had a part in it."]
        if (failed := self.failure) is not None:
            inside = f" in {failed.agent}" if failed.agent else ""
            yield ""
            yield f"It failed{inside}, at {short(failed.node)} on branch {failed.branch}:"
            yield from quoted(f"{failed.error}\n{failed.traceback}", 2)
        if self.discarded:
            yield ""
            yield f"Discarded {count(len(self.discarded), 'branch', 'branches')}:"
            rows = [
                [
                    short(lost.node),
                    lost.branch,
                    count(lost.usage.tokens, "token"),
                    money(lost.usage.cost),
                    f"{lost.seconds:.1f} s",
                    brief(lost.error or lost.text, 70),
                ]
                for lost in self.discarded
            ]
            yield from abridged(table(rows, right=(2, 3, 4)))
        yield ""
        yield f"Spent {self.usage}."
        if self.discarded:
            yield f"Of that, on discarded branches: {self.discarded_usage}."


def told(step: Step) -> str:
    line = brief(step.text)
    if step.kind == "agent" and step.tools:
        used = Counter(step.tools).items()
        tools = ", ".join(name if times == 1 else f"{name} x{times}" for name, times in used)
        line = f"[{tools}] {line}"
    if step.reason:
        line += f": {brief(step.reason, 300)}"
    return line


def why(trace: Trace) -> Why:
    lost = discarded(trace)
    result = trace.result
    return Why(
        trace.id,
        status_of(trace.row),
        trace.state.node,
        result.branch if result else None,
        tuple(_path(trace)),
        lost,
        trace.row.usage,
        sum((branch.usage for branch in lost), NOTHING),
        failure_of(trace),
        trace.state.thread,
        trace.state.tags,
    )


def failure_of(trace: Trace) -> Failure | None:
    fault = trace.state.fault
    if fault is None:
        return None
    site = fault.site or Site()
    node = trace.ends[0]
    return Failure(stated(fault) or "", site.agent, node.branch, node.id, site.traceback)


def _path(trace: Trace) -> list[Step]:
    """Walks the lineage, with what people and selectors said about each Session around it."""
    steps: list[Step] = []
    acted_on, waiting = verdicts(trace)
    asides = _asides(trace)
    tip = ""  # the latest Session of the last step, while that is an agent's and may go on
    on_path = {node.id: node for node in trace.lineage(trace.ends)}
    for node in on_path.values():
        if trace.roles[node.id] == "earlier":
            continue
        steps += acted_on.get(node.id, ())
        made = None if node is trace.input else _step(trace, node)
        follows_tip = bool(node.parents) and node.parents[0].id == tip
        if made is not None:
            if made.kind == "summary":
                made = _absorb_drafts(steps, made, node)
            if follows_tip:
                made = _absorb_last_turn(steps, made)
            steps.append(made)
        is_an_agents = made is not None and made.kind == "agent"
        sends_it_back = follows_tip and node.step.op == "feedback"
        if is_an_agents or sends_it_back:
            tip = node.id
        steps += remarks(trace, node)
        steps += waiting.get(node.id, ())
        for aside in asides.get(node.id, ()):
            if aside.id not in on_path:
                steps += acted_on.get(aside.id, ())
                steps += remarks(trace, aside)
    return steps


def _absorb_drafts(steps: list[Step], summary: Step, node: Node) -> Step:
    """A summary's drafts come just before it, and are no steps of their own."""
    drafts = {draft.id for draft in node.parents[1:]}
    while steps and steps[-1].kind == "agent" and steps[-1].node in drafts:
        draft = steps.pop()
        summary = replace(summary, usage=summary.usage + draft.usage)
    return summary


def _absorb_last_turn(steps: list[Step], made: Step) -> Step:
    """Takes the last step into this one, if both are the same agent's."""
    if not steps or (steps[-1].kind, steps[-1].by) != (made.kind, made.by):
        return made
    last = steps.pop()
    return replace(made, tools=last.tools + made.tools, usage=last.usage + made.usage)


def _asides(trace: Trace) -> dict[str, list[Node]]:
    """By the Session that they hang from. A call that a person refused may be one."""
    asides: dict[str, list[Node]] = defaultdict(list)
    hosts: dict[str, str] = {}
    for node in trace.nodes:
        if trace.roles[node.id] == "aside":
            above = trace.parents(node)[0].id
            hosts[node.id] = hosts.get(above, above)
            asides[hosts[node.id]].append(node)
    return asides


def _step(trace: Trace, node: Node) -> Step | None:
    op = node.step.op
    chunks = node.step.chunks
    entry = trace.made_by.get(node.id)
    usage = spent(entry.record) if entry else NOTHING
    where = node.branch, node.id
    if op == "merge":
        return Step("merge", "", *where, merged(trace, node))
    if op == "summary":
        replaced = count(node.meta["end"] - node.meta["start"], "chunk")
        return Step("summary", chunks[0].author, *where, f"replaced {replaced}")
    if op in ("recall", "commit"):
        facts = count(len(node.meta.get("items", ())), "fact")
        by = entry.record.agent if entry else ""
        return Step("recall" if op == "recall" else "commit", by, *where, facts, usage=usage)
    if op not in ("call", "answer", "tool"):
        return None
    chunk = chunks[-1]
    if op != "tool":
        return Step("agent", chunk.author, *where, wording(chunk), usage=usage)
    detail = chunk.detail
    was_called_by_an_agent = detail.index is not None
    if was_called_by_an_agent:
        return Step("agent", chunk.author, *where, "", tools=(detail.tool,), usage=usage)
    edited = edited_arguments(node)
    call = "".join(f"{call.name}({edited or call.arguments})" for call in detail.calls)
    return Step("tool", chunk.author, *where, call, tools=(detail.tool,))


def edited_arguments(node: Node) -> str | None:
    """What a tool really ran with, if a person changed what was asked for."""
    return node.meta.get("args") if node.step.op == "tool" else None


def merged(trace: Trace, node: Node) -> str:
    """What a merge took. It does not record whose files won, so that is worked out again."""
    receiver, *branches = node.parents
    names = graph.labels(receiver, branches)
    parts = []
    if node.tree.conflicts:
        parts.append(f"{count(len(node.tree.conflicts), 'file')} in conflict")
    if clashes := clashes_in(node.state):
        parts.append(f"{count(len(clashes), 'field')} of state in conflict")
    if node.meta.get("chunks") == "answers":
        parts.append("answers only")
    same = [at for at, parent in enumerate(node.parents) if parent.tree == node.tree]
    has_only_some_parents_files = 0 < len(same) < len(node.parents)
    if has_only_some_parents_files and _merged_files(trace, node) != node.tree:
        winner = [receiver.branch, *names][same[0]]
        parts.append(f"files only from {winner}")
    parts.append(f"merged {', '.join(names) or 'nothing'}")
    return "; ".join(parts)


def _merged_files(trace: Trace, node: Node) -> Tree:
    """The files of a merge's parents, combined by the rules that the run began under."""
    context = copy_context()
    context.run(_editions.in_force.set, _editions.edition(trace.state.edition))
    return context.run(merge_files, node.parents[0], node.parents[1:])


def remarks(trace: Trace, node: Node) -> Iterator[Step]:
    """The decisions that were made about a Session, and the calls that failed on it."""
    for entry in trace.notes.get(node.id, ()):
        item = entry.record
        if error := failure(item):
            void = trace.by_key.get(entry.key_in(VOID))
            again = "tried afresh on resume" if void and not void.record.value else ""
            yield Step("failure", item.agent, node.branch, node.id, error, again, (), spent(item))
        elif item.kind is Kind.DECISION:
            yield decision(node, item.value)


def decision(node: Node, note: dict[str, Any]) -> Step:
    if "question" in note:
        text = f"{note['question']} {'yes' if note['choice'] else 'no'}"
    else:
        text = f"chose {note['choice']} from {', '.join(note['options'])}"
    return Step("decision", note["selector"], node.branch, node.id, text, note["reason"])


def verdicts(trace: Trace) -> tuple[dict[str, list[Step]], dict[str, list[Step]]]:
    """What people settled: by the Session that came of it, and else by the one that waits."""
    acted_on: dict[str, list[Step]] = defaultdict(list)
    waiting: dict[str, list[Step]] = defaultdict(list)
    for entry in trace.entries:
        if entry.phase.stage is not Stage.SETTLED:
            continue
        asked = trace.by_key[entry.key_in(entry.phase.at(Stage.PENDING))]
        latest = (trace.latest(entry) or asked).record
        node = trace.place(latest) or trace.input
        steps = acted_on if latest.node else waiting
        step = _approval(entry, asked, node)
        if (problem := _objection(trace, asked)) is not None:
            step = _refused(step, entry.record.value, problem)
        steps[node.id].append(step)
    return acted_on, waiting


def _objection(trace: Trace, asked: Entry) -> str | None:
    """Why the word on this note did not fit. The note that asks again says so."""
    attempt, _, round = asked.phase.detail.partition(":")[2].partition(".")
    next_round = Phase.pending(asked.phase.topic, int(attempt), int(round) + 1)
    again = trace.by_key.get(asked.key_in(next_round))
    return None if again is None else (again.record.info or {}).get("problem", "")


def _refused(step: Step, word: Verdict, problem: str) -> Step:
    subject = step.text.partition(" ")[2]
    what = f"the answer {word['value']} to" if "value" in word else "the change to"
    return replace(step, text=f"was refused {what} {subject}", reason=problem)


def _approval(settled: Entry, asked: Entry, node: Node) -> Step:
    word: Verdict = settled.record.value
    info = asked.record.info or {}
    tool = settled.record.name
    arguments = word.get("args", info.get("args", ""))
    subject = info["question"] if asked.phase.topic == "question" else f"{tool}({arguments})"
    return Step(
        kind="approval",
        by=word["by"] or "a person",
        branch=node.branch,
        node=node.id,
        text=f"{VERBS[word['action']]} {subject}",
        reason=_reason(word),
        tools=(tool,) if tool else (),
    )


def _reason(word: Verdict) -> str:
    if "value" in word:
        answer = json.loads(word["value"])
        return answer if isinstance(answer, str) else str(word["value"])
    if "args" in word:
        return "the arguments were changed"
    return word.get("reason") or ""


def discarded(trace: Trace) -> tuple[Discarded, ...]:
    """A branch here is a connected piece of the discarded graph that has one label."""
    pieces: dict[str, list[Node]] = {}
    starts: list[list[Node]] = []
    for node in trace.nodes:
        if trace.roles[node.id] == "discarded":
            above = trace.parents(node)
            keeps_its_label = bool(above) and node.step.branch is None
            piece = pieces.get(above[0].id) if keeps_its_label else None
            if piece is None:
                piece = []
                starts.append(piece)
            piece.append(node)
            pieces[node.id] = piece
    found = (_summed(trace, piece) for piece in starts)
    return tuple(branch for branch in found if branch)


def _records(trace: Trace, nodes: Iterable[Node]) -> Iterator[Entry]:
    for node in nodes:
        if entry := trace.made_by.get(node.id):
            yield entry
        yield from trace.notes.get(node.id, ())


def _without_asides(piece: list[Node]) -> list[Node]:
    """What a selector said about a branch is not what the branch said."""
    asides: set[str] = set()
    for node in piece:
        if node.step.op == "aside" or (node.parents and node.parents[0].id in asides):
            asides.add(node.id)
    return [node for node in piece if node.id not in asides]


def _summed(trace: Trace, piece: list[Node]) -> Discarded | None:
    items = [entry.record for entry in _records(trace, piece)]
    if not items:
        return None
    own = _without_asides(piece) or piece
    said = next((node.step.chunks[-1] for node in reversed(own) if node.step.chunks), None)
    return Discarded(
        piece[0].branch,
        own[-1].id,
        tuple(dict.fromkeys(item.agent for item in items)),
        wording(said) if said else "",
        failure(items[-1]),
        sum(map(spent, items), NOTHING),
        sum(item.seconds for item in items),
    )
