"""The embedded memory: one SQLite file in a folder, with FTS5 for words."""

from __future__ import annotations

import os
import sqlite3
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import Any

from anabranch.errors import StoreError
from anabranch.memory._embedder import Vector
from anabranch.memory._embeddings import Embeddings
from anabranch.memory._matrix import Matrix, matrix
from anabranch.memory._sql import TABLES, Sql, SqlMemory, check_format, listed
from anabranch.stores._connection import make_folder, rewrite

FILE = "memory.sqlite"
_PATIENCE = 60.0
_CACHED_SPACES = 32

_SCHEMA = f"""
{TABLES.format(serial="INTEGER PRIMARY KEY AUTOINCREMENT", key="INTEGER PRIMARY KEY")};
CREATE VIRTUAL TABLE memory_words
    USING fts5(words, content='', detail=none, columnsize=0, tokenize=ascii);
CREATE TABLE memory_vectors (
    space INTEGER NOT NULL, n INTEGER NOT NULL,
    vector BLOB NOT NULL, -- little-endian 16-bit floats
    UNIQUE (space, n)
)"""


class _FullTextIndex:
    """FTS5 keeps no copy of the words, so it must be told them again to remove a fact."""

    def add(self, sql: Sql, n: int, words: Sequence[str]) -> None:
        sql("INSERT INTO memory_words (rowid, words) VALUES (?, ?)", n, " ".join(words))

    def remove(self, sql: Sql, n: int, words: Sequence[str]) -> None:
        delete = "INSERT INTO memory_words (memory_words, rowid, words) VALUES ('delete', ?, ?)"
        sql(delete, n, " ".join(words))

    def having(self, sql: Sql, words: Sequence[str], limit: int) -> list[int]:
        rows = sql(
            "SELECT rowid FROM memory_words WHERE memory_words MATCH ? ORDER BY rowid DESC LIMIT ?",
            *(" ".join(f'"{word}"' for word in words), limit),
        )
        return [n for (n,) in rows]


class SqliteMemory(SqlMemory):
    """Any number of threads and processes may use one folder."""

    def __init__(self, folder: str, embeddings: Embeddings = None) -> None:
        super().__init__(embeddings, _FullTextIndex())
        self._path = os.path.join(folder, FILE)
        self._lock = Lock()
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._matrices: dict[int, Matrix] = {}

    def _sql(self, statement: str, *args: object) -> list[Any]:
        assert self._db
        return self._db.execute(statement, args).fetchall()

    @contextmanager
    def _connection(self, create: bool) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                if create and not os.path.exists(self._path):
                    self._create()
                try:
                    inode = os.stat(self._path).st_ino
                except FileNotFoundError:
                    inode = None
                # Checked each time: writes to a file that somebody deleted would vanish.
                if self._db is None or inode != self._inode:
                    self._connect(inode)
                assert self._db
                yield self._db
            except (sqlite3.Error, OSError) as error:
                raise StoreError(
                    f"Cannot use the memory in {self._path}: {error}. Check that the folder is "
                    "writable and has room, and that the file is a memory."
                ) from error

    def _create(self) -> None:
        make_folder(os.path.dirname(self._path))
        # Built aside and linked into place, so that no process sees it half made.
        draft = f"{self._path}.{os.urandom(6).hex()}"
        os.close(os.open(draft, os.O_CREAT | os.O_EXCL, 0o600))
        try:
            db = sqlite3.connect(draft)
            db.executescript(f"BEGIN; {_SCHEMA}; COMMIT; PRAGMA journal_mode=WAL")
            db.close()
            os.link(draft, self._path)
        except FileExistsError:
            pass
        finally:
            os.unlink(draft)

    def _connect(self, inode: int | None) -> None:
        if self._db:
            self._db.close()
        self._db = None
        self._matrices = {}
        # Reading a memory that does not exist yet leaves nothing on disk.
        path = ":memory:" if inode is None else self._path
        db = sqlite3.connect(path, timeout=_PATIENCE, isolation_level=None, check_same_thread=False)
        try:
            db.executescript(_SCHEMA if inode is None else "PRAGMA synchronous=NORMAL")
            check_format(lambda statement: db.execute(statement).fetchall(), self._path)
        except BaseException:
            db.close()
            raise
        self._db = db
        self._inode = inode

    @contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[Sql]:
        with self._connection(write) as db, db:
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield self._sql

    def _put_vector(self, sql: Sql, space: int, n: int, vector: Vector) -> None:
        packed = struct.pack(f"<{len(vector)}e", *vector)
        sql("INSERT INTO memory_vectors VALUES (?, ?, ?)", space, n, packed)

    def _nearest(self, sql: Sql, space: int, vector: Vector, limit: int) -> dict[int, float]:
        cached = self._matrices.pop(space, None) or matrix(len(vector))
        self._matrices[space] = cached
        if len(self._matrices) > _CACHED_SPACES:
            del self._matrices[next(iter(self._matrices))]
        # Vectors are only ever appended or deleted, by whichever process.
        newer = "SELECT n, vector FROM memory_vectors WHERE space = ? AND n > ? ORDER BY n LIMIT ?"
        while rows := sql(newer, space, cached.last, 4096):
            cached.extend(rows)
        while True:
            found = cached.nearest(vector, limit)
            kept = sql(
                f"SELECT n FROM memory_vectors WHERE space = ? AND n IN ({listed(found)})", space
            )
            if len(kept) == len(found):
                return found
            cached.drop(found.keys() - {n for (n,) in kept})

    def _erase(self) -> None:
        with self._connection(False) as db:
            # Deleted words stay in the index until it is merged.
            db.execute("INSERT INTO memory_words (memory_words) VALUES ('optimize')")
            if not rewrite(db):
                raise StoreError(
                    f"The fact is forgotten, but its bytes stay in {self._path}-wal while "
                    "another program holds a transaction open there. Close that program."
                )
