"""Real folders for tests, with the files that people really have."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from support.windows import WINDOWS


class Link(NamedTuple):
    target: str


class Script(NamedTuple):
    data: bytes


AWKWARD = {
    "plain.txt": b"one\ntwo\n",
    "empty": b"",
    "crlf.txt": b"one\r\ntwo\r\n",
    "cr.txt": b"one\rtwo\r",
    "bom.txt": b"\xef\xbb\xbfone\ntwo\n",
    "latin.txt": "one\ncafé\n".encode("latin-1"),
    "sjis.txt": "one\n日本語\n".encode("shift_jis"),
    "wide.txt": "one\r\ntwo é\r\n".encode("utf-16"),
    "unended.txt": b"one\ntwo",
    "separators.txt": "one\x0ctwo\u2028three\x85\n".encode(),
    "data.bin": bytes(range(256)) * 40,
    "with space/$HOME `x`.txt": b"one\n",
    "日本語/файл é.txt": b"one\n",
    "-rf": b"one\n",
}
NOT_FOR_WINDOWS = {
    "run.sh": Script(b"#!/bin/sh\necho one\n"),
    "link": Link("plain.txt"),
    "dangling": Link("../nowhere"),
    'quote"back\\slash\ttab\nnewline': b"one\n",
    "trailing ": b"one\n",
    "caf\udce9.txt": b"one\n",
}
if not WINDOWS:
    AWKWARD |= NOT_FOR_WINDOWS


def make(folder, files):
    """Writes files into a folder, and removes those given as None."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if WINDOWS and isinstance(data, Link | Script):
            pytest.skip("A Windows folder has no executable bits or links.")
        if isinstance(data, Link):
            path.symlink_to(data.target)
        elif isinstance(data, Script):
            path.write_bytes(data.data)
            path.chmod(0o755)
        elif data is not None:
            path.write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def contents(folder):
    """What `make` would need to make this folder, but for `.git`."""
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (Path(parent, name) for name in folders + files):
            name = path.relative_to(folder).as_posix()
            if path.is_symlink():
                found[name] = Link(os.readlink(path))
            elif path.is_file():
                data = path.read_bytes()
                found[name] = Script(data) if path.stat().st_mode & 0o100 else data
    return found


def git(folder, *args, input=None):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(["git", *args], cwd=folder, input=input, capture_output=True, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def repository(folder, files):
    """A git repository with one commit, which has these files."""
    make(folder, files)
    git(folder, "init", "-q", "-b", "main")
    git(folder, "config", "user.name", "A User")
    git(folder, "config", "user.email", "user@example.com")
    git(folder, "add", "-f", ".")
    git(folder, "commit", "-qm", "Start")
    return folder
