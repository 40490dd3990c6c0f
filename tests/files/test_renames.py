"""Renames in merges and in blame. What is right is what `git merge` does with the same files."""

import random
import re
import runpy

import pytest
from support import ROOT
from support.folders import Link, Script, contents, make
from support.windows import needs_modes, not_on_windows

import anabranch as ab
from anabranch.tools import read_file, resolve_conflict


def text(name, **edits):
    """Ten lines of one length. `_3="x"` puts another in the place of line 3."""
    lines = (edits.get(f"_{n}", f"{name} {n}") for n in range(10))
    return "".join(f"{line:.<19}\n" for line in lines).encode()


def rewritten(name, count):
    return text(name, **{f"_{n}": f"new {n}" for n in range(count)})


def branch(start, name, files):
    other = ab.Session(name, files=files)
    return start.fork(name).merge(other, files=other)


def merge(base, *sides):
    root = ab.Session(files=base)
    names = ("ours", "theirs", "third")
    return root.merge(*(branch(root, *named) for named in zip(names, sides, strict=False)))


def unlabelled(files):
    return {path: re.sub(rb"(?m)^([<>]{7})[<>]* .*", rb"\1", data) for path, data in files.items()}


@pytest.fixture(scope="module")
def git_merge():
    return runpy.run_path(str(ROOT / "benchmarks/line_merge.py"))["git_merge"]


A, B, C = text("a"), text("b"), text("c")
FIXED = text("a", _9="fix")
CASES = {
    "rename and fix": ({"a": A}, {"x": A}, {"a": FIXED}),
    "half is left": ({"a": A}, {"x": rewritten("a", 5)}, {"a": FIXED}),
    "less than half is left": ({"a": A}, {"x": rewritten("a", 6)}, {"a": FIXED}),
    "the same line": ({"a": A}, {"x": text("a", _9="other")}, {"a": FIXED}),
    "the same new name": ({"a": A}, {"x": rewritten("a", 1)}, {"x": FIXED}),
    "two new names": ({"a": A}, {"x": rewritten("a", 1)}, {"y": FIXED}),
    "rename and delete": ({"a": A, "b": B}, {"x": A, "b": B}, {"b": B}),
    "the new name is taken": ({"a": A}, {"x": A}, {"a": FIXED, "x": B}),
    "two files to one name": ({"a": A, "b": B}, {"x": A, "b": B}, {"a": A, "x": B}),
    "the closer copy": ({"a": A}, {"x": rewritten("a", 3), "y": rewritten("a", 1)}, {"a": FIXED}),
    "the namesake": ({"a": A}, {"d/a": rewritten("a", 2), "y": rewritten("a", 1)}, {"a": FIXED}),
    "twins": ({"d/a": A, "d/b": A}, {"e/b": A, "f/a": A}, {"d/a": FIXED, "d/b": A}),
    "an empty file": ({"a": b""}, {"x": b""}, {"a": A}),
    "a binary file": ({"a": b"\0" + A}, {"x": b"\0" + A}, {"a": b"\0" + B}),
    "into a folder of its name": ({"a": A}, {"a/a": A}, {"a": FIXED}),
    "added to a renamed folder": ({"d/a": A}, {"e/a": A}, {"d/a": A, "d/b": B}),
    "added to a dissolved folder": ({"d/a": A}, {"a": A}, {"d/a": A, "d/b": B}),
    "added above": ({"d/s/a": A}, {"e/s/a": A}, {"d/s/a": A, "d/b": B, "d/t/c": C}),
    "added only in a new subfolder": ({"d/a": A}, {"e/a": A}, {"d/a": A, "d/s/b": B}),
    "added to a folder that stays": (
        {"d/a": A, "d/c": C},
        {"e/a": A, "d/c": C},
        {"d/a": A, "d/b": B, "d/c": C},
    ),
    "moved to a renamed folder": ({"a": A, "d/b": B}, {"a": FIXED, "e/b": B}, {"d/a": A, "d/b": B}),
}


@pytest.mark.parametrize("case", CASES)
@not_on_windows("It touches no folder of ours, and git is slow to start there.")
def test_renames_merge_as_in_git(case, git_merge):
    base, ours, theirs = CASES[case]
    files, conflicts = git_merge(base, ours, theirs)
    merged = merge(base, ours, theirs)
    assert unlabelled(merged.files) == unlabelled(files)
    # Git also lists the old name of a file that was renamed twice, where there is no file.
    assert set(merged.conflicts) == conflicts & files.keys()
    assert merge(base, theirs, ours).conflicts == merged.conflicts


@needs_modes
def test_a_rename_keeps_modes_and_does_not_yield_to_a_link(tmp_path):
    sides = {
        "base": {"a": A, "b": B, "l": Link("a")},
        "ours": {"x": A, "y": B, "m": Link("a")},
        "theirs": {"a": Script(A), "b": Link("a"), "l": Link("b")},
    }
    merged = merge(*(make(tmp_path / name, files) for name, files in sides.items()))
    assert merged.conflicts == ("y",)
    resolve_conflict.call(merged, path="y", keep="ours").files.export(tmp_path / "out")
    assert contents(tmp_path / "out") == {"x": Script(A), "y": B, "m": Link("b")}


def test_choosing_a_name_keeps_every_fix():
    merged = merge({"a": A}, {"x": rewritten("a", 1)}, {"y": A}, {"a": FIXED})
    assert merged.conflicts == ("x", "y")
    assert "'theirs' (has it under another name)" in read_file.call(merged, path="x").output
    for path in merged.conflicts:
        merged = resolve_conflict.call(merged, path=path, keep="theirs")
    assert (merged.files, merged.conflicts) == ({"y": text("a", _0="new 0", _9="fix")}, ())


def test_a_file_that_moved_with_its_folder_is_stored_and_confirmed():
    merged = ab.load_session(ab.save_session(merge(*CASES["added to a renamed folder"])))
    assert "a folder that another renamed" in read_file.call(merged, path="e/b").output
    settled = resolve_conflict.call(merged, path="e/b", keep="theirs")
    assert (settled.files, settled.conflicts) == ({"e/a": A, "e/b": B}, ())


def test_a_renamed_file_in_conflict_is_merged_again_without_nesting():
    sides = ({path: text("a", _9=path + word)} for path, word in ("x1", "a2", "a3"))
    merged = merge({"a": A}, *sides)
    root, ours, theirs, third = merged.parents
    assert merged.files["x"].count(b"<<<<<<<") == 1
    assert root.merge(ours, theirs).merge(third).files == merged.files


@ab.tool(repeatable=True)
def move(ctx: ab.ToolContext, old: str, new: str, content: str) -> None:
    """Rename a file and change it."""
    ctx.workspace.delete(old)
    ctx.workspace.write(new, content)


def test_blame_follows_a_rename_with_edits_and_the_fix_that_met_it():
    root = ab.Session(files={"a": A})
    moved = move.call(root.fork("mover"), old="a", new="x", content=rewritten("a", 2).decode())
    merged = root.merge(moved, root.fork("fixer").write("a", FIXED))
    assert [line.branch for line in merged.blame("x")] == ["mover"] * 2 + ["main"] * 7 + ["fixer"]
    unlike = move.call(root.fork("mover"), old="a", new="x", content=rewritten("a", 6).decode())
    assert {line.branch for line in unlike.blame("x")} == {"mover"}


@pytest.mark.parametrize("seed", range(40))
def test_no_rename_loses_a_change_or_its_origin(seed):
    rng = random.Random(seed)
    root = ab.Session(files={name: text(name) for name in "abc"})
    branches = [root.fork(f"b{n}") for n in range(4)]
    writers = {name: ["main"] * 10 for name in "abc"}
    for name in "abc":
        for n in rng.sample(range(4), rng.randint(0, 4)):
            branches[n] = branches[n].write(name, text(name, **{f"_{2 * n}": f"by {n}"}))
            writers[name][2 * n] = f"b{n}"
        for n in rng.sample(range(4), rng.randint(1, 2)):
            content = branches[n].files[name].decode()
            branches[n] = move.call(branches[n], old=name, new=f"new/{name}", content=content)
    rng.shuffle(branches)
    stepwise = root
    for each in branches:
        stepwise = stepwise.merge(each)
    for merged in (root.merge(*branches), stepwise):
        assert (list(merged.files), merged.conflicts) == (["new/a", "new/b", "new/c"], ())
        for name in "abc":
            assert [line.branch for line in merged.blame(f"new/{name}")] == writers[name]


@pytest.mark.parametrize(("count", "is_followed"), [(1000, True), (1001, False)])
def test_past_a_million_pairs_only_identical_files_and_namesakes_are_renames(count, is_followed):
    rest = {f"old{n}": b"%d\n" % n for n in range(count - 1)}
    root = ab.Session(files={"same": A, "d/name": B, "alike": C, **rest})
    renamed = {"moved": A, "e/name": rewritten("b", 2), "other": rewritten("c", 1)}
    mover = branch(root, "mover", renamed | {f"new{n}": b"new %d\n" % n for n in range(999)})
    fixes = {"same": FIXED, "d/name": text("b", _9="fix"), "alike": text("c", _9="fix")}
    merged = root.merge(mover, branch(root, "fixer", fixes | dict.fromkeys(rest, b"fix\n")))
    assert b"fix" in merged.files["moved"] and b"fix" in merged.files["e/name"]
    assert (b"fix" in merged.files["other"]) == is_followed
    if not is_followed:
        assert "alike" in merged.conflicts and merged.files["alike"] == fixes["alike"]
