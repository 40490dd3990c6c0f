"""What a server or a worker logs of its runs. Nobody else is there to see their exceptions."""

from __future__ import annotations

from logging import Logger, getLogger

from anabranch._run import faults
from anabranch._run.divergence import way_on
from anabranch._secrets import scrub
from anabranch._text import one_line
from anabranch.errors import Diverged

log = getLogger("anabranch.serve")


def warn(log: Logger, what: str, error: BaseException) -> None:
    log.warning("%s: %s", what, one_line(scrub(faults.describe(error)), 500))


def warn_of_stop(log: Logger, id: str, error: BaseException) -> None:
    # The error's own advice comes after the differences, where the line may have ended.
    if isinstance(error, Diverged) and str(error).endswith(way_on(id, finished=False)):
        warn(log, f"Run {id} was begun under other code, and needs --upgrade", error)
    else:
        warn(log, f"Run {id} stopped", error)
