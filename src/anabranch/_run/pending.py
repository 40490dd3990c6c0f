"""Waiting for a person, from the side of the running workflow."""

from __future__ import annotations

import time
from collections.abc import Callable
from itertools import count
from typing import Any, Literal, TypeAlias

from anabranch._run.effect import Effect
from anabranch._session.values import Invalid
from anabranch.errors import UsageError

Kind: TypeAlias = Literal["approval", "question", "unknown"]
Verdict: TypeAlias = dict[str, Any]
"""`action` (approve, reject or answer) and `by`, then `args` or `value` as JSON, or `reason`."""
Check: TypeAlias = Callable[[str], object]

checks: dict[str, Check] = {}
"""Validators of what is pending in this process, so that a bad answer is refused at once."""
_MAX_CHECKS = 1000


def was_asked(effect: Effect, kind: Kind) -> bool:
    return effect.recorded(f"pending:{kind}:0.0") is not None


async def verdict(
    effect: Effect, kind: Kind, details: dict[str, Any], check: Check, attempt: int = 0
) -> Verdict:
    """A person's word on this effect. Until there is one, the run pauses.

    `check` raises `Invalid` for JSON that does not fit, and then the person is asked again.
    """
    scope, problem = effect.scope, ""
    if scope.context.writer is None:
        raise UsageError(
            f"{effect.record.name or 'ab.ask'} waits for a person, which needs a recorded run. "
            "Start it with ab.run(flow, session).",
            session=effect.session,
        )
    for round in count():
        topic = f"{kind}:{attempt}.{round}"
        if (settled := effect.recorded(f"settled:{topic}")) is None:
            break
        given: Verdict = settled.value
        checks.pop(scope.context.id + effect.key_in(f"pending:{topic}"), None)
        try:
            if (text := given.get("args", given.get("value"))) is not None:
                check(text)
        except Invalid as error:
            problem = str(error)
        else:
            return given
    key = effect.key_in(f"pending:{topic}")
    if effect.recorded(f"pending:{topic}") is None:
        info = {**details, "problem": problem}
        where = {"input": effect.record.input, "agent": scope.agent, "started": time.time()}
        await effect.note(f"pending:{topic}", effect.roots, info=info, **where)
    if len(checks) >= _MAX_CHECKS:
        del checks[next(iter(checks))]
    checks[scope.context.id + key] = check
    scope.emit("pause", name=effect.record.name, text=details.get("question") or details["args"])
    raise scope.paused_on(key)
