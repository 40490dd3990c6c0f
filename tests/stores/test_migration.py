"""From format 1, with the store that the release wrote, on SQLite and PostgreSQL."""

import runpy
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from support.postgres import postgres  # noqa: F401

import anabranch as ab
from anabranch._run.listing import find_runs
from anabranch.stores import care, open_store
from anabranch.testing import ScriptedModel

FIXTURE = Path(__file__).parent / "format-1"
check = runpy.run_path(FIXTURE.with_name("test_formats.py"))["check"]


def into_postgres(db, url):
    """Both stores hold the same bytes, so the fixture's rows fit the tables of format 1."""
    import psycopg

    from anabranch.stores._postgres_schema import MIGRATIONS

    with psycopg.connect(url) as pg:
        pg.execute(MIGRATIONS[0] + "UPDATE anabranch_format SET version = 1")
        for row in db.execute("SELECT id, head, body FROM objects ORDER BY n"):
            pg.execute("INSERT INTO anabranch_objects VALUES (DEFAULT, %s, %s, %s)", row)
        for row in db.execute("SELECT id FROM pins"):
            pg.execute("INSERT INTO anabranch_pins VALUES (%s)", row)
        for *run, tally in db.execute("SELECT id, status, state, tally FROM runs ORDER BY n"):
            created, updated, usage, cancel, rows = msgspec.msgpack.decode(tally[4:])
            row = *run, created, updated, *usage, cancel, rows
            pg.execute(f"INSERT INTO anabranch_runs VALUES (DEFAULT{', %s' * 12})", row)
        for row in db.execute("SELECT run, n - (run << 32), key, scope, data FROM journal"):
            pg.execute("INSERT INTO anabranch_journal VALUES (%s, %s, %s, %s, %s)", row)


@pytest.fixture(params=["sqlite", "postgres"])
def old(request, tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "old")
    if request.param == "sqlite":
        return str(tmp_path / "old")
    url = request.getfixturevalue("postgres").database()
    with closing(sqlite3.connect(tmp_path / "old/anabranch.db")) as db:
        into_postgres(db, url)
    return url


def format_of(store):
    if "://" not in store:
        with closing(sqlite3.connect(f"{store}/anabranch.db")) as db:
            return db.execute("PRAGMA user_version").fetchone()[0]
    import psycopg

    with psycopg.connect(store) as pg:
        return pg.execute("TABLE anabranch_format").fetchone()[0]


def check_listing(store):
    def found(**query):
        return [run.id for run in find_runs(open_store(store), **query)]

    assert found(search="zoë") == found(search="post") == ["done", "paused"]
    assert found(status="paused") == found(before="done", limit=5) == ["paused"]
    assert found(search="zoë", tags={"user": "ada"}) == []


def test_reading_changes_nothing_and_the_first_write_migrates(old):
    check_listing(old)
    assert (ab.list_threads(store=old), care.verify(store=old)) == ([], [])
    assert ab.Thread("t", store=old).runs == []
    assert format_of(old) == 1

    chat = ab.Thread("t", store=old)
    chat.rewind(ab.load_run("done", store=old).result)
    assert format_of(old) == 2
    check_listing(old)
    check(old)
    assert chat.send(ab.Agent("", ScriptedModel("Bye.")), "Thanks.").result == chat.session


KILLED = """
import os, sys
from anabranch.stores import _postgres, _sqlite_migration, care

runs = []

def terms_of(text):
    runs.append(text)
    return ["first"] if len(runs) < 2 else os.kill(os.getpid(), 9)

_postgres.terms_of = _sqlite_migration.terms_of = terms_of
care.gc(store=sys.argv[1])
"""


def test_a_kill_half_way_leaves_format_1(old):
    assert subprocess.run([sys.executable, "-c", KILLED, old]).returncode in (-9, 9)
    assert format_of(old) == 1
    check_listing(old)
    check(old)
    assert format_of(old) == 2
    assert [run.id for run in find_runs(open_store(old), search="zoë")] == ["done", "paused"]


AT_ONCE = """
import sys, anabranch as ab
from anabranch.testing import ScriptedModel

assert ab.load_run("done", store=sys.argv[1]).status == "done"
print(flush=True)
input()
ab.Thread(sys.argv[2], store=sys.argv[1]).send(ab.Agent("", ScriptedModel("Hi.")), "Hello.")
"""


def test_processes_migrate_at_once(old):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", AT_ONCE, old, n], **pipes) for n in "abc"]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    for process in processes:
        process.communicate()
        assert process.returncode == 0
    assert sorted(thread.name for thread in ab.list_threads(store=old)) == ["a", "b", "c"]
    assert [run.id for run in find_runs(open_store(old), search="zoë")] == ["done", "paused"]
    check(old)


def test_a_damaged_run_does_not_stop_it(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "old")
    with closing(sqlite3.connect(tmp_path / "old/anabranch.db")) as db, db:
        db.execute("UPDATE runs SET state = x'00' WHERE id = 'paused'")
    ab.save_session(ab.Session("New."), store=tmp_path / "old")
    assert [run.id for run in find_runs(open_store(tmp_path / "old"), search="zoë")] == ["done"]
    assert care.verify(store=tmp_path / "old") == ["the state of run 'paused' has changed"]
