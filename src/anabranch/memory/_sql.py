"""What the SQLite and PostgreSQL back ends share: the tables of facts, and how they change.

A fact's number `n` holds its scope's id in the high bits and its position in the low ones, so a
scope is a range of keys. Vectors are kept per `space`, which is one scope as one model sees it.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from threading import Lock
from typing import Any, NamedTuple, Protocol, TypeAlias

from msgspec.structs import replace

from anabranch._install import install_hint
from anabranch.errors import StoreError
from anabranch.memory._embedder import Embedder, Vector
from anabranch.memory._embeddings import Embeddings, embedder
from anabranch.memory._protocol import Fact
from anabranch.memory._ranking import NEAREST, IndexedFact, rank
from anabranch.memory._terms import fingerprint, keywords, terms

Sql: TypeAlias = Callable[..., list[Any]]
"""Runs one statement, with `?` for each further argument, and gives its rows."""

FORMAT = 1
_BITS = 32
_BATCH = 64

TABLES = """
CREATE TABLE memory_format (version INTEGER NOT NULL);
CREATE TABLE memory_scopes (
    id {serial}, name TEXT NOT NULL UNIQUE,
    added BIGINT NOT NULL DEFAULT 0,
    size BIGINT NOT NULL DEFAULT 0,
    length BIGINT NOT NULL DEFAULT 0
);
CREATE TABLE memory_facts (
    n {key}, id TEXT NOT NULL, text TEXT NOT NULL, run TEXT, chunks TEXT NOT NULL, supersedes TEXT,
    created DOUBLE PRECISION NOT NULL, terms TEXT NOT NULL,
    thread BIGINT NOT NULL, -- shared by the versions of a fact
    fingerprint TEXT -- NULL once superseded
);
CREATE INDEX memory_facts_id ON memory_facts (id, n);
CREATE INDEX memory_facts_thread ON memory_facts (thread);
CREATE INDEX memory_facts_fingerprint ON memory_facts (fingerprint, n);
CREATE TABLE memory_spaces (
    id {serial}, scope BIGINT NOT NULL, model TEXT NOT NULL,
    upto BIGINT NOT NULL, -- the last fact that was embedded
    UNIQUE (scope, model)
);
INSERT INTO memory_format VALUES (1)"""

_FIELDS = "n, id, text, run, chunks, supersedes, created"


def check_format(sql: Sql, where: str) -> None:
    if (version := sql("SELECT version FROM memory_format")[0][0]) != FORMAT:
        raise StoreError(
            f"The memory in {where} has format {version}, and this version of Anabranch reads "
            f"format {FORMAT}. {install_hint()}"
        )


def _fact(row: Sequence[Any]) -> Fact:
    return Fact(row[1], row[2], row[3], tuple(json.loads(row[4])), row[5], row[6])


def _asks(text: str) -> bool:
    return "?" in text or "\uff1f" in text


def listed(numbers: Collection[int]) -> str:
    return ",".join(map(str, numbers)) or "NULL"


class WordIndex(Protocol):
    """A database's own way to find facts by their words."""

    def add(self, sql: Sql, n: int, words: Sequence[str]) -> None: ...

    def remove(self, sql: Sql, n: int, words: Sequence[str]) -> None: ...

    def having(self, sql: Sql, words: Sequence[str], limit: int) -> list[int]:
        """The facts that have all these words, newest first."""


class _FactVersion(NamedTuple):
    n: int
    id: str
    thread: int


class SqlScope:
    """One scope, within one transaction."""

    def __init__(self, index: WordIndex, sql: Sql, row: Sequence[int]) -> None:
        self._index = index
        self.sql = sql
        self.id, added, self.size, self.length = row
        self.base = self.id << _BITS
        self.last = self.base + added

    def select(self, fields: str, where: str, *args: object) -> list[Any]:
        inside = f"n BETWEEN {self.base} AND {self.last}"
        return self.sql(f"SELECT {fields} FROM memory_facts WHERE {inside} AND {where}", *args)

    def _tagged(self, words: Sequence[str]) -> list[str]:
        # A word of its own for each scope: no other scope's facts slow a search or sway a score.
        return [f"{self.id}x{word}" for word in dict.fromkeys(words)]

    def having(self, terms: Sequence[str], limit: int) -> list[int]:
        return self._index.having(self.sql, self._tagged(terms), limit)

    def entries(self, facts: Collection[int]) -> dict[int, IndexedFact]:
        inside = [n for n in facts if self.base < n <= self.last]
        rows = self.sql(
            "SELECT n, terms, text FROM memory_facts "
            f"WHERE n IN ({listed(inside)}) AND fingerprint IS NOT NULL"
        )
        return {n: IndexedFact(words.split(), _asks(text)) for n, words, text in rows}

    def add(self, fact: Fact) -> Fact:
        mark = fingerprint(fact.text)
        old = self.latest(fact.supersedes) if fact.supersedes else None
        if same := self.select(f"{_FIELDS}, thread", "fingerprint = ?", mark):
            return self._restate(same[0], old)
        fact = replace(fact, supersedes=old.id if old else None)
        words = terms(fact.text)
        self.last += 1
        self.size += 1
        self.length += len(words)
        thread = old.thread if old else self.last
        self.sql(
            "INSERT INTO memory_facts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(self.last, fact.id, fact.text, fact.run, json.dumps(fact.chunks), fact.supersedes),
            *(fact.created, " ".join(words), thread, mark),
        )
        self._index.add(self.sql, self.last, self._tagged(words))
        if old:
            self.retire(old.n)
        return fact

    def _restate(self, row: Sequence[Any], old: _FactVersion | None) -> Fact:
        """A current fact was added again. What the new one corrects becomes its history."""
        n, *_, thread = row
        if old is None or old.n == n:
            return _fact(row)
        self.sql("UPDATE memory_facts SET thread = ? WHERE thread = ?", thread, old.thread)
        self.sql("UPDATE memory_facts SET supersedes = ? WHERE n = ?", old.id, n)
        self.retire(old.n)
        return replace(_fact(row), supersedes=old.id)

    def latest(self, id: str) -> _FactVersion | None:
        """The current version of a fact, given any."""
        for (thread,) in self.select("thread", "id = ?", id):
            n, id = self.sql(
                "SELECT n, id FROM memory_facts WHERE thread = ? AND fingerprint IS NOT NULL",
                thread,
            )[0]
            return _FactVersion(n, id, thread)
        return None

    def retire(self, n: int) -> None:
        """Takes a current fact out of every index."""
        words = self.sql("SELECT terms FROM memory_facts WHERE n = ?", n)[0][0].split()
        self.sql("UPDATE memory_facts SET fingerprint = NULL WHERE n = ?", n)
        self._index.remove(self.sql, n, self._tagged(words))
        for (space,) in self.sql("SELECT id FROM memory_spaces WHERE scope = ?", self.id):
            self.sql("DELETE FROM memory_vectors WHERE space = ? AND n = ?", space, n)
        self.size -= 1
        self.length -= len(words)

    def space(self, model: str) -> tuple[int | None, int]:
        """The id of this model's vectors, and the last fact that they cover."""
        rows = self.sql(
            "SELECT id, upto FROM memory_spaces WHERE scope = ? AND model = ?", self.id, model
        )
        return (rows[0][0], rows[0][1]) if rows else (None, self.base)

    def save(self) -> None:
        if self.size:
            self.sql(
                "UPDATE memory_scopes SET added = ?, size = ?, length = ? WHERE id = ?",
                *(self.last - self.base, self.size, self.length, self.id),
            )
        else:  # the name of a scope, such as an address, may itself be what must be forgotten
            self.sql("DELETE FROM memory_spaces WHERE scope = ?", self.id)
            self.sql("DELETE FROM memory_scopes WHERE id = ?", self.id)


class SqlMemory(ABC):
    """A memory in a database that supplies transactions, a word index and a vector index."""

    _LOCK = ""
    """What makes a SELECT keep other writers from the row."""

    def __init__(self, embeddings: Embeddings, index: WordIndex) -> None:
        self._index = index
        self._embeddings = embeddings
        self._embedder: Embedder | None = None
        self._embedding = [Lock() for _ in range(16)]

    @abstractmethod
    def _transaction(self, *, write: bool = False) -> AbstractContextManager[Sql]: ...

    @abstractmethod
    def _put_vector(self, sql: Sql, space: int, n: int, vector: Vector) -> None: ...

    @abstractmethod
    def _nearest(self, sql: Sql, space: int, vector: Vector, limit: int) -> dict[int, float]: ...

    @abstractmethod
    def _erase(self) -> None:
        """Clears what deleted rows leave behind."""

    def _model(self) -> Embedder | None:
        self._embedder = self._embedder or embedder(self._embeddings)
        return self._embedder

    def _scope(self, sql: Sql, name: str, *, write: bool = False) -> SqlScope | None:
        lock = self._LOCK if write else ""
        rows = sql(f"SELECT id, added, size, length FROM memory_scopes WHERE name = ?{lock}", name)
        return SqlScope(self._index, sql, rows[0]) if rows else None

    def add(self, scope: str, facts: Sequence[Fact]) -> list[Fact]:
        if not facts:
            return []
        model = self._model()
        with self._transaction(write=True) as sql:
            while not (here := self._scope(sql, scope, write=True)):
                sql("INSERT INTO memory_scopes (name) VALUES (?) ON CONFLICT DO NOTHING", scope)
            stored = [here.add(fact) for fact in facts]
            here.save()
        if model:
            self._embed_the_rest(scope, model)
        return stored

    def _embed_the_rest(self, scope: str, model: Embedder) -> None:
        """Embeds what this model has not seen: new facts, or all of them for a new model."""
        # In turns, or each of a hundred branches would embed the facts of all the others.
        with self._embedding[hash(scope) % len(self._embedding)]:
            self._embed_batches(scope, model)

    def _embed_batches(self, scope: str, model: Embedder) -> None:
        while True:
            with self._transaction() as sql:
                if not (here := self._scope(sql, scope)):
                    return
                todo = sql(
                    "SELECT n, text FROM memory_facts WHERE n > ? AND n <= ? "
                    f"AND fingerprint IS NOT NULL ORDER BY n LIMIT {_BATCH}",
                    *(here.space(model.name)[1], here.last),
                )
            if not todo:
                return
            # Outside any transaction, so that a slow model holds up no other writer.
            vectors = model.embed([text for _, text in todo])
            with self._transaction(write=True) as sql:
                if not (now := self._scope(sql, scope, write=True)) or now.id != here.id:
                    continue
                upto = now.space(model.name)[1]
                [(space,)] = sql(
                    "INSERT INTO memory_spaces (scope, model, upto) VALUES (?, ?, ?) "
                    "ON CONFLICT (scope, model) DO UPDATE SET upto = excluded.upto RETURNING id",
                    *(now.id, model.name, max(upto, todo[-1][0])),
                )
                current = now.entries([n for n, _ in todo if n > upto])
                for (n, _), vector in zip(todo, vectors, strict=True):
                    if vector and n in current:
                        self._put_vector(sql, space, n, vector)

    def search(self, scope: str, query: str, k: int) -> list[Fact]:
        with self._transaction() as sql:
            if not self._scope(sql, scope):  # nothing to find, so no model to load
                return []
        if model := self._model():
            self._embed_the_rest(scope, model)
        vector = model.embed([query])[0] if model else None
        with self._transaction() as sql:
            if not (here := self._scope(sql, scope)):
                return []
            cosines = {}
            if model and vector and (space := here.space(model.name)[0]):
                cosines = self._nearest(sql, space, vector, max(NEAREST, k))
            best = dict(rank(here, keywords(query), cosines, model.floor if model else 1.0, k))
            rows = sql(f"SELECT {_FIELDS} FROM memory_facts WHERE n IN ({listed(best)})")
        found = {row[0]: _fact(row) for row in rows}
        return [replace(found[n], score=score) for n, score in best.items()]

    def facts(self, scope: str) -> list[Fact]:
        with self._transaction() as sql:
            here = self._scope(sql, scope)
            rows = here.select(_FIELDS, "fingerprint IS NOT NULL ORDER BY n") if here else []
        return list(map(_fact, rows))

    def history(self, scope: str, id: str) -> list[Fact]:
        with self._transaction() as sql:
            if not (here := self._scope(sql, scope)) or not (latest := here.latest(id)):
                return []
            order = "ORDER BY fingerprint IS NOT NULL, n"
            rows = sql(
                f"SELECT {_FIELDS} FROM memory_facts WHERE thread = ? {order}", latest.thread
            )
        return list(map(_fact, rows))

    def forget(self, scope: str, id: str) -> bool:
        if not self.history(scope, id):  # without the write lock, and without creating a file
            return False
        with self._transaction(write=True) as sql:
            if not self._delete(sql, scope, id):
                return False
        self._erase()
        return True

    def forget_runs(self, runs: Collection[str]) -> int:
        """Forgets all that came from these runs, with one clearing of the files, and counts it."""
        with self._transaction() as sql:
            origins = sql(
                "SELECT s.name, f.id, f.run FROM memory_facts f JOIN memory_scopes s"
                f" ON s.id = f.n >> {_BITS} WHERE f.run IS NOT NULL ORDER BY f.n"
            )
        if found := [(scope, id) for scope, id, run in origins if run in runs]:
            with self._transaction(write=True) as sql:
                for scope, id in found:
                    self._delete(sql, scope, id)
        self._erase()  # even with nothing found, as after an erasure that was cut short
        return len(found)

    def _delete(self, sql: Sql, scope: str, id: str) -> bool:
        if not (here := self._scope(sql, scope, write=True)) or not (latest := here.latest(id)):
            return False
        n, current, thread = latest
        if id == current:
            here.retire(n)
            sql("DELETE FROM memory_facts WHERE thread = ?", thread)
            here.save()
        else:
            sql("DELETE FROM memory_facts WHERE thread = ? AND id = ?", thread, id)
        return True

    def scopes(self) -> list[str]:
        with self._transaction() as sql:
            return sorted(name for (name,) in sql("SELECT name FROM memory_scopes"))
