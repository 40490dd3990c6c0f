"""Examples for an agent: from the cases' labels, and from its turns in runs that scored well."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from anabranch._flow.agent.examples import input_of
from anabranch._flow.workflow import Workflow
from anabranch._session.session import node_of
from anabranch._session.values import dump_as_input
from anabranch.errors import UsageError
from anabranch.evals._trials import Sample
from anabranch.optim._bench import Bench, Tested, pairs_of, plain
from anabranch.optim._turns import Turn

NEAREST = 4
MAX_POOL = 2000
MAX_LENGTH = 4000
"""In characters, of an input and its answer together."""
_FIXED = 8
_MOST_CLASSES = 16

Pair = list[Any]


def parameter_of(owner: str) -> str:
    return f"{owner}.examples".lstrip(".")


def sole_answerer(tested: Sequence[Tested]) -> Turn | None:
    """A turn of the agent that reads each case as it is and gives the result, if one does."""
    last = [(one, turn) for one in tested for turn in one.turns if turn.is_last]
    reads_the_case = all(turn.given == _input(one.sample, turn) for one, turn in last)
    is_always_the_same = len({turn.owner for _, turn in last}) == 1
    return last[0][1] if reads_the_case and is_always_the_same else None


def _input(sample: Sample, turn: Turn) -> str:
    return input_of(node_of(sample.case.session), turn.author)


def from_labels(bench: Bench, answerer: Turn) -> list[Pair]:
    """It needs no run, so every case to learn from can be one."""
    found = ((one, _input(one, answerer), one.case.expected) for one in bench.learning)
    return _usable(bench, answerer.owner, found)


def from_turns(bench: Bench, owner: str, tested: Sequence[Tested]) -> list[Pair]:
    """Its answers in the best runs. Where it had the last word in another run, the label."""
    scores = [one.score for one in tested]
    good = max(scores) if max(scores) > min(scores) else bench.full_marks
    found = []
    for one in tested:
        own = [turn for turn in one.turns if turn.owner == owner]
        # A workflow that passes on only an answer's text leaves no lineage to tell by.
        for turn in [turn for turn in own if turn.led_to_the_end] or own:
            if one.score >= min(good, bench.full_marks):
                found.append((one.sample, turn.given, turn.answer))
            elif turn.is_last:
                found.append((one.sample, turn.given, one.sample.case.expected))
    return _usable(bench, owner, found)


def _usable(bench: Bench, owner: str, found: Iterable[tuple[Sample, str, object]]) -> list[Pair]:
    agent: Any = bench.flows[owner].flow
    pairs: dict[str, Pair] = {}
    for sample, given, answer in found:
        if len(pairs) == MAX_POOL:
            break
        if answer is not None and (pair := _fitted(agent, given, answer)):
            bench.note_origin(pair[0], sample)
            pairs.setdefault(plain(given), pair)
    return list(pairs.values())


def _fitted(agent: Workflow[Any], given: str, answer: object) -> Pair | None:
    """None if the agent could not give this answer: a label may be anything that a score reads."""
    for meant in _readings(answer):
        with suppress(UsageError):
            text = dump_as_input(meant)
            Workflow.with_parameters(agent, {"examples": [(given, meant)]})
            return [given, json.loads(text)] if len(given) + len(text) <= MAX_LENGTH else None
    return None


def _readings(answer: object) -> list[object]:
    """A label from a CSV file is text, whatever the type of the answer."""
    with suppress(ValueError, RecursionError):
        if isinstance(answer, str) and not isinstance(data := json.loads(answer), str):
            return [data, answer]
    return [answer]


def arrangements(own: Any, found: list[Pair]) -> Iterator[tuple[str, Any]]:
    """Ways to show the user's `own` examples with those found: in words, and as a parameter."""
    mine = pairs_of(own)
    known = {plain(given) for given, _ in mine}
    new = [pair for pair in found if plain(pair[0]) not in known]
    if not new:
        return
    pool = [*mine, *new]
    k = own["k"] if isinstance(own, dict) else NEAREST
    if len(pool) > k:
        yield f"the {k} nearest of {len(pool):,}", {"k": k, "pairs": pool}
    if not isinstance(own, dict):  # else the user's own are too many to show
        fixed = [*mine, *_varied(new)]
        yield f"a fixed set of {len(fixed)}", fixed


def _varied(pairs: list[Pair]) -> list[Pair]:
    """A few with different answers: one of each, if there are few kinds."""
    by_answer: dict[str, list[Pair]] = {}
    for pair in pairs:
        by_answer.setdefault(json.dumps(pair[1]), []).append(pair)
    size = max(_FIXED, len(by_answer)) if len(by_answer) <= _MOST_CLASSES else _FIXED
    in_turn = [pair for row in zip_longest(*by_answer.values()) for pair in row if pair]
    return in_turn[:size]
