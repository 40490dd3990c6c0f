"""A store's connections to PostgreSQL: a few for work, and one that shows the process to be alive.

A lease must end when its owner dies, with no time-out to wait for. So while a process has any
claim on a lease, it holds an advisory lock on a connection of its own, and a lease counts only
while that lock is held. A restart of the server drops the lock, so a thread takes it again.
"""

from __future__ import annotations

import re
import select
import sys
import threading
import time
from contextlib import suppress

from anabranch import _plugins
from anabranch._secrets import public_url, scrub
from anabranch.errors import StoreError

with _plugins.extra("postgres", "A PostgreSQL store"):
    import psycopg

    from anabranch._net.postgres import (
        ConnectionPool,
        Db,
        PoolSlot,
        is_passing,
        read_url,
        token,
        unreadable_url,
    )

SIZE = 8

_UNAMBIGUOUS = re.compile(r"([^@/?]*@)?[^@/?]*(/[^@?]*)?(\?[^=@]*=.*)?")
"""libpq would take part of a password with a bare @ or / for the host, and quote it in errors."""
# The keepalives end the leases of a machine that vanishes. A commit is always synced, since the
# server may crash while the run goes on. Parallel workers take longer to start than a page to find.
_SETTINGS = """
SET default_transaction_isolation = 'read committed';
SET max_parallel_workers_per_gather = 0;
SET idle_in_transaction_session_timeout = '5min';
SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off';
SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout'"""


class StorePool(ConnectionPool):
    def __init__(self, url: str) -> None:
        if not _UNAMBIGUOUS.fullmatch(url.partition("://")[2]):
            raise unreadable_url("store") from None
        self.url = public_url(url)
        super().__init__(read_url(url, "store"), SIZE, _SETTINGS)

    def _reset(self) -> None:
        super()._reset()
        self._life = PoolSlot()
        self._locked: Db | None = None
        self._guard = threading.Lock()
        self._claims: set[int] = set()
        self._forsaken: set[int] = set()
        self._keeping = False

    def _explain(self, error: psycopg.Error) -> StoreError:
        state = error.sqlstate or ""
        if state == "53100":
            advice = "Its disk is full. What was recorded is safe: free some space, then resume."
        elif state in ("25006", "42501"):
            advice = "It is read-only or closed to this user. Use the primary, or grant the rights."
        elif state.startswith("XX"):
            advice = "It is damaged. Restore a backup."
        elif is_passing(error):
            advice = "Check the URL and its password, and that the server is up; then resume."
        else:
            advice = "What was recorded is safe. The server's log may say more."
        cause = " ".join((error.diag.message_primary or str(error)).split())
        return StoreError(scrub(f"The store {self.url} cannot be used ({cause}). {advice}"))

    def _connect(self, slot: PoolSlot) -> Db:
        if not self._has_answered:
            self._check_sessions()
        return super()._connect(slot)

    def _check_sessions(self) -> None:
        """Refuses a pooler that lends one session to several clients, and with it their locks."""

        def session_of(db: Db) -> int:
            return int(db.execute("SELECT pg_backend_pid()").fetchall()[0][0])

        with psycopg.connect(autocommit=True, **self._options) as first:
            session = session_of(first)
            if session == first.info.backend_pid:
                return  # a pooler makes up the number that it greets a client with
            with psycopg.connect(autocommit=True, **self._options) as second:
                if session_of(second) == session or session_of(first) != session:
                    raise StoreError(
                        f"The store {self.url} is behind a pooler in transaction mode, such as "
                        "PgBouncer. Use its session mode, or connect to PostgreSQL directly."
                    )

    def claim(self) -> tuple[int, int]:
        """This process's name as an owner, and a new claim. It looks alive while it has any."""
        with self._guard:
            self._insist(self._life, self._show_life)
            claim = token()
            self._claims.add(claim)
            if not self._keeping:
                self._keeping = True
                threading.Thread(target=self._keep, name="anabranch-leases", daemon=True).start()
            return self._life.name, claim

    def unclaim(self, claim: int, *, deleted: bool) -> None:
        """A lease that could not be deleted now is deleted when the server is back."""
        if not deleted:
            self._forsaken.add(claim)
        self._claims.discard(claim)

    def _show_life(self, db: Db, slot: PoolSlot) -> None:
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
                    self._insist(self._life, self._show_life, patient=False)
                socket = self._life.db.fileno() if self._life.db else None
            if socket is None:
                time.sleep(0.1)
            else:
                _readable(socket, 0.5)

    def close(self) -> None:
        super().close()
        if not self._keeping:
            self._life.close()

    def disown(self) -> None:
        # A child's copy of this socket would keep its parent's leases alive.
        self._life.disown()
        super().disown()


def _readable(socket: int, seconds: float) -> bool:
    if sys.platform == "win32":
        return bool(select.select([socket], [], [], seconds)[0])
    poll = select.poll()
    poll.register(socket, select.POLLIN)
    return bool(poll.poll(seconds * 1000))
