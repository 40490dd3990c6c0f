"""The example of coding agents, with a scripted model, on two small repositories."""

import json
import re
import runpy
import shutil

import pytest
from support import ROOT
from support.folders import contents, git, repository
from support.packages import EDITABLE

from anabranch.testing import ScriptedModel, call

improve = runpy.run_path(str(ROOT / "examples/repositories.py"))["improve"]

PYTHON = {
    **EDITABLE,
    ".gitignore": ".pytest_cache\n",
    "code.txt": "one\n\n\ntwo\n",
    "tests/test_it.py": "import app\ndef test(): assert 'broken' not in open('code.txt').read()",
}
JAVASCRIPT = {
    ".npmrc": "install-links=true\noffline=true\n",
    "code.txt": "one\n\n\ntwo\n",
    "judge/package.json": json.dumps({"name": "judge", "version": "1.0.0"}),
    "judge/index.js": "process.exit(+require('fs').readFileSync('code.txt').includes('broken'))",
    "package.json": json.dumps(
        {"dependencies": {"judge": "file:judge"}, "scripts": {"test": "node node_modules/judge"}}
    ),
}


def coder(request):
    old, new = re.search(r"Turn (\w+) into (\w+)", request.messages[0].text).groups()
    turns = [
        call("shell", command="git log --oneline"),
        call("edit_file", path="code.txt", old=old, new=new),
        f"Write {new}",
    ]
    return turns[len(request.messages) // 2]


@pytest.mark.parametrize("files", [PYTHON, JAVASCRIPT], ids=["python", "javascript"])
def test_what_passes_is_merged_and_committed(tmp_path, files):
    if files is JAVASCRIPT and not shutil.which("npm"):
        pytest.skip("Node.js is not installed.")
    folder = repository(tmp_path / "project", files)
    before = contents(folder)
    tasks = ["Turn one into broken.", "Turn one into first.", "Turn two into second."]
    branch = improve(folder, tasks, ScriptedModel(coder))
    assert git(folder, "diff", "--name-only", "main", branch) == b"code.txt\n"
    assert git(folder, "show", f"{branch}:code.txt") == b"first\n\n\nsecond\n"
    assert b"- Write first\n- Write second" in git(folder, "log", "-1", "--format=%b", branch)
    git(folder, "fsck", "--strict")
    assert contents(folder) == before
