"""The workspace that a tool is given."""

import asyncio
import os
import random

import pytest

import anabranch as ab
from anabranch import sandboxes
from anabranch._files import limits
from anabranch._files.tree import Tree
from anabranch.sandboxes._local.process import Relabelled
from anabranch.sandboxes._output import Capture
from anabranch.tools import shell

LINKS = """
ln -s src/a.txt near; ln -s ../src src/again; ln -s /workspace/src absolute; ln -s loop loop
ln -s ../outside up; ln -s /outside far; ln -s ../top src/sibling; ln -s src/deep deep
"""


def start(files=None, sandbox="local", **settings):
    return sandboxes.Workspace(Tree.of(files or {}), ab.Sandbox(sandbox, **settings))


@pytest.fixture
def linked():
    workspace = start({"src/a.txt": "a", "src/deep/b": "b", "top": "t"})
    workspace.run(LINKS)
    return workspace


@pytest.mark.parametrize(
    "path",
    ["/outside", "/workspaces/top", "..", "src/../../top", "/workspace/../x", "up", "far", "far/x"],
)
def test_a_path_that_leads_outside_is_refused(linked, path):
    before = linked.files
    for act in (linked.read, lambda path: linked.write(path, "x")):
        with pytest.raises(ab.ToolError, match="outside the workspace"):
            act(path)
    assert linked.files == before


@pytest.mark.parametrize(
    "path", ["", ".", "src", "top/x", "loop", ".git/config", "a\0b", 3, "a/" * 99]
)
def test_a_path_that_names_no_file_is_a_tool_error(linked, path):
    for act in (linked.read, lambda path: linked.write(path, "x")):
        with pytest.raises(ab.ToolError):
            act(path)


def test_writing_follows_a_link_and_deleting_does_not(linked):
    linked.write("near", "new")
    linked.delete("near")
    linked.delete("far")
    assert linked.read("/workspace/absolute/a.txt") == b"new"
    assert not {"near", "far"} & set(linked.files)


def test_random_paths_lead_where_the_shell_goes(linked):
    chance = random.Random(2)
    parts = ["src", "src", "again", "deep", "..", ".", "", "a.txt", "b", "top", "near", "sibling"]
    paths = ["./" + "/".join(chance.choices(parts, k=chance.randint(1, 4))) for _ in range(1500)]
    script = 'while read -r p; do c=; { read -r c <"$p"; } 2>/dev/null; echo "$c"; done'
    seen = linked.run(script, stdin="\n".join([*paths, ""])).stdout.split("\n")
    found = [(path, text) for path, text in zip(paths, seen, strict=False) if text]
    assert len(found) > 100
    assert [(path, linked.read(path).decode()) for path, _ in found] == found


@pytest.mark.parametrize(
    "call",
    [
        {"command": "a\0b"},
        {"command": "#" * 100_001},
        {"command": ["ls"]},
        {"command": "true", "timeout": 0},
        {"command": "true", "timeout": float("nan")},
        {"command": "true", "stdin": 5},
    ],
)
def test_a_bad_command_is_a_tool_error(call):
    with pytest.raises(ab.ToolError):
        start().run(**call)


@pytest.mark.parametrize(
    ("spec", "settings", "message"),
    [
        ("nowhere", {}, "local, opensandbox"),
        ("local:jail", {}, "local:unconfined"),
        ("local", {"memory": 5}, "memory_mb"),
        ("local", {"concurrency": 0}, "concurrency"),
        ("local", {"timeout": "long"}, "timeout"),
        ("local", {"env": {"A=B": "c"}}, "cannot name a variable"),
        ("local", {"env": {"A": "\0"}}, "NUL"),
    ],
)
def test_a_bad_setting_names_itself(spec, settings, message):
    with pytest.raises(ab.UsageError, match=message):
        start(sandbox=spec, **settings).run("true")


def test_the_sandbox_caps_a_time_out():
    assert start(timeout=0.05).run("sleep 60", timeout=1000).timed_out


def test_only_confined_commands_without_network_are_repeatable():
    specs = ["local", "local:landlock", "opensandbox:debian", "local:unconfined"]
    assert [sandboxes.repeatable(ab.Sandbox(spec)) for spec in specs] == [True, True, True, False]
    assert not any(sandboxes.repeatable(ab.Sandbox(spec, network=True)) for spec in specs)


def test_files_past_the_limits_are_named_and_the_rest_is_kept(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILES", 3)
    workspace = start({"a": "1"})
    result = workspace.run("truncate -s 1T huge; echo 2 >a; mkdir -p $(printf 'd/%.0s' {1..99})")
    assert dict(workspace.files) == {"a": b"2\n"}
    assert "'huge'" in result.stderr
    assert "too long or deep" in result.stderr
    assert "and 1 more" in workspace.run("rm -r huge d; touch b c d e").stderr
    assert list(workspace.files) == ["a", "b", "c"]


async def test_commands_and_writes_of_one_tool_all_count():
    workspace = start()
    commands = asyncio.gather(*(workspace.arun(f"echo {n} >>log") for n in range(3)))
    await asyncio.sleep(0.001)
    workspace.write("beside", "x")
    await commands
    assert dict(workspace.files) == {"beside": b"x", "log": b"0\n1\n2\n"}


def test_a_command_keeps_a_conflict_until_its_markers_go():
    base = ab.Session("Go.", files={"f": "1\n"})
    merged = base.merge(base.fork("a").write("f", "2\n"), base.fork("b").write("f", "3\n"))
    assert shell.call(merged, command="touch f; echo more >>f").conflicts == ("f",)
    assert not shell.call(merged, command="echo 5 >f").conflicts


def test_a_tool_cannot_write_a_secret_down():
    workspace = start()
    workspace.write("note", f"is {ab.Secret('written-secret').reveal()}")
    assert workspace.read("note") == b"is [secret]"


def test_no_cut_of_the_output_leaves_part_of_a_secret():
    secret, chance = ab.Secret("QWERTYUIOPQWERTYUIOP").reveal().encode(), random.Random(3)
    for _ in range(200):
        capture = Capture(chance.randint(100, 40_000))
        data = (secret + b"." * chance.randrange(9)) * chance.randint(1, 4000)
        for at in range(0, len(data), size := chance.randint(500, 70_000)):
            capture.write(data[at : at + size])
        assert not any(map(str.isupper, capture.text()))


def test_a_path_is_relabelled_wherever_the_pieces_part():
    text = b"a /tmp/w/1/workspace/x /tmp/w/1/workspace"
    for size in range(1, len(text)):
        out = bytearray()
        stream = Relabelled(out.extend, {"/tmp/w/1/workspace": "."})
        for at in range(0, len(text), size):
            stream.write(text[at : at + size])
        stream.write(b"")
        assert out == b"a ./x ."


def test_a_secret_from_the_environment_reaches_only_its_sandbox(monkeypatch, default_store):
    monkeypatch.setenv("DEPLOY_TOKEN", value := os.urandom(8).hex())
    trusted = ab.Sandbox(env={"TOKEN": ab.Secret.env("DEPLOY_TOKEN")})

    @ab.workflow
    def flow(session):
        session = shell.call(session.to(trusted), command="echo ${#TOKEN} $TOKEN | tee log")
        return shell.call(session.to("local"), command="echo [$TOKEN$DEPLOY_TOKEN] >>log")

    assert ab.run(flow, ab.Session("Go.")).result.files["log"] == b"16 [secret]\n[]\n"
    stored = b"".join(path.read_bytes() for path in default_store.rglob("*") if path.is_file())
    assert b"network off" in stored
    assert value.encode() not in stored
