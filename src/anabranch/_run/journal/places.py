"""The tree of calls as a journal holds it, and how much of it the code has read again.

A key finds a record only if the code asks for exactly that. To notice that the code now asks for
something *else*, we need to know what stands at a position, and what nobody has come for yet.
"""

from __future__ import annotations

from collections.abc import Iterator

from anabranch._run.journal import paths
from anabranch._run.journal.trails import Trail
from anabranch._run.states import Kind


class Place:
    """One recorded scope."""

    __slots__ = (
        "called",
        "children",
        "end",
        "items",
        "last_position",
        "name",
        "parent",
        "path",
        "position",
        "tasks",
        "trails",
    )

    def __init__(self, path: str, parent: Place | None, position: int, name: str) -> None:
        self.path = path
        self.parent = parent
        self.position = position
        self.name = name
        self.children: list[Place] = []
        self.trails: list[Trail] = []
        """Its own effects, in order."""
        self.end: Trail | None = None
        self.items: list[bytes] = []
        """Of a `map`: the label of each branch, if that was recorded."""
        self.last_position = -1
        """Of its latest call that made effects."""
        self.called = False
        """Whether the running code has made this call."""
        self.tasks: set[int] = set()
        """The positions of the calls that the running code has made here, and can go on beside."""

    @property
    def is_empty(self) -> bool:
        """Whether all that was recorded here is void."""
        return self.end is None and next(self.below(), None) is None

    def below(self) -> Iterator[Trail]:
        """The effects in this scope, and in all that it called."""
        stack = [self]
        while stack:
            place = stack.pop()
            yield from place.trails
            stack += reversed(place.children)


class Places:
    """The records that the code is expected to ask for again."""

    def __init__(self) -> None:
        self.by_path = {"": Place("", None, 0, "")}
        self._at: dict[tuple[str, int], Place] = {}
        """By parent and position, the call that made effects there."""
        self._unread: dict[str, dict[str, Trail]] = {}
        """By scope and key. A scope that has ended is not here, and nor is any below it."""
        self.unread = 0

    def expect(self, trail: Trail) -> None:
        place = self._place(trail.scope)
        if trail.record.kind is Kind.ITEMS:
            place.items = trail.record.value
            return
        self._unread[place.path][trail.key] = trail
        self.unread += 1
        if trail.record.kind is Kind.END:
            place.end = trail
            return
        place.trails.append(trail)
        while place.parent is not None and (place.parent.path, place.position) not in self._at:
            self._at[place.parent.path, place.position] = place
            place.parent.last_position = max(place.parent.last_position, place.position)
            place = place.parent

    def note(self, path: str) -> None:
        """Notes that a call was made here, of which nothing is expected."""
        self._place(path)

    def _place(self, path: str) -> Place:
        if path not in self.by_path:
            above, position, name = paths.split(path)
            parent = self._place(above)
            self.by_path[path] = Place(path, parent, position, name)
            parent.children.append(self.by_path[path])
            self._unread[path] = {}
        return self.by_path[path]

    def read(self, trail: Trail) -> None:
        unread = self._unread.get(trail.scope)
        if unread and unread.pop(trail.key, None):
            self.unread -= 1

    def close(self, place: Place) -> None:
        """Expects nothing more from this scope or below it."""
        stack = [place]
        while stack:
            place = stack.pop()
            if (unread := self._unread.pop(place.path, None)) is not None:
                self.unread -= len(unread)
                stack += place.children

    def instead_of(self, path: str) -> Trail | None:
        """A record that stands where the code, in this scope, asks for one that does not exist."""
        for trail in self._unread.get(path, {}).values():
            if trail.record.kind is not Kind.END:
                return trail
        while path:
            above, position, _ = paths.split(path)
            if (occupant := self._at.get((above, position))) is not None:
                return None if occupant.path == path else next(occupant.below())
            path = above
        return None

    def left_out_of(self, place: Place) -> Trail | None:
        """A call that cannot be repeated, which this scope made before and has not made now."""
        dropped = (child for child in place.children if not child.called)
        return next((trail for child in dropped for trail in child.below() if trail.once), None)
