import os
import random

import pytest
from support.folders import AWKWARD, Link, contents, git, make
from support.windows import WINDOWS, needs_modes

import anabranch as ab
from anabranch._files import limits


def test_awkward_files_come_back_byte_for_byte_through_a_store(tmp_path):
    files = AWKWARD | {"large.bin": random.Random(0).randbytes(5_000_000)}
    session = ab.Session(files=make(tmp_path / "in", files))
    ab.load_session(ab.save_session(session)).files.export(tmp_path / "out")
    assert contents(tmp_path / "out") == files


def test_secrets_stores_and_environments_are_left_out(tmp_path):
    kept = [".env.example", ".envrc", "env/settings.py", "src/main.py"]
    left_out = [
        *[".git/config", "sub/.git", ".env", "sub/.env.local", "node_modules/x/index.js"],
        *["src/__pycache__/main.pyc", "any/pyvenv.cfg", "any/lib/x.py", "anabranch.db-wal"],
    ]
    make(tmp_path, dict.fromkeys(kept + left_out, "x"))
    ab.save_session(ab.Session("secret"), store=tmp_path / "records")
    if not WINDOWS:
        os.mkfifo(tmp_path / "pipe")
    assert sorted(ab.Session(files=tmp_path).files) == kept


@needs_modes
def test_links_are_not_followed(tmp_path):
    make(tmp_path / "outside", {"secret": "canary"})
    links = {"folder": Link("../outside"), "file": Link("../outside/secret"), "loop": Link(".")}
    files = ab.Session(files=make(tmp_path / "in", links)).files
    assert files == {name: link.target.encode() for name, link in links.items()}


PATTERNS = [
    *["*.log", "!*.log", "!x.log", "a", "a/", "/a", "!a", "!a/", "a/b", "a/*", "a/**", "!a/b/"],
    *["**/b", "a/**/x.log", "*", "!*/", "*/", "b/*.py", "[xy].*", "?.py", "\\#n", "#n", "!", "["],
    *["y.py  ", "/*", "!/b", "**/b/**", "\\", "é*", "!y.py", "[!x].py", " a", "**", "a/**/"],
    *["[[:lower:]].py", "*.*o*", "*[.]*?", "!b/**", "/**", "**/a/*/", "# a", "a/**/b/**"],
]


@pytest.mark.parametrize("seed", range(60))
def test_ignore_rules_agree_with_git(tmp_path, seed):
    rng = random.Random(seed)
    folders = ["", "a/", "b/", "a/b/", "b/a/", "a/b/a/", "a/a/"]
    make(tmp_path, {f + name: "" for f in folders for name in ["x.log", "y.py", "#n", "é.txt"]})
    for folder in ["", *rng.sample(folders, 2)]:
        rules = rng.choice(["\n", "\r\n"]).join(rng.sample(PATTERNS, rng.randint(1, 4)))
        make(tmp_path, {folder + ".gitignore": rng.choice(["", "\ufeff"]) + rules})
    git(tmp_path, "init", "-q", "--template=")
    listed = git(tmp_path, "ls-files", "-oz", "--exclude-standard").decode().split("\0")[:-1]
    assert sorted(ab.Session(files=tmp_path).files) == sorted(listed)


def test_a_pattern_of_many_stars_does_not_hang(tmp_path):
    make(tmp_path, {".gitignore": "*a" * 30 + "*b", "a" * 200: "", "a" * 200 + "b": ""})
    assert list(ab.Session(files=tmp_path).files) == [".gitignore", "a" * 200]


def test_a_part_of_a_repository_keeps_the_rules_around_it(tmp_path):
    make(tmp_path, {".gitignore": "*.key\n/app/out/\nscratch\n", ".git/info/exclude": "mine"})
    make(tmp_path / "app", dict.fromkeys(["a.key", "out/x", "mine", "main.py", "lib/out/x"], ""))
    make(tmp_path / "scratch", {"a.key": ""})
    assert list(ab.Session(files=tmp_path / "app").files) == ["lib/out/x", "main.py"]
    assert list(ab.Session(files=tmp_path / "scratch").files) == ["a.key"]


def test_limits_name_the_file(tmp_path, monkeypatch):
    make(tmp_path, {"a": "12345", "b": "12345", "video.mp4": ""})
    os.truncate(tmp_path / "video.mp4", 50 << 30)
    with pytest.raises(ab.UsageError, match=r"'video.mp4' has .* 100 MiB.*\.gitignore"):
        ab.Session(files=tmp_path)
    make(tmp_path, {".gitignore": "*.mp4"})
    assert len(ab.Session(files=tmp_path).files) == 3
    for limit, value in (("MAX_TOTAL_BYTES", 12), ("MAX_FILES", 2)):
        monkeypatch.setattr(limits, limit, value)
        with pytest.raises(ab.UsageError, match=r"may hold .* '(a|b|.gitignore)' is past"):
            ab.Session(files=tmp_path)
        monkeypatch.undo()


def test_what_is_not_a_folder_is_refused(tmp_path):
    with pytest.raises(ab.NotFound, match=r"nowhere' does not exist"):
        ab.Session(files=tmp_path / "nowhere")
    with pytest.raises(ab.UsageError, match="is a file"):
        ab.Session(files=make(tmp_path, {"a": ""}) / "a")
    with pytest.raises(ab.UsageError, match="not the path of a folder"):
        ab.Session(files="")
