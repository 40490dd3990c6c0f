"""File tools and the shell see the same files, and the shell says what it may do."""

from contextlib import suppress

import pytest
from support.commands import local, ok, out  # noqa: F401
from support.folders import contents, make
from support.opensandbox import opensandbox  # noqa: F401

import anabranch as ab
from anabranch.testing import ScriptedModel, call
from anabranch.tools import (
    coding,
    edit_file,
    list_files,
    read_file,
    search_files,
    shell,
    write_file,
)


def both_see_the_same(sandbox):
    start = ab.Session("Go.", files={".gitignore": "build/\n"}, sandbox=sandbox)
    temporary = '"${TMPDIR:-/tmp}"'
    session = ok(start, f"mkdir -p build/a; echo needle >'build/a/b $c'; echo t >{temporary}/log")
    assert read_file.call(session, path="build/a/b $c").output == "needle\n"
    assert read_file.call(session, path="/tmp/log").output == "t\n"
    assert list_files.call(session, path="build").output.startswith("build/a/b $c")
    assert search_files.call(session, pattern="nee", path="build").output == "build/a/b $c:1:needle"
    assert search_files.call(session, pattern="nee").output == "No matches."
    for path, message in {
        "build": "is a folder",
        "build/none": "no file",
        "/tmp/../etc": "outside",
    }.items():
        with pytest.raises(ab.ToolError, match=message):
            read_file.call(session, path=path)

    session = edit_file.call(session, path="build/a/b $c", old="needle", new="pin")
    assert "not merged or exported" in session.text
    session = write_file.call(session, path="/tmp/new/script", content="written\n")
    assert out(session, f"cat build/a/* {temporary}/new/script") == "pin\nwritten\n"
    assert session.files == start.files


def test_ignored_and_temporary_files(local):  # noqa: F811
    both_see_the_same(local)


def test_in_a_container(opensandbox):  # noqa: F811
    both_see_the_same(opensandbox.sandbox())


def test_a_model_reads_and_edits_the_projects_packages(local, tmp_path):  # noqa: F811
    before = contents(make(tmp_path, {"node_modules/dep/index.js": "old\n", "app.js": ""}))
    path = "node_modules/dep/index.js"
    calls = [call("read_file", path=path), call("edit_file", path=path, old="old", new="new")]
    model = ScriptedModel(calls, call("shell", command=f"cat {path}"), "Done.")
    agent = ab.Agent("Work.", tools=coding)
    run = ab.run(agent, ab.Session("Go.", files=tmp_path, sandbox=local), model=model)
    read, _, seen = (chunk.text for chunk in run.result.chunks if chunk.kind == "tool_result")
    assert (read.strip(), seen) == ("1\told", "exit code 0\nstdout:\nnew")
    assert list(run.result.files) == ["app.js"] and contents(tmp_path) == before
    assert ab.replay(agent, run.id).result.id == run.result.id


def test_an_ignored_link_leads_no_file_tool_outside(local, tmp_path):  # noqa: F811
    before = contents(make(tmp_path, {"canary": "tweet"}))
    session = ab.Session("Go.", files={".gitignore": "out\n"}, sandbox=local)
    session = ok(session, f'ln -s {tmp_path} out; ln -s {tmp_path}/canary "$TMPDIR/link"')
    with pytest.raises(ab.ToolError, match="no file"):
        read_file.call(session, path="out/canary")
    with pytest.raises(ab.ToolError, match="could not be written"):
        write_file.call(session, path="/tmp/link", content="x")
    assert contents(tmp_path) == before


def test_an_ignored_folder_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("anabranch.sandboxes._ignored.MAX_FILES", 2)
    session = ok(ab.Session("Go."), "mkdir node_modules; touch node_modules/{a,b,c}")
    with pytest.raises(ab.ToolError, match="Name a part of it"):
        list_files.call(session, path="node_modules")


@pytest.mark.parametrize(
    ("sandbox", "words"),
    [
        ("local", ["no network", "600 seconds"]),
        (ab.Sandbox(network=True, timeout=30), ["can install", "30 seconds"]),
        (
            ab.Sandbox("local:unconfined", setup="npm ci"),
            ["user's rights", "`npm ci` has been run"],
        ),
    ],
)
def test_the_shell_says_what_its_sandbox_allows(sandbox, words):
    model = ScriptedModel("Done.")
    ab.Agent("Work.", model, tools=[shell])(ab.Session("Go.", sandbox=sandbox))
    assert all(word in model.requests[0].tools[0].description for word in words)


def test_this_machines_temporary_folder_is_not_the_tools(local, tmp_path):  # noqa: F811
    path = str(make(tmp_path, {"canary": "tweet"}) / "canary")
    session = ab.Session("Go.", sandbox=local)
    with pytest.raises(ab.ToolError, match=r"no file|outside"):
        read_file.call(session, path=path)
    with suppress(ab.ToolError):
        write_file.call(session, path=path, content="changed")
    assert contents(tmp_path) == {"canary": b"tweet"}
