"""Erasing somebody's data: their runs, their threads, and the facts that came from those runs.

The runs are the only way to the rest, so they go last, and the tagged ones last of all. An erasure
that is cut short is then finished by asking for it again.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import TypeAlias

import msgspec

from anabranch._run.heads import heads_of
from anabranch._run.journal.trails import read_entries
from anabranch._run.listing import find_runs
from anabranch._run.record import HELD_BACK, TRIAL_OF
from anabranch._run.states import Kind
from anabranch._run.stored import StoredRun
from anabranch._session.step import Encoded
from anabranch.errors import RunBusy, UsageError
from anabranch.memory import Backend, open_memory
from anabranch.memory._sql import SqlMemory
from anabranch.stores._index import Tags, is_indexed
from anabranch.stores._protocol import Store, full_url

MemorySpec: TypeAlias = "str | os.PathLike[str] | Backend"

_WRITES = ("add", "commit", "keep")


class Erased(msgspec.Struct, frozen=True):
    """What `erase` removed."""

    runs: tuple[str, ...]
    threads: tuple[str, ...]
    facts: int
    shared: tuple[str, ...]
    """The runs whose conversation stays, since another run, thread or saved Session holds it."""


def erase(
    store: Store, tags: Tags, thread: str | None, memories: Sequence[MemorySpec] | None
) -> Erased:
    removed: list[str] = []
    names: list[str] = []
    facts = 0
    answers: dict[str, str] = {}
    while True:  # again, for a run that was started meanwhile
        runs, threads = _find(store, tags, thread)
        if not runs and not threads:
            break
        _refuse_if_running(runs)
        ids = [run.id for run in runs]
        backends = _backends(store, runs, memories)
        answers |= {run.id: answer for run in runs if (answer := _last_answer(run))}
        facts += sum(_forget(backend, set(ids)) for backend in backends)
        if is_indexed(store):
            for name in threads:
                store.remove_thread(name)
        removed += [id for id in ids if store.remove(id)]
        names += threads
    store.collect()
    if is_indexed(store):
        heads_of(store).forget()
        store.purge()
    left = store.read(list(answers.values()))
    shared = tuple(id for id, answer in answers.items() if answer in left)
    return Erased(tuple(removed), tuple(names), facts, shared)


def remove_trials(store: Store, run: str) -> None:
    for trial in find_runs(store, tags={TRIAL_OF: run}):
        store.remove(trial.id)


def _find(store: Store, tags: Tags, thread: str | None) -> tuple[list[StoredRun], list[str]]:
    """Every turn of a thread goes with it, since each holds the messages before it."""
    tagged = find_runs(store, tags=tags, with_trials=True) if tags else []
    names = {thread, *(run.state.thread for run in tagged)}
    if tags and is_indexed(store):
        names |= {row.name for row in store.threads(tags, None, None)}
    threads = sorted(filter(None, names))
    ids = {run.id for run in tagged}
    turns = [run for name in threads for run in find_runs(store, thread=name) if run.id not in ids]
    existing = [name for name in threads if is_indexed(store) and store.thread(name)]
    return turns + tagged, existing


def _refuse_if_running(runs: Sequence[StoredRun]) -> None:
    for run in runs:
        if run.status == "running":
            raise RunBusy(
                f"Run {run.id} is still going, so the erasure is not done. Wait for it, or stop "
                f"it (anabranch cancel {run.id}). Then erase again."
            )


def _last_answer(run: StoredRun) -> str | None:
    """The last Session that the run made live. Unlike a message, no other run can equal it."""
    state = run.state
    session = state.node
    while session is not None and session != state.input:
        node = Encoded(run.store.read([session])[session])
        if node.receipt:
            return session
        session = node.parents[0] if node.parents else None
    return None


def _backends(
    store: Store, runs: Sequence[StoredRun], memories: Sequence[MemorySpec] | None
) -> list[Backend]:
    """The store's own memory, and the others given. A run does not record where those are."""
    has_its_own = is_indexed(store)
    for run in runs:
        for entry in read_entries(store, run.id):
            item = entry.record
            if item.kind is not Kind.MEMORY or item.name not in _WRITES:
                continue
            if item.variant.endswith(HELD_BACK):
                continue
            if not item.variant:
                has_its_own = True
            elif memories is None:
                raise UsageError(
                    f"Nothing was erased, since run {run.id} also wrote to a memory outside the "
                    "store. Name each such memory: memories=[URL], or --memory URL. "
                    "To leave them as they are: memories=[], or --memory none."
                )
    specs = [*[full_url(store)] * has_its_own, *(memories or ())]
    return [open_memory(s, False) if isinstance(s, str | os.PathLike) else s for s in specs]


def _forget(backend: Backend, runs: Collection[str]) -> int:
    """Erases each version of a fact that came from these runs, and counts them."""
    if isinstance(backend, SqlMemory):
        return backend.forget_runs(runs)
    count = 0
    for scope in backend.scopes():
        for current in backend.facts(scope):
            versions = backend.history(scope, current.id)
            count += sum(backend.forget(scope, one.id) for one in versions if one.run in runs)
    return count
