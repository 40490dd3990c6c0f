"""Bringing a folder of format 1 up to date. The first write does that, and no read."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from sqlite3 import Connection as Db

from anabranch.stores import _format, _sqlite_index
from anabranch.stores._cards import card_of
from anabranch.stores._format import Damaged
from anabranch.stores._index import terms_of
from anabranch.stores._sqlite_tables import (
    EXACTLY,
    among,
    open_tally,
)


def begin_writing(db: Db) -> None:
    migrate(db)
    db.execute("BEGIN IMMEDIATE")


def _is_outdated(db: Db) -> bool:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    return version < _format.VERSION


def migrate(db: Db) -> None:
    """Takes a store of format 1 to 2, in one transaction. No object or row is rewritten.

    A process of format 1 that still has the store open may set its number back, so this can be
    done again.
    """
    if not _is_outdated(db):
        return
    db.execute("BEGIN IMMEDIATE")
    if _is_outdated(db):  # or another process has just done it
        for statement in () if _sqlite_index.exists(db) else _sqlite_index.SCHEMA:
            db.execute(statement)
        sql = "SELECT n FROM runs WHERE n NOT IN (SELECT rowid FROM words)"
        for (number,) in db.execute(sql).fetchall():
            _index_old_run(db, number)
        db.execute(f"PRAGMA user_version={_format.VERSION}")
    db.commit()


def _index_old_run(db: Db, number: int) -> None:
    sql = "SELECT id, status, state, tally FROM runs WHERE n = ?"
    id, status, state, tally = db.execute(sql, (number,)).fetchone()
    created = 0.0
    with suppress(Damaged):  # which `verify` lists
        created = open_tally(id, tally).created
        card = card_of(id, _format.open_state(id, status, state), partial(_read, db))
        _sqlite_index.add_run(db, number, created, card, terms_of(card.text))
    _sqlite_index.date_run(db, number, created)


def _read(db: Db, ids: Sequence[str]) -> dict[str, bytes]:
    return _format.open_objects(among(db, EXACTLY, _format.raw_ids(ids)))
