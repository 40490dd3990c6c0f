"""Input past a limit is refused with our own error. `past_limits.py` caps its memory and time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

import anabranch as ab
from anabranch import _text_input
from anabranch._files import limits
from anabranch._flow.memory import memory
from anabranch._run import scope
from anabranch._session import attachment, rendering
from anabranch.models import _remote
from anabranch.sandboxes import _execute
from anabranch.stores import _format, _packs

CAUSES = {
    "file in a folder": "100 MiB",
    "file from Python": "100 MiB",
    "bytes in a folder": "2 GiB",
    "number of files": "200,000 files",
    "path depth": "64 folders",
    "path depth in a tool": "64 folders",
    "links": "loop of links",
    "stored object": "limit of 256",
    "name length": "255 bytes",
    "attachment": "50 MB",
    "attachment in a message": "50 MB",
    "nested message": "Message 0 cannot be read",
    "text file": "16 MB",
    "nested settings file": "nested too deeply",
    "nested model setting": "must be a JSON value",
    "nested sandbox setting": "must be JSON",
    "command": "100,000 bytes",
    "variable": "100,000 bytes",
    "nested calls": "100 deep",
    "nested step argument": "100 deep",
    "nested step result": "does not come back from JSON",
    "nested tool argument": "100 deep",
    "nested tool result": "does not come back from JSON",
    "nested argument from a model": "recursion limit",
    "nested answer from a model": "no acceptable answer",
    "nested answer from a person": "not a valid list",
    "run id": "200 printable",
    "fact": "20,000 characters",
    "query": "20,000 characters",
    "scope": "500 characters",
    "facts in a search": "1 to 1000",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    command = [sys.executable, Path(__file__).with_name("past_limits.py")]
    folder = tmp_path_factory.mktemp("limits")
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    outcomes = json.loads(done.stdout)
    assert outcomes.keys() == CAUSES.keys()
    return outcomes


@pytest.mark.parametrize("case", CAUSES)
def test_it_is_refused_briefly_with_the_cause(case, outcomes):
    ours, message = outcomes[case]
    assert ours and CAUSES[case] in message and len(message) < 500, message[:500]


@pytest.mark.parametrize(
    ("row", "figure"),
    [
        ("A file in a workspace", f"{limits.MAX_FILE_BYTES >> 20} MiB"),
        ("A workspace", f"{limits.MAX_FILES:,} files, {limits.MAX_TOTAL_BYTES >> 30} GiB"),
        ("A path", f"{limits.MAX_DEPTH} names deep, {limits.MAX_NAME_BYTES} bytes a name"),
        ("An attachment", f"{attachment.MAX_BYTES >> 20} MiB"),
        ("A prompt or settings file", f"{_text_input.MAX_BYTES >> 20} MiB"),
        ("A command", f"{_execute.MAX_COMMAND_BYTES:,} bytes"),
        ("Nested calls", f"{scope.MAX_DEPTH} deep"),
        ("A model's reply", f"{_remote.MAX_REPLY_BYTES >> 20} MiB"),
        ("A tool's result, as shown", f"{rendering.MAX_OUTPUT:,} characters"),
        ("A fact or a query", f"{memory.MAX_TEXT:,} characters"),
        ("A stored object", f"{_format.MAX_OBJECT >> 20} MiB"),
        ("A pack", f"{_packs.MAX_RECORDS:,} objects and rows"),
    ],
)
def test_the_page_has_the_figures_of_the_code(row, figure):
    assert f"| {row} | {figure}" in (ROOT / "docs/limits.md").read_text()


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1e999"])
def test_imported_arguments_that_json_cannot_hold_are_refused_and_not_dropped(number):
    use = {"type": "tool_use", "id": "t", "name": "wait", "input": {"days": json.loads(number)}}
    with pytest.raises(ab.UsageError, match=r"Message 0 .* not JSON compliant"):
        ab.Session.from_messages([{"role": "assistant", "content": [use]}])
