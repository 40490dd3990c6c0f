"""What every store must do. Subclass `StoreSuite` in a pytest module and override `store`."""

from __future__ import annotations

import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep

import pytest

from anabranch._objects import BLOB, NODE, RECORD, Blob, digest, encode
from anabranch._session.usage import Usage
from anabranch.errors import NotFound, RunBusy
from anabranch.stores import _transfer, care, open_store
from anabranch.stores._protocol import Batch, MissingObjects, Row, RunRow, Status, Store

__all__ = ["StoreSuite"]

_ABSENT = digest(b"absent")
_OWNER = """
import os, sys
from anabranch.stores import open_store
open_store(sys.argv[1]).acquire("r")
if not hasattr(os, "fork") or os.fork():
    print("owned", flush=True)
sys.stdin.read()
"""


def _record(*links: str, payload: bytes = b"") -> bytes:
    return encode(RECORD, links, payload)


def _row(number: int, *links: str, scope: str = "", payload: bytes = b"") -> Row:
    return Row(f"{number:032x}", scope, _record(*links, payload=payload))


def _chain(label: str, length: int) -> tuple[dict[str, bytes], str]:
    """Objects that each link to the one before, and the id of the last."""
    objects: dict[str, bytes] = {}
    last: list[str] = []
    for number in range(length):
        data = encode(NODE, last, f"{label} {number}".encode())
        last = [digest(data)]
        objects[last[0]] = data
    return objects, last[0]


def _start(store: Store, run: str = "r", status: Status = "running") -> None:
    store.write(Batch(run=run, state=(status, _record())))


def _run(store: Store, id: str = "r") -> RunRow:
    run = store.run(id)
    assert run is not None
    return run


class StoreSuite:
    """The conformance tests for a store. Another process must be able to open its `url`."""

    @pytest.fixture
    def store(self) -> Store:
        """A new, empty store."""
        raise NotImplementedError("Override the `store` fixture.")

    def test_a_new_store_is_empty(self, store: Store) -> None:
        assert store.read([]) == store.read([_ABSENT]) == store.read([_ABSENT, "no id"]) == {}
        assert (store.runs(), store.rows("r")) == ([], [])
        assert store.run("r") is store.run("\0\ud800") is None
        assert not store.remove("r")
        assert (store.collect().objects, store.verify()) == (0, [])

    def test_objects_come_back_exactly(self, store: Store) -> None:
        noise = random.Random(0).randbytes(3 << 20)
        payloads = [b"", b"\0", bytes(range(256)), b"text " * 100, b"a" * (3 << 20), noise]
        objects = {digest(data): data for data in (encode(BLOB, (), p) for p in payloads)}
        objects |= _chain("many", 1500)[0]
        for _ in range(2):
            assert store.write(Batch(objects)) == set()
        assert store.read([*objects, _ABSENT, *objects]) == objects
        assert all(store.read([id]) == {id: objects[id]} for id in reversed(objects))
        assert open_store(store.url).read(list(objects)) == objects

    @pytest.mark.parametrize("holder", ["object", "row", "state", "pin"])
    def test_a_dangling_link_writes_nothing(self, store: Store, holder: str) -> None:
        _start(store)
        objects, tip = _chain("sound", 2)
        batch = Batch(objects, "r", rows=[_row(1, tip)], usage=Usage(1), cancel=True)
        if holder == "object":
            objects[digest(_record(_ABSENT))] = _record(_ABSENT)
        elif holder == "row":
            batch.rows.append(_row(2, _ABSENT))
        elif holder == "state":
            batch.state = "done", _record(_ABSENT)
        else:
            batch.pin = _ABSENT
        before = _run(store)
        with pytest.raises(MissingObjects):
            store.write(batch)
        assert (store.read(list(objects)), store.rows("r"), _run(store)) == ({}, [], before)

    def test_only_a_state_creates_a_run(self, store: Store) -> None:
        objects, tip = _chain("x", 1)
        with pytest.raises(NotFound):
            store.write(Batch(objects, "r", rows=[_row(1)]))
        assert (store.run("r"), store.read([tip])) == (None, {})

    def test_the_first_writer_of_a_key_wins(self, store: Store) -> None:
        for run in "rs":
            _start(store, run)
            first = [_row(2, payload=b"first"), _row(2, payload=b"second")]
            assert store.write(Batch(run=run, rows=first)) == set()
        again = Batch(run="r", rows=[_row(9), _row(2, payload=b"third"), _row(1)])
        assert store.write(again) == {_row(2).key}
        rows = store.rows("r")
        assert [row.key for row in rows] == [_row(n).key for n in (2, 9, 1)]
        assert rows[0].data == _record(payload=b"first")
        assert store.rows("r", after=rows[0].seq) == rows[1:]
        assert store.rows("r", after=rows[-1].seq) == []

    def test_a_scope_is_a_literal_prefix(self, store: Store) -> None:
        _start(store)
        long = random.Random(0).randbytes(3000).hex()
        scopes = ["", "a", "a/b", "A", "a_", "a%", "ab", "é/ü", "b\0c", "'", long + "x", long + "y"]
        store.write(Batch(run="r", rows=[_row(n, scope=s) for n, s in enumerate(scopes)]))
        for prefix in [*scopes, "é", "b\0", "%", long]:
            found = [row.scope for row in store.rows("r", scope=prefix)]
            assert found == [scope for scope in scopes if scope.startswith(prefix)]
            store.release(store.acquire("r", prefix))

    def test_a_run_keeps_its_state_and_sums_its_usage(self, store: Store) -> None:
        _start(store, status="paused")
        first = _run(store)
        store.write(Batch(run="r", usage=Usage(1, 1 << 40, 2, 3, 0.5), cancel=True))
        store.write(Batch(run="r", usage=Usage(1, 1, 1, 1, 0.25), sync=True))
        run = _run(store)
        assert (run.status, run.data, run.cancel) == ("paused", _record(), True)
        assert run.usage == Usage(2, (1 << 40) + 1, 3, 4, 0.75)
        assert run.created == first.created <= first.updated <= run.updated
        state: tuple[Status, bytes] = "done", _record(payload=b"result")
        store.write(Batch(run="r", state=state, usage=Usage(cost=None), cancel=False))
        store.write(Batch(run="r", usage=Usage(cost=1.0)))
        run = _run(store)
        assert ((run.status, run.data), run.usage.cost, run.cancel) == (state, None, False)

    def test_runs_come_newest_first(self, store: Store) -> None:
        for id in ("b", "it's; --", "名/..%"):
            _start(store, id, "done")
        store.write(Batch(run="old", state=("done", _record()), times=(1.0, 2.0)))
        store.write(Batch(run="b", usage=Usage(1)))
        assert [run.id for run in store.runs()] == ["名/..%", "it's; --", "b", "old"]
        assert (_run(store, "old").created, _run(store, "old").updated) == (1.0, 2.0)

    def test_a_run_has_one_owner(self, store: Store) -> None:
        lease = store.acquire("r")
        assert store.run("r") is None
        store.write(Batch(run="r", lease=lease, state=("running", _record())))
        with pytest.raises(RunBusy):
            store.acquire("r")
        store.release(store.acquire("other"))
        assert _run(store).status == store.runs()[0].status == "running"
        store.release(lease)
        assert _run(store).status == store.runs()[0].status == "interrupted"
        with pytest.raises(RunBusy):
            store.write(Batch(run="r", lease=lease))
        later = store.acquire("r")
        store.release(lease)
        assert later.epoch > lease.epoch
        assert _run(store).status == "running"
        store.release(later)

    def test_stealing_fences_only_that_part(self, store: Store) -> None:
        _start(store)
        old = store.acquire("r", "a")
        sibling = store.acquire("r", "b")
        new = store.acquire("r", "a", steal=True)
        with pytest.raises(RunBusy):
            store.write(Batch(run="r", lease=old, rows=[_row(1)], usage=Usage(1)))
        store.release(old)
        for number, lease in enumerate((new, sibling), 2):
            assert _run(store).status == "running"
            store.write(Batch(run="r", lease=lease, rows=[_row(number)]))
            store.release(lease)
        assert [row.key for row in store.rows("r")] == [_row(2).key, _row(3).key]
        assert (_run(store).status, _run(store).usage) == ("interrupted", Usage())

    def test_one_of_many_contenders_wins(self, store: Store) -> None:
        def contend(_: int) -> object:
            with suppress(RunBusy):
                return store.acquire("r")
            return None

        with ThreadPoolExecutor(8) as pool:
            (winner,) = filter(None, pool.map(contend, range(16)))
        store.release(winner)  # type: ignore[arg-type]

    def test_a_lease_dies_with_its_process_though_a_child_lives(self, store: Store) -> None:
        _start(store)
        command = [sys.executable, "-W", "ignore", "-c", _OWNER, store.url]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
            assert owner.stdout and owner.stdout.readline().strip() == b"owned"
            assert _run(store).status == "running"
            with pytest.raises(RunBusy):
                store.acquire("r")
            owner.kill()
            owner.wait()
            # A server needs a moment to see that the connection has closed.
            deadline = monotonic() + 5
            while _run(store).status == "running" and monotonic() < deadline:
                sleep(0.01)
            assert _run(store).status == "interrupted"
            store.release(store.acquire("r"))

    def test_a_follower_misses_no_row_of_concurrent_writers(self, store: Store) -> None:
        _start(store)
        shared = list(_chain("shared", 30)[0].items())

        def write(number: int) -> int:
            objects = dict(random.Random(number).sample(shared, len(shared)))
            rows = [_row(number // 2)]
            return len(store.write(Batch(objects, "r", rows=rows, usage=Usage(1))))

        seen: list[Row] = []
        with ThreadPoolExecutor(6) as pool:
            writes = [pool.submit(write, number) for number in range(200)]
            done = False
            while not done:
                done = all(write.done() for write in writes)
                seen += store.rows("r", after=seen[-1].seq if seen else 0)
        assert seen == store.rows("r")
        assert len(seen) == sum(write.result() for write in writes) == 100
        assert _run(store).usage.requests == 200

    def test_a_live_run_is_not_removed(self, store: Store) -> None:
        store.write(Batch(run="r", state=("paused", _record()), rows=[_row(1)], usage=Usage(1)))
        lease = store.acquire("r", "a branch")
        with pytest.raises(RunBusy):
            store.remove("r")
        store.release(lease)
        assert store.remove("r")
        assert (store.run("r"), store.rows("r"), store.remove("r")) == (None, [], False)
        _start(store)
        assert (store.rows("r"), _run(store).usage) == ([], Usage())

    def test_collection_keeps_exactly_what_is_in_use(self, store: Store) -> None:
        rowed, row = _chain("row", 1200)
        stated, state = _chain("state", 3)
        pinned, pin = _chain("pin", 3)
        loose, tip = _chain("loose", 5)
        everything = rowed | stated | pinned | loose
        store.write(Batch(everything, "r", None, [_row(1, row)], ("done", _record(state)), pin=pin))
        store.write(Batch(run="s", rows=[_row(1, row)], state=("done", _record())))
        store.read([tip])
        collected = store.collect()
        assert collected.objects == 5 and collected.bytes > 0
        assert all(store.read([id]) == {} for id in loose)
        assert store.read(list(everything)) == rowed | stated | pinned
        assert store.remove("r") and store.collect().objects == 3
        assert store.remove(pin) and store.collect().objects == 3
        assert (store.read(list(everything)), store.verify()) == (rowed, [])

    def test_collection_loses_nothing_beside_writers(self, store: Store) -> None:
        stop = threading.Event()

        def collect() -> None:
            while not stop.wait(0.002):
                store.collect()

        def work(run: str) -> None:
            _start(store, run)
            for number in range(30):
                # Garbage at first and then in use again is the case that a sweep can get wrong.
                blob = Blob(f"{run} {number}".encode())
                _transfer.commit(store, Batch(), [blob])
                sleep(number % 4 / 1000)
                _transfer.commit(store, Batch(run=run, rows=[_row(number, blob.id)]), [blob])

        with ThreadPoolExecutor(5) as pool:
            collectors = [pool.submit(collect) for _ in range(2)]
            try:
                list(pool.map(work, "abc"))
            finally:
                stop.set()
        assert [collector.result() for collector in collectors] == [None, None]
        assert [len(store.rows(run)) for run in "abc"] == [30] * 3
        assert store.verify() == []

    def test_a_run_travels_to_another_store_and_back(self, store: Store, tmp_path: Path) -> None:
        objects, tip = _chain("packed", 40)
        rows = [_row(n, id, scope=f"é{n}", payload=b"x" * 20 * n) for n, id in enumerate(objects)]
        store.write(Batch(objects, "r", None, rows, ("paused", _record(tip)), Usage(1, 2, 0, 3)))
        run = _run(store)
        rows = store.rows("r")
        care.pack("r", tmp_path / "out", store=store)
        assert care.unpack(tmp_path / "out", store=tmp_path / "other") == "r"
        care.remove("r", store=store)
        assert care.gc(store=store).objects == 40
        care.pack("r", tmp_path / "back", store=tmp_path / "other")
        care.unpack(tmp_path / "back", store=store)
        assert (_run(store), store.read(list(objects))) == (run, objects)
        assert [(r.key, r.scope, r.data) for r in store.rows("r")] == [
            (r.key, r.scope, r.data) for r in rows
        ]
