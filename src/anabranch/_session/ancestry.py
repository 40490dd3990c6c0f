"""Where branches leave a receiver's history, without walking all of that for every merge.

To know that a node is new, a merge must rule out each of the receiver's ancestors down to that
node's generation. Merge a thousand siblings one at a time, and each walks past all the earlier
merges. So a long walk is kept, as what it has seen and where it stopped, and the next walk that
comes to its tip takes it over.

What is kept is a hint. It changes no result, and it goes when its tip does.
"""

from __future__ import annotations

import heapq
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

_WORTH_KEEPING = 16
"""A walk that has seen fewer nodes is as quickly made again."""
_MAX_KEPT = 64


class _Node(Protocol):
    id: str
    generation: int

    @property
    def parents(self) -> tuple[Self, ...]: ...


N = TypeVar("N", bound=_Node)


class Parting(NamedTuple, Generic[N]):
    """How some branches stand to a receiver."""

    owners: dict[str, int]
    """For each node that the receiver does not reach, the first branch that does, from 1."""
    shared: list[N]
    """The nodes at which the branches come to the receiver's history."""


def parting(receiver: N, branches: Sequence[N]) -> Parting[N]:
    walk = _Walk(receiver)
    owners: dict[str, int] = {}
    shared: dict[str, N] = {}
    for index, branch in enumerate(branches, 1):
        stack = [branch]
        while stack:
            node = stack.pop()
            if node.id in owners:
                continue
            if walk.reaches(node):
                shared[node.id] = node
            else:
                owners[node.id] = index
                stack += node.parents
    walk.keep_for(receiver)
    return Parting(owners, list(shared.values()))


class _Walk:
    """Down from one tip, newest first, and only as far as it has been asked to go."""

    def __init__(self, tip: _Node) -> None:
        self.seen = {tip.id}
        self.edge: list[tuple[int, str, _Node]] = []
        """A heap of the seen nodes whose parents may not be."""
        self._watch: weakref.ref[Any] | None = None
        self._pass(tip)

    def reaches(self, node: _Node) -> bool:
        while node.id not in self.seen:
            if not self.edge or -self.edge[0][0] <= node.generation:
                return False
            _, _, newest = heapq.heappop(self.edge)
            self._pass(newest)
        return True

    def keep_for(self, tip: _Node) -> None:
        """From here on it belongs to whichever walk takes it, on any thread."""
        if len(self.seen) < _WORTH_KEEPING:
            return
        id = tip.id
        kept = _kept  # a callback may come when the module is gone
        self._watch = weakref.ref(tip, lambda _: kept.pop(id, None))
        kept[id] = self
        if len(kept) > _MAX_KEPT:
            kept.popitem(last=False)

    def _pass(self, node: _Node) -> None:
        if earlier := _kept.pop(node.id, None):
            self._take_over(earlier)
            return
        for parent in node.parents:
            if parent.id not in self.seen:
                self.seen.add(parent.id)
                heapq.heappush(self.edge, (-parent.generation, parent.id, parent))

    def _take_over(self, earlier: _Walk) -> None:
        """Adds to the earlier walk, since that is likely to be the larger."""
        earlier.seen |= self.seen
        for item in self.edge:
            heapq.heappush(earlier.edge, item)
        self.seen = earlier.seen
        self.edge = earlier.edge


_kept: OrderedDict[str, _Walk] = OrderedDict()
"""By the id of its tip, oldest first."""
