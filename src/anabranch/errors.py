"""The errors that a program can catch. Each message names the cause and the way out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    # The one import that points up, and only for this annotation: users' type checkers must see
    # that `error.session` is a Session, and a Session's own methods raise these errors.
    from anabranch._session.session import Session


class Error(Exception):
    """Base of every Anabranch error. `session` is the work so far, where there is any."""

    session: Session | None = None

    def __init__(self, message: str, *, session: Session | None = None) -> None:
        super().__init__(message)
        if session is not None:
            self.session = session


class UsageError(Error, ValueError):
    """An argument, a setting or a call is wrong, or is past a documented limit."""


class NotFound(UsageError, LookupError):
    """No run, Session, file or pending item has this name."""


class MissingExtra(Error, ImportError):
    """The feature needs an optional dependency that is not installed."""


class ModelError(Error):
    """A model call failed for good, after any retries. `status` is the HTTP status, if any."""

    status: int | None = None


class ContextOverflow(ModelError):
    """The request is larger than the model's context window."""


class Truncated(ModelError):
    """The reply hit the output limit before it was complete."""


class Refused(ModelError):
    """The model or its provider declined to answer."""


class OutputError(Error):
    """The model gave no acceptable answer or choice within the allowed tries."""


class StepLimit(Error):
    """An agent was still calling tools after `max_steps` model calls."""


class ToolError(Error):
    """A tool failed. Raise it in a tool to give the model exactly this message."""


class SandboxError(Error):
    """A command could not be run in its sandbox."""


class ConflictError(Error):
    """An export would write unresolved conflicts, or overwrite somebody's edits."""


class StoreError(Error):
    """The store cannot be read or written."""


class RunBusy(Error):
    """Another process owns the run."""


class Diverged(Error):
    """The code now asks for something other than what the run recorded."""


class BudgetExceeded(Error):
    """The run's budget is spent, or that of an `ab.budget` block."""

    inner: bool = False
    """Whether it is a block's, so that the run can go on."""
    results: Sequence[object] = ()
    """Where a block's budget cut a `map` or `parallel` short: each branch's Session or Failure."""


class Timeout(Error, TimeoutError):
    """The deadline of an `ab.timeout` block passed."""


class Cancelled(Error):
    """The run was cancelled."""
