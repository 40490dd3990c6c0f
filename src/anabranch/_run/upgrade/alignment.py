"""Which of a scope's recorded calls a call of the new code corresponds to.

It is a diff in which one side is read as it happens. A new call takes, in this order:

1. the next old call with its name and label;
2. the next old call that it could be an edit of: the same name with another label, or an agent or
   workflow under a name that the new code does not have. `_may_be_edited` has the limits;
3. none, and so it was inserted.

In a loop the same names come round again, and a call that was inserted or removed must not shift
every later reply by one turn. So the calls that hold a person's word, or an effect that cannot be
repeated, are *anchors*: what stood before an anchor is out of reach once that has been matched.

Taking an edit or passing over an anchor is a guess. If the new code later makes the very call that
was guessed away, that is a `Lesson`, and the translation starts again without that guess.
"""

from __future__ import annotations

from bisect import bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from anabranch._run.journal.places import Place
from anabranch._run.record import fingerprint, label_of
from anabranch._run.states import Kind
from anabranch._run.upgrade.renaming import Voice, old_names
from anabranch._session import graph
from anabranch._session.graph import Node


class Sort(Enum):
    LAYER = auto()
    """An agent or a workflow. It can be renamed."""
    CALL = auto()
    """A tool or a step."""
    QUESTION = auto()
    FIXED = auto()
    """Any other call of the library's."""


class Manner(Enum):
    """How a scope makes its calls."""

    IN_TURN = auto()
    FREELY = auto()
    """From async code: in order, but perhaps several at once."""
    AS_BRANCHES = auto()
    """All at once, in an order that means nothing."""


class Sketch(NamedTuple):
    """What a call is recognised by, beside its name. A label of None matches any."""

    sort: Sort
    label: bytes | None = None
    words: bytes | None = None
    """A digest of an agent's instructions, or of a question."""
    items: frozenset[bytes] = frozenset()
    """Of a branch of a `map`: the labels of all its branches."""


FIXED = Sketch(Sort.FIXED)
LAYER = Sketch(Sort.LAYER)

_REFUTATIONS = 3

Identity: TypeAlias = tuple[str, bytes | None]
"""A name and a label. With None, the name alone."""


def agent_sketch(node: Node, instructions: bytes | None = None) -> Sketch:
    """An agent's call is labelled by the latest thing that was said to it."""
    return Sketch(Sort.LAYER, _latest_message(node), instructions)


def question_sketch(node: Node, words: bytes) -> Sketch:
    """In a loop the words may stay the same, while what they are about changes."""
    return Sketch(Sort.QUESTION, fingerprint(words, _latest_message(node))[:8], words)


def _latest_message(node: Node) -> bytes | None:
    at: Node | None = node
    while at is not None:
        for entry in reversed(graph.added(at)):
            if entry.chunk.kind == "message":
                return label_of(entry.chunk.text)
        at = graph.before(at)
    return None


def item_label(node: Node) -> bytes:
    """What tells one Session of a `map` from the others."""
    return fingerprint(_latest_message(node), node.branch, node.tree.id)[:8]


@dataclass
class Lessons:
    """What is known of the new code. It grows from one try to the next."""

    kept: set[Identity]
    """The calls that it still makes, so that no other call is an edit of them."""
    unpassable: set[str] = field(default_factory=set)
    """The names of anchors that it still reaches."""
    refuted: Counter[str] = field(default_factory=Counter)
    """By name, how often a call was wrongly taken for an edit."""
    voices: set[Voice] = field(default_factory=set)
    """The agents that it has called."""
    has_moved_calls: bool = False
    """Whether it makes an old call in another scope. Then no position can be trusted with a call
    that is not repeatable."""

    def forbid(self, guess: Identity) -> bool:
        # In a loop each round has other labels, and would be a lesson of its own.
        return guess in self.kept or self.refuted[guess[0]] >= _REFUTATIONS


@dataclass
class Guesses:
    """What one try has guessed so far."""

    lessons: Lessons
    recorded: set[Identity]
    """Every old call. A new call that is among them has moved, and is no edit of another."""
    old_voices: set[Voice]
    names: dict[Voice, str] = field(default_factory=dict)
    """The old name that each agent was looked for under."""
    edited: set[Identity] = field(default_factory=set)
    questions: set[Identity] = field(default_factory=set)
    """Those of `edited` whose answer, a person's or a selector's, went to another question."""
    has_edited_once: bool = False
    passed: set[Identity] = field(default_factory=set)
    misled: bool = False
    """Whether one turned out wrong, so that this try must be given up."""

    def old_name(self, name: str, sketch: Sketch) -> str:
        """What the record would call this call."""
        if sketch.sort is not Sort.LAYER or sketch.words is None:
            return name
        voice = Voice(name, sketch.words)
        if voice not in self.names:
            self.lessons.voices.add(voice)
            changed = old_names(self.old_voices, self.lessons.voices)
            self.misled |= any(changed.get(one, one.name) != to for one, to in self.names.items())
            self.names[voice] = changed.get(voice, name)
        return self.names[voice]

    def check(self, name: str, label: bytes | None) -> None:
        """Learns from a new call that shows a guess to be wrong."""
        identities = {(name, label), (name, None)}
        if wrongly_edited := identities & self.edited:
            self.lessons.kept |= wrongly_edited
            self.lessons.refuted[name] += 1
            self.misled = True
        # Among calls made at once, an anchor can be passed in spite of the lesson: its own call
        # took it, made no effect and gave it back. Another try would only go the same way.
        if identities & self.passed and name not in self.lessons.unpassable:
            self.lessons.unpassable.add(name)
            self.misled = True

    def note_move(self) -> None:
        self.lessons.has_moved_calls = True
        self.misled |= self.has_edited_once


class OldCall(NamedTuple):
    rank: int
    place: Place
    sketch: Sketch
    is_anchor: bool
    has_results: bool

    @property
    def is_once(self) -> bool:
        return any(trail.once for trail in self.place.trails)

    @property
    def is_a_selector_s_answer(self) -> bool:
        decisions = (one.record for one in self.place.trails if one.record.kind is Kind.DECISION)
        return any("question" in decision.value for decision in decisions)

    @property
    def identity(self) -> Identity:
        return self.place.name, self.sketch.label


class Choice(NamedTuple):
    old: OldCall
    guessed: Identity | None = None
    """What the new code is taken no longer to call."""
    is_reworded: bool = False
    """Whether it is a question, to a person or a selector, that was put in other words."""


class Alignment:
    """The old calls of one scope. A choice is only reserved until it is confirmed."""

    def __init__(
        self, place: Place, sketch_of: Callable[[Place], Sketch], guesses: Guesses, manner: Manner
    ) -> None:
        self._guesses = guesses
        self._in_order = manner is not Manner.AS_BRANCHES
        children = sorted(place.children, key=lambda child: child.position)
        self._calls = [_old_call(i, child, sketch_of(child)) for i, child in enumerate(children)]
        self._items = set(place.items)
        self._asked = Counter(call.sketch.words for call in self._calls)
        self._free: dict[object, list[int]] = defaultdict(list)
        """The ranks of the calls that nothing has taken, under each way to find them."""
        for call in self._calls:
            for listing in _listings(call):
                self._free[listing].append(call.rank)
        # A call that left no record must not take the place of a sibling with the same name. In
        # turn, it gives that back in time. At once, we can only go by the gap that it left.
        recorded = {child.position for child in children}
        has_gaps = bool(recorded) and manner is not Manner.IN_TURN
        self._gaps = set(range(max(recorded))) - recorded if has_gaps else set()
        self._position = 0
        """Where the next call would be in the old code."""
        self._floor = -1
        """The latest anchor that was matched."""
        self._cursor = -1
        """The latest call that was matched."""

    @property
    def has_results_ahead(self) -> bool:
        return self._in_order and self._next("results", self._cursor) is not None

    def choose(self, name: str, sketch: Sketch) -> Choice | None:
        choice = self._same(name, sketch) or self._edited(name, sketch)
        is_certain = (
            choice is not None and choice.old.sketch.label is not None and not choice.guessed
        )
        if self._position in self._gaps and not is_certain:
            self._position += 1
            return None
        if choice is None:
            return None
        self._position = choice.old.place.position + 1
        for listing in _listings(choice.old):
            self._free[listing].remove(choice.old.rank)
        if choice.guessed is not None:
            self._guesses.edited.add(choice.guessed)
            self._guesses.has_edited_once |= choice.old.is_once
        return choice

    def give_back(self, choice: Choice) -> None:
        """The new call made no effect, so it cannot be the one that made those."""
        for listing in _listings(choice.old):
            insort(self._free[listing], choice.old.rank)
        if choice.guessed is not None:
            self._guesses.edited.discard(choice.guessed)

    def confirm(self, choice: Choice) -> None:
        old = choice.old
        if choice.guessed is not None and choice.is_reworded and old.has_results:
            self._guesses.questions.add(choice.guessed)
        if self._in_order:
            self._guesses.passed.update(anchor.identity for anchor in self._anchors_before(old))
            self._cursor = max(self._cursor, old.rank)
            self._floor = max(self._floor, old.rank) if old.is_anchor else self._floor

    def _same(self, name: str, sketch: Sketch) -> Choice | None:
        listings: list[object] = [("name", name)]
        if sketch.label is not None:
            listings = [(name, sketch.label), (name, None)]
        found = [call for listing in listings if (call := self._next(listing, self._floor))]
        if not found:
            return None
        old = min(found, key=lambda call: call.rank)
        unpassable = self._guesses.lessons.unpassable
        if any(anchor.place.name in unpassable for anchor in self._anchors_before(old)):
            return None
        return Choice(old)

    def _edited(self, name: str, sketch: Sketch) -> Choice | None:
        if sketch.sort is Sort.FIXED:
            return None
        has_moved = (name, sketch.label) in self._guesses.recorded
        if has_moved and sketch.label is not None and (name, sketch.label) not in self._free:
            self._guesses.note_move()
        if has_moved and (sketch.label is not None or sketch.sort is Sort.LAYER):
            return None
        is_new_name = ("name", name) not in self._free
        for distance, old in enumerate(self._within_reach()):
            if not self._may_be_edited(old, sketch, distance):
                continue
            if old.place.name == name:
                guessed = old.identity
            elif is_new_name and _may_be_renamed(old, sketch):
                guessed = old.place.name, None
            else:
                continue
            lessons = self._guesses.lessons
            if not lessons.forbid(guessed) and not (old.is_once and lessons.has_moved_calls):
                return Choice(old, guessed, _is_reworded(old, name, sketch))
        return None

    def _may_be_edited(self, old: OldCall, sketch: Sketch, distance: int) -> bool:
        if old.sketch.sort is not sketch.sort:
            return False
        if sketch.sort is Sort.CALL:
            # With other arguments it is another call, and is made if that is harmless.
            return old.is_anchor
        if sketch.sort is Sort.QUESTION:
            # What was asked over and over is a chat's prompt, whose words do not matter.
            is_a_prompt = distance == 0 and self._asked[old.sketch.words] > 1
            return is_a_prompt or old.sketch.words == sketch.words
        if sketch.items and self._items and old.sketch.label != sketch.label:
            # If every item differs they were reworded. If only some do, those are other items.
            return len(sketch.items) == len(self._items) and self._items.isdisjoint(sketch.items)
        return True

    def _within_reach(self) -> Iterable[OldCall]:
        """The free calls from the cursor up to the next anchor."""
        free = self._free["all"]
        for at in range(bisect_right(free, self._cursor), len(free)):
            call = self._calls[free[at]]
            yield call
            if call.is_anchor and self._in_order:
                return

    def _anchors_before(self, old: OldCall) -> list[OldCall]:
        anchors = self._free["anchors"] if self._in_order else []
        between = anchors[bisect_right(anchors, self._floor) : bisect_right(anchors, old.rank)]
        return [self._calls[rank] for rank in between if rank != old.rank]

    def _next(self, listing: object, after: int) -> OldCall | None:
        free = self._free.get(listing, [])
        at = bisect_right(free, after)
        return self._calls[free[at]] if at < len(free) else None


def _is_reworded(old: OldCall, name: str, sketch: Sketch) -> bool:
    if sketch.sort is Sort.QUESTION:
        return old.sketch.words != sketch.words
    return old.place.name == name and old.is_a_selector_s_answer


def _may_be_renamed(old: OldCall, sketch: Sketch) -> bool:
    """An agent stays an agent, which is told by its label, unless it never got to say anything."""
    are_alike = (old.sketch.label is None) == (sketch.label is None)
    return sketch.sort is Sort.LAYER and (are_alike or not old.has_results)


def _old_call(rank: int, place: Place, sketch: Sketch) -> OldCall:
    trails = list(place.below())
    is_anchor = any(one.once or one.waits_on or one.record.kind is Kind.ASK for one in trails)
    has_results = any(one.result or one.once for one in trails)
    return OldCall(rank, place, sketch, is_anchor, has_results)


def _listings(call: OldCall) -> list[object]:
    listings: list[object] = ["all", ("name", call.place.name), call.identity]
    if call.is_anchor:
        listings.append("anchors")
    if call.has_results:
        listings.append("results")
    return listings
