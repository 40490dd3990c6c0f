"""Passes the text of models, as it arrives in this process, to those who follow its run."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from anabranch._run.events import Event

PIECES = ("text", "reasoning", "retry", "message", "progress", "handoff")
_OF_A_TURN = {*PIECES, "run_start", "usage", "agent_end", "tool_call", "tool_result"} - {
    "reasoning"
}
_KEPT = 4096
"""A slow reader loses older pieces rather than hold up the run. The record has the whole text."""


def is_for_users(event: Event) -> bool:
    """Whether a `Transcript` is made from it. Reasoning may quote the instructions."""
    return event.type in _OF_A_TURN and not event.internal


class Follower:
    """What one client has yet to hear."""

    def __init__(self) -> None:
        self.pieces: deque[tuple[float, Event]] = deque(maxlen=_KEPT)
        self.stale = True
        """Whether the store may hold something that it has not seen."""
        self.woken = asyncio.Event()

    def until(self, moment: float) -> Iterator[Event]:
        """Takes the pieces that had arrived by then."""
        while self.pieces and self.pieces[0][0] <= moment:
            yield self.pieces.popleft()[1]


class Relay:
    """Any event other than a piece only wakes the followers, who then read the store."""

    def __init__(self) -> None:
        self._followers: dict[str, set[Follower]] = {}
        self.turns: dict[str, list[Event]] = {}
        """For each turn that this process is executing, its events so far that are for users."""
        self.closed = False

    @property
    def runs(self) -> int:
        """How many are being followed."""
        return len(self._followers)

    @contextmanager
    def follow(self, run: str) -> Iterator[Follower]:
        follower = Follower()
        group = self._followers.setdefault(run, set())
        group.add(follower)
        try:
            yield follower
        finally:
            group.remove(follower)
            if not group:
                del self._followers[run]

    def hear(self, event: Event) -> None:
        if event.run in self.turns and is_for_users(event):
            self.turns[event.run].append(event)
        if event.type not in PIECES:
            self.wake(event.run)
        elif not event.replayed:
            for follower in self._followers.get(event.run, ()):
                follower.pieces.append((time.time(), event))
                follower.woken.set()

    def wake(self, run: str) -> None:
        for follower in self._followers.get(run, ()):
            follower.stale = True
            follower.woken.set()

    def close(self) -> None:
        self.closed = True
        for run in self._followers:
            self.wake(run)
