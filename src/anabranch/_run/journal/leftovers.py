"""Effects that happened, and that have no fixed place in what the code will do next.

A `finally` block ran after a failure, and will run again further on once that failure is tried
afresh. A tool starts again from its top, and need not make its calls in the same order. An upgrade
moved a call that waits for a person. In each case the key will differ, yet the effect must not be
made again. So such effects are matched by what they are, within a scope that is their *home*.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from anabranch._run.journal.paths import in_any_generation, positions, upwards
from anabranch._run.journal.places import Places
from anabranch._run.journal.trails import Trail
from anabranch._run.record import NO_FILES, Record
from anabranch._run.states import Kind


class Role(StrEnum):
    """What a leftover means for a new call that is not repeatable, and is not the same call."""

    STANDS_IN = "stands in"
    """If the two are alike, a person must say that they differ."""
    LOST = "lost"
    """An upgrade found it nowhere, so any new call could be it, and is refused."""
    REASSIGNED = "reassigned"
    """An upgrade gave its result to a call with other arguments. If its own arguments come up
    after all, that was a mistake, and a person is told."""
    UNREACHED = "unreached"
    """Nothing, as it is repeatable. It lies in a stopped branch, which an upgrade did not enter,
    and which goes on if the failure that stopped it is tried afresh."""


@dataclass(eq=False)
class Leftover:
    trail: Trail
    home: str
    """It stands in only for calls in this scope or below. Empty for the whole run."""
    role: Role = Role.STANDS_IN

    def is_home(self, path: str) -> bool:
        trail = self.trail
        if trail.once or trail.waits_on or trail.record.kind is Kind.ASK:
            return in_any_generation(path).startswith(in_any_generation(self.home))
        if self.role is Role.UNREACHED:
            return self._is_same_way_from_home(path)
        # What is harmless to repeat is not worth the risk of a stale time or reading elsewhere.
        return in_any_generation(path) == in_any_generation(trail.scope)

    def _is_same_way_from_home(self, path: str) -> bool:
        if not in_any_generation(path).startswith(in_any_generation(self.home)):
            return False
        depth = self.home.count("/")
        new = path.split("/")[depth:]
        old = self.trail.scope.split("/")[depth:]
        if self.trail.record.kind in (Kind.MODEL, Kind.TOOL, Kind.STEP):
            return _names(new) == _names(old)
        return new == old  # its request says too little to recognise it by


def _names(calls: Iterable[str]) -> list[str]:
    """Without their positions, which shift when a call is inserted."""
    return [call.partition(":")[2] for call in calls]


class Leftovers:
    """Each is taken at most once."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._left: dict[str, Leftover] = {}
        self._by_digest: dict[tuple[Kind, bytes], list[Leftover]] = defaultdict(list)
        self._by_name: dict[tuple[Kind, str], list[Leftover]] = defaultdict(list)
        """Those that must be recognised even if the code has changed."""
        self._tries: dict[str, list[Trail]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._left)

    def __iter__(self) -> Iterator[Leftover]:
        return iter(list(self._left.values()))

    def add(self, leftover: Leftover) -> None:
        trail = leftover.trail
        self._left[trail.key] = leftover
        if leftover.role is Role.REASSIGNED:
            return
        self._by_digest[trail.record.kind, trail.record.digest].append(leftover)
        if trail.withdrawn:
            self._tries[trail.scope].append(trail)
        if trail.once or trail.result is None or trail.record.kind is Kind.ASK:
            self._by_name[trail.record.kind, trail.record.name].append(leftover)

    def discard(self, trail: Trail) -> None:
        leftover = self._left.get(trail.key)
        if leftover is not None and leftover.role is not Role.REASSIGNED:
            del self._left[trail.key]

    def take(
        self,
        path: str,
        request: Record,
        preferred: str = "",
        fits: Callable[[Record], bool] | None = None,
    ) -> Trail | None:
        """The leftover that this request is. Of several, the one from the preferred scope."""
        if request.kind is Kind.TOOL and (tried := self.take_try(path, request)) is not None:
            return tried
        same = self._at_home(path, self._by_digest.get((request.kind, request.digest), ()))
        named = self._at_home(path, self._by_name.get((request.kind, request.name), ()))
        alike = [trail for trail in named if _is_same_call(trail, request)]
        if fits is not None:
            alike = [trail for trail in alike if trail.result is None or fits(trail.record)]
        found = same + alike
        if not found:
            return None
        trail = next((one for one in found if one.scope == (preferred or path)), found[0])
        self.discard(trail)
        return trail

    def take_try(self, path: str, request: Record) -> Trail | None:
        """The failed call in this very scope. Whatever the code calls there now is its next try.

        But one that may have taken effect keeps its doubt for a call with its own arguments.
        """
        left = [trail for trail in self._tries.get(path, ()) if trail.key in self._left]
        same = [trail for trail in left if _is_same_call(trail, request)]
        found = same or [trail for trail in left if not trail.record.unsure]
        if not found:
            return None
        self.discard(found[-1])
        return found[-1]

    def begun(self, path: str) -> list[Leftover]:
        """The calls that cannot be repeated, and that may yet come up in this scope."""
        return [one for one in self if _happened(one.trail) and self._may_come_up(one, path)]

    def concern(self, path: str) -> bool:
        """Whether a call in this scope could be one that must not be made or asked again."""
        decisive = (one for one in self if _happened(one.trail) or one.trail.result is None)
        return any(self._may_come_up(one, path) for one in decisive)

    def _at_home(self, path: str, leftovers: Iterable[Leftover]) -> list[Trail]:
        left = (one for one in leftovers if self._left.get(one.trail.key) is one)
        return [one.trail for one in left if self._may_come_up(one, path)]

    def _may_come_up(self, leftover: Leftover, path: str) -> bool:
        if leftover.is_home(path):
            return True
        return leftover.trail.once and self._may_have_moved(leftover.home, path)

    def _may_have_moved(self, home: str, path: str) -> bool:
        """Whether the code has come to this path without making the call that leads to `home`.

        An edit can move a home with no mismatch, and so no upgrade, if all its records are void.
        But an earlier call that runs as a task may only be ahead of code that has yet to get there.
        """
        fork = min((one for one in upwards(home) if not path.startswith(one)), key=len)
        place = self._places.by_path.get(fork)
        if place is None or place.called:
            return False
        assert place.parent is not None
        below = positions(path.removeprefix(place.parent.path))
        is_in_a_task = bool(below) and below[0] in place.parent.tasks
        return not (is_in_a_task and below[0] < place.position)


def _happened(trail: Trail) -> bool:
    """A call whose own error ended the run is known not to have, unless it timed out."""
    return trail.once and (not trail.withdrawn or trail.record.unsure)


def _is_same_call(trail: Trail, request: Record) -> bool:
    item = trail.record
    if trail.once:
        # Format 1 recorded no arguments with an intent. Its outcome is unknown, so a person looks.
        return item.label in (request.label, b"")
    # An approval holds for the arguments and the files that the person saw.
    return item.label == request.label and item.files in (request.files, NO_FILES, b"")
