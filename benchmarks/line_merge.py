"""Compares the line merge with `git merge`, on seeded edits of Python's own source files."""

from __future__ import annotations

import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from pathlib import Path

import anabranch as ab

Files = dict[str, bytes]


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


def git_merge(base: Files, ours: Files, theirs: Files) -> tuple[Files, set[str]]:
    """What `git merge` leaves in the folder, and the paths that it finds in conflict."""
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    with tempfile.TemporaryDirectory() as folder:

        def git(*arguments: str, check: bool = True) -> str:
            command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
            done = subprocess.run(command, cwd=folder, env=env, capture_output=True, check=check)
            return done.stdout.decode()

        def commit(files: Files) -> None:
            git("rm", "-rq", "--ignore-unmatch", ".")
            for path, data in files.items():
                Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, path).write_bytes(data)
            git("add", ".")
            git("commit", "--allow-empty", "-m", "Change the files")

        git("init", "-b", "base")
        commit(base)
        for name, files in {"theirs": theirs, "ours": ours}.items():
            git("checkout", "-b", name, "base")
            commit(files)
        git("merge", "--no-commit", "theirs", check=False)
        conflicts = {row.split("\t")[1] for row in git("ls-files", "--unmerged").splitlines()}
        left = [path for path in git("ls-files").splitlines() if Path(folder, path).is_file()]
        merged = {path: Path(folder, path).read_bytes() for path in left}
    return {path: data.replace(b"< HEAD", b"< ours") for path, data in merged.items()}, conflicts


def versions(cases: int) -> tuple[Files, Files, Files]:
    """The base and the two sides, with a file for each case."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    paths = [path for path in paths if 2_000 < path.stat().st_size < 60_000]
    base, ours, theirs = {}, {}, {}
    for seed in range(cases):
        rng = random.Random(seed)
        name = str(seed)
        base[name] = rng.choice(paths).read_bytes()
        lines = base[name].splitlines(keepends=True)
        near = rng.randrange(len(lines))
        shared = edit(rng, lines, near, b"both") if rng.random() < 0.15 else lines
        ours[name] = b"".join(edit(rng, shared, near, b"ours"))
        theirs[name] = b"".join(edit(rng, shared, near, b"theirs"))
    return base, ours, theirs


def compare(cases: int) -> Counter[str]:
    base, ours, theirs = versions(cases)
    expected, conflicts = git_merge(base, ours, theirs)
    tally = Counter(conflicts=len(conflicts))
    for name in base:
        start = time.process_time_ns()
        root = ab.Session(files={"f": base[name]})
        merged = root.fork("ours").write("f", ours[name])
        merged = merged.merge(root.fork("theirs").write("f", theirs[name]))
        tally["ns"] += time.process_time_ns() - start

        tally["verdict"] += bool(merged.conflicts) == (name in conflicts)
        tally["bytes"] += merged.files["f"] == expected[name]
        added = {*ours[name].splitlines(), *theirs[name].splitlines()}
        added -= set(base[name].splitlines())
        tally["dropped"] += len(added - set(merged.files["f"].splitlines()))
    return tally


if __name__ == "__main__":
    cases = int(sys.argv[1]) if len(sys.argv) > 1 else 2_000
    tally = compare(cases)
    print(f"{cases:,} merges, of which git finds a conflict in {tally['conflicts']:,}")
    print(f"same verdict as git: {tally['verdict'] / cases:.2%}")
    print(f"same bytes as git, markers included: {tally['bytes'] / cases:.2%}")
    print(f"added lines that were dropped: {tally['dropped']}")
    print(f"CPU time a merge: {tally['ns'] / cases / 1e6:.2f} ms")
