"""What a process knows of a Session beyond its value. None of it is stored, or is in an id."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import msgspec

from anabranch._session.step import ENDS_OUTPUT, GIVES_OUTPUT, Step

Decode: TypeAlias = Callable[[str], Any]
"""Gives the value that an output's JSON stands for."""


class Owner(Protocol):
    """A run, as far as a Session knows it."""

    live: bool


class Scratch(str):
    """The token for what a chain of commands has in its sandbox."""

    def end_processes(self) -> None:
        """Ends the chain's background processes, unless a later command has taken it."""


class ProcessLocal(msgspec.Struct, frozen=True):
    """A child inherits this from its first parent, for as long as each part stays true."""

    decode: Decode | None = None
    """Gives the output its type. Without it, the output is plain JSON data."""
    scratch: str | None = None
    """The token for the ignored files that the latest command left."""
    owner: Owner | None = None
    """The run that works on it. That is how a call from a thread with no context is noticed."""

    def after(self, step: Step) -> ProcessLocal:
        """What still holds for the child that a step makes."""
        keeps_output = step.op not in GIVES_OUTPUT and step.op not in ENDS_OUTPUT
        stays_in_place = step.branch is None and step.sandbox is None
        decode = self.decode if keeps_output else None
        scratch = self.scratch if stays_in_place else None
        if decode is self.decode and scratch is self.scratch:
            return self
        return ProcessLocal(decode, scratch, self.owner)
