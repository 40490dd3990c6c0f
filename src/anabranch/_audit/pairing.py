"""Which call of one run stands for which of another.

Neither the order of a journal nor its keys will do. The order follows timing wherever branches ran
at once, and a key changes with its request, which is just when two calls are worth comparing. So
each run is arranged as its tree of calls, and a call is known among its siblings by its name and
by how often that name came before.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import TypeAlias, TypeVar

from anabranch._audit.calls import FAN_OUTS
from anabranch._audit.trace import Trace
from anabranch._run.ends import calls_made_by
from anabranch._run.journal.paths import split
from anabranch._run.journal.trails import Entry
from anabranch._run.states import VOID, Kind

T = TypeVar("T")

BY_CHANCE = (Kind.FIRST, Kind.TIMEOUT, Kind.RANDOM, Kind.NOW)
_UNNAMED = re.compile(r"agent-[0-9a-f]{6}")


@dataclass
class Group:
    """A scope, with its effects and the scopes inside it, in the order that the code made them."""

    name: str
    position: int
    items: list[Group | Entry] = field(default_factory=list)
    calls_by_its_end: int | None = None
    """How many calls its caller had made when it ended. Only async code records that."""
    runs_alongside: bool = False
    """Whether it began along with the scope before it, and so owes nothing to that one's result."""

    @property
    def fans_out(self) -> bool:
        return f":{self.name}".endswith(FAN_OUTS)


Item: TypeAlias = Group | Entry


def tree_of(trace: Trace) -> Group:
    """The top workflow's scope. All generations of an upgraded run count as that one."""
    top = Group("", 0)
    groups: dict[str, Group] = {}

    def group_at(path: str) -> Group:
        above, position, name = split(path)
        if not above:
            return top
        if path not in groups:
            groups[path] = Group(name, position)
            group_at(above).items.append(groups[path])
        return groups[path]

    for entry in trace.results:
        if _shapes_the_run(trace, entry):
            group_at(entry.scope).items.append(entry)
    for entry in trace.entries:
        if entry.record.kind is Kind.END and entry.is_result and entry.scope in groups:
            groups[entry.scope].calls_by_its_end = calls_made_by(entry)
    for group in (top, *groups.values()):
        _put_in_order(group)
        _mark_what_ran_at_once(group)
    return top


def _shapes_the_run(trace: Trace, entry: Entry) -> bool:
    item = entry.record
    if item.kind is Kind.FIRST:  # a branch's failure shows in the branch itself
        return not item.info
    was_tried_afresh = item.fault is not None and entry.key_in(VOID) in trace.by_key
    return (entry.is_call or item.kind in BY_CHANCE) and not was_tried_afresh


def _put_in_order(group: Group) -> None:
    """Inner scopes go by position. What timing decided goes first, as it cut the others short."""
    inner = [item for item in group.items if isinstance(item, Group)]
    by_position = iter(sorted(inner, key=lambda one: one.position))
    items = [next(by_position) if isinstance(item, Group) else item for item in group.items]
    group.items = sorted(items, key=lambda item: not _is_timing(item))


def _mark_what_ran_at_once(group: Group) -> None:
    """Those are a fan-out's branches, and calls that async code began before any of them ended."""
    inner = [item for item in group.items if isinstance(item, Group)]
    is_async = any(one.calls_by_its_end is not None for one in inner)
    if not is_async and not group.fans_out:
        return
    first_end: float = 0
    for item in group.items:
        if isinstance(item, Entry):
            first_end = 0
            continue
        end = item.calls_by_its_end or math.inf
        item.runs_alongside = item.position < first_end
        first_end = min(first_end, end) if item.runs_alongside else end


def runs_alongside(item: Item | None) -> bool:
    return isinstance(item, Group) and item.runs_alongside


def _is_timing(item: Item) -> bool:
    return isinstance(item, Entry) and item.record.kind in (Kind.FIRST, Kind.TIMEOUT)


def entries_in(item: Item | None) -> Iterator[Entry]:
    if isinstance(item, Group):
        for inner in item.items:
            yield from entries_in(inner)
    elif item is not None:
        yield item


def aligned(
    a: Sequence[T], b: Sequence[T], key: Callable[[T], Hashable]
) -> Iterator[tuple[T | None, T | None]]:
    """Items with equal keys side by side, and between them the others as they come."""
    # Numbered keys are unique, which spares the matcher its quadratic case.
    matcher = SequenceMatcher(None, _numbered(a, key), _numbered(b, key), autojunk=False)
    for _, a_start, a_end, b_start, b_end in matcher.get_opcodes():
        yield from zip_longest(a[a_start:a_end], b[b_start:b_end])


def _numbered(items: Sequence[T], key: Callable[[T], Hashable]) -> list[Hashable]:
    seen: Counter[Hashable] = Counter()
    keys: list[Hashable] = []
    for name in map(key, items):
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def name_of(item: Item) -> tuple[str, str]:
    if isinstance(item, Group):
        return "scope", item.name
    kind = item.record.kind
    return kind, item.record.name if kind in (Kind.TOOL, Kind.STEP, Kind.MEMORY) else ""


def correspond(a: Item, b: Item) -> bool:
    """An agent with no name goes by a digest of its instructions, so an edit renames it."""
    are_unnamed = all(isinstance(one, Group) and _UNNAMED.fullmatch(one.name) for one in (a, b))
    return are_unnamed or name_of(a) == name_of(b)
