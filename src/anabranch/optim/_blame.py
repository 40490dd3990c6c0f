"""Which texts could be behind some failures, the likeliest first.

This only sets the order. The test is a fork: the failed case is run again with one text rewritten,
and all that came before that agent's turn is taken from the record.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from anabranch._flow.layers.selector import Selector
from anabranch._flow.reach import Reached
from anabranch.optim._bench import Tested
from anabranch.optim._turns import Turn


class Suspect(NamedTuple):
    parameter: str
    owner: str
    failures: list[Tested]
    """Those that its owner had a part in."""
    evidence: str


def owner_of(parameter: str, flows: Collection[str]) -> str:
    """The workflow that reads a parameter. A description is read by whoever holds the described."""
    parts = parameter.split(".")[: -2 if parameter.endswith(".description") else -1]
    prefixes = (".".join(parts[:length]) for length in range(len(parts), -1, -1))
    return next(prefix for prefix in prefixes if prefix in flows)


def part_of(owner: str, tested: Tested) -> list[Turn]:
    """A workflow's own turns; or, if it calls no model itself, those of the agents below it."""
    own = [turn for turn in tested.turns if turn.owner == owner]
    return own or [turn for turn in tested.turns if not owner or turn.owner.startswith(f"{owner}.")]


def suspects(
    parameters: Sequence[str],
    flows: Mapping[str, Reached],
    failures: Sequence[Tested],
    passes: Sequence[Tested],
    cleared: Counter[str],
) -> list[Suspect]:
    """`cleared` counts how often rewriting each parameter has not helped."""
    ranked = []
    for parameter in parameters:
        owner = owner_of(parameter, flows)
        involved = [one for one in failures if part_of(owner, one)]
        if not involved:
            continue
        led = [one for one in involved if _led_to_the_end(owner, one)]
        spared = sum(_led_to_the_end(owner, one) for one in passes)
        signs = _signs(owner, involved)
        # A fault shows in all that follows it, so of equals the earliest is the likeliest cause.
        first = involved[0].turns.index(part_of(owner, involved[0])[0])
        decides_by_them = isinstance(flows[owner].flow, Selector)
        is_secondary = parameter.endswith(".description") and not decides_by_them
        rank = cleared[parameter], is_secondary, -len(signs), -len(led), spared, first
        share = f"{len(led)} of {len(failures)} failures and {spared} of {len(passes)} passes"
        evidence = "; ".join([f"{share} came through {owner or 'it'}", *signs])
        ranked.append((rank, Suspect(parameter, owner, led or involved, evidence)))
    return [suspect for _, suspect in sorted(ranked, key=lambda pair: pair[0])]


def _led_to_the_end(owner: str, tested: Tested) -> bool:
    return any(turn.led_to_the_end for turn in part_of(owner, tested))


def _signs(owner: str, failures: Sequence[Tested]) -> list[str]:
    signs = []
    name = re.escape(owner.rpartition(".")[2])
    if name and not name.isdigit() and any(re.search(rf"\b{name}\b", f.feedback) for f in failures):
        signs.append("the feedback names it")
    if any(turn.had_trouble for one in failures for turn in part_of(owner, one)):
        signs.append("a call or an answer of its own was refused")
    return signs
