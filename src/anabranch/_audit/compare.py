"""Two runs side by side."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Generic, TypeVar

from anabranch._audit import calls, pairing
from anabranch._audit.calls import Call, Share
from anabranch._audit.changes import MOST_FILES, Change, change_of
from anabranch._audit.partings import Parting, Reading, Walk, text_of
from anabranch._audit.report import Report, Spent, abridged, money, quoted, table
from anabranch._audit.trace import Trace
from anabranch._run.journal.trails import Entry
from anabranch._run.stored import status_of
from anabranch._run.summary import stated
from anabranch._session import graph
from anabranch._text import brief, count
from anabranch.stores._protocol import Status

T = TypeVar("T")

_PARTINGS_SHOWN = 5


@dataclass(frozen=True)
class Pair(Generic[T]):
    """What each run has in one place, or None."""

    a: T | None
    b: T | None
    same: bool


@dataclass(frozen=True)
class Said:
    """A chunk of the conversation. `by` is its author, or the tool whose result it is."""

    kind: str
    by: str
    text: str
    node: str
    failed: bool
    reused: bool


@dataclass(frozen=True)
class Made:
    """A call, and what it gave."""

    call: Call
    text: str


@dataclass(frozen=True)
class Compared:
    """One of the two runs. `reused` is what the calls that it took from earlier runs had cost."""

    run: str
    flow: str
    status: Status
    error: str | None
    seconds: float
    usage: Spent
    reused: Spent


@dataclass(frozen=True)
class Comparison(Report):
    """Where two runs part, the first place first, and then all of both side by side.

    `conversation` and `files` are those of the results or, for a run that has none, of where it
    stopped. `calls` has those of discarded branches too. `files` leads from `a` to `b`.
    """

    a: Compared
    b: Compared
    partings: tuple[Parting, ...]
    conversation: tuple[Pair[Said], ...]
    calls: tuple[Pair[Made], ...]
    files: tuple[Change, ...]
    agents: tuple[Pair[Share], ...]

    def _lines(self) -> Iterator[str]:
        for letter, run in ("A", self.a), ("B", self.b):
            error = f": {brief(run.error)}" if run.error else ""
            yield f"{letter} is {run.run} ({run.flow}, {run.status}{error})."
        yield from ("", *self._partings())
        yield from ("", "Conversation", *abridged(list(_conversation(self.conversation))))
        if self.files:
            changed = [f"  {file.status:7}  {file.path}" for file in self.files]
            yield from ("", "Files, from A to B", *abridged(changed))
        yield from ("", *self._costs())

    def _partings(self) -> Iterator[str]:
        if not self.partings:
            yield "They do not part: the same calls gave the same results."
        for at, parting in enumerate(self.partings[:_PARTINGS_SHOWN]):
            opening = "Also" if at else "They first part"
            yield f"{opening}{_place(parting)} ({parting.cause}): {parting.summary}"
            yield from abridged(quoted(parting.diff, 2)) if parting.diff else ()
        if (rest := len(self.partings) - _PARTINGS_SHOWN) > 0:
            yield f"… {rest:,} more, which the JSON form has"

    def _costs(self) -> Iterator[str]:
        rows = [["agent", "A calls", "B calls", "A tokens", "B tokens", "A cost", "B cost"]]
        for pair in self.agents:
            name = next(share.name for share in (pair.a, pair.b) if share)
            figures = zip(_figures(pair.a), _figures(pair.b), strict=True)
            rows.append([name, *(cell for both in figures for cell in both)])
        yield from abridged(table(rows, right=range(1, 7)))
        for letter, run in ("A", self.a), ("B", self.b):
            reused = f", and reused {run.reused}" if run.reused.requests else ""
            yield f"{letter} spent {run.usage}{reused}."


def _place(parting: Parting) -> str:
    sides = ("A", parting.a.call), ("B", parting.b.call)
    made = [(letter, call) for letter, call in sides if call]
    if not made:
        return ""
    ids = " and ".join(f"{call.id} of {letter}" for letter, call in made)
    return f" on branch {made[-1][1].branch}, at call {ids}"


def _figures(share: Share | None) -> list[str]:
    if share is None:
        return ["", "", ""]
    return [f"{share.calls:,}", f"{share.usage.tokens:,}", money(share.usage.cost)]


def _conversation(pairs: Sequence[Pair[Said]]) -> Iterator[str]:
    for same, group in groupby(pairs, key=lambda pair: pair.same):
        stretch = list(group)
        if same:
            reused = sum(any(one and one.reused for one in (p.a, p.b)) for p in stretch)
            remark = f", {reused:,} reused" if reused else ""
            yield f"  =  {count(len(stretch), 'turn')} alike{remark}"
            continue
        for pair in stretch:
            for letter, said in ("A", pair.a), ("B", pair.b):
                if said is not None:
                    remark = " (reused)" if said.reused else ""
                    yield f"  {letter}  {said.by}{remark}: {brief(said.text)}"


def compare(a: Trace, b: Trace) -> Comparison:
    ours = Reading(a)
    theirs = Reading(b)
    walk = Walk(ours, theirs)
    made = [_made_pair(_made(ours, pair.a), _made(theirs, pair.b)) for pair in walk.pairs]
    turns = pairing.aligned(_said(a), _said(b), _gist)
    changed = sorted(b.ends[0].tree.changes(a.ends[0].tree), key=lambda change: change[0])
    return Comparison(
        a=_compared(a),
        b=_compared(b),
        partings=tuple(walk.partings),
        conversation=tuple(Pair(x, y, _gist(x) == _gist(y)) for x, y in turns),
        calls=tuple(made),
        files=tuple(change_of(*one, at < MOST_FILES) for at, one in enumerate(changed)),
        agents=tuple(_shares(a, b)),
    )


def _compared(trace: Trace) -> Compared:
    state = trace.state
    status = status_of(trace.row)
    error = stated(state.fault)
    return Compared(
        trace.id, state.flow, status, error, state.seconds, trace.row.usage, state.reused
    )


def _made(reading: Reading, entry: Entry | None) -> Made | None:
    return None if entry is None else Made(reading.calls[entry.key], reading.outcome(entry))


def _made_pair(a: Made | None, b: Made | None) -> Pair[Made]:
    return Pair(a, b, a is not None and b is not None and a.text == b.text)


def _said(trace: Trace) -> list[Said]:
    turns = []
    for chunk, node, _ in graph.conversation(trace.ends[0]):
        shown = trace.final(node)
        maker = trace.made_by.get(shown)
        reused = maker is not None and maker.record.reused
        by = chunk.detail.tool or chunk.author
        turns.append(Said(chunk.kind, by, text_of(chunk), shown, chunk.detail.failed, reused))
    return turns


def _gist(said: Said | None) -> object:
    return said and (said.kind, said.text)


def _shares(a: Trace, b: Trace) -> Iterator[Pair[Share]]:
    ours = {share.name: share for share in calls.spending(a).agents}
    theirs = {share.name: share for share in calls.spending(b).agents}
    for name in ours | theirs:
        old = ours.get(name)
        new = theirs.get(name)
        yield Pair(old, new, old is not None and new is not None and old.usage == new.usage)
