"""Reading and writing the tables of a folder's database, within a transaction."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from sqlite3 import Connection as Db
from typing import Any

import msgspec

from anabranch._session.usage import NOTHING, Usage
from anabranch.stores import _sqlite_index
from anabranch.stores._format import Damaged

_AT_ONCE = 256
"""Each step of a statement gives up the GIL, so one statement takes many rows."""
SPAN = 1 << 32
"""A row's number is its run's times this, plus its seq, which saves an index on every write."""

EXACTLY = "SELECT id, head, body FROM objects WHERE id IN"
AROUND = """
SELECT o.id, o.head, o.body FROM (SELECT n, head FROM objects WHERE id = ?) asked, objects o
WHERE o.n BETWEEN asked.n - ? * (substr(asked.head, 1, 1) = x'6e') AND asked.n
AND (o.n = asked.n OR substr(o.head, 1, 1) = x'6e' AND length(o.body) < 4096)"""


class Tally(msgspec.Struct, array_like=True):
    """The part of a run that every write changes."""

    created: float
    updated: float
    usage: Usage = NOTHING
    cancel: bool = False
    rows: int = 0

    def seal(self) -> bytes:
        data = msgspec.msgpack.encode(self)
        return zlib.crc32(data).to_bytes(4) + data


_decode_tally = msgspec.msgpack.Decoder(Tally).decode


def open_tally(run: str, sealed: bytes) -> Tally:
    if not isinstance(sealed, bytes) or zlib.crc32(sealed[4:]).to_bytes(4) != sealed[:4]:
        raise Damaged(f"the totals of run {run!r} have changed")
    return _decode_tally(sealed[4:])


def among(db: Db, sql: str, keys: Sequence[bytes], *first: object) -> list[Any]:
    """Runs a statement that ends in IN, over any number of keys."""
    found = []
    for at in range(0, len(keys), _AT_ONCE):
        part = keys[at : at + _AT_ONCE]
        found += db.execute(f"{sql} ({'?,' * (len(part) - 1)}?)", (*first, *part)).fetchall()
    return found


def insert(db: Db, sql: str, rows: Sequence[tuple[object, ...]]) -> None:
    at = 0
    while at < len(rows):
        # Few distinct lengths, so that the statements stay compiled.
        left = min(len(rows) - at, _AT_ONCE)
        count = left if left <= 8 else 1 << left.bit_length() - 1
        marks = f"({'?,' * (len(rows[0]) - 1)}?)"
        db.execute(f"{sql} VALUES {','.join([marks] * count)}", [*chain(*rows[at : at + count])])
        at += count


def append_rows(
    db: Db, run: int, count: int, rows: Mapping[bytes, tuple[bytes, bytes]]
) -> set[bytes]:
    """Adds to a run's `count` rows. Returns the keys that it has already, which are skipped."""
    first = run * SPAN + count + 1
    if len(rows) == 1:  # as in most writes, where the insert itself can tell
        ((key, row),) = rows.items()
        sql = "INSERT INTO journal VALUES (?, ?, ?, ?, ?) ON CONFLICT (run, key) DO NOTHING"
        return set() if db.execute(sql, (first, run, key, *row)).rowcount else {key}
    sql = "SELECT key FROM journal WHERE run = ? AND key IN"
    taken = {key for (key,) in among(db, sql, list(rows), run)}
    fresh = [(key, *row) for key, row in rows.items() if key not in taken]
    insert(db, "INSERT INTO journal", [(n, run, *row) for n, row in enumerate(fresh, first)])
    return taken


def journal_rows(db: Db, run: int, after: int, scope: bytes) -> list[Any]:
    return db.execute(
        "SELECT n - :base, key, scope, data FROM journal WHERE n > :first AND n < :end"
        " AND (:size = 0 OR substr(scope, 1, :size) = :scope) ORDER BY n",
        {
            "base": run * SPAN,
            "first": run * SPAN + min(max(after, 0), SPAN),
            "end": (run + 1) * SPAN,
            "scope": scope,
            "size": len(scope),
        },
    ).fetchall()


class Tables:
    def __init__(self, db: Db) -> None:
        self._db, self._query = db, db.execute

    def runs(self) -> Iterator[tuple[int, str, str, bytes, int]]:
        sql = "SELECT n, id, status, state, tally FROM runs"
        for number, id, status, state, tally in self._query(sql).fetchall():
            yield number, id, status, state, open_tally(id, tally).rows

    def rows(self, run: int, after: int) -> Iterable[tuple[int, bytes, bytes, bytes]]:
        return journal_rows(self._db, run, after, b"")

    def pins(self) -> list[bytes]:
        heads = " UNION SELECT head FROM threads" if _sqlite_index.exists(self._db) else ""
        return [key for (key,) in self._query(f"SELECT id FROM pins{heads}")]

    def since(self, after: int) -> Iterable[tuple[int, bytes, bytes, bytes | None]]:
        body = "CASE WHEN head IS NOT x'62000000' THEN body END"
        return self._query(f"SELECT n, id, head, {body} FROM objects WHERE n > ?", (after,))

    def objects(self) -> Iterable[tuple[bytes, bytes, bytes]]:
        return self._query("SELECT id, head, body FROM objects")
