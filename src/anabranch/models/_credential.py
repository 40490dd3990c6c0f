"""A key that a function gives, and gives again once the server says that it has expired."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from anabranch._bridge import in_thread
from anabranch._net.gate import Gate
from anabranch._secrets import hide
from anabranch.errors import UsageError

KeyFunction: TypeAlias = Callable[[], str | Awaitable[str]]


class Credential:
    """The latest key from a user's function."""

    def __init__(self, function: KeyFunction) -> None:
        self._function = function
        self._asking = Gate(1)
        self.key: str | None = None

    async def replace(self, stale: str | None) -> None:
        """Gets a key in place of this one. Calls that hold the same stale key share one answer."""
        async with self._asking:
            if self.key != stale:
                return
            given = await in_thread(self._function)
            key = await given if inspect.isawaitable(given) else given
            if not isinstance(key, str) or not key.strip():
                raise UsageError(
                    "The function given as api_key must return the key as text that is not empty. "
                    f"It returned a {type(key).__name__}."
                )
            hide(key.strip())
            self.key = key
