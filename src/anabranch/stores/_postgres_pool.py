"""A process's connections to PostgreSQL: a few for work, and one that shows that it is alive."""

from __future__ import annotations

import atexit
import os
import random
import re
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar
from weakref import WeakSet

from anabranch import _plugins, _secrets
from anabranch.errors import Error, StoreError, UsageError

with _plugins.extra("postgres", "A PostgreSQL store"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

T = TypeVar("T")
Db: TypeAlias = psycopg.Connection[tuple[Any, ...]]

SIZE = 8
PATIENCE = 60.0
"""For how many seconds a server that has answered before is tried again."""

_DEFAULTS = {
    "connect_timeout": "10",
    "fallback_application_name": "anabranch",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
# The keepalives end the leases of a machine that vanishes. A commit is always synced, since the
# server may crash while the run goes on.
_SETTINGS = """
SET default_transaction_isolation = 'read committed';
SET idle_in_transaction_session_timeout = '5min';
SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off';
SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout'"""
_PASSING = ("08", "40", "53300", "57P01", "57P02", "57P03", "57P05")
"""SQLSTATEs of a lost connection, a deadlock, too many clients and a restart."""

_pools: WeakSet[Pool] = WeakSet()


def token() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


def without_password(url: str) -> str:
    base, _, query = url.partition("?")
    kept = [part for part in query.split("&") if part and not re.match("(ssl)?password=", part)]
    return re.sub(r"(://[^:/@]*):[^/]*@", r"\1@", base) + "?" * bool(kept) + "&".join(kept)


class Slot:
    """A place in the pool. Its name and serial outlast its connection, to recognise a retry."""

    def __init__(self) -> None:
        self.db: Db | None = None
        self.name, self.serial = token(), 0

    def close(self) -> None:
        db, self.db = self.db, None
        if db is not None:
            db.close()


class Pool:
    """Unlike psycopg's own pool, this reports why it cannot connect, and survives a fork."""

    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        try:
            # libpq would take part of such a password for the host, and quote it in errors.
            if not re.fullmatch(r"([^@/?]*@)?[^@/?]*(/[^@?]*)?(\?[^=@]*=.*)?", rest):
                raise ValueError
            self._options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(
                f"{scheme.lower()}://{rest}"
            )
        except (psycopg.Error, ValueError):
            raise UsageError(
                "The store's URL cannot be read. Write postgresql://USER:PASSWORD@HOST/DATABASE, "
                "with signs such as @, / and % in the password percent-encoded."
            ) from None
        self.url = without_password(url)
        self._answered = False
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self._slots = [Slot() for _ in range(SIZE)]
        self._idle = list(self._slots)
        self._free = threading.Semaphore(SIZE)
        self._life = Slot()
        self._locked: Db | None = None
        self._guard = threading.Lock()
        self._claims: set[int] = set()
        self._forsaken: set[int] = set()
        self._keeping = False

    def use(self, work: Callable[[Db, Slot], T], *, patient: bool = True) -> T:
        """Calls `work`, and again on a new connection if that one is lost."""
        with self._free:
            slot = self._idle.pop()
            slot.serial += 1
            try:
                return self._insist(slot, work, PATIENCE if patient else 0)
            finally:
                self._idle.append(slot)

    def _insist(self, slot: Slot, work: Callable[[Db, Slot], T], patience: float) -> T:
        deadline, pause = None, 0.0
        while True:
            try:
                if slot.db is None:
                    slot.db = psycopg.connect(autocommit=True, **self._options)
                    slot.db.execute(_SETTINGS)
                    self._answered = True
                return work(slot.db, slot)
            except Error:
                if slot.db is not None and slot.db.pgconn.transaction_status:
                    slot.close()
                raise
            except psycopg.Error as error:
                slot.close()
                state = error.sqlstate or "08" * isinstance(error, psycopg.OperationalError)
                # A server that has never answered is more likely mistyped than restarting.
                passing = state.startswith(_PASSING) and self._answered
                if not passing or (deadline and time.monotonic() > deadline):
                    raise self._explain(error, state) from None
                deadline = deadline or time.monotonic() + patience
                time.sleep(pause * random.uniform(0.5, 1))
                pause = min(pause * 2 + 0.02, 0.5)
            except BaseException:
                slot.close()
                raise

    def _explain(self, error: psycopg.Error, state: str) -> StoreError:
        if state == "53100":
            advice = "Its disk is full. What was recorded is safe: free some space, then resume."
        elif state in ("25006", "42501"):
            advice = "It is read-only or closed to this user. Use the primary, or grant the rights."
        elif state.startswith("XX"):
            advice = "It is damaged. Restore a backup."
        elif state.startswith(_PASSING):
            advice = "Check the URL and its password, and that the server is up; then resume."
        else:
            advice = "What was recorded is safe. The server's log may say more."
        cause = " ".join((error.diag.message_primary or str(error)).split())
        return StoreError(
            _secrets.scrub(f"The store {self.url} cannot be used ({cause}). {advice}")
        )

    def claim(self) -> tuple[int, int]:
        """This process's name as an owner, and a new claim. It looks alive while it has any."""
        with self._guard:
            self._insist(self._life, self._show_life, PATIENCE)
            self._claims.add(claim := token())
            if not self._keeping:
                self._keeping = True
                threading.Thread(target=self._keep, name="anabranch-leases", daemon=True).start()
            return self._life.name, claim

    def unclaim(self, claim: int, *, deleted: bool) -> None:
        """A lease that could not be deleted now is deleted when the server is back."""
        if not deleted:
            self._forsaken.add(claim)
        self._claims.discard(claim)

    def _show_life(self, db: Db, slot: Slot) -> None:
        # The lock is the session's, so it ends with the connection. Taking it again is harmless.
        if db is not self._locked or _readable(db.fileno(), 0):
            db.execute("SELECT pg_advisory_lock(%s)", (slot.name,))
            self._locked = db
        if forsaken := list(self._forsaken):
            db.execute("DELETE FROM anabranch_leases WHERE claim = ANY(%s)", (forsaken,))
            self._forsaken.difference_update(forsaken)

    def _keep(self) -> None:
        """Takes the lock again as soon as a restarted server allows."""
        while True:
            with self._guard:
                if not self._claims and not self._forsaken:
                    self._keeping = False
                    return
                with suppress(StoreError):
                    self._insist(self._life, self._show_life, 0)
                socket = self._life.db.fileno() if self._life.db else None
            if socket is None:
                time.sleep(0.1)
            else:
                _readable(socket, 0.5)

    def close(self) -> None:
        """Closes what is not in use. Other threads may still be at work."""
        taken = []
        while self._free.acquire(blocking=False):
            taken.append(self._idle.pop())
        for slot in taken:
            slot.close()
            self._idle.append(slot)
            self._free.release()
        if not self._keeping:
            self._life.close()

    def __del__(self) -> None:
        if hasattr(self, "_keeping"):
            self.close()


def _readable(socket: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(socket, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def _disown() -> None:
    """A child's copy of a socket would keep its parent's leases alive."""
    for pool in _pools:
        for slot in (*pool._slots, pool._life):
            if slot.db is not None and not slot.db.closed:
                # Closing says goodbye, which must not reach the server.
                nowhere = os.open(os.devnull, os.O_RDWR)
                os.dup2(nowhere, slot.db.fileno())
                os.close(nowhere)
            slot.close()
        pool._reset()


def _close_all() -> None:
    for pool in list(_pools):
        pool.close()


os.register_at_fork(after_in_child=_disown)
atexit.register(_close_all)
