"""A store that is one file, read and written whole under a lock."""

import fcntl
import os
import time
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

import anabranch as ab
from anabranch.stores import Collected, Lease, MissingObjects, Row, RunRow, links, object_id


class Contents(msgspec.Struct):
    objects: dict[str, bytes] = {}
    runs: dict[str, RunRow] = {}
    rows: dict[str, list[Row]] = {}
    pins: set[str] = set()
    owners: dict[Lease, int] = {}
    epoch: int = 0

    def busy(self, run):
        return [lease for lease, pid in self.owners.items() if lease.run == run and alive(pid)]

    def roots(self):
        holders = [*self.runs.values(), *(row for rows in self.rows.values() for row in rows)]
        return [*self.pins, *(link for holder in holders for link in links(holder.data))]


def alive(pid):
    return os.path.exists(f"/proc/{pid}")


class Shelf:
    def __init__(self, url):
        self.url, self.path = url, Path(url.removeprefix("toy://"))
        self.cached = b"", Contents()

    @contextmanager
    def opened(self, *, writing=False):
        with open(self.path.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            data = self.path.read_bytes() if self.path.exists() else b""
            if data != self.cached[0]:
                self.cached = data, msgspec.msgpack.decode(data, type=Contents)
            yield self.cached[1]  # A write raises before it changes anything.
            if writing:
                self.cached = msgspec.msgpack.encode(self.cached[1]), self.cached[1]
                self.path.with_suffix(".new").write_bytes(self.cached[0])
                self.path.with_suffix(".new").replace(self.path)

    def read(self, ids):
        with self.opened() as held:
            return {id: held.objects[id] for id in ids if id in held.objects}

    def write(self, batch):
        encodings = [*batch.objects.values(), *(row.data for row in batch.rows)]
        encodings += batch.state[1:] if batch.state else ()
        needed = {batch.pin, *(link for data in encodings for link in links(data))} - {None}
        with self.opened(writing=True) as held:
            if batch.lease and batch.lease not in held.owners:
                raise ab.RunBusy(f"{batch.run} has another owner.")
            if batch.run and batch.run not in held.runs and not batch.state:
                raise ab.NotFound(f"There is no run {batch.run}.")
            if missing := needed - held.objects.keys() - batch.objects.keys():
                raise MissingObjects(f"{min(missing)} is missing.")
            held.objects |= batch.objects
            held.pins |= {batch.pin} - {None}
            return self._write_run(held, batch) if batch.run else set()

    def _write_run(self, held, batch):
        now, id = time.time(), batch.run
        run = held.runs.get(id) or RunRow(id, *batch.state, now, now, ab.Usage(), False)
        held.runs[id] = RunRow(
            id,
            *batch.state or (run.status, run.data),
            *batch.times or (run.created, now),
            run.usage + batch.usage,
            run.cancel if batch.cancel is None else batch.cancel,
        )
        rows = held.rows.setdefault(id, [])
        skipped = {row.key for row in rows} & {row.key for row in batch.rows}
        for row in batch.rows:
            if all(row.key != earlier.key for earlier in rows):
                rows.append(replace(row, seq=len(rows) + 1))
        return skipped

    def rows(self, run, *, after=0, scope=""):
        with self.opened() as held:
            return [row for row in held.rows.get(run, [])[after:] if row.scope.startswith(scope)]

    def run(self, id):
        return next((run for run in self.runs() if run.id == id), None)

    def runs(self):
        with self.opened() as held:
            return [
                replace(run, status="interrupted")
                if run.status == "running" and not held.busy(run.id)
                else run
                for run in sorted(held.runs.values(), key=lambda run: -run.created)
            ]

    def acquire(self, run, part="", *, steal=False):
        with self.opened(writing=True) as held:
            if not steal and any(lease.part == part for lease in held.busy(run)):
                raise ab.RunBusy(f"{run} has another owner.")
            held.epoch += 1
            held.owners = {o: p for o, p in held.owners.items() if (o.run, o.part) != (run, part)}
            held.owners[lease := Lease(run, part, held.epoch)] = os.getpid()
            return lease

    def release(self, lease):
        with self.opened(writing=True) as held:
            held.owners.pop(lease, None)

    def remove(self, id):
        with self.opened(writing=True) as held:
            if held.busy(id):
                raise ab.RunBusy(f"{id} is live.")
            if held.runs.pop(id, None):
                del held.rows[id]
            elif id in held.pins:
                held.pins.remove(id)
            else:
                return False
            return True

    def collect(self):
        with self.opened(writing=True) as held:
            garbage, stack = dict(held.objects), held.roots()
            while stack:
                if data := garbage.pop(stack.pop(), None):
                    stack += links(data)
            held.objects = {id: data for id, data in held.objects.items() if id not in garbage}
            return Collected(len(garbage), sum(map(len, garbage.values())))

    def verify(self):
        with self.opened() as held:
            needed = {*held.roots(), *(id for data in held.objects.values() for id in links(data))}
            damaged = [id for id, data in held.objects.items() if object_id(data) != id]
            return [f"{id} is damaged." for id in damaged] + [
                f"{id} is missing." for id in needed - held.objects.keys()
            ]
