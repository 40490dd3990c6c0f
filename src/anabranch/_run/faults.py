"""Exceptions into the journal and out again, so that `except` takes the same path on replay."""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from anabranch._run.record import Fault, Site
from anabranch._secrets import scrub, scrub_bytes
from anabranch._session.values import dump
from anabranch._tracebacks import users_part
from anabranch.errors import Error

_DEEPEST = 6
"""How far into an exception's plain data secrets are looked for."""
_SITE = "_anabranch_site"


def _plain(value: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError, RecursionError):
        return False


def describe(error: BaseException) -> str:
    """An exception in one scrubbed piece of text."""
    named = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return str(json.loads(dump(named.removesuffix(": "))))


def _is_pydantic(kind: type) -> bool:
    """Whether this is Pydantic's `ValidationError`, told without importing it."""
    return hasattr(kind, "from_exception_data")


def capture(error: BaseException) -> Fault:
    kind = type(error)
    attributes = {k: v for k, v in vars(error).items() if not k.startswith("_") and _plain(v)}
    if isinstance(error, OSError):
        known = {name: getattr(error, name) for name in ("errno", "strerror", "filename")}
        attributes |= {k: v for k, v in known.items() if v is not None and _plain(v)}
    args = list(error.args)
    members: tuple[Fault, ...] = ()
    if isinstance(error, ExceptionGroup):
        args = [error.message]
        members = tuple(map(capture, error.exceptions))
    elif _is_pydantic(kind):
        invalid: Any = error
        args = [invalid.title, json.loads(invalid.json(include_url=False, include_context=False))]
    return Fault(
        f"{kind.__module__}:{kind.__qualname__}",
        json.loads(dump(str(error))),
        dump(args) if _plain(args) else None,
        dump(attributes) if attributes else None,
        members,
    )


def mark(error: BaseException, scope: str, agent: str, session: str) -> None:
    """Notes on an exception the first workflow that it leaves."""
    vars(error).setdefault(_SITE, (scope, agent, session))


def capture_with_site(error: BaseException) -> Fault:
    """The exception that ends a run, and where it arose."""
    first = error
    while isinstance(first, BaseExceptionGroup) and _SITE in vars(first.exceptions[0]):
        first = first.exceptions[0]
    scope, agent, session = vars(first).get(_SITE, ("", "", ""))
    traceback = json.loads(dump(users_part(error)))
    return replace(capture(error), site=Site(scope, agent, session, traceback))


def _find(name: str) -> type[Exception] | None:
    """An exception class that is already defined. A record never causes an import."""
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = vars(found).get(part) if hasattr(found, "__dict__") else None
    if isinstance(found, type) and issubclass(found, Exception):
        return found
    # Defined in a function, or in a script that was `__main__` only once.
    classes = [Exception]
    for kind in classes:
        classes.extend(type.__subclasses__(kind))
    named = [kind for kind in classes if kind.__qualname__ == qualname]
    return max(reversed(named), key=lambda kind: kind.__module__ == module, default=None)


def revive(fault: Fault) -> Exception:
    """The exception again: of its own class where that is defined, else an `ab.Error`."""
    kind = _find(fault.type)
    if kind is not None:
        try:
            error = _rebuild(kind, fault)
            if str(error) == fault.message:
                return error
        except Exception:  # its class wants more than was recorded
            pass
        try:
            return _rebuild(type(kind.__name__, (kind,), _standing_in(kind, fault)), fault)
        except Exception:  # its class cannot be subclassed either
            pass
    return Error(f"{fault.type.partition(':')[2]}: {fault.message}")


def _standing_in(kind: type[Exception], fault: Fault) -> dict[str, Any]:
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return {**names, "__str__": lambda self: fault.message, "__init__": Exception.__init__}


def _rebuild(kind: type[Exception], fault: Fault) -> Exception:
    args = (fault.message,) if fault.args is None else tuple(json.loads(fault.args))
    if _is_pydantic(kind):
        return _rebuild_invalid(kind, *args)
    if issubclass(kind, ExceptionGroup):
        args = args[0], [revive(member) for member in fault.members]
    error = kind.__new__(kind, *args) if fault.members else kind.__new__(kind)
    error.args = args
    for name, value in json.loads(fault.attributes or "{}").items():
        if not name.startswith("_"):
            setattr(error, name, value)
    return error


def _rebuild_invalid(kind: Any, title: str, problems: Any = ()) -> Exception:
    from pydantic_core import PydanticCustomError

    lines = [
        {**one, "type": PydanticCustomError(one["type"], one["msg"]), "loc": tuple(one["loc"])}
        for one in problems
    ]
    error: Exception = kind.from_exception_data(title, lines)
    return error


def causes(error: BaseException, *, stated_only: bool = False) -> Iterator[BaseException]:
    """An exception, all that it groups together, and all that it was raised from.

    `stated_only` leaves out those that were merely being handled when it was raised.
    """
    seen: set[int] = set()
    stack: list[BaseException | None] = [error]
    while stack:
        item = stack.pop()
        if item is None or id(item) in seen:
            continue
        seen.add(id(item))
        yield item
        stack.append(item.__cause__)
        if not stated_only or _is_an_expiry(item):
            stack.append(item.__context__)
        if isinstance(item, BaseExceptionGroup):
            stack += item.exceptions


def _is_an_expiry(error: BaseException) -> bool:
    """Before Python 3.11.3, `asyncio.timeout` does not state the cancellation as its cause."""
    return type(error) is TimeoutError and isinstance(error.__context__, asyncio.CancelledError)


def scrub_messages(error: BaseException) -> None:
    """Takes secrets out of what a traceback would print."""
    for item in causes(error):
        names = ["args", *vars(item)]
        if isinstance(item, OSError):
            names += ["strerror", "filename", "filename2"]
        for name in names:
            value = getattr(item, name)
            clean = _scrubbed(value)
            if clean is not value:
                with suppress(AttributeError):  # a frozen dataclass
                    setattr(item, name, clean)


def _scrubbed(value: Any, depth: int = 0) -> Any:
    """Plain data without secrets: the same object if it held none."""
    kind = type(value)
    if kind is str or kind is bytes:
        clean = scrub(value) if kind is str else scrub_bytes(value)
        return value if clean == value else clean
    if kind not in (list, tuple, dict) or depth > _DEEPEST:
        return value
    old = list(value.items() if kind is dict else value)
    new = [_scrubbed(item, depth + 1) for item in old]
    return value if all(a is b for a, b in zip(old, new, strict=True)) else kind(new)
