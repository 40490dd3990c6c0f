"""Values that must reach no store, log, error message or model."""

from __future__ import annotations

import json
import os
from typing import Any, NoReturn
from urllib.parse import quote

from anabranch.errors import UsageError

MIN_LENGTH = 8
"""Shorter values, such as the key "x" of a local server, would mangle ordinary text."""
MASK = "[secret]"

_hidden: tuple[str, ...] = ()


def hide(value: str) -> None:
    """From now on, `scrub` removes this value, also in its JSON and URL spellings."""
    global _hidden
    if len(value) >= MIN_LENGTH and value not in _hidden:
        spellings = {value, json.dumps(value)[1:-1], quote(value, safe="", errors="replace")}
        # Longest first, in case one secret contains another.
        _hidden = tuple(sorted({*_hidden, *spellings}, key=len, reverse=True))


def scrub(text: str) -> str:
    for value in _hidden:
        text = text.replace(value, MASK)
    return text


def scrub_bytes(data: bytes) -> bytes:
    for value in _hidden:
        data = data.replace(os.fsencode(value), MASK.encode())
    return data


def scrub_json(value: Any) -> Any:
    if not _hidden:
        return value
    if isinstance(value, str):
        return scrub(value)
    if isinstance(value, dict):
        return {scrub_json(key): scrub_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrub_json(item) for item in value]
    return value


class Secret:
    """A value for a tool or a sandbox that is scrubbed from everything recorded.

    `Secret.env("NAME")` reads an environment variable when it is used, so a run that holds one
    can be resumed by another process.
    """

    __slots__ = ("_value", "variable")

    def __init__(self, value: str) -> None:
        if not isinstance(value, str) or len(value) < MIN_LENGTH:
            raise UsageError(
                f"A Secret is text of at least {MIN_LENGTH} characters; a shorter one cannot be "
                "told from ordinary text, so it could not be scrubbed."
            )
        hide(value)
        self._value: str | None = value
        self.variable: str | None = None

    @classmethod
    def env(cls, variable: str) -> Secret:
        """The secret that this environment variable holds."""
        secret = cls.__new__(cls)
        secret._value, secret.variable = None, variable
        hide(os.environ.get(variable, ""))
        return secret

    def reveal(self) -> str:
        """The value itself."""
        if self._value is not None:
            return self._value
        if self.variable and (value := os.environ.get(self.variable)):
            return Secret(value).reveal()
        raise UsageError(f"The secret {self.variable} is not set. Set that environment variable.")

    def __repr__(self) -> str:
        return f"Secret.env({self.variable!r})" if self.variable else f"Secret({MASK!r})"

    def __reduce__(self) -> NoReturn:
        raise UsageError("A Secret cannot be pickled or copied. Pass the same object instead.")
