"""The coding agent, the team and the recorded run, each run as a user would."""

import os
import runpy
import subprocess
import sys

import pytest
from support import ROOT
from support.provider import Say, provider  # noqa: F401

import anabranch as ab


def example(name, *args, url, **options):
    settings = {"ANABRANCH_MODEL": "openai:any", "OPENAI_BASE_URL": url, "OPENAI_API_KEY": "x"}
    command = [sys.executable, ROOT / "examples" / name, *args]
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_coding_agent_runs_only_the_approved_command(provider, tmp_path):  # noqa: F811
    (tmp_path / "a.txt").write_text("old\n")
    commands = ['{"command": "rm a.txt"}', '{"command": "echo new > a.txt"}']
    provider.script = [*(Say(calls=[("shell", command)]) for command in commands), Say("Changed.")]
    shown = example("approve.py", tmp_path, "Change it.", url=provider.url, input="Keep it.\ny\n")
    assert "Changed." in shown and "-old\n+new" in shown
    assert "Keep it." in provider.requests[1].body["messages"][-1]["content"]
    assert (tmp_path / "a.txt").read_text() == "old\n"


def test_the_team_s_editor_reads_ten_conclusions(provider):  # noqa: F811
    assert "111 requests" in example("team.py", url=provider.url)
    assert provider.requests[-1].raw.count(b"Fine.") == 10


def test_the_recorded_run_replays_and_notices_a_change(tmp_path):
    recorded = runpy.run_path(str(ROOT / "examples/recorded_test.py"))
    recorded["test_the_workflow_still_does_what_was_recorded"](tmp_path)
    changed = recorded["Slogan"]()
    changed.writer.instructions += " Be bold."
    with pytest.raises(ab.Diverged, match="Be bold"):
        ab.replay(changed, ab.list_runs(store=tmp_path)[0].id, store=tmp_path)
