"""Which old agent an agent of the new code is, where its name would mislead.

Agents in a list are named by position, so inserting one renames the rest. An agent is therefore
known by its instructions first, and by its name only if those are new.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple


class Voice(NamedTuple):
    name: str
    instructions: bytes
    """Their digest."""


def old_names(old: set[Voice], new: set[Voice]) -> dict[Voice, str]:
    """For each new agent that is not its old namesake, the name to look for in the record."""
    went = _by_instructions(old - new)
    came = _by_instructions(new - old)
    names = {}
    for instructions, voices in came.items():
        before = went.get(instructions, [])
        if len(voices) == len(before) == 1:
            names[voices[0]] = before[0].name

    taken = set(names.values())
    for voice in new - old - names.keys():
        if voice.name in taken:
            names[voice] = f"/{voice.name}"  # no scope's name has a slash
    return names


def _by_instructions(voices: set[Voice]) -> dict[bytes, list[Voice]]:
    grouped = defaultdict(list)
    for voice in voices:
        grouped[voice.instructions].append(voice)
    return grouped
