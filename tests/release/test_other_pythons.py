import os

import pytest

import anabranch as ab
from anabranch.sandboxes._local.mechanisms import Bubblewrap
from anabranch.tools import shell


def test_bubblewrap_works_on_a_python_without_memfd_create(monkeypatch):
    if problem := Bubblewrap().problem():
        pytest.skip(problem)
    monkeypatch.delattr(os, "memfd_create", raising=False)
    session = ab.Session(sandbox=ab.Sandbox("local:bubblewrap", env={"WORD": "hello"}))
    assert shell.call(session, command="echo $WORD").output.stdout == "hello\n"
