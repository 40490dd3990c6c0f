"""Memory in PostgreSQL: a GIN index for words, and pgvector for meaning."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from anabranch._plugins import extra
from anabranch._secrets import scrub
from anabranch.errors import StoreError
from anabranch.memory._embedder import Embedder, Vector
from anabranch.memory._embeddings import Embeddings
from anabranch.memory._sql import TABLES, Sql, SqlMemory, check_format

with extra("postgres", "Memory in PostgreSQL"):
    import psycopg

    from anabranch._net.postgres import ConnectionPool, Db, read_url

_MIGRATION = 0x616E61_6D656D  # the key of an advisory lock
_CONNECTIONS = 4
_WRITING = "ISOLATION LEVEL READ COMMITTED"
_READING = "ISOLATION LEVEL REPEATABLE READ, READ ONLY"

_SCHEMA = f"""
{TABLES.format(serial="BIGSERIAL PRIMARY KEY", key="BIGINT PRIMARY KEY")};
CREATE TABLE memory_words (n BIGINT PRIMARY KEY, words TEXT[] NOT NULL);
CREATE INDEX ON memory_words USING gin (words) WITH (fastupdate = off)"""

# Made on first use, so that search by words needs no extension.
_VECTORS = """
CREATE EXTENSION IF NOT EXISTS vector;
CREATE TABLE memory_vectors (
    space BIGINT, n BIGINT, vector vector NOT NULL, PRIMARY KEY (space, n)
)"""


def _sql_of(connection: Db) -> Sql:
    def sql(statement: str, *args: object) -> list[Any]:
        text = statement.replace("memory_", "anabranch_memory_").replace("?", "%s")
        # Not prepared: the best plan for a rare word is not the best for a common one.
        cursor = connection.execute(text.encode(), args or None, prepare=False)
        return cursor.fetchall() if cursor.description else []

    return sql


def _ensure(sql: Sql, table: str, definition: str) -> None:
    exists = (
        f"SELECT 1 FROM pg_tables WHERE tablename = '{table}' AND schemaname = current_schema()"
    )
    if not sql(exists):
        sql("SELECT pg_advisory_xact_lock(?)", _MIGRATION)
        if not sql(exists):
            sql(definition)


class _ArrayIndex:
    """Each fact's words are an array, under a GIN index."""

    def add(self, sql: Sql, n: int, words: Sequence[str]) -> None:
        sql("INSERT INTO memory_words VALUES (?, ?::text[])", n, list(words))

    def remove(self, sql: Sql, n: int, words: Sequence[str]) -> None:
        sql("DELETE FROM memory_words WHERE n = ?", n)

    def having(self, sql: Sql, words: Sequence[str], limit: int) -> list[int]:
        newest = "SELECT n FROM memory_words WHERE words @> ?::text[] ORDER BY n DESC LIMIT ?"
        return [n for (n,) in sql(newest, list(words), limit)]


class _MemoryPool(ConnectionPool):
    def __init__(self, url: str) -> None:
        options = read_url(url, "memory")
        self.name = f"the PostgreSQL database {options.get('dbname', '')}".strip()
        super().__init__(options, _CONNECTIONS)

    def _explain(self, error: psycopg.Error) -> StoreError:
        cause = scrub(str(error)).strip().partition("\n")[0].rstrip(".")
        return StoreError(
            f"Cannot use the memory in {self.name}: {cause}. Check the server and the URL."
        )


class PostgresMemory(SqlMemory):
    """Writers to one scope take turns; readers see a snapshot."""

    _LOCK = " FOR UPDATE"

    def __init__(self, url: str, embeddings: Embeddings = None) -> None:
        super().__init__(embeddings, _ArrayIndex())
        self._pool = _MemoryPool(url)
        self._has_tables = False
        self._has_vectors = False

    @contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[Sql]:
        if not self._has_tables:
            self._prepare()
        with self._pool.transaction(_WRITING if write else _READING) as db:
            yield _sql_of(db)

    def _prepare(self) -> None:
        with self._pool.transaction(_WRITING) as db:
            sql = _sql_of(db)
            _ensure(sql, "memory_format", _SCHEMA)
            check_format(sql, self._pool.name)
        self._has_tables = True

    def _model(self) -> Embedder | None:
        if (model := super()._model()) and not self._has_vectors:
            with self._transaction(write=True) as sql:
                try:
                    _ensure(sql, "memory_vectors", _VECTORS)
                except (psycopg.NotSupportedError, psycopg.errors.InsufficientPrivilege) as error:
                    raise StoreError(
                        f"Searching memory by meaning needs pgvector in {self._pool.name}: "
                        f"{error.diag.message_primary}. Install it and run CREATE EXTENSION vector "
                        "as a superuser, or pass embeddings=False."
                    ) from None
            self._has_vectors = True
        return model

    def _put_vector(self, sql: Sql, space: int, n: int, vector: Vector) -> None:
        sql("INSERT INTO memory_vectors VALUES (?, ?, ?::vector)", space, n, json.dumps(vector))

    def _nearest(self, sql: Sql, space: int, vector: Vector, limit: int) -> dict[int, float]:
        # Exact. An approximate index over all scopes would lose a small scope's facts.
        rows = sql(
            "SELECT n, vector <#> ?::vector AS far FROM memory_vectors WHERE space = ? "
            "ORDER BY far, n DESC LIMIT ?",
            *(json.dumps(vector), space, limit),
        )
        return {n: -far for n, far in rows}

    def _erase(self) -> None:
        """Dead rows are left to the server's vacuum."""
