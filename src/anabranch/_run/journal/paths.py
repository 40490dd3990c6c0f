"""A scope's path holds the position and name of each call down to it: `0:Repair/2:coder/`.

The first position is the generation: the top workflow is called once for each version of the code.
"""

from __future__ import annotations

from collections.abc import Iterator


def child_path(parent: str, position: int, name: str) -> str:
    return f"{parent}{position}:{name}/"


def split(path: str) -> tuple[str, int, str]:
    """The parent's path, and this call's position and name there."""
    above, slash, last = path[:-1].rpartition("/")
    position, _, name = last.partition(":")
    return above + slash, int(position), name


def positions(path: str) -> list[int]:
    """Sorts calls as the workflow made them."""
    return [int(part.partition(":")[0]) for part in path.split("/")[:-1]]


def generation_of(path: str) -> int:
    return int(path.partition(":")[0])


def in_any_generation(path: str) -> str:
    """The same for a call in all generations of one version of the code."""
    return path.partition(":")[2]


def upwards(path: str) -> Iterator[str]:
    """A scope's path, and those of the scopes around it."""
    while path:
        yield path
        path = split(path)[0]
