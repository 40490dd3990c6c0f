"""Keeps a reply from the listeners until it is known to stand."""

from __future__ import annotations

from typing import Any, Self

from anabranch._run.events import EventType
from anabranch._run.scope import Scope


class Draft:
    """Around one model call and its check. Unless it is accepted, its text is never emitted.

    The `usage` event ends a call, so it waits too, and follows the text.
    """

    def __init__(self, scope: Scope, *, is_held: bool) -> None:
        self._scope = scope
        self._is_held = is_held
        self._is_accepted = False
        self._events: list[tuple[EventType, dict[str, Any]]] = []

    def __enter__(self) -> Self:
        if self._is_held:
            self._scope.withhold = self._withhold
        return self

    def _withhold(self, type: EventType, fields: dict[str, Any]) -> bool:
        if type == "retry" or (type == "usage" and fields.get("error")):
            self._events = [event for event in self._events if event[0] == "usage"]
            return False
        if type not in ("text", "reasoning", "usage"):
            return False
        self._events.append((type, fields))
        return True

    def accept(self) -> None:
        self._is_accepted = True

    def reject(self, objection: str, *, replayed: bool) -> None:
        """Voids the pieces of a reply that was not held."""
        if not self._is_held:
            self._scope.emit("retry", text=objection, replayed=replayed)

    def __exit__(self, *exception: object) -> None:
        self._scope.withhold = None
        for type, fields in self._events:
            if self._is_accepted or type == "usage":
                self._scope.emit(type, **fields)
