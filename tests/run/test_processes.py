"""One run, and several real processes."""

import subprocess
import sys

import pytest

import anabranch as ab

SCRIPT = """
import sys
import anabranch as ab

@ab.tool
def pay(label: str) -> None:
    with open("ledger", "a") as ledger:
        print(label, file=ledger)
    print(label, flush=True)
    sys.stdin.readline()

def inner(session):
    return pay.call(ab.ask(pay.call(session, label="deposit"), "Go on?"), label="rest")

try:
    print(ab.run(ab.Sequential(ab.Sequential(inner)), ab.Session("go"), id="r").status)
except ab.RunBusy as error:
    print("busy:", error)
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "flow.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return lambda: subprocess.Popen([sys.executable, "flow.py"], cwd=tmp_path, **pipes)


def test_two_new_processes_resume_a_nested_question_and_each_tool_runs_once(start, tmp_path):
    assert start().communicate("\n")[0].split() == ["deposit", "paused"]
    run = ab.load_run("r")
    run.answer(run.pending[0].id, "yes")
    with start() as one, start() as other:
        # The owner stays inside its tool until both have spoken.
        refusal, work = sorted(process.stdout.readline() for process in (one, other))
        one.communicate("\n")
        other.communicate("\n")
    assert refusal.startswith("busy:") and work == "rest\n"
    assert (run.status, (tmp_path / "ledger").read_text().split()) == ("done", ["deposit", "rest"])
