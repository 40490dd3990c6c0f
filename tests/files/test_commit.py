import json

import pytest
from support.folders import AWKWARD, contents, git, make, repository

import anabranch as ab
from anabranch._cli import main


@pytest.fixture
def folder(tmp_path):
    return repository(tmp_path / "project", {"app/a": "1\n", "app/b": "b\n", "top": "t\n"})


def changed(folder, id):
    return git(folder, "diff-tree", "-r", "--name-status", f"{id}^", id).decode().split()


def test_the_commit_is_on_the_imported_one_and_nothing_else_changes(folder):
    imported = git(folder, "rev-parse", "HEAD")
    result = ab.Session(files=folder).write("app/a", "2\n").move("app/b", "c")
    make(folder, {"app/a": "later\n"})
    git(folder, "commit", "-qam", "Later")
    git(make(folder, {"top": "staged"}), "add", "top")

    def state():
        return contents(folder), (folder / ".git/index").read_bytes(), git(folder, "show", "HEAD")

    before = state()
    id = ab.load_session(ab.save_session(result)).commit(folder, branch="fix/a", message="Fix é")
    assert state() == before
    assert git(folder, "rev-parse", "fix/a^") == imported
    assert (
        git(folder, "log", "-1", "--format=%H %an %s", "fix/a").decode() == f"{id} A User Fix é\n"
    )
    assert changed(folder, id) == ["M", "app/a", "D", "app/b", "A", "c"]
    git(folder, "fsck", "--strict")
    assert result.commit(folder, branch="fix/a", message="Fix é") == id


def test_awkward_files_arrive_whole(folder, tmp_path):
    other = ab.Session(files=make(tmp_path / "other", AWKWARD | {"app": b"file"}))
    ab.Session(files=folder).merge(other, files=other).commit(folder, branch="b", message="All")
    git(folder, "checkout", "-q", "b")
    assert contents(folder) == AWKWARD | {"app": b"file"}


@pytest.mark.parametrize("given", [".", "app"])
def test_a_part_of_a_repository(folder, given):
    result = ab.Session(files=folder / "app").write("a", "2\n")
    assert changed(folder, result.commit(folder / given, branch="b", message="m")) == ["M", "app/a"]


def test_uncommitted_edits_come_along_only_where_the_work_builds_on_them(folder, caplog):
    make(folder, {"app/a": "mine\n", "top": "mine\n", "untracked": "mine\n"})
    id = ab.Session(files=folder).write("app/a", "ours\n").commit(folder, branch="b", message="m")
    assert changed(folder, id) == ["M", "app/a"]
    assert "uncommitted" in caplog.text and "'app/a'" in caplog.text


def test_line_endings_and_filters_are_gits(folder):
    git(folder, "config", "filter.upper.clean", "tr a-z A-Z")
    git(folder, "config", "filter.upper.smudge", "tr A-Z a-z")
    rules = "*.bat text eol=crlf\n*.up filter=upper\n"
    repository(folder, {".gitattributes": rules, "x.bat": b"a\r\nb\r\n", "x.up": "a\n"})
    result = ab.Session(files=folder).write("x.bat", b"a\r\nc\r\n").write("x.up", "b\n")
    result.commit(folder, branch="b", message="m")
    assert git(folder, "show", "b:x.bat", "b:x.up") == b"a\nc\nB\n"


def test_a_submodule_keeps_its_commit(folder):
    repository(folder / "sub", {"inner": "1"})
    start = ab.Session(files=repository(folder, {}))
    id = start.write("top", "2").commit(folder, branch="b", message="m")
    assert changed(folder, id) == ["M", "top"]
    with pytest.raises(ab.UsageError, match="submodule 'sub'"):
        start.write("sub/inner", "2").commit(folder, branch="c", message="m")


def test_without_a_noted_import_the_parent_is_head(folder):
    id = ab.Session(files={"new": "x"}).commit(folder, branch="b", message="m")
    assert changed(folder, id) == ["A", "new"]
    with pytest.raises(ab.ConflictError, match="'top'"):
        ab.Session(files={"top": "x"}).commit(folder, branch="c", message="m")


def test_what_is_refused_makes_no_branch(folder, tmp_path):
    git(folder, "branch", "taken")
    start = ab.Session(files=folder)
    work = start.write("top", "2")
    for session, where, branch, message, why in [
        (work, folder, "main", "m", "checked out"),
        (work, folder, "taken", "m", "exists already"),
        (work, folder, "a b", "m", "name of a git branch"),
        (work, folder, "--force", "m", "name of a git branch"),
        (work, folder, "b", " ", "message"),
        (work, tmp_path, "b", "m", "not in a git repository"),
        (start, folder, "b", "m", "nothing to commit"),
        (work.merge(start.write("top", "3")), folder, "b", "m", "conflicts in 'top'"),
        (work.write("git~1/x", ""), folder, "b", "m", "would drop"),
    ]:
        with pytest.raises(ab.Error, match=why):
            session.commit(where, branch=branch, message=message)
    assert git(folder, "branch", "--format=%(refname:short)") == b"main\ntaken\n"


def test_the_command_line(folder, capsys):
    @ab.workflow
    def fix(session):
        return session.write("top", "fixed\n")

    ab.run(fix, ab.Session("Fix the top.", files=folder), id="fix")
    assert main(["commit", "fix", "--branch", "b", "--json"]) == 0
    id = json.loads(capsys.readouterr().out)["commit"]
    assert git(folder, "log", "-1", "--format=%H %s", "b").decode() == f"{id} Fix the top.\n"
    make(folder, {"top": "mine\n"})
    assert main(["export", "fix", str(folder), "--conflicts", "markers"]) == 0
    assert "<<<<<<< session" in (folder / "top").read_text()
