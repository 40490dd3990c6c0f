"""The other forms of a built-in tool.

A built-in tool is the function that programs call, and what it gives them is promised. Two things
must be free to differ from it: what a model is given, which improves, and the schema that an older
edition sent, which must not. Each is a function of its own that is registered here. So it also
serves a tool that a user has renamed, guarded or bound with `partial`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

from anabranch import _editions
from anabranch._flow import identity
from anabranch._session.placement import Sandbox

_Function: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=_Function)

_for_models: dict[_Function, _Function] = {}
_of_edition_1: dict[_Function, _Function] = {}
_of_sandboxes: dict[_Function, _Function] = {}
_surroundings: dict[_Function, _Function] = {}


def answers_models_for(tool: _Function) -> Callable[[F], F]:
    """Registers what runs when a model makes the call. It is given every argument, by name."""
    return partial(_register, _for_models, tool)


def edition_1_schema_of(tool: _Function) -> Callable[[F], F]:
    """Registers the signature and docstring that the tool had in edition 1. It is never called."""
    return partial(_register, _of_edition_1, tool)


def describes_sandbox_for(tool: _Function) -> Callable[[F], F]:
    """Registers a function from a sandbox to more of the tool's description."""
    return partial(_register, _of_sandboxes, tool)


def surrounds_calls_of(tool: _Function) -> Callable[[F], F]:
    """Registers a function from a call's workspace and arguments to an async context for it."""
    return partial(_register, _surroundings, tool)


def _register(forms: dict[_Function, _Function], tool: _Function, form: F) -> F:
    forms[identity.underlying(tool.__wrapped__)] = form  # type: ignore[attr-defined]
    return form


def for_a_model(function: _Function) -> _Function:
    # A user's decorator is a program that calls the tool, and it must not be passed by.
    if identity.is_wrapped(function) or not _editions.in_force.get().tools_suit_models:
        return function
    return _replaced(function, _for_models)


def as_declared_in(edition: _editions.Edition, function: _Function) -> _Function:
    return function if edition.tools_suit_models else _replaced(function, _of_edition_1)


def about_sandbox(function: _Function, sandbox: Sandbox) -> str:
    describe = _of_sandboxes.get(identity.underlying(function))
    return str(describe(sandbox)) if describe and _editions.in_force.get().tools_suit_models else ""


def surroundings_of(function: _Function) -> _Function | None:
    return _surroundings.get(identity.underlying(function))


def _replaced(function: _Function, forms: dict[_Function, _Function]) -> _Function:
    form = forms.get(identity.underlying(function))
    if form is None:
        return function
    if isinstance(function, partial):
        return partial(form, *function.args, **function.keywords)
    return form
