"""The tables that format 2 adds to a folder: threads, and the index of runs."""

from __future__ import annotations

from collections.abc import Sequence
from sqlite3 import Connection as Db

from anabranch.stores import _format
from anabranch.stores._finding import Filter, Finder, Sql, thread_columns
from anabranch.stores._index import Tags, spelled
from anabranch.stores._protocol import Card, ThreadRow

SCHEMA = (
    "ALTER TABLE runs ADD created REAL",
    "ALTER TABLE runs ADD thread TEXT",
    "CREATE INDEX runs_by_age ON runs (created)",
    "CREATE INDEX runs_by_status ON runs (status, created)",
    "CREATE INDEX runs_by_thread ON runs (thread, created) WHERE thread IS NOT NULL",
    # For a process of format 1 that had the store open before the migration.
    "CREATE TRIGGER runs_are_dated AFTER INSERT ON runs WHEN NEW.created IS NULL BEGIN UPDATE runs"
    " SET created = (julianday('now') - 2440587.5) * 86400 WHERE n = NEW.n; END",
    "CREATE TABLE tags (run INTEGER, tag TEXT, created REAL, PRIMARY KEY (run, tag)) WITHOUT ROWID",
    "CREATE INDEX runs_by_tag ON tags (tag, created, run)",
    "CREATE VIRTUAL TABLE words USING fts5 (terms, tokenize = ascii, detail = none,"
    " columnsize = 0)",
    "CREATE TABLE threads (name TEXT PRIMARY KEY, head BLOB, turn TEXT, tags TEXT,"
    " version INTEGER, updated REAL) WITHOUT ROWID",
    "CREATE INDEX threads_by_age ON threads (updated, name)",
    "CREATE TABLE thread_tags (thread TEXT, tag TEXT, PRIMARY KEY (thread, tag)) WITHOUT ROWID",
    "CREATE INDEX threads_by_tag ON thread_tags (tag)",
)


def exists(db: Db) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'threads'").fetchall())


def finder(db: Db) -> Finder:
    return Finder(lambda sql: db.execute(sql.text.format(t=""), sql.values).fetchall(), _with_terms)


def _with_terms(terms: Sequence[str]) -> Filter:
    source = Sql(
        "SELECT n AS run, created FROM words CROSS JOIN runs ON n = words.rowid"
        " WHERE words MATCH ?",
        [" ".join(f'"{term}"*' for term in terms)],
    )
    has_all = " AND ".join(["instr(' ' || terms, ?)"] * len(terms))
    check = Sql(f"(SELECT {has_all} FROM words WHERE rowid = r.n)", [f" {term}" for term in terms])
    return Filter(source, check, is_in_order=False)


def add_run(db: Db, run: int, created: float, card: Card, terms: Sequence[str]) -> None:
    db.execute("INSERT OR REPLACE INTO words (rowid, terms) VALUES (?, ?)", (run, " ".join(terms)))
    tags = [(run, tag, created) for tag in spelled(card.tags)]
    db.executemany("INSERT OR REPLACE INTO tags VALUES (?, ?, ?)", tags)


def date_run(db: Db, run: int, created: float) -> None:
    db.execute("UPDATE runs SET created = ? WHERE n = ?", (created, run))
    db.execute("UPDATE tags SET created = ? WHERE run = ?", (created, run))


def remove_run(db: Db, run: int) -> None:
    db.execute("DELETE FROM words WHERE rowid = ?", (run,))
    db.execute("DELETE FROM tags WHERE run = ?", (run,))


def move_thread(db: Db, thread: ThreadRow) -> None:
    found = db.execute("SELECT version FROM threads WHERE name = ?", (thread.name,)).fetchone()
    if thread.version != (found[0] if found else 0) + 1:
        raise _format.overtaken(thread.name)
    db.execute("INSERT OR REPLACE INTO threads VALUES (?, ?, ?, ?, ?, ?)", thread_columns(thread))
    _tag_thread(db, thread.name, thread.tags)


def _tag_thread(db: Db, name: str, tags: Tags) -> None:
    rows = [(name, tag) for tag in spelled(tags)]
    db.executemany("INSERT OR IGNORE INTO thread_tags VALUES (?, ?)", rows)


def remove_thread(db: Db, name: str) -> None:
    db.execute("DELETE FROM threads WHERE name = ?", (name,))
    db.execute("DELETE FROM thread_tags WHERE thread = ?", (name,))
