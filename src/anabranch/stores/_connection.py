"""Connections to a store's SQLite file: opened on use, few at a time, and closed before a fork.

To SQLite an empty file is a new database. But a store's file may be empty because a failed copy
or a stray `>` emptied it, and to start afresh there would repeat every effect that it recorded.
So whoever creates a store first puts a marker beside it, and removes that once the tables exist.
A file with no tables is new while the marker is there, and damaged otherwise.
"""

from __future__ import annotations

import atexit
import errno
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from weakref import WeakSet

from anabranch._platform import around_fork
from anabranch.errors import Error, StoreError
from anabranch.stores import _sqlite_index
from anabranch.stores._format import VERSION, Damaged, check_version
from anabranch.stores._transfer import WouldWait

T = TypeVar("T")

FILE = "anabranch.db"
_MARKER = "anabranch.new"
_EMPTY_BYTES = 1
"""SQLite takes a file of one byte for empty too."""
_APPLICATION = int.from_bytes(b"anab")
_BUSY_SECONDS = 120
_REWRITE_SECONDS = 60
_MAX_OPEN = 16
_MAX_HURRIED = 100
_PATIENT = f"PRAGMA busy_timeout={_BUSY_SECONDS * 1000}; PRAGMA wal_autocheckpoint=2000"
_HURRIED = "PRAGMA busy_timeout=0; PRAGMA wal_autocheckpoint=0"
_SCHEMA = (
    "CREATE TABLE objects (n INTEGER PRIMARY KEY, id BLOB UNIQUE, head BLOB, body BLOB)",
    "CREATE TABLE sweeps AS SELECT 0 AS count",
    "CREATE TABLE runs (n INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, status TEXT,"
    " tally BLOB, state BLOB)",
    "CREATE TABLE journal (n INTEGER PRIMARY KEY, run INTEGER, key BLOB, scope BLOB, data BLOB,"
    " UNIQUE (run, key))",
    "CREATE TABLE pins (id BLOB PRIMARY KEY) WITHOUT ROWID",
    "CREATE TABLE leases (run TEXT, part BLOB, epoch INTEGER, PRIMARY KEY (run, part))"
    " WITHOUT ROWID",
    *_sqlite_index.SCHEMA,
)

_open: dict[StoreConnection, None] = {}
"""Oldest first."""
_all: WeakSet[StoreConnection] = WeakSet()
_forking = threading.RLock()


class StoreConnection:
    """Serves one thread at a time. Unless it may `create` a store, an absent one looks empty."""

    def __init__(self, folder: str, *, create: bool) -> None:
        self._folder = folder
        self._create = create
        self._marker = Path(folder, _MARKER)
        self._path = os.path.join(folder, FILE)
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._file: tuple[int, int] | None = None
        self._busy = False
        self._hurried = 0
        """How many writes in a row have been hurried."""
        with _forking:
            _all.add(self)

    def use(self, work: Callable[[sqlite3.Connection], T], *, hurried: bool = False) -> T:
        """Calls `work`, rolls back what it leaves uncommitted, and explains any failure."""
        with self._lock:
            self._busy = True
            try:
                # A connection would go on writing to a file that has been deleted or replaced.
                if self._db is None or self._file is None or self._file != self._identity():
                    self.close()
                    self._connect()
                assert self._db is not None
                if hurried != (self._hurried > 0):
                    self._db.executescript(_HURRIED if hurried else _PATIENT)
                self._hurried = self._hurried + 1 if hurried else 0
                try:
                    return work(self._db)
                finally:
                    if self._db.in_transaction:
                        self._db.rollback()
            except Error:
                raise
            except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
                if hurried and _code(error) == sqlite3.SQLITE_BUSY:
                    raise WouldWait from None
                self.close()
                raise _explain(error, self._folder) from error
            finally:
                self._busy = False

    def use_at_once(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Like `use`, but raises `WouldWait` rather than wait for a lock or for the disk."""
        # A checkpoint syncs, so only a patient write makes one, and there must be some of those.
        if self._db is None or self._hurried >= _MAX_HURRIED or not self._lock.acquire(False):
            raise WouldWait
        try:
            return self.use(work, hurried=True)
        finally:
            self._lock.release()

    def close(self) -> None:
        """The last connection to close moves the log into the file, and deletes the log."""
        db = self._db
        self._db = None
        self._file = None
        self._hurried = 0
        if db is not None:
            db.close()
        _open.pop(self, None)

    def close_if_idle(self, wait: float = 0) -> None:
        if self._lock.acquire(timeout=wait):
            try:
                if not self._busy:
                    self.close()
            finally:
                self._lock.release()

    def close_and_hold(self) -> None:
        """Waits for the thread that is using it, and keeps others out until `let_go`."""
        self._lock.acquire()
        self.close_if_idle()

    def let_go(self) -> None:
        self._lock.release()

    def _identity(self) -> tuple[int, int] | None:
        """Which file is at the path now. An emptied one is refused before SQLite can see it.

        SQLite would delete its log, which may be all that is left of the store.
        """
        try:
            stat = os.stat(self._path)
            if stat.st_size <= _EMPTY_BYTES:
                self._refuse_unless_new(lambda: os.path.getsize(self._path) <= _EMPTY_BYTES)
        except FileNotFoundError:
            return None
        return stat.st_dev, stat.st_ino

    def _refuse_unless_new(self, is_still_empty: Callable[[], bool]) -> None:
        # In this order, because the store's creator may have finished since it was found empty.
        if not self._marker.exists() and is_still_empty():
            raise Damaged(f"{self._path} has been emptied (to start afresh, delete it)")

    def _connect(self) -> None:
        for other in list(_open)[: -_MAX_OPEN + 1]:
            other.close_if_idle()
        _open[self] = None
        file = self._identity()
        if file is None and not self._create:
            return self._pretend_empty()
        if file is None:
            make_folder(self._folder)
            self._marker.touch()
        # Without the right to make the log's files, SQLite reads only what it takes as frozen.
        frozen = not os.access(self._folder, os.W_OK) and not os.path.exists(self._path + "-wal")
        query = "?immutable=1" if frozen else ""
        db = sqlite3.connect(
            Path(self._path).as_uri() + query,
            uri=True,
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        self._db = db
        file = file or self._identity()
        if self._is_blank(db):
            self._refuse_unless_new(lambda: self._is_blank(db))
            if not self._create:
                return self._pretend_empty()
            self._lay_out(db)
        if self._create:
            with suppress(OSError):  # mostly there is none
                self._marker.unlink()
        db.executescript(
            "PRAGMA synchronous=NORMAL; PRAGMA fullfsync=ON; PRAGMA journal_size_limit=8388608;"
            "PRAGMA cell_size_check=ON; PRAGMA trusted_schema=OFF; PRAGMA secure_delete=FAST;"
            + _PATIENT
        )
        self._file = None if frozen else file
        return None

    def _pretend_empty(self) -> None:
        if self._db is not None:
            self._db.close()
        self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._db.executescript(";".join(_SCHEMA))

    def _is_blank(self, db: sqlite3.Connection) -> bool:
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION:
            raise StoreError(f"{self._path} is not an Anabranch store. Choose another folder.")
        check_version(version, self._folder)
        return not tables

    def _lay_out(self, db: sqlite3.Connection) -> None:
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                # Nothing can be lost yet, and the first synced write or checkpoint syncs this too.
                db.executescript(
                    "PRAGMA synchronous=OFF; PRAGMA page_size=2048; PRAGMA auto_vacuum=INCREMENTAL;"
                    "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; BEGIN IMMEDIATE"
                )
                break
            except sqlite3.OperationalError as error:
                # A change of journal mode does not wait for other processes by itself.
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.005)
        if self._is_blank(db):
            for statement in _SCHEMA:
                db.execute(statement)
            db.execute(f"PRAGMA application_id={_APPLICATION}")
            db.execute(f"PRAGMA user_version={VERSION}")
        db.commit()


def rewrite(db: sqlite3.Connection) -> bool:
    """Clears a database's files of what was deleted. False if another's transaction prevents it.

    Deleted rows stay in the file until it is rebuilt, and in the log until that is emptied.
    """
    db.execute("VACUUM")
    deadline = time.monotonic() + _REWRITE_SECONDS
    while db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def make_folder(folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    # In a folder that also holds the user's own files, this would hide them from git.
    if all(name.startswith(("anabranch", "memory")) for name in os.listdir(folder)):
        Path(folder, ".gitignore").write_text("*\n")


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _explain(error: Exception, folder: str) -> StoreError:
    code = _code(error)
    number = getattr(error, "errno", None)
    if code == sqlite3.SQLITE_FULL or number in (errno.ENOSPC, errno.EDQUOT):
        advice = "The disk is full. What was recorded is safe: free some space, then resume."
    elif code == sqlite3.SQLITE_IOERR:
        advice = "The disk may be full or failing. Free some space or mend it, then resume."
    elif code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM) or (
        number in (errno.EACCES, errno.EPERM, errno.EROFS)
    ):
        advice = "It is read-only or closed to this user. Allow access, or choose another store."
    elif code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
        advice = f"Another process has locked it for {_BUSY_SECONDS} s. End that one, then resume."
    elif isinstance(error, OSError):
        advice = "A store needs a folder of its own on a local disk."
    elif code == sqlite3.SQLITE_TOOBIG:
        advice = "Keep data of this size outside the Session."
    else:
        return Damaged(f"SQLite cannot read {os.path.join(folder, FILE)} ({error})")
    return StoreError(f"The store {folder} cannot be used ({error}). {advice}")


_paused: list[StoreConnection] = []


def _pause() -> None:
    """SQLite notes its file locks in memory. A child would inherit the notes and not the locks."""
    _forking.acquire()
    _paused.extend(_all)
    for connection in _paused:
        connection.close_and_hold()


def _go_on() -> None:
    while _paused:
        _paused.pop().let_go()
    _forking.release()


def _close_all() -> None:
    for connection in list(_open):
        connection.close_if_idle(wait=2)


around_fork(before=_pause, after_in_parent=_go_on, after_in_child=_go_on)
atexit.register(_close_all)
