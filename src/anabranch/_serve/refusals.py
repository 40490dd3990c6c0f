"""Why a service does not do what a client asks, and how much of that a user is told."""

from __future__ import annotations

from anabranch._serve.logs import log, warn
from anabranch._serve.users import User
from anabranch.errors import Error, StoreError


class Full(Error):
    """As many runs are going as are allowed."""


class Unavailable(Error):
    """No run can be started just now."""


class Busy(Error):
    """A thread takes one turn at a time."""

    def __init__(self) -> None:
        super().__init__("The thread's last turn is still going. Wait for it, or cancel it.")


class KeyReused(Error):
    """A key has already started a run with another input."""

    def __init__(self, run: str) -> None:
        super().__init__(
            f"This Idempotency-Key started run {run} with another body. Use a new key for a "
            "new run."
        )


def told_to(user: User | None, error: Exception) -> str:
    """The server's own troubles name its store and its code, so a user's go to the log."""
    if user is None or not isinstance(error, StoreError | Unavailable):
        return str(error)
    warn(log, "A request was refused", error)
    return "The service is not available just now. Try again."
