"""What a warm shell call costs at 1,000 files and at 100,000, in CPU time with its children.

It works in memory where it can. Set TMPDIR to measure on a disk.
"""

from __future__ import annotations

import os
import resource
import statistics
import time

import anabranch as ab
from anabranch.tools import shell

COMMANDS = {"true": 15, "echo >>p0/m0/f0.py": 15, "mkdir new; rmdir new": 3}
"""With how often each is run. The last makes a folder, after which every file is looked at."""


def spent() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def main() -> None:
    if os.path.isdir("/dev/shm"):
        os.environ.setdefault("TMPDIR", "/dev/shm")
    for count in (1000, 100_000):
        files = {f"p{n // 1000}/m{n // 50 % 20}/f{n}.py": str(n) for n in range(count)}
        session = shell.call(ab.Session(files=files), command="true")
        for command, rounds in COMMANDS.items():
            costs = []
            for _ in range(rounds):
                before = spent()
                session = shell.call(session, command=command)
                costs.append(spent() - before)
            print(f"{count:>7,} files  {command:<22}{statistics.median(costs) * 1000:6.0f} ms")


if __name__ == "__main__":
    main()
