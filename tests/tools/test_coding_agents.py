import json

import pytest
from support.folders import Link, contents, make

import anabranch as ab
from anabranch._flow.tools.tool import action_of
from anabranch.testing import ScriptedModel, call
from anabranch.tools import coding, shell


def results(session):
    return [chunk for chunk in session.chunks if chunk.kind == "tool_result"]


@pytest.mark.parametrize(
    "path", ["/a{outside}/secret", "../outside/secret", "up/secret", "absolute", "src/../../x"]
)
def test_a_path_that_leads_outside_is_an_error_result(tmp_path, path):
    outside = make(tmp_path / "outside", {"secret": "canary"})
    links = {"up": Link("../outside"), "absolute": Link(f"{outside}/secret"), "src/a": ""}
    task = ab.Session("Go.", files=make(tmp_path / "project", links))
    path = path.format(outside=outside)
    calls = [
        call("read_file", path=path),
        call("write_file", path=path, content="changed"),
        call("edit_file", path=path, old="can", new="x"),
        call("list_files", path=path),
        call("search_files", path=path, pattern="can"),
    ]
    done = ab.Agent("Work.", ScriptedModel(calls, "Gave up."), tools=coding)(task)
    assert ["outside the workspace" in chunk.text for chunk in results(done)] == [True] * 5
    assert (done.text, done.files) == ("Gave up.", task.files)
    assert contents(outside) == {"secret": b"canary"}


def coder(name, *replies):
    return ab.Agent("Work.", ScriptedModel(*replies, "Done.", name=name), name=name, tools=coding)


def test_only_the_right_one_of_three_branches_is_the_result(tmp_path):
    folder = make(tmp_path / "project", {"m.py": "X = 0\n"})

    @ab.workflow
    def best(session):
        edits = [call("edit_file", path="m.py", old="0", new=str(n)) for n in (1, 2, 3)]
        for attempt in ab.parallel(session, [coder(f"c{n}", e) for n, e in enumerate(edits, 1)]):
            tested = shell.call(attempt, command="python -c 'import m; assert m.X == 2'")
            if tested.output.exit_code == 0:
                return tested
        return session

    for _ in range(3):
        run = ab.run(best, ab.Session("Fix it.", files=folder))
        assert run.result.files == {"m.py": b"X = 2\n"}
        assert contents(folder) == {"m.py": b"X = 0\n"}
    assert ab.replay(best, run.id).result == run.result
    (line,) = ab.load_run(run.id).result.blame("m.py")
    assert (line.author, line.tool) == ("c2", "edit_file")


def test_blame_tells_apart_the_calls_of_one_turn():
    calls = [
        call("write_file", path="f", content="one\n"),
        call("read_file", path="f"),
        call("shell", command="echo two >>f"),
        call("shell", command="echo three >>f"),
    ]
    lines = coder("writer", calls)(ab.Session("Go.")).blame("f")
    assert [(line.author, line.tool) for line in lines] == [
        ("writer", tool) for tool in ("write_file", "shell", "shell")
    ]
    assert [json.loads(line.arguments) for line in lines[1:]] == [
        {"command": "echo two >>f"},
        {"command": "echo three >>f"},
    ]


def test_blame_looks_inside_an_agent_that_is_a_tool():
    inner = coder("inner", call("write_file", path="f", content="one\n")).as_tool()
    model = ScriptedModel(call("inner", task="Write."), "Done.")
    (line,) = ab.Agent("Lead.", model, name="outer", tools=[inner])(ab.Session("Go.")).blame("f")
    assert (line.author, line.tool) == ("inner", "write_file")


def test_an_agent_is_told_of_conflicts_and_resolves_them():
    root = ab.Session("Go.", files={"odd-name": "0\n"})
    merged = root.merge(*(root.fork(name).write("odd-name", f"{name}\n") for name in "ab"))
    model = ScriptedModel(
        call("list_files"),
        call("read_file", path="odd-name"),
        call("write_file", path="odd-name", content="a\nb\n"),
        "Done.",
    )
    done = ab.Agent("Resolve.", model, tools=coding)(merged)
    assert "In conflict: odd-name" in model.requests[1].messages[-1].text
    assert "1\t<<<<<<< a\n2\ta\n" in model.requests[2].messages[-1].text
    assert done.conflicts == ()
    assert [(line.text, line.branch) for line in done.blame("odd-name")] == [("a", "a"), ("b", "b")]


def test_every_tool_is_repeatable_in_a_confined_sandbox():
    def repeatable(sandbox):
        rules = {tool.name: action_of(tool)._repeatable for tool in coding}
        return {name for name, rule in rules.items() if (rule(sandbox) if callable(rule) else rule)}

    every = {tool.name for tool in coding}
    assert repeatable(ab.Sandbox()) == every
    for sandbox in (ab.Sandbox(network=True), ab.Sandbox("local:unconfined")):
        assert every - repeatable(sandbox) == {"shell", "python"}
