"""A store in PostgreSQL, which many machines can share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, TypeVar

from anabranch import _plugins
from anabranch._session.usage import Usage
from anabranch.errors import RunBusy, StoreError
from anabranch.stores import _format
from anabranch.stores import _postgres_schema as schema
from anabranch.stores._cards import cards_of
from anabranch.stores._finding import Filter, Finder, Sql, thread_columns
from anabranch.stores._format import Damaged, Prepared
from anabranch.stores._index import Query, Tags, spelled, terms_of
from anabranch.stores._postgres_pool import StorePool
from anabranch.stores._protocol import Batch, Collected, Lease, Row, RunRow, Status, ThreadRow
from anabranch.stores._reading import ReadAhead
from anabranch.stores._upkeep import Marks, audit

with _plugins.extra("postgres", "A PostgreSQL store"):
    import psycopg

    from anabranch._net.postgres import Db, PoolSlot

T = TypeVar("T")

_AT_ONCE = 10_000
_SWEEP = f"{schema.LOCKS}, 1"
_EXACTLY = """
SELECT o.* FROM unnest(%b::bytea[]) wanted,
LATERAL (SELECT id, head, body FROM anabranch_objects WHERE id = wanted LIMIT 1) o"""
_AROUND = """
SELECT o.id, o.head, o.body FROM (SELECT n, head FROM anabranch_objects WHERE id = %b) asked,
LATERAL (SELECT * FROM anabranch_objects
    WHERE n BETWEEN asked.n - %s * (substr(asked.head, 1, 1) = 'n')::int AND asked.n OFFSET 0) o
WHERE o.n = asked.n OR substr(o.head, 1, 1) = 'n' AND length(o.body) < 4096"""
_ROWS = """
SELECT seq, key, scope, data FROM anabranch_journal
WHERE run = (SELECT n FROM anabranch_runs WHERE id = %s) AND seq > %s {} ORDER BY seq"""
_IN_SCOPE = "AND substr(scope, 1, 500) BETWEEN %b AND %b AND substr(scope, 1, %s::int) = %b"
_AND_COUNT = "UNION ALL SELECT 0, int8send(row_count), '', '' FROM anabranch_runs WHERE id = %s"
_RUNS = """
SELECT id, status, state, created, updated, cancel,
    CASE WHEN status = 'running' THEN NOT EXISTS (
        SELECT FROM anabranch_leases WHERE run = r.id AND anabranch_alive(owner) OFFSET 0) END,
    requests, input_tokens, cached_tokens, output_tokens, cost
FROM anabranch_runs r """
_ADD_WORDS = """
INSERT INTO anabranch_words
SELECT r.n, r.created, array_to_tsvector(string_to_array(given.terms, ' '))
FROM unnest(%s::text[], %s::text[]) given (id, terms),
LATERAL (SELECT n, created FROM anabranch_runs WHERE id = given.id LIMIT 1) r"""
_WRITE = f"anabranch_write({', '.join(['%b'] * 24)})"


class PostgresStore:
    """A store in the `anabranch_*` tables of a database's current schema."""

    _is_indexed = True

    def __init__(self, url: str) -> None:
        self._pool = StorePool(url)
        self.url = self._pool.url
        self._full_url = url
        self._tables = tables = _LazyTables(self._pool)
        self._finder = Finder(tables.answer, _with_terms)
        self._claims: dict[Lease, int] = {}
        self._objects = ReadAhead(
            lambda keys: [row for part in _parts(keys) for row in tables.ask(_EXACTLY, part)],
            lambda key, window: tables.ask(_AROUND, key, window),
        )

    def __repr__(self) -> str:
        return f"PostgresStore({self.url!r})"

    def read(self, ids: Sequence[str]) -> dict[str, bytes]:
        return self._objects.read(ids)

    def write(self, batch: Batch) -> set[str]:
        prepared, lease, usage = Prepared(batch), batch.lease, batch.usage
        values = (
            prepared.needs,
            *([item[column] for item in prepared.objects] for column in range(3)),
            prepared.pin,
            *((lease.run, _part(lease.part), lease.epoch) if lease else (None, None, None)),
            batch.run,
            list(prepared.rows),
            *([row[column] for row in prepared.rows.values()] for column in range(2)),
            *(prepared.state or (None, None)),
            *(usage.requests, usage.input_tokens, usage.cached_tokens, usage.output_tokens),
            usage.cost,
            batch.cancel,
            *(batch.times or (None, None)),
        )

        def work(db: Db, slot: PoolSlot) -> set[str]:
            call = _WRITE
            arguments: list[object] = [slot.name, slot.serial, *values]
            if card := batch.card:
                call = f"anabranch_index({call}, %s, %s, %s, %s)"
                arguments += [batch.run, card.thread, spelled(card.tags), prepared.terms]
            if thread := batch.thread:
                call = f"anabranch_move({call}, %s, %b, %s, %s, %s, %s, %s, %s, %s)"
                arguments += [*thread_columns(thread), spelled(thread.tags), slot.name, slot.serial]
            try:
                found = db.execute(f"SELECT {call}", arguments, binary=True)
            except psycopg.Error as error:
                if error.sqlstate == schema.OVERTAKEN and thread:
                    raise _format.overtaken(thread.name) from None
                if error.sqlstate == schema.FENCED and lease:
                    raise _format.fenced(lease) from None
                if error.sqlstate == schema.NO_RUN:
                    raise _format.unknown_run(batch.run, self.url) from None
                if error.sqlstate == schema.MISSING:
                    raise _format.missing(bytes.fromhex(error.diag.message_detail or "")) from None
                raise
            return {key.hex() for key in found.fetchall()[0][0]}

        return self._tables.use(work)

    def rows(self, run: str, *, after: int = 0, scope: str = "") -> list[Row]:
        if not _format.storable(run):
            return []
        if scope:
            prefix = _format.scope_bytes(scope)
            # No UTF-8 holds the byte FF.
            values = (prefix[:500], prefix[:500] + b"\xff", len(prefix), prefix)
            found = self._tables.ask(_ROWS.format(_IN_SCOPE), run, after, *values)
        else:
            # The count comes as a row of seq 0, so that one snapshot covers both.
            found = self._tables.ask(_ROWS.format(_AND_COUNT), run, after, run)
            if found:
                _format.check_count(run, len(found) - 1, after, int.from_bytes(found.pop(0)[1]))
        return [_format.open_row(run, *row) for row in found]

    def run(self, id: str) -> RunRow | None:
        found = self._tables.ask(_RUNS + "WHERE id = %s", id) if _format.storable(id) else []
        return self._run(*found[0]) if found else None

    def runs(self) -> list[RunRow]:
        return [
            self._run(*row) for row in self._tables.ask(_RUNS + "ORDER BY created DESC, n DESC")
        ]

    def find(self, query: Query) -> list[RunRow] | None:
        if not self._tables.are_current():
            return None
        ids = self._finder.runs(query)
        rows = {row[0]: row for row in self._tables.ask(_RUNS + "WHERE id = ANY(%s)", ids)}
        return [self._run(*rows[id]) for id in ids if id in rows]

    def thread(self, name: str) -> ThreadRow | None:
        return self._finder.thread(name) if self._tables.are_current() else None

    def threads(self, tags: Tags, before: ThreadRow | None, limit: int | None) -> list[ThreadRow]:
        return self._finder.threads(tags, before, limit) if self._tables.are_current() else []

    def remove_thread(self, name: str) -> None:
        sql = "DELETE FROM anabranch_threads WHERE name = %s"
        self._tables.use(lambda db, _: db.execute(sql, (name,)))

    def _run(self, *row: Any) -> RunRow:
        if row[6]:
            # Its owner may have finished it and exited since the query began.
            row = (self._tables.ask(_RUNS + "WHERE id = %s", row[0]) or [row])[0]
        id, stored, state, created, updated, cancel, orphan, *usage = row
        data = _format.open_state(id, stored, state)
        status: Status = "interrupted" if orphan else stored
        return RunRow(id, status, data, created, updated, Usage(*usage), cancel)

    def acquire(self, run: str, part: str = "", *, steal: bool = False) -> Lease:
        _format.check_run(run)
        self._tables.prepare()
        owner, claim = self._pool.claim()
        sql = "SELECT anabranch_acquire(%s, %b, %s, %s, %s)"
        try:
            epoch = self._tables.use(_unless_busy(run, sql, run, _part(part), owner, claim, steal))
        except BaseException as error:
            self._pool.unclaim(claim, deleted=isinstance(error, RunBusy))
            raise
        lease = Lease(run, part, epoch)
        self._claims[lease] = claim
        return lease

    def release(self, lease: Lease) -> None:
        sql = "DELETE FROM anabranch_leases WHERE run = %s AND part = %b AND epoch = %s"
        values = (lease.run, _part(lease.part), lease.epoch)
        deleted = False
        try:
            with suppress(StoreError):
                self._pool.use(lambda db, _: db.execute(sql, values), patient=False)
                deleted = True
        finally:
            if (claim := self._claims.pop(lease, None)) is not None:
                self._pool.unclaim(claim, deleted=deleted)

    def remove(self, id: str) -> bool:
        if not _format.storable(id) or not self._tables.exist():
            return False
        pin = next(iter(_format.raw_ids([id])), None)
        return bool(self._tables.use(_unless_busy(id, "SELECT anabranch_remove(%s, %b)", id, pin)))

    def collect(self) -> Collected:
        self._objects.forget()
        return self._tables.use(_collect) if self._tables.exist() else Collected(0, 0)

    def purge(self) -> None:
        """Only frees the space. To rewrite the files would lock out every other process."""
        tables = ("runs", "journal", "objects", "tags", "words", "threads", "thread_tags")
        sql = f"VACUUM (SKIP_LOCKED) {', '.join(f'anabranch_{table}' for table in tables)}"
        if self._tables.exist():
            self._tables.use(lambda db, _: db.execute(sql))

    def verify(self) -> list[str]:
        def work(db: Db, _: PoolSlot) -> list[str]:
            problems: list[str] = []
            with db.transaction():
                db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
                audit(_Tables(db), problems.append)
            return problems

        return self._pool.use(work) if self._tables.exist() else []


def _with_terms(terms: Sequence[str]) -> Filter:
    values = [" & ".join(f"'{term}':*" for term in terms)]
    matches = "terms @@ ?::text::tsquery"
    source = Sql(f"SELECT run, created FROM {{t}}words WHERE {matches}", values)
    check = Sql(f"(SELECT {matches} FROM {{t}}words WHERE run = r.n)", values)
    return Filter(source, check, is_in_order=False)


def _part(part: str) -> bytes:
    """A scope can be too long for an index."""
    return sha256(_format.scope_bytes(part)).digest()[:16]


def _parts(keys: list[bytes]) -> Iterator[list[bytes]]:
    return (keys[at : at + _AT_ONCE] for at in range(0, len(keys), _AT_ONCE))


def _unless_busy(run: str, sql: str, *values: object) -> Callable[[Db, PoolSlot], Any]:
    def work(db: Db, _: PoolSlot) -> Any:
        try:
            return db.execute(sql, values).fetchall()[0][0]
        except psycopg.Error as error:
            if error.sqlstate == schema.BUSY:
                raise _format.busy(run) from None
            raise

    return work


def _collect(db: Db, _: PoolSlot) -> Collected:
    marks, count, size = Marks(), 0, 0
    # Numbers are drawn before commits. With no write under way, no lower one can appear later.
    db.execute(f"SELECT pg_advisory_lock({_SWEEP})")
    with db.transaction():
        db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        db.execute(f"SELECT pg_advisory_unlock({_SWEEP})")
        suspects = marks.update(_Tables(db))
    if suspects:
        with db.transaction():
            db.execute(f"SELECT pg_advisory_xact_lock({_SWEEP})")
            for part in _parts(marks.update(_Tables(db))):
                sizes = db.execute(
                    "DELETE FROM anabranch_objects WHERE id = ANY(%b)"
                    " RETURNING length(head) + length(body)",
                    (part,),
                ).fetchall()
                count, size = count + len(sizes), size + sum(row[0] for row in sizes)
    db.execute("DELETE FROM anabranch_receipts WHERE written < now() - interval '7 days'")
    if count:
        db.execute("VACUUM (SKIP_LOCKED) anabranch_objects, anabranch_journal")
    return Collected(count, size)


class _LazyTables:
    """The way to the tables, which are made or migrated by the first write and not by a read."""

    def __init__(self, pool: StorePool) -> None:
        self._pool = pool
        self._version = 0

    def exist(self) -> bool:
        if self._version != _format.VERSION:
            self._version = self._pool.use(lambda db, _: self._read_version(db))
        return bool(self._version)

    def are_current(self) -> bool:
        return self.exist() and self._version == _format.VERSION

    def prepare(self) -> None:
        if self._version != _format.VERSION:
            self._pool.use(self._migrate)
            self._version = _format.VERSION

    def use(self, work: Callable[[Db, PoolSlot], T]) -> T:
        self.prepare()
        return self._pool.use(work)

    def ask(self, sql: str, *values: object) -> list[Any]:
        if not self.exist():
            return []
        # Not prepared, since a plan that suited empty tables would outlast them.
        return self._pool.use(
            lambda db, _: db.execute(sql, values, binary=True, prepare=False).fetchall()
        )

    def answer(self, sql: Sql) -> list[Any]:
        return self.ask(sql.text.format(t="anabranch_").replace("?", "%s"), *sql.values)

    def _read_version(self, db: Db) -> int:
        sql = "SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = %s"
        if not db.execute(sql, ("anabranch_format",)).rowcount:
            return 0
        version: int = db.execute("SELECT max(version) FROM anabranch_format").fetchall()[0][0]
        _format.check_version(version, self._pool.url)
        return version

    def _migrate(self, db: Db, _: PoolSlot) -> None:
        if self._read_version(db) == _format.VERSION:
            return
        with db.transaction():
            db.execute(f"SELECT pg_advisory_xact_lock({schema.LOCKS}, 0)")
            found = self._read_version(db)
            for migration in schema.MIGRATIONS[found:]:
                db.execute(migration)
            if found == 1:
                _index_old_runs(db)
            db.execute("UPDATE anabranch_format SET version = %s", (_format.VERSION,))


def _index_old_runs(db: Db) -> None:
    """Runs of format 1 have no tags and no thread, so only their words are missing."""

    def read(ids: Sequence[str]) -> dict[str, bytes]:
        return _format.open_objects(
            db.execute(_EXACTLY, [_format.raw_ids(ids)], binary=True, prepare=False)
        )

    sql = "SELECT n, id, status, state FROM anabranch_runs WHERE n > %s ORDER BY n LIMIT 1000"
    last = 0
    while found := db.execute(sql, [last], binary=True, prepare=False).fetchall():
        last = found[-1][0]
        states = {}
        for _, id, status, state in found:
            with suppress(Damaged):  # which `verify` lists
                states[id] = _format.open_state(id, status, state)
        cards = cards_of(states, read)
        terms = [" ".join(terms_of(card.text)) for card in cards.values()]
        db.execute(_ADD_WORDS, [list(cards), terms], prepare=False)


class _Tables:
    def __init__(self, db: Db) -> None:
        self._db = db

    def _all(self, sql: str, *values: object) -> list[Any]:
        return self._db.execute(sql, values, binary=True, prepare=False).fetchall()

    def _stream(self, at_once: int, sql: str, *values: object) -> Iterator[Any]:
        with self._db.cursor("anabranch", binary=True) as cursor:
            cursor.itersize = at_once
            yield from cursor.execute(sql, values)

    def runs(self) -> Iterable[tuple[int, str, str, bytes, int]]:
        return self._all("SELECT n, id, status, state, row_count FROM anabranch_runs")

    def rows(self, run: int, after: int) -> Iterable[tuple[int, bytes, bytes, bytes]]:
        sql = "SELECT seq, key, scope, data FROM anabranch_journal WHERE run = %s AND seq > %s"
        return self._all(sql + " ORDER BY seq", run, after)

    def pins(self) -> list[bytes]:
        sql = "SELECT id FROM anabranch_pins"
        if self._all("SELECT max(version) FROM anabranch_format")[0][0] > 1:
            sql += " UNION SELECT head FROM anabranch_threads"
        return [key for (key,) in self._all(sql)]

    def since(self, after: int) -> Iterable[tuple[int, bytes, bytes, bytes | None]]:
        sql = "SELECT n, id, head, CASE WHEN head <> %b THEN body END FROM anabranch_objects"
        return self._stream(1000, sql + " WHERE n > %s", b"b\0\0\0", after)

    def objects(self) -> Iterator[tuple[bytes, bytes, bytes]]:
        sql = "SELECT id, head, body FROM anabranch_objects WHERE length(body)"
        yield from self._stream(1000, sql + " < 65536")
        yield from self._stream(1, sql + " >= 65536")
