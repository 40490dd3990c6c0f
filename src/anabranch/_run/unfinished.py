"""What a thread keeps of a turn that did not finish: one that failed, was stopped or was given up.

Mostly nothing. Its message may be the very cause, as one that a guardrail refuses or that no model
can hold, and would then fail every later turn. But if it paid a refund and then failed, the user
will ask again, and a model that knew nothing of it would pay again. So a turn that began a call
that is not repeatable, or that asked a person, stays in the conversation up to its last call, and
each such call gets a result that says what is known of it.
"""

from __future__ import annotations

import json

from anabranch._run.journal.trails import Trail, read_entries, steps_of, trails_of
from anabranch._run.record import label_of, normal_arguments
from anabranch._run.states import Kind
from anabranch._run.stored import StoredRun
from anabranch._session.chunk import ChunkData, Detail
from anabranch._session.decoding import load_graph
from anabranch._session.graph import Node
from anabranch._session.session import Session, apply, node_of, session_of
from anabranch._session.step import Step
from anabranch._text import brief
from anabranch.stores._transfer import reader

NOT_MADE = "This call did not happen: the conversation went on without it."
UNKNOWN = "This call began and gave no result. It may have taken effect: check before a retry."
_UNANSWERED = "This question was not answered."
_HEADING = "The last turn did not finish. These of its calls are not shown above:"
_LONGEST_RESULT = 1000


def what_stands(run: StoredRun) -> Session | None:
    """The Session for the next turn to follow, unless the thread is to forget this one."""
    effects = _effects_of(run)
    calls = [trail for trail in effects if trail.record.kind in (Kind.TOOL, Kind.ASK)]
    weighty = [trail for trail in calls if trail.once or trail.waits_on]
    if not weighty:
        return None
    steps = steps_of(run.store, (trail.record for trail in effects))
    results = {trail.key: steps[trail.record.node] for trail in calls if trail.record.node}

    # The record of a call that was cut short names no Session, but the model's turn is one.
    tips = [id for id, step in steps.items() if step.op == "call"]
    records = [entry.record for t in calls for entry in (t.first, t.result, t.waits_on) if entry]
    tips += [id for record in records for id in (record.input, record.node) if id]
    line = _main_line(run, tips)
    session = session_of(line[-1])
    shown = {node.step.receipt for node in line if node.step.receipt}
    untold = [t for t in calls if t.key not in results or results[t.key].receipt not in shown]
    if line[-1].step.op == "call":
        session = _with_results(session, line[-1].step.chunks[0], untold, results)
    lines = [_described(trail, results.get(trail.key)) for trail in untold if trail in weighty]
    return session.say("\n".join([_HEADING, *lines]), author="system") if lines else session


def up_to_last_call(run: StoredRun) -> Node | None:
    """What stands, as far as a model's last call. After that may come an unchecked answer."""
    session = what_stands(run)
    node = None if session is None else node_of(session)
    while node is not None and not _answers_a_model(node):
        node = None if node.id == run.state.input else node.parents[0]
    return node


def _effects_of(run: StoredRun) -> list[Trail]:
    """All that it did, less the tries whose place another try has taken."""
    trails = trails_of(read_entries(run.store, run.id)).values()
    replaced = {trail.record.origin for trail in trails}
    return [trail for trail in trails if trail.key not in replaced]


def _main_line(run: StoredRun, tips: list[str]) -> list[Node]:
    """From the run's input to the furthest of these Sessions in the conversation itself.

    If that is within a model's calls, the line ends on the model's turn, with none of the results.
    """
    start = run.state.input or ""
    nodes = load_graph([start, *tips], reader(run.store), run.store)
    for tip in sorted((nodes[id] for id in tips), key=lambda node: -node.generation):
        if line := _line_between(nodes[start], tip):
            while _answers_a_model(line[-1]) and len(line) > 1:
                line.pop()
            return line
    return [nodes[start]]


def _line_between(start: Node, tip: Node) -> list[Node]:
    """Empty if the tip is on a branch, in a delegated task or in another conversation."""
    line = [tip]
    while line[-1].generation > start.generation and line[-1].step.op != "delegate":
        line.append(line[-1].parents[0])
    return line[::-1] if line[-1] == start and tip.branch == start.branch else []


def _answers_a_model(node: Node) -> bool:
    chunks = node.step.chunks
    return bool(chunks) and chunks[-1].kind == "tool_result" and chunks[-1].detail.index is not None


def _with_results(
    session: Session, turn: ChunkData, untold: list[Trail], results: dict[str, Step]
) -> Session:
    """Answers the calls of a model's turn, and takes them from `untold`."""
    for index, call in enumerate(turn.detail.calls):
        named = call.name, label_of(normal_arguments(call.arguments))
        same = [trail for trail in untold if (trail.record.name, trail.record.label) == named]
        if not same:  # it was never reached, or it is a workflow, whose own calls are on record
            continue
        untold.remove(same[0])
        step = results.get(same[0].key)
        if step is None or step.chunks[-1].detail.index != index:
            detail = Detail(tool=call.name, index=index, failed=step is None)
            chunk = ChunkData("tool_result", turn.author, _outcome(same[0], step), detail)
            step = Step("tool", (chunk,))
        session = apply(session, step)
    return session


def _outcome(trail: Trail, result: Step | None) -> str:
    if result is not None:
        return result.chunks[-1].text
    if trail.record.kind is Kind.ASK:
        return _UNANSWERED
    return NOT_MADE if trail.waits_on and not trail.once else UNKNOWN


def _described(trail: Trail, result: Step | None) -> str:
    """One line. What a tool returned is quoted, so that it cannot pass for a line of ours."""
    details = (trail.waits_on or trail.first).record.info or trail.record.info or {}
    is_a_question = trail.record.kind is Kind.ASK
    what = details.get("question" if is_a_question else "args", "")
    outcome = _outcome(trail, result)
    if result is not None:
        outcome = f"It gave {json.dumps(brief(outcome, _LONGEST_RESULT), ensure_ascii=False)}."
    name = "A question:" if is_a_question else trail.record.name
    return f"- {name} {brief(what, _LONGEST_RESULT)} {outcome}"
