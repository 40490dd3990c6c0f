"""The settings of `ab.Model("local", ...)`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from anabranch.errors import UsageError
from anabranch.models._settings import of_answer

_Text = Annotated[str, Meta(min_length=1)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.7
    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.9
    max_tokens: Annotated[int, Meta(ge=1)] = 1024
    seed: Annotated[int, Meta(ge=0)] | None = None
    stop: _Text | tuple[_Text, ...] = ()
    threads: Annotated[int, Meta(ge=1, le=256)] | None = None


def parse(settings: Mapping[str, Any]) -> Settings:
    try:
        return msgspec.convert(of_answer(settings), Settings)
    except msgspec.ValidationError as error:
        known = ", ".join(Settings.__struct_fields__)
        raise UsageError(
            f"Wrong setting for the embedded model: {error}. It has {known}."
        ) from None
