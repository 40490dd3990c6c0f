"""Instructions that are a function of the Session. Their text is journalled, as a step's result."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeAlias

from anabranch._flow import identity
from anabranch._objects import canonical
from anabranch._run.calls import call_in_scope
from anabranch._run.effect import Effect, Outcome
from anabranch._run.record import fingerprint, label_of
from anabranch._run.scope import Scope
from anabranch._run.states import Kind
from anabranch._run.upgrade.alignment import Sketch, Sort
from anabranch._session.session import Session
from anabranch._session.values import Codec, dump
from anabranch.errors import UsageError

Instruct: TypeAlias = "Callable[[Session], str | Awaitable[str]]"


class Instructor:
    def __init__(self, function: Instruct) -> None:
        try:
            inspect.signature(function).bind("session")
        except (TypeError, ValueError):
            raise UsageError(
                f"An agent's instructions are text, or a function of the Session, "
                f"not {function!r:.80}."
            ) from None
        self.function = function
        self.code = canonical(identity.code_identity(function, identity.source_text(function)))
        """Stands for the text wherever an agent is known by its instructions."""

    async def text(self, scope: Scope, session: Session) -> str:
        """The instructions for one call of the agent whose scope this is."""
        label = label_of(self.code)
        # With the code in its name, an upgrade takes a changed function for a new call.
        child = scope.child(f"instructions-{label.hex()[:6]}", partial(Sketch, Sort.CALL, label))
        return await child.enter(partial(self._perform, session))

    async def _perform(self, session: Session, scope: Scope) -> str:
        async def live(effect: Effect) -> Outcome:
            scope.loosen()
            text = await call_in_scope(scope, self.function, session)
            if not isinstance(text, str):
                raise UsageError(
                    f"The instructions of {scope.agent} must return text, not {text!r:.80}."
                )
            return Outcome(value=dump(text))

        code = fingerprint(self.code)
        effect = Effect(
            scope,
            Kind.STEP,
            fingerprint(code, session.id),
            # A template that it reads may have been edited, which is what a rerun is for.
            reusable=False,
            name="instructions",
            info={"args": "{}", "source": code.hex()[:8]},
            label=label_of(self.code),
        )
        text: str = Codec.of(str).load((await effect.perform(live)).value)
        return text
