"""What a person says about a pending item, and the checks that it must pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

Verdict: TypeAlias = dict[str, Any]
"""`action` (approve, reject or answer) and `by`, then `args` or `value` as JSON, or `reason`."""
Check: TypeAlias = Callable[[str], object]

VERBS = {"approve": "approved", "reject": "rejected", "answer": "answered"}

checks: dict[str, Check] = {}
"""Validators of what is pending in this process, so that a bad answer is refused at once."""
_MAX_CHECKS = 1000


def given_in(verdict: Verdict) -> str | None:
    """The JSON that the person supplied, if any."""
    given: str | None = verdict.get("args", verdict.get("value"))
    return given


def keep_check(name: str, check: Check) -> None:
    if len(checks) >= _MAX_CHECKS:
        del checks[next(iter(checks))]
    checks[name] = check
