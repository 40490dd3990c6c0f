"""Compares the line merge with `git merge-file`, on seeded edits of Python's own source files."""

from __future__ import annotations

import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from pathlib import Path

import anabranch as ab


def edit(rng: random.Random, lines: list[bytes], near: int, side: bytes) -> list[bytes]:
    """A few changes such as people make, most of them close to line `near`."""
    lines = list(lines)
    for _ in range(rng.randint(1, 5)):
        at = int(rng.gauss(near, 25)) if rng.random() < 0.7 else rng.randrange(len(lines) + 1)
        at, size = min(max(at, 0), len(lines)), rng.randint(1, 8)
        block = lines[at : at + size]
        new = [b"    %b_%d = 1\n" % (side, rng.getrandbits(40)) for _ in range(rng.randint(1, 6))]
        match rng.choice(["insert", "delete", "replace", "function", "copy", "move", "indent"]):
            case "insert":
                lines[at:at] = new
            case "delete":
                del lines[at : at + size]
            case "replace":
                lines[at : at + size] = new
            case "function":
                lines[at:at] = [b"\n", b"def added():\n", *new, b"\n", b"    return None\n", b"\n"]
            case "copy":
                lines[at:at] = block
            case "move":
                del lines[at : at + size]
                to = rng.randrange(len(lines) + 1)
                lines[to:to] = block
            case "indent":
                lines[at : at + size] = [b"    " + line for line in block]
    return lines


def git_merge(base: bytes, ours: bytes, theirs: bytes, folder: Path) -> tuple[bytes, bool]:
    for name, data in {"base": base, "ours": ours, "theirs": theirs}.items():
        (folder / name).write_bytes(data)
    command = "git -c merge.conflictStyle=merge merge-file -p ours base theirs"
    done = subprocess.run(command.split(), cwd=folder, capture_output=True, check=False)
    assert done.returncode < 128, done.stderr
    return done.stdout, done.returncode > 0


def compare(cases: int) -> Counter[str]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    paths = [path for path in paths if 2_000 < path.stat().st_size < 60_000]
    tally: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(cases):
            rng = random.Random(seed)
            base = rng.choice(paths).read_bytes()
            lines = base.splitlines(keepends=True)
            near = rng.randrange(len(lines))
            shared = edit(rng, lines, near, b"both") if rng.random() < 0.15 else lines
            sides = [edit(rng, shared, near, side) for side in (b"ours", b"theirs")]
            ours, theirs = (b"".join(side) for side in sides)

            start = time.process_time_ns()
            root = ab.Session(files={"f": base})
            merged = root.fork("ours").write("f", ours)
            merged = merged.merge(root.fork("theirs").write("f", theirs))
            tally["ns"] += time.process_time_ns() - start

            expected, conflict = git_merge(base, ours, theirs, Path(folder))
            tally["conflicts"] += conflict
            tally["verdict"] += bool(merged.conflicts) == conflict
            tally["bytes"] += merged.files["f"] == expected
            kept = set(merged.files["f"].splitlines(keepends=True))
            tally["dropped"] += len({*sides[0], *sides[1]} - set(lines) - kept)
    return tally


if __name__ == "__main__":
    cases = int(sys.argv[1]) if len(sys.argv) > 1 else 2_000
    tally = compare(cases)
    print(f"{cases:,} merges, of which git finds a conflict in {tally['conflicts']:,}")
    print(f"same verdict as git: {tally['verdict'] / cases:.2%}")
    print(f"same bytes as git, markers included: {tally['bytes'] / cases:.2%}")
    print(f"added lines that were dropped: {tally['dropped']}")
    print(f"CPU time a merge: {tally['ns'] / cases / 1e6:.2f} ms")
