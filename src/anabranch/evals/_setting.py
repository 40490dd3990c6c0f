"""What an experiment ran under, as far as that may change while it runs.

Middleware may be added on the way, to answer for a refused tool, and a cache fills. So the setting
is noted at the start and at the end, and a finished experiment is the same if either one fits.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from anabranch._bridge import in_thread
from anabranch._run.calls import operation
from anabranch._run.effect import Effect, Outcome
from anabranch._run.journal.trails import read_entries
from anabranch._run.record import fingerprint
from anabranch._run.scope import Scope
from anabranch._run.states import Kind
from anabranch._run.stored import StoredRun
from anabranch.evals._versions import middleware_version, surroundings_of

_RECORD = "setting"


class Setting(msgspec.Struct, frozen=True):
    """Digests. See `_versions.py`."""

    middleware: str
    surroundings: str

    @classmethod
    def of(cls, flow: Any, score: object, deps: object) -> Setting:
        return cls(middleware_version(flow), surroundings_of(flow, score, deps))


def note_at_the_end(setting: Callable[[], Setting]) -> Coroutine[Any, Any, None]:
    async def live(effect: Effect) -> Outcome:
        return Outcome(value=msgspec.json.encode(await in_thread(setting)).decode())

    async def body(scope: Scope) -> None:
        info = {"args": "{}", "source": "", _RECORD: True}
        digest = fingerprint(_RECORD)
        effect = Effect(scope, Kind.STEP, digest, name=_RECORD, info=info, reusable=False)
        await effect.perform(live)

    return operation(_RECORD, body)


def has_other_middleware(run: StoredRun, at_first: Setting, now: Setting) -> bool:
    return all(one.middleware != now.middleware for one in _settings(run, at_first, now))


def warn_of_other_surroundings(run: StoredRun, at_first: Setting, now: Setting) -> None:
    if all(one.surroundings != now.surroundings for one in _settings(run, at_first, now)):
        warnings.warn(
            f"{run.id} is finished, so this is its stored result. But something has changed "
            "since: its deps, or data or code that its score, tools, steps or instructions use. "
            "To measure with that, give a new id.",
            RuntimeWarning,
            stacklevel=2,
        )


def _settings(run: StoredRun, at_first: Setting, now: Setting) -> list[Setting]:
    """Those that fit. Until it is finished, any does: what has happened stays, as in any run."""
    if run.status != "done":
        return [now]
    records = (entry.record for entry in read_entries(run.store, run.id) if entry.is_result)
    noted = (one for one in records if one.kind is Kind.STEP and (one.info or {}).get(_RECORD))
    return [at_first, *(msgspec.json.decode(one.value, type=Setting) for one in noted)]
