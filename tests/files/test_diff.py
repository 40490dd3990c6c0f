import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.folders import AWKWARD, Link, Script, contents, git, make, repository
from support.windows import needs_modes

import anabranch as ab
from anabranch._files.lines import diff


def check_patch(tmp_path, before, after):
    old = ab.Session(files=make(tmp_path / "old", before))
    new = ab.Session(files=make(tmp_path / "new", after))
    git(tmp_path / "old", "init", "-q", "--template=")
    git(tmp_path / "old", "apply", input=new.files.diff(old.files).encode())
    assert contents(tmp_path / "old") == after


def test_a_diff_reads_as_gits_does():
    old = ab.Session(files={"a.py": "".join(f"{n}\n" for n in range(9))})
    new = old.write("a.py", old.files["a.py"].replace(b"4", b"four")).write("b", "new")
    assert new.files.diff(old.files) == (
        "diff --git a/a.py b/a.py\nindex 1000f9005782..0d4f9e6c9c37 100644\n"
        "--- a/a.py\n+++ b/a.py\n"
        "@@ -2,7 +2,7 @@\n 1\n 2\n 3\n-4\n+four\n 5\n 6\n 7\n"
        "diff --git a/b b/b\nnew file mode 100644\nindex 000000000000..3e5126c4e761\n"
        "--- /dev/null\n+++ b/b\n"
        "@@ -0,0 +1 @@\n+new\n\\ No newline at end of file\n"
    )
    assert old.files.diff(old.files) == ""
    with pytest.raises(ab.UsageError, match=r"old\.files"):
        new.files.diff(old)


@pytest.mark.parametrize("seed", range(25))
@needs_modes
def test_git_applies_any_change_between_awkward_files(tmp_path, seed):
    rng = random.Random(seed)
    values = [*AWKWARD.values(), Script(b"one\n"), Script(b""), Script(b"\0"), Link("caf\udce9")]
    before, after = (
        {name: rng.choice(values) for name in AWKWARD if rng.random() < 0.8} for _ in range(2)
    )
    check_patch(tmp_path, before, after)


def test_git_applies_a_file_that_becomes_a_folder_and_back(tmp_path):
    check_patch(tmp_path, {"a": b"1\n", "b/c": b"2\n"}, {"a/c": b"1\n", "b": b"2\n"})


def test_git_applies_scattered_edits(tmp_path):
    rng = random.Random(0)
    lines = [b"\n", b"a\n", b"-- b\n", b"++ c\n", b"@@\r\n", b"\\ d\n", b"e"]
    before = {f"f{n}": rng.choices(lines, k=rng.randrange(60)) for n in range(200)}
    after = {
        name: [line if rng.random() < 0.9 else rng.choice([b"", *lines]) for line in old]
        for name, old in before.items()
    }
    check_patch(tmp_path, *({n: b"".join(v) for n, v in side.items()} for side in (before, after)))


def rebuilt(old, new):
    lines = list(old)
    for start, end, new_start, new_end in reversed(diff(old, new)):
        lines[start:end] = new[new_start:new_end]
    return lines


@given(st.lists(st.integers(0, 3), max_size=40), st.lists(st.integers(0, 4), max_size=40))
def test_the_hunks_turn_the_old_lines_into_the_new(old, new):
    assert rebuilt(old, new) == new


@pytest.mark.parametrize("sizes", [(30_000, 30_000), (3, 5_000), (2_000, 300)])
def test_files_too_different_to_search_in_full_still_get_a_true_diff(sizes):
    rng = random.Random(0)
    old, new = ([rng.randrange(min(sizes)) for _ in range(size)] for size in sizes)
    assert rebuilt(old, new) == new


def test_a_rename_applies_to_a_file_that_was_edited_since(tmp_path):
    text = b"".join(b"line %d\n" % n for n in range(20))
    folder = repository(tmp_path / "project", {"old name": text, "same": b"1\n"})
    old = ab.Session(files=folder)
    new = old.move("old name", "d/new").write("d/new", text + b"work\n").move("same", "caf\xe9")
    make(folder, {"old name": b"user\n" + text, "same": b"2\n"})
    git(folder, "commit", "-qam", "Edit")
    git(folder, "apply", "--3way", input=new.files.diff(old.files).encode())
    assert contents(folder) == {"d/new": b"user\n" + text + b"work\n", "caf\xe9": b"2\n"}


@pytest.mark.parametrize("seed", [*range(20), 101, 250])
@needs_modes
def test_git_applies_renames_among_files_and_folders_of_one_name(tmp_path, seed):
    rng = random.Random(seed)
    text = b"".join(b"line %d\n" % n for n in range(9))
    values = [text, text + b"x", Script(text), b"\0" + text, b"\0" + text * 2, Link("x"), b"x"]
    names = ["a", "b c", 'q"', "caf\xe9"]
    before, after = (
        {name + rng.choice(["", "/a", "/b c", "2"]): rng.choice(values) for name in names}
        for _ in range(2)
    )
    check_patch(tmp_path, before, after)
