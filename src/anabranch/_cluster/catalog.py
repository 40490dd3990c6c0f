"""Names for workflows that hold in every worker, since all load the same code.

To run a branch elsewhere, its workflow must be named, since code is never sent. A workflow that
has no such name, as one built inside `forward`, runs where its parent does.
"""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any

from anabranch._flow import middleware
from anabranch._flow.layers.agent import Agent
from anabranch._flow.naming import Names, Position, positions_below
from anabranch._flow.workflow import Workflow, find_workflows
from anabranch._run.record import State
from anabranch._run.scope import Scope
from anabranch._run.stored import StoredRun, load_parameters
from anabranch._session.session import Session, local_of, with_decoder
from anabranch._session.values import decoder, type_key
from anabranch.stores._protocol import Store


class Catalog:
    """The tree of the top workflow, and the workflows in the globals of its modules."""

    def __init__(self, top: Workflow) -> None:
        self._flows: dict[str, Workflow] = {}
        self._keys: dict[int, str] = {}
        flows = self._add("", top)
        seen: set[str] = set()
        for flow in flows:  # which grows, as those found may come from further modules
            module = _users_module(flow)
            if module is not None and module not in seen:
                seen.add(module)
                flows += self._add_globals(module)

    def _add_globals(self, module: str) -> list[Workflow]:
        added: list[Workflow] = []
        for name, value in list(vars(sys.modules.get(module, object)).items()):
            for place, found in find_workflows(name, value):
                added += self._add(f"{module}:{place}", found)
        return added

    def _add(self, key: str, top: Workflow) -> list[Workflow]:
        tree = {key: top} | {f"{key}/{name}": flow for name, flow in top.named_children().items()}
        new = {name: flow for name, flow in tree.items() if id(flow) not in self._keys}
        self._flows |= new
        self._keys |= {id(flow): name for name, flow in new.items()}
        return list(new.values())

    def describe(self, scope: Scope, flow: Workflow, session: Session) -> dict[str, Any] | None:
        """What another worker needs to run this branch, or None if it cannot be told."""
        if scope.stand_ins:
            return None
        frames = []
        names: Names | None = scope.names
        while names is not None:
            top = next(iter(names.positions.values()))
            frames.append([self._keys.get(id(top.flow)), top.dotted])
            names = names.outer
        decode = local_of(session).decode
        output = "" if decode is None else type_key(decode)
        if isinstance(flow, Agent):  # which never reads its input's output
            output = ""
        key = self._keys.get(id(flow))
        if key is None or output is None or any(frame[0] is None for frame in frames):
            return None
        wrapped = [self._keys.get(id(wrapping.flow)) for wrapping in scope.wrappings]
        if None in wrapped:
            return None
        where = {"frames": frames[::-1], "wrapped": wrapped, "agent": scope.agent}
        return {"flow": key, "output": output, **where}

    def restore(
        self, described: dict[str, Any], scope: Scope, session: Session
    ) -> tuple[Workflow, Session] | None:
        """The workflow and Session as the sender had them, in its scope. None if code differs."""
        try:
            for key, dotted in described["frames"]:
                top = self._flows[key]
                below = positions_below(top, dotted, scope)
                scope.names = Names({id(top): Position(top, None, dotted), **below}, scope.names)
            for key in described.get("wrapped", ()):
                middleware.enter(self._flows[key], scope)
            decode = decoder(described["output"])
            if described["output"] and decode is None:
                return None
            scope.agent = described["agent"]
            return self._flows[described["flow"]], with_decoder(session, decode)
        except KeyError:
            return None


class Variants:
    """A worker's workflow, with the parameters that each run was begun with."""

    def __init__(self, top: Workflow, store: Store) -> None:
        self._top = top
        self._store = store
        self._plain = top, Catalog(top)
        self._tuned = lru_cache(maxsize=32)(self._load)

    def of_run(self, id: str) -> tuple[Workflow, Catalog]:
        """It blocks."""
        row = self._store.run(id)
        tuning = None if row is None else StoredRun(self._store, row).state.spec
        return self._plain if tuning is None else self._tuned(tuning)

    def _load(self, tuning: str) -> tuple[Workflow, Catalog]:
        parameters = load_parameters(self._store, State(spec=tuning))
        # Without those that it lacks, the run diverges as under any other change of code.
        known = parameters.keys() & Workflow.parameters(self._top).keys()
        given = {name: value for name, value in parameters.items() if name in known}
        flow = Workflow.with_parameters(self._top, given)
        return flow, Catalog(flow)


def _users_module(flow: Workflow) -> str | None:
    """The module of its `forward`, unless that is one of ours."""
    forward = getattr(flow, "forward", None)
    module: str | None = getattr(forward, "__module__", None)
    return module if module and not module.startswith("anabranch.") else None
