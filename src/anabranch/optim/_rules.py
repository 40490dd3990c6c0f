"""Keeping the user's own sentences in a rewritten text.

A teacher sees a few failures, so a rule that none of them needs looks idle to it, and cases seldom
test every rule. So asking it to keep them is not enough: what it left out is put back. But the
fault may be one of those sentences. So one stays out if the gain is lost whenever it is there.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

_END = re.compile(r"(?<=[^\d\s][.!?])\s+(?![a-z])|(?<=\d[.!?])(?<!^\d\.) +(?=[A-Z])|(?<=[。！？])")  # noqa: RUF001


def sentences(text: str) -> list[str]:
    parts = (part.strip() for line in text.splitlines() for part in _END.split(line.strip()))
    return list(dict.fromkeys(part for part in parts if any(map(str.isalnum, part))))


def _holds(text: str, sentence: str) -> bool:
    return " ".join(sentence.split()) in " ".join(text.split())


def left_out(original: str, current: str, rewritten: str) -> list[str]:
    """The user's sentences that the current text has, and the rewritten one lacks."""
    own = [one for one in sentences(original) if _holds(current, one)]
    return [one for one in own if not _holds(rewritten, one)]


def restored(
    rewritten: str, missing: Sequence[str], still_gains: Callable[[str], bool]
) -> tuple[str, tuple[str, ...]]:
    """The text with as many of the missing sentences as can be, and those that stay out."""
    kept: list[str] = []
    groups = [list(missing)] if missing else []
    while groups:
        group = groups.pop()
        if still_gains(_with([*kept, *group], rewritten)):
            kept += group
        elif len(group) > 1:
            half = len(group) // 2
            groups += [group[half:], group[:half]]
    return _with(kept, rewritten), tuple(one for one in missing if one not in kept)


def _with(rules: Sequence[str], text: str) -> str:
    return "\n".join([*rules, text])
