"""A stored run, as anybody can see and steer it without its code."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property, partial
from importlib import import_module
from typing import Any, Generic, TypeAlias, get_args

from anabranch import _objects
from anabranch._bridge import in_thread
from anabranch._objects import canonical
from anabranch._run import faults, record
from anabranch._run.journal import Entry, read_entries
from anabranch._run.pending import Kind, Verdict, checks
from anabranch._run.record import State
from anabranch._session.decoding import load_graph
from anabranch._session.session import (
    Session,
    T_co,
    node_of,
    require_session,
    session_of,
    with_decoder,
)
from anabranch._session.usage import Usage
from anabranch._session.values import decoder, dump
from anabranch.errors import Cancelled, Error, NotFound, RunBusy, UsageError
from anabranch.stores import open_store
from anabranch.stores._protocol import Batch, RunRow, Status, Store
from anabranch.stores._transfer import commit, reader

StoreSpec: TypeAlias = "str | os.PathLike[str] | Store | None"

FINISHED = ("done", "cancelled")
_ACTIONS = {
    "approval": ("approve", "reject"),
    "question": ("answer",),
    "unknown": ("approve", "reject", "answer"),
}


@dataclass(frozen=True)
class Pending:
    """Something that a paused run waits for.

    Attributes:
        kind: An `approval` of a call, a `question`, or a call whose outcome is `unknown`.
        question: What is asked, and why an earlier answer did not fit.
        schema: The JSON Schema that an answer, or changed arguments, must match.
    """

    id: str
    kind: Kind
    agent: str
    tool: str | None
    args: dict[str, object] | None
    question: str | None
    schema: dict[str, object] | None
    _entry: Entry = field(repr=False, compare=False)
    _store: Store = field(repr=False, compare=False)

    @cached_property
    def session(self) -> Session:
        """The Session at that point."""
        return load_session(self._entry.record.input or "", store=self._store)


class Run(Generic[T_co]):
    """A recorded run. Until it is finished, its properties read the store afresh."""

    def __init__(self, store: Store, row: RunRow, result: Session[T_co] | None = None) -> None:
        self._store, self._last, self._result = store, row, result
        self._typed = False
        """Whether the caller has the workflow's code, and so expects its output's type."""
        self._notes: dict[str, Entry] = {}
        self._read = 0

    @property
    def _row(self) -> RunRow:
        if self._last.status not in FINISHED:
            self._last = self._store.run(self.id) or self._last
        return self._last

    @property
    def _state(self) -> State:
        return record.decode(self._row.data, State)

    @property
    def id(self) -> str:
        """The run's name in its store."""
        return self._last.id

    @property
    def status(self) -> Status:
        """`running`, `paused`, `done`, `failed`, `cancelled` or `interrupted`."""
        return status_of(self._row)

    @property
    def flow(self) -> str:
        """The workflow's name."""
        return self._state.flow

    @property
    def created(self) -> datetime:
        """When it was started."""
        return datetime.fromtimestamp(self._last.created, UTC)

    @property
    def usage(self) -> Usage:
        """All that it spent: discarded branches, selectors and retries too."""
        return self._row.usage

    @property
    def reused(self) -> Usage:
        """What the model calls that it took from an earlier run had cost."""
        return self._state.reused

    @cached_property
    def input(self) -> Session:
        """The Session that it started from."""
        return load_session(self._state.input or "", store=self._store)

    @property
    def result(self) -> Session[T_co]:
        """The Session that the workflow returned. Raises unless the run is done."""
        status = self.status
        if status == "cancelled":
            raise Cancelled(f"Run {self.id} was cancelled, so it has no result.")
        if status != "done":
            way = {"paused": "Settle run.pending, then resume it", "running": "Wait for it to end"}
            raise Error(
                f"Run {self.id} is {status}, so it has no result yet. "
                f"{way.get(status, 'Resume it')}: ab.run(flow, id={self.id!r})."
            ) from self.error
        if self._result is None:
            loaded = load_session(self._state.node or "", store=self._store)
            decode = decoder(self._state.result_type) if self._typed else None
            self._result = with_decoder(loaded, decode)
        return self._result

    @property
    def error(self) -> BaseException | None:
        """The exception that ended it, rebuilt from the record; None unless it failed."""
        fault = self._state.fault
        return None if fault is None else faults.revive(fault)

    @property
    def pending(self) -> list[Pending]:
        """What it waits for that nobody has settled yet."""
        return [self._pending(entry) for entry in self._waiting()]

    def _waiting(self, id: str = "") -> list[Entry]:
        keys = [key for key in self._state.pending if key.startswith(id)]
        # Only what is new is read, or settling a thousand items would read the run as often.
        for entry in read_entries(self._store, self.id, after=self._read) if keys else ():
            if entry.record.phase.startswith(("pending", "settled")):
                self._notes[entry.key] = entry
            self._read = entry.seq
        entries = sorted((self._notes[key] for key in keys), key=_position)
        return [entry for entry in entries if entry.key_in(_settled(entry)) not in self._notes]

    def _pending(self, entry: Entry) -> Pending:
        item, info = entry.record, entry.record.info or {}
        question = "\n".join(filter(None, (info.get("question"), info.get("problem"))))
        args, schema = (json.loads(info.get(name, "null")) for name in ("args", "schema"))
        kind: Any = item.phase.split(":")[1]
        fields = item.agent, item.name or None, args, question or None, schema
        return Pending(entry.key[:12], kind, *fields, entry, self._store)

    def approve(
        self, id: str, *, args: Mapping[str, object] | None = None, by: str | None = None
    ) -> None:
        """Lets a call run, or run again. `args` replace those of the same name."""
        item = self._find(id, "approve")
        if args is not None and (item.kind != "approval" or not isinstance(args, Mapping)):
            raise UsageError("args is a mapping, and only a call that has not run can be changed.")
        edit = {} if args is None else {"args": dump({**(item.args or {}), **args})}
        self._settle(item, {"action": "approve", **edit}, by)

    def reject(self, id: str, reason: str = "", *, by: str | None = None) -> None:
        """Refuses a call. The agent gets the reason as the tool's error."""
        verdict = {"action": "reject", "reason": json.loads(dump(str(reason)))}
        self._settle(self._find(id, "reject"), verdict, by)

    def answer(self, id: str, value: object, *, by: str | None = None) -> None:
        """Answers a question, or supplies the result of a call whose outcome is unknown."""
        self._settle(self._find(id, "answer"), {"action": "answer", "value": dump(value)}, by)

    def _find(self, id: str, action: str) -> Pending:
        found = [self._pending(entry) for entry in self._waiting(str(id))]
        if (item := next((item for item in found if item.id == id), None)) is None:
            ids = ", ".join(item.id for item in self.pending)
            waiting = f"It waits for: {ids}." if ids else "It waits for nothing."
            raise NotFound(f"Run {self.id} has no pending item {id!r}. {waiting}")
        if action not in _ACTIONS[item.kind]:
            raise UsageError(f"{id} is of kind {item.kind}: {' or '.join(_ACTIONS[item.kind])} it.")
        return item

    def _settle(self, item: Pending, verdict: Verdict, by: str | None) -> None:
        given = verdict.get("args", verdict.get("value"))
        if given is not None and (check := checks.get(self.id + item._entry.key)):
            check(given)
        verdict["by"] = by and canonical(str(by))
        entry, fields = item._entry, {"value": verdict, "started": time.time()}
        note = record.note_on(entry.record, _settled(entry), name=entry.record.name, **fields)
        row = record.row_of(entry.scope, note)
        if self._store.write(Batch(run=self.id, rows=[row], sync=True)):
            raise UsageError(f"Somebody else has just settled {item.id}; their word stands.")

    def cancel(self) -> None:
        """Ends the run for good. Whichever process is running it stops within a moment."""
        if self.status in FINISHED:
            return
        self._store.write(Batch(run=self.id, cancel=True))
        try:
            lease = self._store.acquire(self.id)
        except RunBusy:
            return
        try:
            if self.status not in FINISHED:
                state = self._state
                state.pending, state.fault = (), None
                ended: tuple[Status, bytes] = "cancelled", record.encode(state)
                self._store.write(Batch(run=self.id, lease=lease, state=ended))
        finally:
            self._store.release(lease)

    def aapprove(
        self, id: str, *, args: Mapping[str, object] | None = None, by: str | None = None
    ) -> Coroutine[object, None, None]:
        """The async form of `approve`."""
        return in_thread(partial(self.approve, id, args=args, by=by))

    def areject(
        self, id: str, reason: str = "", *, by: str | None = None
    ) -> Coroutine[object, None, None]:
        """The async form of `reject`."""
        return in_thread(partial(self.reject, id, reason, by=by))

    def aanswer(
        self, id: str, value: object, *, by: str | None = None
    ) -> Coroutine[object, None, None]:
        """The async form of `answer`."""
        return in_thread(partial(self.answer, id, value, by=by))

    def acancel(self) -> Coroutine[object, None, None]:
        """The async form of `cancel`."""
        return in_thread(self.cancel)

    def _repr_html_(self) -> str:
        # By name, since the audit is a layer above this one.
        html: str = import_module("anabranch._audit.notebook").run_html(self)
        return html

    def __repr__(self) -> str:
        return f"<Run {self.id!r} of {self.flow!r}: {self.status}, {self.usage}>"


def status_of(row: RunRow) -> Status:
    """A run on a cluster has no owner while it waits for a worker, yet it is going on."""
    carried = row.status == "interrupted" and record.decode(row.data, State).engine
    return "running" if carried else row.status


def _position(entry: Entry) -> list[int]:
    """Orders calls as the workflow made them, whichever paused first."""
    return [int(part.partition(":")[0]) for part in entry.scope.split("/")[:-1]]


def _settled(pending: Entry) -> str:
    """The phase of the record that settles this one."""
    return pending.record.phase.replace("pending", "settled", 1)


def load_run(id: str, *, store: StoreSpec = None) -> Run:
    """A stored run. Its workflow's code is not needed."""
    if isinstance(id, Run):
        raise UsageError("Give the run's id, as in `run.id`, not the Run itself.")
    opened = open_store(store)
    row = opened.run(id) if isinstance(id, str) and id.isprintable() else None
    if row is None:
        raise NotFound(f"There is no run {id!r} in {opened.url}. `anabranch runs` lists them.")
    return Run(opened, row)


def list_runs(*, store: StoreSpec = None, status: Status | None = None) -> list[Run]:
    """The stored runs, newest first."""
    if status is not None and status not in get_args(Status):
        raise UsageError(f"A status is one of {', '.join(get_args(Status))}, not {status!r}.")
    opened = open_store(store)
    return [Run(opened, row) for row in opened.runs() if status in (None, status_of(row))]


def save_session(session: Session, *, store: StoreSpec = None) -> str:
    """Keeps a Session with its history and files, safe from `gc`, and returns its id."""
    commit(open_store(store), Batch(pin=require_session(session).id), [node_of(session)])
    return session.id


def load_session(id: str, *, store: StoreSpec = None) -> Session:
    """A saved Session, or any Session of a stored run."""
    opened = open_store(store)
    if not (isinstance(id, str) and _objects.is_id(id) and opened.read([id])):
        raise NotFound(
            f"There is no Session {id!r} in {opened.url}. Give a whole id, from `save_session` "
            "or from a stored run."
        )
    return session_of(load_graph([id], reader(opened), opened)[id])
