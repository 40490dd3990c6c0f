"""In a large workspace the kernel says what changed. A whole scan is the oracle."""

import random

import pytest
from support.commands import ok
from support.confinement import require
from support.folders import repository

import anabranch as ab
from anabranch.sandboxes import _mirror
from anabranch.sandboxes._local.backend import LocalBox
from anabranch.tools import shell

FILES = {
    ".gitignore": "build/\n*.log\n",
    "a": "a",
    "b": "b",
    "d/a": "da",
    "d/e/a": "dea",
    "f/a": "f",
}
PATHS = ["a", "b", "new", "x.log", "d/a", "d/e/a", "d/e/b", "f/a", "build/a", "build/in/a"]
SCRIPTS = [
    *["echo $N >$A", "echo $N >>$A", "rm $A", "mv $A $B", "cp $A $B", "chmod +x $A"] * 3,
    "ln -sf $N $A",
    "ln -f $A $B",
    "ln -f $A $B; echo $N >>$B; rm $B",
    "ln -f $A $B; echo $N >>$B; rm $B; echo $N >$B",
    "mkdir t.log; ln $A t.log/t; echo $N >>t.log/t; rm -r t.log",
    "sed -i s/./$N/ $A",
    "cp -p $A /tmp/t; printf x 1<>$A; touch -r /tmp/t $A",
    "mkdir -p build/in d/e f",
    "rm -r f",
    "mv d/e f",
    "echo a >d/.gitignore",
    "touch f/pyvenv.cfg",
    ": >.gitignore",
]


@pytest.fixture
def listed(monkeypatch):
    require("bubblewrap")
    folders = []
    real = LocalBox.list
    monkeypatch.setattr(LocalBox, "list", lambda box, at: folders.append(at) or real(box, at))
    monkeypatch.setattr(_mirror, "WORTH_WATCHING", 0)
    return folders


def history(seed):
    chance = random.Random(seed)
    session = ab.Session(files=FILES, sandbox=ab.Sandbox("local:bubblewrap", concurrency=1))
    sessions = [ok(session, "mkdir -p build/in")]
    for number in range(50):
        session = sessions[-1]
        first, second = chance.sample(PATHS, 2)
        if chance.random() < 0.1:
            session = chance.choice(sessions).fork("other")
        elif chance.random() < 0.15 and not any(p.startswith(f"{first}/") for p in session.files):
            session = session.write(first, "written")
        script = f"A={first} B={second} N={number}; {chance.choice(SCRIPTS)}; grep -r '' . | sort"
        sessions.append(shell.call(session, command=script))
    return [(each.files, each.output.stdout) for each in sessions]


@pytest.mark.parametrize("seed", range(2))
def test_random_commands_leave_what_a_scan_finds(seed, listed, monkeypatch):
    watched = history(seed)
    looks = len(listed)
    listed.clear()
    monkeypatch.setattr(_mirror, "WORTH_WATCHING", 10**9)
    assert watched == history(seed)
    assert looks < len(listed)


def test_only_the_folders_that_changed_are_listed(listed, tmp_path):
    setup = "mkdir node_modules; cd node_modules; seq 200 | xargs mkdir"
    session = ab.Session(files=repository(tmp_path, FILES), sandbox=ab.Sandbox(setup=setup))
    session = ok(session, "true")
    listed.clear()
    session = ok(ok(session, "git log; mkdir node_modules/new"), "echo 2 >d/e/a; echo 3 >d/e/b")
    assert listed == ["d/e"]
    assert (session.files["d/e/a"], session.files["d/e/b"]) == (b"2\n", b"3\n")
