"""Telling whether a function is the one that it was, where a replay cannot: it does not run.

That is so of a score, of middleware, and of whatever a tool, a step or instructions go on to read.

- A *version* covers a function's code, the constants that it names or closes over, and the user's
  functions and classes that it uses. If that differs, it is other code.
- The *surroundings* also cover lists, dicts and the attributes of the user's objects. Those may be
  the data of an experiment, or only a cache or a count, so a difference is worth only a warning.
"""

from __future__ import annotations

import dis
import inspect
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import pairwise
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from anabranch._flow.identity import underlying
from anabranch._flow.naming import Flow, members_of, positions_below
from anabranch._flow.reach import attributes_of, is_flow
from anabranch._run.record import fingerprint
from anabranch.models._model import Model, model_identity

_CONSTANTS = (str, bytes, int, float, type(None), re.Pattern, PurePath)
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF")
_DEEPEST = 50
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def version_of(function: object) -> str:
    return _Reading((function,), with_data=False).digest


def middleware_version(flow: Flow) -> str:
    flows = [flow, *(position.flow for position in positions_below(flow, "").values())]
    middleware = [one for each in flows for one in getattr(each, "_flow_middleware", ())]
    return _Reading(tuple(middleware), with_data=False).digest


def surroundings_of(*values: object) -> str:
    return _Reading(values, with_data=True).digest


class _Reading:
    """One walk from some values through all that they lead to."""

    def __init__(self, values: tuple[object, ...], *, with_data: bool) -> None:
        self._with_data = with_data
        code = [one if is_flow(one) else underlying(one) for one in values if callable(one)]
        self._home = {_origin_of(one)[0] for one in code}
        self._seen: dict[int, object] = {}
        self.digest = fingerprint(ascii(self._described(values, 0))).hex()

    def _described(self, value: Any, depth: int) -> object:
        if isinstance(value, Enum):
            return value.name
        if isinstance(value, _CONSTANTS):
            return value
        if isinstance(value, Model):
            return model_identity(value)
        if depth > _DEEPEST or id(value) in self._seen:
            return None
        if not isinstance(value, tuple | frozenset):  # whether equal ones are one object is chance
            self._seen[id(value)] = value
        parts = [self._described(part, depth + 1) for part in self._parts(value)]
        return sorted(map(ascii, parts)) if isinstance(value, set | frozenset) else parts

    def _parts(self, value: Any) -> Iterator[object]:
        if isinstance(value, tuple | frozenset):
            yield from value
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_names, value.co_consts)
        elif isinstance(value, partial):
            yield from (value.func, value.args, tuple(sorted(value.keywords.items())))
        elif inspect.ismethod(value):
            yield from (value.__func__, self._settings(value.__self__))
        elif isinstance(value, FunctionType):
            yield from self._parts_of_a_function(value)
        elif isinstance(value, type):
            bases = filter(self._is_the_users, value.__mro__)
            yield from (one for base in bases for one in vars(base).values() if _is_method(one))
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif inspect.isroutine(value):  # it is written in C, or is a tool or a cache
            yield from (getattr(value, "__qualname__", None), getattr(value, "__wrapped__", None))
        elif self._with_data and is_flow(value):
            yield from (one for name, one in attributes_of(value) if not name.startswith("_flow"))
            yield from (member.flow for member in members_of(value))
            yield getattr(value, "_flow_middleware", ())
        elif callable(value):
            yield from (type(value).__call__, self._settings(value))
        elif self._with_data:
            yield from self._parts_of_data(value)

    def _parts_of_data(self, value: object) -> Iterator[object]:
        if isinstance(value, dict):
            yield from list(value.items())
        elif isinstance(value, list | set):
            yield from list(value)
        elif isinstance(value, SimpleNamespace) or self._is_the_users(type(value)):
            yield from (type(value), self._settings(value))

    def _settings(self, owner: object) -> tuple[object, ...]:
        """An object's text and functions. Its numbers may be counts that it keeps."""
        values = [*getattr(owner, "__dict__", {}).values()]
        if self._with_data and self._is_the_users(type(owner)):
            slots = getattr(type(owner), "__slots__", ())
            return *values, *(getattr(owner, name, None) for name in slots)
        if isinstance(owner, SimpleNamespace):
            return tuple(values)
        return tuple(value for value in values if isinstance(value, str) or callable(value))

    def _parts_of_a_function(self, function: FunctionType) -> Iterator[object]:
        if not self._is_the_users(function):  # a newer library is no change of the user's
            yield from (function.__qualname__, getattr(function, "__wrapped__", None))
            return
        code = function.__code__
        yield from (code, function.__defaults__, tuple((function.__kwdefaults__ or {}).values()))
        steps = list(_instructions(code))
        assigned = {step.argval for step in steps if step.opname in _ASSIGNMENTS}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # a cell that is not filled yet
                yield None if name in assigned else cell.cell_contents
        for step, following in pairwise(steps):
            if step.opname == "LOAD_GLOBAL" and step.argval not in assigned:
                value = function.__globals__.get(step.argval)
                is_a_module = isinstance(value, ModuleType) and self._is_the_users(value)
                yield vars(value).get(str(following.argval)) if is_a_module else value

    def _is_the_users(self, value: object) -> bool:
        """Whether it is not a library's. The user's own package may be installed too."""
        package, file = _origin_of(value)
        if package == "anabranch":
            return False
        if re.search("(site|dist)-packages", file):
            return package in self._home
        is_standard = package in sys.stdlib_module_names and package != "__main__"
        return not (is_standard and (not file or file.startswith(_STANDARD_LIBRARY)))


def _origin_of(value: Any) -> tuple[str, str]:
    """The package and the file that define it."""
    if isinstance(value, FunctionType):  # a decorator copies `__module__`
        module = value.__globals__
    elif isinstance(value, ModuleType):
        module = vars(value)
    else:
        name = str(getattr(value, "__module__", "builtins"))
        module = getattr(sys.modules.get(name), "__dict__", {})
    return str(module.get("__name__")).partition(".")[0], module.get("__file__") or ""


def _is_method(value: object) -> bool:
    return isinstance(value, FunctionType | staticmethod | classmethod)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
