"""Checking the options of an `ab.Sandbox`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, TypeVar

import msgspec

from anabranch._platform import WINDOWS
from anabranch._session.placement import Sandbox
from anabranch.errors import UsageError

T = TypeVar("T", bound=msgspec.Struct)

Count = Annotated[int, msgspec.Meta(gt=0)]
Amount = Annotated[float, msgspec.Meta(gt=0, le=1e7)]
Megabytes = Annotated[int, msgspec.Meta(ge=16, le=2**30)]

RUN_PYTHON = "if command -v python >/dev/null; then exec python -; else exec python3 -; fi"
"""Runs the program on standard input. A box whose shell is not `sh` has its own way."""

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Limits(msgspec.Struct, frozen=True):
    """The options of every sandbox. A back end does not see them."""

    timeout: Amount = 600
    max_output: Annotated[int, msgspec.Meta(ge=100)] = 1_000_000


def has_network(sandbox: Sandbox) -> bool:
    return sandbox.network or sandbox.spec.partition(":")[2] == "unconfined"


def repeatable(sandbox: Sandbox) -> bool:
    """Whether a command here can change nothing but its workspace, and so may be run again."""
    return not has_network(sandbox)


def runs_in_cmd(sandbox: Sandbox) -> bool:
    """Whether its shell is that of Windows, which cannot run our scripts."""
    return WINDOWS and sandbox.spec.partition(":")[0] == "local"


def parse(kind: type[T], options: Mapping[str, object], sandbox: str) -> T:
    known = {*kind.__struct_fields__, *Limits.__struct_fields__}
    if unknown := sorted(options.keys() - known):
        raise UsageError(
            f"The {sandbox} sandbox has no option {unknown[0]!r}. "
            f"It has: {', '.join(sorted(known))}."
        )
    try:
        return msgspec.convert(options, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"An option of the {sandbox} sandbox is wrong: {error}.") from None


def check_variable(name: str, value: str) -> None:
    if not _NAME.fullmatch(name):
        raise UsageError(f"{name!r} cannot name a variable. Use letters, digits and underscores.")
    if "\0" in value or len(value.encode(errors="replace")) > 100_000:
        raise UsageError(f"The variable {name} must be under 100,000 bytes and hold no NUL.")
