"""What the viewer shows of evaluations and optimisations, read from the store alone."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import Literal

from msgspec.structs import replace

from anabranch._audit.report import Spent
from anabranch._run import faults
from anabranch._run.listing import find_runs
from anabranch._run.stored import StoredRun, load_session
from anabranch._run.summary import stated
from anabranch._text import brief
from anabranch._web.listing import from_hit
from anabranch.errors import BudgetExceeded, NotFound, StoreError, UsageError
from anabranch.evals import _statistics, _stored
from anabranch.evals._row import Trial
from anabranch.evals._stored import Evaluation
from anabranch.optim import _history
from anabranch.stores._index import Tags
from anabranch.stores._protocol import RunRow, Status, Store

PAGE = 20

_CELL = 300
_KEPT_FIGURES = 500


@dataclass(frozen=True)
class Figures:
    """`score` is an evaluation's mean or an optimisation's best, and None while there is none."""

    score: float | None = None
    interval: tuple[float, float] | None = None
    original: float | None = None
    """The score that an optimisation began with."""
    made: int = 0
    """Trials that are scored, or attempts."""
    planned: int | None = None


@dataclass(frozen=True)
class Heading:
    """An evaluation or optimisation in the list, and at the top of its own page."""

    id: str
    kind: Literal["evaluation", "optimisation"]
    flow: str
    status: Status | Literal["stopped"]
    """An optimisation whose budget is spent is `stopped`. Only its run counts that as failing."""
    error: str | None
    created: float
    usage: Spent
    tags: dict[str, str]
    figures: Figures


@dataclass(frozen=True)
class HeadingPage:
    """The newest that match. `older` is the `before` of the next page, if there is one."""

    items: list[Heading]
    older: str | None


@dataclass(frozen=True)
class Row:
    """One trial. Its texts are shortened, and its run has them whole."""

    run: str
    case: str
    expected: str
    repeat: int
    score: float
    answer: str
    feedback: str
    problem: str
    tokens: int
    cost: float | None


@dataclass(frozen=True)
class Table:
    """An evaluation's rows so far, by case and then by repeat. A search narrows only `rows`."""

    heading: Heading
    repeats: int
    passes: int
    rows: list[Row]


@dataclass(frozen=True)
class PairedCase:
    """A case's mean score in each of two reports, and the two trials that best show the change."""

    before: float
    after: float
    a: Row
    b: Row


@dataclass(frozen=True)
class Paired:
    """Report `b` less `a`, on the cases that both have. Those that fell furthest come first."""

    a: Heading
    b: Heading
    difference: float | None
    interval: tuple[float, float] | None
    unpaired: int
    cases: list[PairedCase]


@dataclass(frozen=True)
class Tried:
    """An `Attempt`, with a diff in place of each parameter that it changed."""

    number: int
    parent: int | None
    why: str
    outcome: str
    dropped: tuple[str, ...]
    score: float | None
    scores: tuple[float, ...]
    trials: tuple[str, ...]
    spent: Spent
    diffs: dict[str, str]


@dataclass(frozen=True)
class Optimisation:
    """Its attempts so far. `stopped` is why it ended, unless it failed."""

    heading: Heading
    stopped: str | None
    best: int | None
    attempts: list[Tried]


class Headings:
    """The list. Figures take reading a whole journal, so they are kept while a run lies still."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept = lru_cache(_KEPT_FIGURES)(lambda id, version: self._figures(id))

    def page(self, search: str, tags: Tags, before: str | None, kind: str | None) -> HeadingPage:
        found: list[StoredRun] = []
        for mark in _stored.TAGS, _history.TAGS:
            if kind in (None, *mark.values()):
                wanted = {**tags, **mark}
                found += find_runs(
                    self._store, search=search, tags=wanted, before=before, limit=PAGE + 1
                )
        found.sort(key=lambda run: run.row.created, reverse=True)
        items = [_heading(run, self._figures_of(run)) for run in found[:PAGE]]
        return HeadingPage(items, items[-1].id if len(found) > PAGE else None)

    def _figures_of(self, run: StoredRun) -> Figures:
        if run.status == "running":
            return self._figures(run.id)
        return self._kept(run.id, _version(run.row))

    def _figures(self, id: str) -> Figures:
        run = StoredRun.load(id, self._store)
        try:
            if _history.is_optimisation(run):
                return _search_figures(_history.read_history(run))
            evaluation = Evaluation(run)
            return _report_figures(evaluation, _rows_by_case(evaluation))
        except (StoreError, KeyError):  # damaged, or any run that a user gave the same tag
            return Figures()


def _version(row: RunRow) -> tuple[float, float, bytes]:
    return row.created, row.updated, row.data


def _spent_budget(run: StoredRun) -> str | None:
    """If it is an optimisation that ended on its budget, the words for that."""
    fault = run.state.fault
    if fault is None or run.status != "failed" or not _history.is_optimisation(run):
        return None
    return fault.message if isinstance(faults.revive(fault), BudgetExceeded) else None


def _heading(run: StoredRun, figures: Figures) -> Heading:
    state = run.state
    is_spent = _spent_budget(run) is not None
    return Heading(
        id=run.id,
        kind="optimisation" if _history.is_optimisation(run) else "evaluation",
        flow=state.flow.partition(":")[2] or state.flow,
        status="stopped" if is_spent else run.status,
        error=None if is_spent else stated(state.fault),
        created=run.row.created,
        usage=run.row.usage,
        tags={name: value for name, value in state.tags.items() if name not in _stored.TAGS},
        figures=figures,
    )


def _finite(interval: tuple[float, float]) -> tuple[float, float] | None:
    """One case gives no bounds, and JSON has no infinity."""
    return interval if all(map(math.isfinite, interval)) else None


def _scores(rows: list[Row]) -> list[float]:
    return [row.score for row in rows]


def _rows_by_case(evaluation: Evaluation) -> dict[str, list[Row]]:
    cases = {case.key: case for case in evaluation.plan.cases}
    rows: dict[str, list[Row]] = {}
    for trial in evaluation.trials({}):
        key = trial.tried.key
        rows.setdefault(key, []).append(_row(trial, _texts(trial, cases[key])))
    return rows


def _texts(trial: Trial, case: _stored.Listed) -> dict[str, str]:
    """By the names of a Row's fields. All are whole but the answer."""
    expected = "" if case.expected is None else case.expected
    if not isinstance(expected, str):
        expected = json.dumps(expected, ensure_ascii=False)
    return {
        "case": f"{case.name}: {case.text}" if case.name else case.text,
        "expected": expected,
        "answer": trial.tried.answer,
        "feedback": trial.marked.feedback,
        "problem": trial.problem,
    }


def _row(trial: Trial, texts: dict[str, str]) -> Row:
    return Row(
        run=trial.tried.run,
        repeat=trial.tried.repeat,
        score=trial.marked.value,
        tokens=trial.tried.usage.tokens,
        cost=trial.tried.usage.cost,
        **{name: brief(text, _CELL) for name, text in texts.items()},
    )


def _whole_answer(trial: Trial) -> str:
    """The evaluation has only the start of a long one."""
    start = trial.tried.answer
    if not start.endswith("…"):
        return start
    try:
        result = StoredRun.load(trial.tried.run, trial.store).state.node
    except NotFound:  # it was removed
        return start
    return load_session(result, store=trial.store).text if result else start


def _rows_with(words: list[str], evaluation: Evaluation) -> Iterator[Row]:
    """Those with this phrase anywhere in a text. That text is shown from just before it."""
    phrase = re.compile(r"\s+".join(map(re.escape, words)), re.IGNORECASE)
    cases = {case.key: case for case in evaluation.plan.cases}
    for trial in evaluation.trials({}):
        texts = _texts(trial, cases[trial.tried.key]) | {"answer": _whole_answer(trial)}
        hits = {name: hit for name, text in texts.items() if (hit := phrase.search(text))}
        if hits:
            yield _row(trial, texts | {name: from_hit(hit) for name, hit in hits.items()})


def _report_figures(evaluation: Evaluation, cases: dict[str, list[Row]]) -> Figures:
    planned = len(evaluation.plan.cases) * evaluation.plan.repeats
    scores = [_scores(rows) for rows in cases.values()]
    if not scores:
        return Figures(planned=planned)
    interval = _finite(_statistics.mean_interval(scores))
    return Figures(fmean(map(fmean, scores)), interval, made=sum(map(len, scores)), planned=planned)


def _search_figures(history: list[_history.Attempt]) -> Figures:
    best = _history.best_of(history)
    if best is None:
        return Figures()
    return Figures(best.score, original=history[0].score, made=len(history))


def _report(id: str, store: Store) -> tuple[Evaluation, Heading, dict[str, list[Row]]]:
    evaluation = Evaluation.load(id, store)
    cases = _rows_by_case(evaluation)
    return evaluation, _heading(evaluation.run, _report_figures(evaluation, cases)), cases


def table(id: str, search: str, store: Store) -> Table:
    evaluation, heading, cases = _report(id, store)
    rows = [row for of_case in cases.values() for row in of_case]
    passes = sum(row.score >= _statistics.PASS for row in rows)
    if words := search.split():
        rows = list(_rows_with(words, evaluation))
    return Table(heading, evaluation.plan.repeats, passes, rows)


def paired(a: str, b: str, store: Store) -> Paired:
    _, ours, before = _report(a, store)
    _, theirs, after = _report(b, store)
    keys = [key for key in after if key in before]
    unpaired = len(before.keys() ^ after.keys())
    if not keys:
        return Paired(ours, theirs, None, None, unpaired, [])
    cases = [_paired_case(before[key], after[key]) for key in keys]
    interval = _statistics.difference_interval(
        [_scores(after[key]) for key in keys], [_scores(before[key]) for key in keys]
    )
    difference = fmean(case.after - case.before for case in cases)
    cases.sort(key=lambda case: (case.after == case.before, case.after - case.before))
    return Paired(ours, theirs, difference, _finite(interval), unpaired, cases)


def _paired_case(before: list[Row], after: list[Row]) -> PairedCase:
    old = fmean(_scores(before))
    new = fmean(_scores(after))
    sign = (new > old) - (new < old)
    a = min(before, key=lambda row: sign * row.score)
    b = max(after, key=lambda row: sign * row.score)
    return PairedCase(old, new, a, b)


def optimisation(id: str, store: Store) -> Optimisation:
    run = StoredRun.load(id, store)
    if not _history.is_optimisation(run):
        raise UsageError(f"Run {id} is not an optimisation. Give another id.")
    history = _history.read_history(run)
    best = _history.best_of(history)
    result = run.state.node
    stopped = load_session(result, store=store).text if result else _spent_budget(run)
    heading = _heading(run, _search_figures(history))
    number = None if best is None else best.number
    return Optimisation(heading, stopped, number, [_tried(one) for one in history])


def _tried(attempt: _history.Attempt) -> Tried:
    changed = attempt.after.items()
    return Tried(
        number=attempt.number,
        parent=attempt.parent,
        why=attempt.why,
        outcome=attempt.outcome,
        dropped=attempt.dropped,
        score=attempt.score,
        scores=attempt.scores,
        trials=attempt.trials,
        spent=attempt.spent,
        diffs={name: replace(attempt, after={name: new}).diff for name, new in changed},
    )
