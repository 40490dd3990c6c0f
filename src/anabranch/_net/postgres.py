"""A pool of connections to PostgreSQL, for the store and for memory.

psycopg's own pool connects in the background, so a wrong password shows as a time-out half a
minute later, and its threads do not survive a fork. This one connects on the caller's thread and
says why it cannot. It tries again only where the server has answered before, since one that never
has is more likely mistyped than restarting.

Import this module inside `_plugins.extra`: it needs psycopg.
"""

from __future__ import annotations

import atexit
import os
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar
from weakref import WeakSet

import psycopg
from psycopg.conninfo import conninfo_to_dict

from anabranch._platform import around_fork
from anabranch.errors import Error, StoreError, UsageError

T = TypeVar("T")
Db: TypeAlias = psycopg.Connection[tuple[Any, ...]]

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
_PASSING = ("08", "40", "53300", "57P01", "57P02", "57P03", "57P05")
"""SQLSTATEs of a lost connection, a deadlock, too many clients and a restart."""

_pools: WeakSet[ConnectionPool] = WeakSet()


def token() -> int:
    """A random number that fits a BIGINT."""
    return int.from_bytes(os.urandom(8)) >> 1


def is_passing(error: psycopg.Error) -> bool:
    """Whether another try, on a new connection, may not meet this error."""
    if error.sqlstate:
        return error.sqlstate.startswith(_PASSING)
    return isinstance(error, psycopg.OperationalError)


def read_url(url: str, owner: str) -> dict[str, Any]:
    """The options of a connection. `owner` says whose URL it is, for the error."""
    scheme, _, rest = url.partition("://")
    try:
        return _DEFAULTS | conninfo_to_dict(f"{scheme.lower()}://{rest}")
    except (psycopg.Error, ValueError):  # its text may quote the password
        raise unreadable_url(owner) from None


def unreadable_url(owner: str) -> UsageError:
    return UsageError(
        f"The {owner}'s URL cannot be read. Write postgresql://USER:PASSWORD@HOST/DATABASE, "
        "with signs such as @, / and % in the password percent-encoded."
    )


class PoolSlot:
    """A place in the pool. Its name and serial outlast its connection, to recognise a retry."""

    def __init__(self) -> None:
        self.db: Db | None = None
        self.name = token()
        self.serial = 0

    def close(self) -> None:
        db = self.db
        self.db = None
        if db is not None:
            db.close()

    def disown(self) -> None:
        """Closes a forked child's copy of the socket, and leaves the parent's connection alone."""
        if self.db is not None and not self.db.closed:
            # Closing says goodbye, which must not reach the server.
            nowhere = os.open(os.devnull, os.O_RDWR)
            os.dup2(nowhere, self.db.fileno())
            os.close(nowhere)
        self.close()


class ConnectionPool(ABC):
    """Up to `size` connections, opened on use and in autocommit. Each first runs `setup`."""

    def __init__(self, options: dict[str, Any], size: int, setup: str = "") -> None:
        self._options = options
        self._size = size
        self._setup = setup
        self._has_answered = False
        self._reset()
        _pools.add(self)

    @abstractmethod
    def _explain(self, error: psycopg.Error) -> StoreError:
        """The error as the user is told it."""

    def _reset(self) -> None:
        self._slots = [PoolSlot() for _ in range(self._size)]
        self._idle = list(self._slots)
        self._free = threading.Semaphore(self._size)

    def use(self, work: Callable[[Db, PoolSlot], T], *, patient: bool = True) -> T:
        """Calls `work`, and again on a new connection if that one is lost."""
        with self._taken() as slot:
            return self._insist(slot, work, patient=patient)

    @contextmanager
    def transaction(self, mode: str) -> Iterator[Db]:
        """A transaction for a block, which cannot be run again: only its beginning is retried."""

        def begin(db: Db, slot: PoolSlot) -> Db:
            db.execute(f"BEGIN {mode}", prepare=False)
            return db

        with self._taken() as slot:
            db = self._insist(slot, begin)
            try:
                yield db
                db.commit()
            except BaseException as error:
                slot.close()  # which rolls back
                if isinstance(error, psycopg.Error):
                    raise self._explain(error) from None
                raise

    @contextmanager
    def _taken(self) -> Iterator[PoolSlot]:
        with self._free:
            slot = self._idle.pop()
            slot.serial += 1
            try:
                yield slot
            finally:
                self._idle.append(slot)

    def _insist(
        self, slot: PoolSlot, work: Callable[[Db, PoolSlot], T], *, patient: bool = True
    ) -> T:
        """Even without patience there is a second try, for a connection that had gone stale."""
        deadline = None
        pause = 0.0
        while True:
            try:
                return work(slot.db or self._connect(slot), slot)
            except Error:
                if slot.db is not None and slot.db.pgconn.transaction_status:
                    slot.close()
                raise
            except psycopg.Error as error:
                slot.close()
                may_pass = self._has_answered and is_passing(error)
                out_of_time = deadline is not None and time.monotonic() > deadline
                if out_of_time or not may_pass:
                    raise self._explain(error) from None
            except BaseException:
                slot.close()
                raise
            if deadline is None:
                deadline = time.monotonic() + (PATIENCE if patient else 0)
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2 + 0.02, 0.5)

    def _connect(self, slot: PoolSlot) -> Db:
        slot.db = psycopg.connect(autocommit=True, **self._options)
        if self._setup:
            slot.db.execute(self._setup)
        self._has_answered = True
        return slot.db

    def close(self) -> None:
        """Closes what is not in use. Other threads may still be at work."""
        taken = []
        while self._free.acquire(blocking=False):
            taken.append(self._idle.pop())
        for slot in taken:
            slot.close()
            self._idle.append(slot)
            self._free.release()

    def disown(self) -> None:
        """Starts afresh in a forked child."""
        for slot in self._slots:
            slot.disown()
        self._reset()

    def __del__(self) -> None:
        if hasattr(self, "_free"):  # else it was refused before it was built
            self.close()


def _disown_all() -> None:
    for pool in _pools:
        pool.disown()


def _close_all() -> None:
    for pool in list(_pools):
        pool.close()


around_fork(after_in_child=_disown_all)
atexit.register(_close_all)
