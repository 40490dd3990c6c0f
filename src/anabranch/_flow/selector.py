"""A model's choice, for plain `if` and `while` to act on."""

from __future__ import annotations

import json
from collections.abc import Coroutine, Iterable, Iterator, Mapping
from typing import Any

from anabranch._bridge import check_may_block, wait
from anabranch._flow.agent import Agent
from anabranch._flow.output import Output, find_json
from anabranch._flow.view import View
from anabranch._flow.workflow import Layer, Workflow, workflow
from anabranch._objects import canonical
from anabranch._run.effect import Effect, Outcome
from anabranch._run.record import fingerprint
from anabranch._run.scope import Scope, current, operation
from anabranch._session.chunk import turn
from anabranch._session.session import Session, T_co, apply, require_session
from anabranch._session.step import Step
from anabranch._session.values import Invalid
from anabranch.errors import UsageError
from anabranch.models._model import Model, as_model
from anabranch.models._selection import NONE, selection_schema

_WORDS = {"yes": True, "true": True, "no": False, "false": False}


class _Pick(Output):
    """A reason, then one of a few values. Only an exact value counts: nothing is guessed."""

    def __init__(self, field: str, allowed: list[Any]) -> None:
        self._field, self._allowed = field, allowed
        self.schema = selection_schema(field, allowed)

    def extract(self, text: str) -> str:
        _, value = find_json(text) or (None, text.strip())
        if self._field == "answer" and isinstance(value, str):
            value = _WORDS.get(value.lower().rstrip("."))
        return json.dumps(value if isinstance(value, dict) else {self._field: value})

    def load(self, text: str) -> tuple[Any, str]:
        given = json.loads(text)
        value = given.get(self._field)
        if not any(value == one and type(value) is type(one) for one in self._allowed):
            raise Invalid(
                f'Answer with a JSON object whose "{self._field}" is exactly one of '
                f"{json.dumps(self._allowed, ensure_ascii=False)}."
            )
        return value, canonical(str(given.get("reason") or ""))


class Choice(Workflow[T_co]):
    """The option that a selector picked. Call it on the Session to run it."""

    name: str

    def __init__(self, name: str, reason: str, flow: Workflow[T_co], note: dict[str, Any]) -> None:
        self.name, self.reason, self._flow, self._note = name, reason, flow, note

    async def _flow_call(
        self,
        scope: Scope,
        session: Session,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Session[T_co]:
        decided = apply(session, Step("decision", meta=self._note))
        return await self._flow._flow_call(scope, decided, args, kwargs)

    def __repr__(self) -> str:
        return f"Choice({self.name!r}, reason={self.reason!r})"


class Selector(Workflow[T_co]):
    """Lets a model pick among workflows. Called on a Session, it must pick one, and runs it.

    Args:
        options: Workflows, as a list or a dict by name. The model reads their descriptions.
        model: Else the run's.
        instructions: How to choose.
        view: Limits what it sees.
    """

    def __init__(
        self,
        options: Iterable[Layer[T_co]] | Mapping[str, Layer[T_co]] = (),
        model: str | Model | None = None,
        *,
        instructions: str = "",
        view: View | None = None,
    ) -> None:
        if not isinstance(options, Iterable) or isinstance(options, str):
            raise UsageError("A selector's options are workflows, in a list or a dict by name.")
        pairs = options.items() if isinstance(options, Mapping) else ((None, o) for o in options)
        self._options: list[tuple[str | None, Workflow[T_co]]] = [
            (None if name is None else canonical(str(name)), workflow(flow)) for name, flow in pairs
        ]
        self._model = None if model is None else as_model(model)
        self.instructions, self._view = instructions, view

    def _flow_members(self) -> Iterator[tuple[str, Workflow, str | None]]:
        return ((name or flow._flow_title(), flow, name) for name, flow in self._options)

    def _named(self, scope: Scope) -> dict[str, Workflow[T_co]]:
        named = {name or flow._flow_label(scope): flow for name, flow in self._options}
        if len(named) < len(self._options) or NONE in named or not named:
            raise UsageError(
                f"{scope.agent} needs options with distinct names, other than {NONE!r}; it has "
                f"{list(named)}. Give them as a dict by name."
            )
        return named

    async def _ask(
        self, scope: Scope, session: Session, question: str, pick: _Pick, about: dict[str, Any]
    ) -> dict[str, Any]:
        """Asks the model on the side, so that the conversation gains nothing, and records it."""
        instructions = self.instructions or "You decide what happens next in a conversation."
        # The options stay the same from call to call, so they go where a cache keeps them.
        if "options" in about:
            instructions, aside = f"{instructions}\n\n{question}", apply(session, Step("aside"))
        else:
            aside = apply(session, Step("aside", (turn([question], "user"),)))
        judge = Agent(instructions, self._model, output=pick, view=self._view)
        name = canonical(self._flow_label(scope))
        value, reason = (await judge._converse(scope, aside, f"{name}:selector")).output
        note = {"selector": name, **about, "choice": value, "reason": reason}

        async def live(effect: Effect) -> Outcome:
            return Outcome(value=note)

        digest = fingerprint(note)
        await Effect(scope, "decision", digest, session=session, waits=False).perform(live)
        scope.emit(
            "decision", name=value if isinstance(value, str) else json.dumps(value), text=reason
        )
        return note

    async def _choose(self, scope: Scope, session: Session, may_stop: bool) -> Choice[T_co] | None:
        options = self._named(scope)
        lines = [
            f"- {name}: {' '.join(flow.description.split())}" for name, flow in options.items()
        ]
        lines += [f"- {NONE}: Nothing more needs to be done."] * may_stop
        question = "\n".join(["Which of these should act next?", *lines])
        pick = _Pick("choice", [*options, *[NONE] * may_stop])
        note = await self._ask(scope, session, question, pick, {"options": list(options)})
        name = note["choice"]
        return None if name == NONE else Choice(name, note["reason"], options[name], note)

    async def _flow_forward(
        self, scope: Scope, session: Session, /, *args: Any, **kwargs: Any
    ) -> Any:
        choice = await self._choose(scope, session, may_stop=False)
        assert choice is not None
        return await choice.acall(session, *args, **kwargs)

    def _consult(self, session: Session, ask: Any) -> Coroutine[Any, Any, Any]:
        async def body(scope: Scope) -> Any:
            self._move_in(scope)
            scope.branch = session.branch
            return await ask(scope)

        return operation(self._flow_label(current.get()), body, require_session(session))

    def achoose(self, session: Session) -> Coroutine[object, None, Choice[T_co] | None]:
        """The async form of `choose`."""
        return self._consult(session, lambda scope: self._choose(scope, session, may_stop=True))

    def choose(self, session: Session) -> Choice[T_co] | None:
        """The option to run next, or None for "nothing more to do"."""
        check_may_block("selector.achoose")
        return wait(self.achoose(session))

    def adecide(self, session: Session, question: str) -> Coroutine[object, None, bool]:
        """The async form of `decide`."""

        async def ask(scope: Scope) -> bool:
            about = {"question": turn([question], "user").text}
            note = await self._ask(scope, session, question, _Pick("answer", [True, False]), about)
            return bool(note["choice"])

        return self._consult(session, ask)

    def decide(self, session: Session, question: str) -> bool:
        """The model's yes or no to a question about the Session."""
        check_may_block("selector.adecide")
        return wait(self.adecide(session, question))
