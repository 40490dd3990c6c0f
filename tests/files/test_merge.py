import random
import runpy

import pytest
from support import ROOT
from support.folders import Link, Script, contents, make
from support.windows import not_on_windows

import anabranch as ab


def numbered(count):
    return "".join(f"def f{n}():\n    todo({n})\n\n" for n in range(count))


def fill(session, n, body):
    return session.write("m.py", session.files["m.py"].decode().replace(f"todo({n})", body))


@pytest.fixture
def merge(tmp_path):
    """Merges branches `a`, `b`, ... that have exactly the given files."""

    def merge(base, *sides):
        root, branches = ab.Session(files=make(tmp_path / "base", base)), []
        for name, files in zip("abc", sides, strict=False):
            other = ab.Session(name, files=make(tmp_path / name, files))
            branches.append(root.fork(name).merge(other, files=other))
        return root.merge(*branches)

    return merge


@not_on_windows("It touches no folder of ours, and git is slow to start there.")
def test_the_line_merge_agrees_with_git():
    tally = runpy.run_path(str(ROOT / "benchmarks/line_merge.py"))["compare"](300)
    assert 50 < tally["conflicts"] < 250
    assert tally["verdict"] == tally["bytes"] == 300
    assert tally["dropped"] == 0


@not_on_windows("It touches no folder of ours, and git is slow to start there.")
def test_files_of_few_distinct_lines_merge_as_in_git():
    """Nearly every alignment is a tie here, and in the long files no line is rare."""
    rng = random.Random(0)
    base, ours, theirs = {}, {}, {}
    for name in map(str, range(300)):
        kinds = [b"}\n", b"\n", b"a\n", b"b\n", b"c\n"][: rng.randint(2, 5)]
        lines = rng.choices(kinds, k=rng.choice([5, 20, 60, 260]))
        base[name] = b"".join(lines)
        for side in (ours, theirs):
            edited = list(lines)
            for at in rng.sample(range(len(lines)), 3):
                edited[at : at + rng.randrange(3)] = rng.choices(kinds, k=rng.randrange(3))
            side[name] = b"".join(edited)
    git_merge = runpy.run_path(str(ROOT / "benchmarks/line_merge.py"))["git_merge"]
    files, conflicts = git_merge(base, ours, theirs)
    root = ab.Session(files=base)
    left, right = root.fork("ours"), root.fork("theirs")
    for name in base:
        left, right = left.write(name, ours[name]), right.write(name, theirs[name])
    merged = left.merge(right)
    assert set(merged.conflicts) == conflicts
    assert [name for name in base if merged.files[name] != files[name]] == []


def test_a_large_file_that_changed_all_over_still_merges():
    root = ab.Session(files={"m.py": numbered(4_000)})
    ours = root.write("m.py", numbered(4_000).replace("todo", "done"))
    merged = ours.merge(root.write("m.py", numbered(4_000) + "end\n"))
    assert merged.files["m.py"] == ours.files["m.py"] + b"end\n"


def test_hundreds_of_branches_fill_in_neighbouring_functions():
    root = ab.Session(files={"m.py": numbered(300)})
    merged = root.merge(*(fill(root.fork(f"b{n}"), n, f"done({n})") for n in range(300)))
    assert merged.files["m.py"].decode() == numbered(300).replace("todo", "done")
    assert [line.branch for line in merged.blame("m.py")[1::3]] == [f"b{n}" for n in range(300)]


def test_a_text_conflict_shows_every_side_once(merge):
    merged = merge({"f": "x\n0\ny\n"}, *({"f": f"x\n{n}\ny\n"} for n in (1, 2, 3)))
    assert merged.conflicts == ("f",)
    assert merged.files["f"] == b"x\n<<<<<<< a\n1\n======= b\n2\n=======\n3\n>>>>>>> c\ny\n"


def test_merging_one_by_one_gives_the_same_conflict(merge):
    merged = merge({"f": "x\n0\ny\n"}, *({"f": f"x\n{n}\ny\n"} for n in (1, 2, 3)))
    root, a, b, c = merged.parents
    assert root.merge(a, b).merge(c).files == merged.files


def test_a_conflict_lasts_until_its_markers_are_gone(merge):
    merged = merge({"f": "0\r\n"}, {"f": "1\r\n"}, {"f": "2"})
    assert merged.files["f"] == b"<<<<<<< a\r\n1\r\n=======\r\n2\r\n>>>>>>> b\r\n"
    still = merged.write("f", b"top\n" + merged.files["f"]).write("g", "")
    assert still.conflicts == still.merge(merged.write("h", "")).conflicts == ("f",)
    assert still.write("f", "3\n").conflicts == ()
    assert merged.write("g", "").merge(merged.write("f", "3\n")).conflicts == ()


def test_a_file_about_markers_can_be_resolved(merge):
    manual = "<<<<<<< ours\n=======\n>>>>>>> theirs\n\n"
    merged = merge(*({"f": f"{manual}{n}\n"} for n in range(3)))
    assert b"<<<<<<<< a\n" in merged.files["f"]
    assert merged.write("f", manual + "3\n").conflicts == ()


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "files", "conflict"),
    [
        ({"f": "0"}, {}, {"f": "1"}, {"f": b"1"}, "f"),
        ({"f": "0"}, {"f": Script(b"0")}, {}, {"f": b"0"}, "f"),
        ({"f": b"\0"}, {"f": b"\0a"}, {"f": b"\0b"}, {"f": b"\0a"}, "f"),
        ({"f": Link("x")}, {"f": Link("y")}, {"f": Link("z")}, {"f": b"y"}, "f"),
        ({"f": "0"}, {"f": Link("y")}, {"f": "1"}, {"f": b"y"}, "f"),
        ({}, {"f": "1"}, {"f/g": "2"}, {"f~a": b"1", "f/g": b"2"}, "f~a"),
        ({"f": "0"}, {"f/g": "2"}, {"f": "1"}, {"f~b": b"1", "f/g": b"2"}, "f~b"),
        ({"f/g": "0"}, {"f": "1"}, {"f/g": "0", "f/h": "2"}, {"f~a": b"1", "f/h": b"2"}, "f~a"),
    ],
)
def test_each_kind_of_conflict_is_a_value(merge, base, ours, theirs, files, conflict):
    merged = merge(base, ours, theirs)
    assert (merged.files, merged.conflicts) == (files, (conflict,))
    assert merged.write(conflict, files[conflict]).conflicts == ()


def test_changes_that_do_not_clash_combine(merge, tmp_path):
    merged = merge(
        {"run": "0", "gone": "0", "same": "0", "bin": b"\0"},
        {"run": Script(b"0"), "same": "1", "bin": Script(b"\0"), "new": "1"},
        {"run": "1", "same": "1", "bin": b"\0b", "new": "1"},
    )
    merged.files.export(tmp_path / "out")
    expected = {"run": Script(b"1"), "same": b"1", "bin": Script(b"\0b"), "new": b"1"}
    assert contents(tmp_path / "out") == expected


def test_opposite_resolutions_conflict_again(merge):
    merged = merge({"f": b"\0"}, {"f": b"\0a"}, {"f": b"\0b"})
    assert merged.write("f", b"\0a").merge(merged.write("f", b"\0b")).conflicts == ("f",)


def test_unrelated_roots():
    merged = ab.Session(files={"a": "1", "c": "1"}).merge(ab.Session(files={"b": "2", "c": "2"}))
    assert (list(merged.files), merged.conflicts) == (["a", "b", "c"], ("c",))


def test_a_detached_session_merges_from_where_it_left():
    start = fill(ab.Session(files={"m.py": numbered(3)}), 0, "zero")
    ours, theirs = fill(start, 1, "one"), fill(start.detach(), 2, "two")
    assert [line.author for line in theirs.blame("m.py")[1::3]] == ["detach", "detach", "user"]
    for merged in (ours.merge(theirs), theirs.merge(ours)):
        assert merged.files == fill(ours, 2, "two").files


def test_a_revert_survives_a_criss_cross():
    root = ab.Session(files={"m.py": numbered(2)})
    a, b = fill(root, 0, "a"), fill(root, 1, "b")
    left, right = (
        a.merge(b).write("m.py", b.files["m.py"]),
        b.merge(a).write("m.py", a.files["m.py"]),
    )
    assert left.merge(right).files == root.files


def test_a_long_debate_needs_no_deep_stack():
    a = b = ab.Session(files={"a": "", "b": ""})
    for n in range(1_200):
        a, b = a.write("a", str(n)), b.write("b", str(n))
        if n < 1_199:
            a, b = (
                a.merge(b, files="ours").write("b", str(n)),
                b.merge(a, files=a).write("b", str(n)),
            )
    assert a.merge(b).files == {"a": b"1199", "b": b"1199"}


@pytest.mark.parametrize("seed", range(40))
def test_no_history_loses_a_change_or_its_origin(seed):
    """Every edit has a slot to itself, so a Session must hold just the edits of its lineage."""
    rng = random.Random(seed)
    root = ab.Session(files={"m.py": numbered(40)})
    sessions, edits, seen = [root], {}, {}
    for n in range(40):
        session = rng.choice(sessions[-6:])
        if rng.random() < 0.5:
            session = session.merge(*rng.choices(sessions, k=rng.randint(1, 3)))
        else:
            session = edits[n] = fill(session.fork(f"b{n}"), n, f"done({n})")
            session = session.write(f"own/{n}", "x")
        sessions.append(session)
        seen[session] = dict(session.files)

    for session in sessions[1:]:
        lineage = set(session.lineage())
        made = {n: node for n, node in edits.items() if node in lineage}
        assert (session.conflicts, session.files) == ((), seen[session])
        assert set(session.files) == {"m.py", *(f"own/{n}" for n in made)}
        assert [(line.text, line.node) for line in session.blame("m.py")[1::3]] == [
            (f"    done({n})", made[n].id) if n in made else (f"    todo({n})", root.id)
            for n in range(40)
        ]


@pytest.mark.parametrize("seed", range(60))
def test_clashing_branches_lose_no_line(seed):
    rng = random.Random(seed)
    root = ab.Session(files={"f": "".join(f"base {n}\n" for n in range(8))})
    branches, writer = [], {}
    for name in "abcde"[: rng.randint(2, 5)]:
        lines = root.files["f"].decode().splitlines(keepends=True)
        at = rng.randrange(9)
        lines[at : at + rng.randrange(3)] = new = [f"{name} {n}\n" for n in range(rng.randrange(3))]
        writer |= dict.fromkeys((line.strip() for line in new), name)
        branches.append(root.fork(name).write("f", "".join(lines)))
    stepwise = root
    for branch in branches:
        stepwise = stepwise.merge(branch)
    for merged in (root.merge(*branches), stepwise):
        assert bool(merged.conflicts) == (b"<<<<<<<" in merged.files["f"])
        lines = merged.blame("f")
        assert {line.text: line.branch for line in lines if line.text[1] == " "} == writer
        assert all((line.author == "merge") == (line.text[0] in "<=>") for line in lines)


def test_blame_of_odd_files_and_long_histories():
    session = ab.Session(
        files={"w": "é\r\nb".encode("utf-16"), "l": b"caf\xe9", "b": b"\0", "e": ""}
    )
    for n in range(3_000):
        session = session.write("other", str(n))
    session = session.fork("late").write("l", b"caf\xe9\nmore\n")
    assert [line.text for line in session.blame("w")] == ["é", "b"]
    assert [(line.text, line.author, line.tool, line.branch) for line in session.blame("./l")] == [
        ("caf\\xe9", "user", None, "main"),
        ("more", "user", None, "late"),
    ]
    assert (len(session.blame("b")), session.blame("e")) == (1, [])
    with pytest.raises(ab.NotFound, match="no file 'x'"):
        session.blame("x")
