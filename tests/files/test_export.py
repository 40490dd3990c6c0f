import os

import pytest
from support.folders import AWKWARD, Link, Script, contents, make
from support.windows import WINDOWS, needs_modes

import anabranch as ab

TEXT = b"".join(b"line %d\n" % n for n in range(10))


@pytest.fixture
def folder(tmp_path):
    return make(tmp_path / "project", {"a.txt": TEXT, "src/b.txt": TEXT, ".env": "KEY=1"})


def becomes(session, folder, files):
    """The Session with exactly these files, which may be links and scripts."""
    other = ab.Session(files=make(folder.parent / "other", files))
    return session.merge(other, files=other)


def edited(data, *numbers, by=b"run"):
    for number in numbers:
        data = data.replace(b"line %d" % number, by + b" %d" % number)
    return data


def test_only_changes_are_written_and_only_on_export(folder):
    before, untouched = contents(folder), (folder / "src/b.txt").stat()
    (folder / "a.txt").chmod(0o600)
    result = ab.Session(files=folder).write("a.txt", "new").write("deep/er/c.txt", "c")
    assert contents(folder) == before
    assert result.files.export(folder) == ["a.txt", "deep/er/c.txt"]
    assert contents(folder) == before | {"a.txt": b"new", "deep/er/c.txt": b"c"}
    assert (folder / "src/b.txt").stat().st_ctime_ns == untouched.st_ctime_ns
    assert (folder / "a.txt").stat().st_mode & 0o777 == 0o600 or WINDOWS
    assert result.files.export(folder) == []


def test_a_new_or_empty_folder_gets_everything(folder, tmp_path):
    result = ab.Session(files=folder).write("a.txt", "new")
    for target in (tmp_path / "new/deep", make(tmp_path / "repo", {".git/HEAD": ""})):
        result.files.export(target)
        assert contents(target) == {"a.txt": b"new", "src/b.txt": TEXT}


@needs_modes
def test_deletions_modes_and_changes_of_type(folder):
    files = AWKWARD | {"a.txt/inner": b"x", "src": Link("a.txt")}
    becomes(ab.Session(files=folder), folder, files).files.export(folder)
    assert contents(folder) == files | {".env": b"KEY=1"}


def test_the_users_other_edits_are_kept_and_merged(folder):
    result = ab.Session(files=folder).write("a.txt", edited(TEXT, 1))
    make(folder, {"a.txt": Script(edited(TEXT, 8, by=b"me")), "src/b.txt": None, "mine": "x"})
    result.files.export(folder)
    merged = Script(edited(edited(TEXT, 1), 8, by=b"me"))
    assert contents(folder) == {"a.txt": merged, "mine": b"x", ".env": b"KEY=1"}
    assert result.files.export(folder) == []


@pytest.mark.parametrize(
    ("path", "meanwhile", "why"),
    [
        ("a.txt", {"a.txt": "mine"}, "edited"),
        ("a.txt", {"a.txt": None}, "deleted"),
        ("a.txt", {"a.txt": Link("src/b.txt")}, "edited"),
        ("new", {"new": "mine"}, "created"),
        (".env", {}, "created"),
        ("new", {"new/mine": "x"}, "in the way"),
        ("new/file", {"new": "mine"}, "in the way"),
    ],
)
def test_a_clash_is_refused_and_nothing_is_written(folder, path, meanwhile, why):
    result = ab.Session(files=folder).write(path, "ours").write("0-fine", "x")
    before = contents(make(folder, meanwhile))
    with pytest.raises(ab.ConflictError, match=f"'{path}'.*{why}"):
        result.files.export(folder)
    assert contents(folder) == before


def test_a_file_that_the_user_edited_is_not_deleted(folder):
    result = becomes(ab.Session(files=folder), folder, {"src/b.txt": TEXT})
    make(folder, {"a.txt": "mine"})
    with pytest.raises(ab.ConflictError, match=r"a\.txt"):
        result.files.export(folder)
    assert (folder / "a.txt").read_text() == "mine"


@needs_modes
def test_nothing_is_written_through_a_link(folder, tmp_path):
    outside = make(tmp_path / "outside", {"b.txt": TEXT})
    os.link(outside / "b.txt", folder / "hard")
    start = ab.Session(files=folder)
    start.write("hard", "x").files.export(folder)
    make(folder, {"src/b.txt": None})
    (folder / "src").rmdir()
    make(folder, {"src": Link(str(outside))})
    for path in ("src/b.txt", "src/new.txt"):
        with pytest.raises(ab.ConflictError):
            start.write(path, "x").files.export(folder)
    becomes(start, folder, {"a.txt": TEXT, "hard": "x"}).files.export(folder)
    assert contents(outside) == {"b.txt": TEXT}


def test_conflicts_are_refused(folder, tmp_path):
    start = ab.Session(files=folder)
    merged = start.write("a.txt", "1").merge(start.write("a.txt", "2"))
    with pytest.raises(ab.ConflictError, match=r"conflicts in 'a.txt'"):
        merged.files.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_failure_while_writing_changes_nothing(folder):
    before = contents(folder)
    result = ab.Session(files=folder).write("a.txt", "new").write("big", "x" * 2_000_000)
    resource = pytest.importorskip("resource")
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limit[1]))
    try:
        with pytest.raises(ab.UsageError, match="Cannot export"):
            result.files.export(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert contents(folder) == before


def test_exporting_again_as_the_work_goes_on(folder):
    first = ab.Session(files=folder).write("a.txt", edited(TEXT, 1)).write("draft", "x")
    first = first.write("src/b.txt", "oops")
    first.files.export(folder)
    make(folder, {"a.txt": edited(edited(TEXT, 1), 8, by=b"me")})
    final = {"a.txt": edited(TEXT, 1, by=b"better"), "src/b.txt": TEXT}
    ab.load_session(ab.save_session(becomes(first, folder, final))).files.export(folder)
    assert contents(folder) == final | {
        "a.txt": edited(final["a.txt"], 8, by=b"me"),
        ".env": b"KEY=1",
    }


def test_another_attempt_does_not_overwrite_the_one_exported(folder):
    start = ab.Session(files=folder)
    start.write("a.txt", "first").files.export(folder)
    with pytest.raises(ab.ConflictError):
        start.write("a.txt", "second").files.export(folder)


def test_a_file_of_the_users_is_not_taken_for_a_draft_of_the_runs(folder):
    result = ab.Session(files=folder).write("notes", "").write("a.txt", "new")
    result = becomes(result, folder, {"a.txt": "new", "src/b.txt": TEXT})
    make(folder, {"notes": "mine"})
    result.files.export(folder)
    assert (folder / "notes").read_text() == "mine"
    assert (folder / "a.txt").read_text() == "new"


def test_the_users_edit_follows_a_file_that_the_work_renamed(folder):
    moved = ab.Session(files=folder).move("a.txt", "lib/c.txt").write("lib/c.txt", edited(TEXT, 1))
    make(folder, {"a.txt": edited(TEXT, 1, by=b"user")})
    with pytest.raises(ab.ConflictError, match=r"a\.txt"):
        moved.files.export(folder)
    make(folder, {"a.txt": edited(TEXT, 8, by=b"user"), "lib": b"in the way"})
    with pytest.raises(ab.ConflictError, match=r"a\.txt"):
        moved.files.export(folder)
    (folder / "lib").unlink()
    assert moved.files.export(folder) == ["a.txt", "lib/c.txt"]
    assert (folder / "lib/c.txt").read_bytes() == edited(edited(TEXT, 1), 8, by=b"user")
    assert not (folder / "a.txt").exists() and moved.files.export(folder) == []
