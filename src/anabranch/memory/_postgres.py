"""Memory in PostgreSQL: a GIN index for words, and pgvector for meaning."""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import Any

from anabranch._plugins import extra
from anabranch._secrets import hide, scrub
from anabranch.errors import StoreError, UsageError
from anabranch.memory._embeddings import Embedder, Embeddings, Vector
from anabranch.memory._sql import TABLES, Sql, SqlMemory, check_format

with extra("postgres", "Memory in PostgreSQL"):
    import psycopg
    from psycopg_pool import ConnectionPool

_MIGRATION = 0x616E61_6D656D  # the key of an advisory lock
_CONNECTIONS = 4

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


def _speaker(connection: psycopg.Connection[Any]) -> Sql:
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


class PostgresMemory(SqlMemory):
    """Writers to one scope take turns; readers see a snapshot."""

    _LOCK = " FOR UPDATE"

    def __init__(self, url: str, embeddings: Embeddings = None) -> None:
        super().__init__(embeddings)
        try:
            settings = psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:  # its text may quote the password
            raise UsageError(
                "The memory's URL is malformed. Write postgresql://USER:PASSWORD@HOST/DATABASE."
            ) from None
        hide(str(settings.get("password", "")))
        self._url = psycopg.conninfo.make_conninfo(
            url, connect_timeout=settings.get("connect_timeout", 10)
        )
        self._name = f"the PostgreSQL database {settings.get('dbname', '')}".strip()
        self._opening = Lock()
        self._pool: ConnectionPool[Any] | None = None
        self._has_vectors = False

    def _open(self) -> ConnectionPool[Any]:
        with self._opening:
            if self._pool is None:
                # A connection of its own reports a wrong address at once; a pool would retry.
                with psycopg.connect(self._url) as connection:
                    sql = _speaker(connection)
                    _ensure(sql, "memory_format", _SCHEMA)
                    check_format(sql, self._name)
                self._pool = ConnectionPool(self._url, min_size=0, max_size=_CONNECTIONS, open=True)
                weakref.finalize(self, self._pool.close)
            return self._pool

    @contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[Sql]:
        mode = "READ COMMITTED" if write else "REPEATABLE READ, READ ONLY"
        try:
            pool = self._open()
            for stale in range(_CONNECTIONS + 1):
                with pool.connection() as connection:
                    sql = _speaker(connection)
                    try:
                        sql(f"SET TRANSACTION ISOLATION LEVEL {mode}")
                    except psycopg.OperationalError:
                        if stale == _CONNECTIONS:
                            raise
                        continue  # the server has restarted since this connection was last used
                    yield sql
                    return
        except psycopg.Error as error:
            cause = scrub(str(error)).strip().partition("\n")[0].rstrip(".")
            raise StoreError(
                f"Cannot use the memory in {self._name}: {cause}. Check the server and the URL."
            ) from None

    def _model(self) -> Embedder | None:
        if (model := super()._model()) and not self._has_vectors:
            with self._transaction(write=True) as sql:
                try:
                    _ensure(sql, "memory_vectors", _VECTORS)
                except (psycopg.NotSupportedError, psycopg.errors.InsufficientPrivilege) as error:
                    raise StoreError(
                        f"Searching memory by meaning needs pgvector in {self._name}: "
                        f"{error.diag.message_primary}. Install it and run CREATE EXTENSION vector "
                        "as a superuser, or pass embeddings=False."
                    ) from None
            self._has_vectors = True
        return model

    def _index(self, sql: Sql, n: int, words: Sequence[str]) -> None:
        sql("INSERT INTO memory_words VALUES (?, ?::text[])", n, list(words))

    def _unindex(self, sql: Sql, n: int, words: Sequence[str]) -> None:
        sql("DELETE FROM memory_words WHERE n = ?", n)

    def _having(self, sql: Sql, words: Sequence[str], limit: int) -> list[int]:
        newest = "SELECT n FROM memory_words WHERE words @> ?::text[] ORDER BY n DESC LIMIT ?"
        return [n for (n,) in sql(newest, list(words), limit)]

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
