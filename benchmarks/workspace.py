"""What a large workspace costs: 10,000 files and 100 MB, then ten times the files.

The larger tree has smaller files, so that both hold 100 MB. Give numbers of files to change that.
It works in memory where it can, since some disks take minutes to delete so many files. Set TMPDIR
to measure on a disk.
"""

from __future__ import annotations

import os
import random
import shutil
import sqlite3
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import anabranch as ab
from anabranch.tools import edit_file, search_files, shell

TOTAL = 100_000_000
CONCURRENCY = 2


def name(number: int) -> str:
    return f"package{number // 1000}/module{number // 50 % 20}/file{number}.py"


def build(folder: Path, files: int) -> None:
    rng = random.Random(0)
    for number in range(files):
        path = folder / name(number)
        if number % 50 == 0:
            path.parent.mkdir(parents=True)
        text = "VALUE = 0\n" + rng.randbytes(TOTAL // files // 2).hex("\n", 30)
        path.write_text(text[: TOTAL // files])
    (folder / ".gitignore").write_text("*.pyc\n/build/\n*.egg-info/\n.coverage\n")


def stat_scan(folder: str) -> None:
    with os.scandir(folder) as entries:
        for entry in entries:
            entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                stat_scan(entry.path)


def milliseconds(action: Callable[[], object], times: int = 1) -> float:
    took = []
    for _ in range(times):
        start = time.perf_counter()
        action()
        took.append(time.perf_counter() - start)
    return statistics.median(took) * 1000


def stored_bytes(store: Path) -> int:
    with closing(sqlite3.connect(store / "anabranch.db")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return sum(path.stat().st_size for path in store.rglob("*") if path.is_file())


def working_directories(temp: Path) -> int:
    copies = 0
    for _, folders, _ in os.walk(temp):
        copies += "package0" in folders
        folders[:] = [folder for folder in folders if not folder.startswith("package")]
    return copies


def measure(files: int, home: Path, temp: Path) -> Iterator[tuple[str, float]]:
    project, store = home / "project", home / "store"
    build(project, files)
    sandbox = ab.Sandbox("local", concurrency=CONCURRENCY)
    start = time.perf_counter()
    task = ab.Session("Work.", files=project, sandbox=sandbox)
    yield "import (ms)", (time.perf_counter() - start) * 1000

    yield "fork (ms)", milliseconds(task.fork, 1000)
    tracemalloc.start()
    forks = [task.fork(str(number)) for number in range(100)]
    yield "fork (bytes)", tracemalloc.get_traced_memory()[0] / len(forks)
    tracemalloc.stop()

    def edit(session: ab.Session, number: int) -> ab.Session:
        return edit_file.call(session, path=name(number), old="VALUE = 0", new="VALUE = 1")

    yield "file-tool edit (ms)", milliseconds(lambda: edit(task, 7), 200)
    yield "search of every file (ms)", milliseconds(lambda: search_files.call(task, pattern="x+y"))

    yield "first save (ms)", milliseconds(lambda: ab.save_session(task, store=store))
    before = stored_bytes(store)
    branches = [edit(fork, number * (files // 100)) for number, fork in enumerate(forks)]
    for branch in branches:
        ab.save_session(branch, store=store)
    yield "100 branches in the store (MB)", (stored_bytes(store) - before) / 1e6
    yield "merge of 100 branches (ms)", milliseconds(lambda: task.merge(*branches))
    merged = task.merge(*branches)
    yield "diff of 100 files (ms)", milliseconds(lambda: merged.files.diff(task.files))
    yield "export of 100 files (ms)", milliseconds(lambda: merged.files.export(project))

    chain = [task]

    def command() -> None:
        chain.append(shell.call(chain.pop(), command="true"))

    yield "cold shell call (ms)", milliseconds(command)
    # Taken in turns, so that a busy machine slows both alike.
    pairs = [(milliseconds(command), milliseconds(lambda: stat_scan(project))) for _ in range(9)]
    warm, scan = map(statistics.median, zip(*pairs, strict=True))
    yield "warm shell call (ms)", warm
    yield "bare stat scan (ms)", scan
    yield "warm call / scan", warm / scan

    if files <= 10_000:

        @ab.workflow
        async def check(session: ab.Session) -> ab.Session:
            return await shell.acall(session, command="true")

        check.map(branches)
        yield f"directories for 100 branches, {CONCURRENCY} at once", working_directories(temp)


def main() -> None:
    sizes = [int(size) for size in sys.argv[1:]] or [10_000, 100_000]
    table: dict[str, list[float]] = {}
    in_memory = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 4 << 30
    parent = os.environ.get("TMPDIR") or ("/dev/shm" if in_memory else tempfile.gettempdir())
    print(f"Working in {parent}")
    with tempfile.TemporaryDirectory(dir=parent) as temp:
        tempfile.tempdir = temp
        for files in sizes:
            with tempfile.TemporaryDirectory(dir=parent) as home:
                for label, value in measure(files, Path(home), Path(temp)):
                    table.setdefault(label, []).append(value)
    print(f"{'files':42}" + "".join(f"{files:12,}" for files in sizes))
    for label, values in table.items():
        print(f"{label:42}" + "".join(f"{value:12,.3f}" for value in values))


if __name__ == "__main__":
    main()
