"""A run's `deps`, for the code whose result is journalled.

Deps are never stored, so a replay has none. Only code that a replay does not run may read them:
tools and steps, whose scopes are loose, and the functions that they are lent to.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, overload

from anabranch._run.context import Context
from anabranch._run.scope import Scope, current
from anabranch._session.session import Session
from anabranch.errors import UsageError

T = TypeVar("T")

_lender: ContextVar[Scope | None] = ContextVar("anabranch_lender", default=None)


@overload
def deps() -> object: ...
@overload
def deps(type: type[T], /) -> T: ...
def deps(type: object = None, /) -> object:
    """What the run was given as `deps`. `type` tells a type checker what that is.

    It is for tools, steps, instructions, approval predicates and middleware. It raises in
    `forward`, which a replay runs without them.
    """
    lender = _lender.get()
    scope = current.get() or lender
    if scope is None:
        raise UsageError(
            "ab.deps() was called outside a run. Start one with ab.run(flow, session, deps=...), "
            "or in a test use `with anabranch.testing.given_deps(...)`."
        )
    if not scope.loose and scope is not lender:
        raise UsageError(
            f"{scope.agent} calls ab.deps() in code that a replay runs again, such as `forward` "
            "or `validate`, and deps are never stored. Read them in an @ab.step, whose result is."
        )
    return deps_of(scope, scope.agent)


def deps_of(scope: Scope, reader: str, session: Session | None = None) -> Any:
    """Ends the pass if the run had deps, and this process was not given them."""
    context = scope.context
    if context.journal is None and (lender := _lender.get()) is not None:
        context = lender.context  # a bare call has those of whoever made it
    if context.lacks_deps:
        raise context.refuse(
            UsageError(
                f"Run {context.id} was given deps, which are never stored, and "
                f"{reader} needs them. Pass deps= again, or --deps.",
                session=session,
            )
        )
    return context.deps


@contextmanager
def lent(scope: Scope) -> Iterator[None]:
    """Lets the code in the block read this scope's deps."""
    outer = _lender.get()
    if scope.context.journal is None and outer is not None:
        scope.context.deps = outer.context.deps
        scope.context.lacks_deps = outer.context.lacks_deps
    token = _lender.set(scope)
    try:
        yield
    finally:
        _lender.reset(token)


@contextmanager
def given_deps(value: object) -> Iterator[None]:
    """Gives `deps` to the bare calls in a `with` block. A run takes `deps=` instead."""
    context = Context()
    context.deps = value
    token = _lender.set(Scope(context))
    try:
        yield
    finally:
        _lender.reset(token)
