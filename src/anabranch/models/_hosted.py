"""What a provider's own tools did during a reply, and the sources that the reply cites.

`Emit` has three kinds of piece, and users' listeners and wrappers rely on that. So a hosted call
reaches the run beside it, through `listener`.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from anabranch._objects import canonical
from anabranch._secrets import scrub
from anabranch._session.message import HostedCall
from anabranch._text import shortened

MOST_CHARACTERS = 4000
_CUT = " [the rest is left out]"
_UNREADABLE = ("encrypted_content", "encrypted_stdout", "search_suggestions")

listener: ContextVar[Callable[[HostedCall], None] | None] = ContextVar(
    "anabranch_hosted_listener", default=None
)


def hosted_call(name: str, arguments: Any, result: Any, *, failed: bool = False) -> HostedCall:
    """A call from a provider's JSON. A result may be a whole page, so only its start is kept."""
    shown = shortened(_as_text(result), MOST_CHARACTERS, _CUT)
    return HostedCall(_as_text(name), _as_text(arguments or {}), shown, failed)


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(_readable(value), ensure_ascii=False)
    return scrub(canonical(text))


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _readable(item) for key, item in value.items() if key not in _UNREADABLE}
    return [_readable(item) for item in value] if isinstance(value, list) else value
