"""Makes the merges in repositories' histories again, here and with git, and compares the results.

    python benchmarks/real_merges.py REPOSITORY... [--count 500]

It needs git 2.38 or later, and only reads the repositories. It takes the newest merges that have
two parents and one base. Modes, submodules and the labels on conflict markers are left out.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from io import BytesIO
from itertools import islice
from pathlib import Path

import anabranch as ab

COLUMNS = {
    "merges": "Merges",
    "contested": "With a file changed on both sides",
    "clean": "Clean in git",
    "clean and identical": "Of those, identical",
    "same conflicts": "Same files in conflict",
    "identical": "Identical, markers included",
}


class Repository:
    """A git repository. The objects that merging writes go to `scratch`."""

    def __init__(self, path: Path, scratch: str) -> None:
        self.command = ["git", "-C", str(path)]
        self.env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        objects = self.git("rev-parse", "--path-format=absolute", "--git-path", "objects").strip()
        self.env |= {"GIT_OBJECT_DIRECTORY": scratch, "GIT_ALTERNATE_OBJECT_DIRECTORIES": objects}

    def run(self, *arguments: str, given: bytes = b"") -> bytes:
        command = [*self.command, *arguments]
        done = subprocess.run(command, input=given, capture_output=True, env=self.env, check=False)
        if done.returncode > 1:  # 1 is an answer: there are conflicts, or there is no base
            raise SystemExit(done.stderr.decode())
        return done.stdout

    def git(self, *arguments: str) -> str:
        return os.fsdecode(self.run(*arguments))

    def merges(self) -> Iterator[tuple[str, str, str, str]]:
        """Each merge, its base and its parents."""
        listed = self.git("rev-list", "--min-parents=2", "--max-parents=2", "--parents", "HEAD")
        for line in listed.splitlines():
            commit, ours, theirs = line.split()
            bases = self.git("merge-base", "--all", ours, theirs).split()
            if len(bases) == 1 and bases[0] not in (ours, theirs):
                yield commit, bases[0], ours, theirs

    def tree(self, revision: str) -> tuple[dict[str, str], set[str]]:
        """The id of each file's blob, and the paths of the submodules."""
        blobs, submodules = {}, set()
        for row in self.git("ls-tree", "-rz", revision).split("\0")[:-1]:
            about, path = row.split("\t", 1)
            _, kind, id = about.split()
            if kind == "blob":
                blobs[path] = id
            else:
                submodules.add(path)
        return blobs, submodules

    def read(self, ids: set[str]) -> dict[str, bytes]:
        output = BytesIO(self.run("cat-file", "--batch", given="\n".join(ids).encode()))
        contents = {}
        while header := output.readline():
            id, _, size = header.decode().split()
            contents[id] = output.read(int(size) + 1)[:-1]
        return contents


def with_files(root: ab.Session, name: str, files: dict[str, bytes]) -> ab.Session:
    """A branch of `root` that has exactly these files."""
    other = ab.Session(name, files=files)
    return root.fork(name).merge(other, files=other)


def unlabelled(data: bytes | None) -> bytes | None:
    return data and re.sub(rb"(?m)^(<{7,}|>{7,}) .*$", rb"\1", data)


def compare(
    repository: Repository, base: str, ours: str, theirs: str
) -> tuple[Counter[str], set[str]]:
    """One merge's share of the tally, and the paths where the results differ."""
    output = repository.git("merge-tree", "--write-tree", "--name-only", "-z", ours, theirs)
    result, *listed = output.split("\0\0")[0].rstrip("\0").split("\0")
    trees, submodules = zip(*map(repository.tree, (base, ours, theirs, result)), strict=True)
    conflicts = set(listed).difference(*submodules)

    # Files that are the same everywhere are left empty: all that they do is keep their folders.
    touched = {path for tree in trees for path, _ in tree.items() ^ trees[0].items()}
    contents = repository.read({tree[path] for tree in trees for path in touched & tree.keys()})
    start, left, right, expected = (
        {path: contents[id] if path in touched else b"" for path, id in tree.items()}
        for tree in trees
    )
    root = ab.Session(files=start)
    branches = with_files(root, "ours", left), with_files(root, "theirs", right)
    began = time.process_time_ns()
    merged = root.merge(*branches)
    tally = Counter(merges=1, ns=time.process_time_ns() - began)

    files = dict(merged.files)
    differing = conflicts ^ set(merged.conflicts)
    tally["same conflicts"] += not differing
    for path in files.keys() | expected.keys():
        if unlabelled(files.get(path)) != unlabelled(expected.get(path)):
            differing.add(path)
    tally["contested"] += any(start.get(p) not in (left.get(p), right.get(p)) for p in touched)
    tally["clean"] += not conflicts
    tally["clean and identical"] += not conflicts and not differing
    tally["identical"] += not differing
    return tally, differing


def measure(path: Path, count: int) -> Counter[str]:
    """The tally of a repository's newest merges. It prints each that differs."""
    total: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        repository = Repository(path, scratch)
        for commit, *revisions in islice(repository.merges(), count):
            tally, differing = compare(repository, *revisions)
            total += tally
            if differing:
                what = "contents" if tally["same conflicts"] else "conflicts"
                print(f"{commit[:10]} has other {what}:", *sorted(differing)[:4], flush=True)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares real merges with git's.")
    parser.add_argument("repositories", nargs="*", type=Path)
    parser.add_argument("--count", type=int, default=500, help="merges from each repository")
    arguments = parser.parse_args()
    if not arguments.repositories:
        print("Skipped: name the git repositories whose merges to compare.")
        return
    tallies = {str(path): measure(path, arguments.count) for path in arguments.repositories}
    total = sum(tallies.values(), Counter[str]())
    if not total:
        raise SystemExit("These repositories have no merges.")
    print("Repository", *COLUMNS.values(), sep=" | ")
    for name, tally in (tallies | {"All": total}).items():
        print(name, *(f"{tally[column]:,}" for column in COLUMNS), sep=" | ")
    print(f"CPU time a merge: {total['ns'] / total['merges'] / 1e6:.2f} ms")


if __name__ == "__main__":
    main()
