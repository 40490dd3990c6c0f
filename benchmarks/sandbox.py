"""A shell call on 10,000 files and 100 MB, beside a bare stat scan of the same files."""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import anabranch as ab
from anabranch.sandboxes._local.disk import root
from anabranch.sandboxes._pool import close_pools
from anabranch.tools import shell

CONCURRENCY, BRANCHES, ROUNDS = 2, 100, 21


def make(folder: Path, files: int, size: int) -> None:
    chance = random.Random(0)
    for number in range(files):
        path = folder / f"package{number // 500}/module{number // 25}/file{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(chance.randbytes(size))
    (folder / ".gitignore").write_text("build/\n*.log\n")


def stat_scan(folder: str) -> None:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                stat_scan(entry.path)
            else:
                entry.stat(follow_symlinks=False)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def calls(session: ab.Session, folder: str, label: str) -> None:
    def call(command: str) -> None:
        nonlocal session
        session = shell.call(session, command=command)
        assert session.output.exit_code == 0, session.output

    cold = timed(lambda: call("true"))
    # In turns, so that both meet the same load.
    pairs = [
        (timed(lambda: call("echo >>package0/module0/file0.py")), timed(lambda: stat_scan(folder)))
        for _ in range(ROUNDS)
    ]
    warm, scan = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"{label}: first call {cold:,.0f} ms, warm call {warm:.1f} ms, "
        f"stat scan {scan:.1f} ms, ratio {warm / scan:.2f}"
    )


def branches(session: ab.Session) -> None:
    @ab.workflow
    def edit(session: ab.Session) -> ab.Session:
        return shell.call(session, command="echo $RANDOM >new")

    took = timed(lambda: ab.parallel(session, [edit] * BRANCHES))
    folders = len(list(Path(root()).glob("*/workspace")))
    print(
        f"{BRANCHES} branches at concurrency {CONCURRENCY}: "
        f"{took / 1000:.1f} s, {folders} working directories"
    )


def main() -> None:
    for files, size in ((1_000, 10_000), (10_000, 10_000)):
        with tempfile.TemporaryDirectory() as folder:
            make(Path(folder), files, size)
            session = ab.Session("Go.", files=folder)
            for mechanism in ("bubblewrap", "landlock"):
                try:
                    calls(session.to(f"local:{mechanism}"), folder, f"{files:,} files, {mechanism}")
                except ab.SandboxError as error:
                    print(error)
                close_pools()
    branches(session.to(ab.Sandbox(concurrency=CONCURRENCY)))


if __name__ == "__main__":
    main()
