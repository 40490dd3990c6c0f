"""Telling whether a function is the one that it was, where a replay cannot: it does not run.

That is so of a score and of middleware. A version covers the function's code, the constants that it
names or closes over, and the functions of its own module that it calls. Mutable objects are left
out, or a list that counts calls would make each evaluation look changed.
"""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from anabranch._flow.naming import Flow, positions_below
from anabranch._run.record import fingerprint
from anabranch.models._model import Model, model_identity

_CONSTANTS = (str, bytes, int, float, type(None), re.Pattern)
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF")


def version_of(function: object) -> str:
    return fingerprint(ascii(_described(function, set()))).hex()


def middleware_version(flow: Flow) -> str:
    flows = [flow, *(position.flow for position in positions_below(flow, "").values())]
    middleware = [one for each in flows for one in getattr(each, "_flow_middleware", ())]
    return version_of(tuple(middleware))


def _described(value: Any, seen: set[int]) -> object:
    if isinstance(value, _CONSTANTS):
        return value
    if isinstance(value, Model):
        return model_identity(value)
    if isinstance(value, tuple):
        return [_described(item, seen) for item in value]
    if isinstance(value, frozenset):
        return sorted(ascii(_described(item, seen)) for item in value)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, _described(value.co_consts, seen)]
    if isinstance(value, type) or not callable(value) or id(value) in seen:
        return None
    seen.add(id(value))
    return [_described(part, seen) for part in _parts(value)]


def _parts(function: Any) -> Iterator[object]:
    if isinstance(function, partial):
        yield from (function.func, function.args, tuple(sorted(function.keywords.items())))
    elif inspect.ismethod(function):
        yield from (function.__func__, _settings(function.__self__))
    elif isinstance(function, FunctionType):
        yield from _parts_of_a_function(function)
    elif inspect.isroutine(function):  # it is written in C
        yield getattr(function, "__qualname__", None)
    else:
        yield from (type(function).__call__, _settings(function))


def _settings(owner: object) -> tuple[object, ...]:
    """An object's text and functions. Its numbers may be counts that it keeps."""
    values = getattr(owner, "__dict__", {}).values()
    return tuple(value for value in values if isinstance(value, str) or callable(value))


def _parts_of_a_function(function: FunctionType) -> Iterator[object]:
    if (function.__module__ or "").startswith("anabranch."):
        yield function.__qualname__  # a newer library is no change of the user's
        return
    code = function.__code__
    yield from (code, function.__defaults__, tuple((function.__kwdefaults__ or {}).values()))
    steps = list(_instructions(code))
    assigned = {step.argval for step in steps if step.opname in _ASSIGNMENTS}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a cell that is not filled yet
            yield None if name in assigned else cell.cell_contents
    for step in steps:
        if step.opname == "LOAD_GLOBAL" and step.argval not in assigned:
            value = function.__globals__.get(step.argval)
            is_foreign = inspect.isroutine(value) and value.__module__ != function.__module__
            yield None if is_foreign else value


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
