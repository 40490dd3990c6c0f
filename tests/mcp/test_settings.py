import json
import random

import pytest
from support.mcp_servers import raw

import anabranch as ab
from anabranch.testing import ScriptedModel, call
from anabranch.tools.mcp import MCP

COMMAND, *ARGS = raw()
EDITOR = """{
  // Comments and trailing commas, as editors allow.
  "servers": {
    "mine": {
      "type": "stdio", /* "url": "x", */
      "command": %s, "args": %s,
      "env": {"A": "${SET}/${env:SET}", "B": "${UNSET:-else}", "C": 3.10, "D": "a//b, ]",},
      "disabledTools": ["die"],
      "autoApprove": ["env"],
    },
    "off": {"command": "nothing", "disabled": true},
  },
}
""" % (json.dumps(COMMAND), json.dumps(ARGS))  # noqa: UP031


@pytest.fixture
def file(tmp_path):
    return tmp_path / "mcp.json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editors_file(file, monkeypatch, encoding):
    file.write_text(EDITOR, encoding, newline="\r\n")
    model = ScriptedModel(call("mine_env"), "Done.")
    with MCP.from_file(file) as mcp:
        worker = ab.Agent("Work.", model, tools=mcp)
        with pytest.raises(ab.UsageError, match=r"mine needs \$\{SET\}"):
            worker(ab.Session("Go."))
        monkeypatch.setenv("SET", "x")
        env = json.loads(worker(ab.Session("Go.")).chunks[-2].text)
    assert [env[name] for name in "ABCD"] == ["x/x", "else", "3.10", "a//b, ]"]
    assert "mine_die" not in [spec.name for spec in model.requests[0].tools]


def test_choosing_servers(file):
    servers = {"b": {"serverUrl": "http://127.0.0.1/mcp"}, "a": {"command": "a"}}
    file.write_text(json.dumps({"mcpServers": servers}))
    assert (repr(MCP.from_file(file)), repr(MCP.from_file(file, "b"))) == ("<MCP a, b>", "<MCP b>")
    with pytest.raises(ab.NotFound, match="It has: b, a"):
        MCP.from_file(file, "c")
    with pytest.raises(ab.NotFound, match="No such file"):
        MCP.from_file(file.with_name("other.json"))


@pytest.mark.parametrize(
    "servers, words",
    [
        ("[]", '"mcpServers"'),
        ('/* a\nb */ {\n"a" 1}', "line 3, column 5"),
        ('{"a": 1}', "server 'a'"),
        ('{"a": {}}', 'either a "command" or a "url"'),
        ('{"a": {"command": "x"}, "a": {"command": "y"}}', "twice"),
        ('{"a": {"command": "x", "args": "y z"}}', '"args" must be a list'),
        ('{"a": {"command": "x", "disabled": "false"}}', "true or false"),
        ('{"a": {"command": "x", "type": "sse"}}', '"type"'),
        ('{"a": {"command": "x", "envFile": ".env"}}', "envFile"),
        ('{"a": {"url": "localhost/mcp"}}', "https://"),
        ("[" * 100_000, "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_file_names_its_fault(file, servers, words):
    file.write_text(f'{{"mcpServers": {servers}}}')
    with pytest.raises(ab.UsageError, match=f"mcp.json.*{words}"):
        MCP.from_file(file)


def test_a_damaged_file_is_read_or_refused(file):
    chance, outcomes = random.Random(7), set()
    pieces = [*'{}[]",:/*\\\n', "null", "true", "${", '"url": "http://[",', "\\ud800", "é", ""]
    for _ in range(400):
        text = EDITOR
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice(pieces) + text[at + chance.choice([0, 1, 8]) :]
        file.write_text(text)
        try:
            outcomes.add(type(MCP.from_file(file)))
        except ab.UsageError:
            outcomes.add(None)
    assert outcomes == {MCP, None}


@pytest.mark.parametrize(
    "off", [{"Disabled": True}, {"ENABLED": False}, {"isActive": False}, {"is_disabled": True}]
)
def test_a_server_is_off_in_any_spelling(file, off):
    servers = {"a": {"Command": "a"}, "b": {"command": "b", **off}, "c": {"command": "c"}}
    file.write_text(json.dumps({"mcp_servers": servers, "disabledMcpServers": ["c"]}))
    assert repr(MCP.from_file(file)) == "<MCP a>"


@pytest.mark.parametrize(
    "keys",
    [
        {"disabled_tools": ["die"], "tools": ["*"]},
        {"excludeTools": ["x"], "DisabledTools": ["d*"]},
        {"enabled_tools": ["env"]},
        {"disabledTools": ["Die"]},
        {"disabledTools": ["a_die"]},
    ],
)
def test_a_tool_is_off_in_any_spelling(file, keys):
    file.write_text(json.dumps({"servers": {"a": {"command": COMMAND, "args": ARGS, **keys}}}))
    model = ScriptedModel("Done.")
    with MCP.from_file(file) as mcp:
        ab.Agent("Work.", model, tools=mcp)(ab.Session("Go."))
    assert {"a_env", "a_die"} & {spec.name for spec in model.requests[0].tools} == {"a_env"}


@pytest.mark.parametrize("key", ["disbled", "toolFilter", "exclude", "enabledTool"])
def test_a_restriction_that_is_not_understood_is_named(file, key):
    file.write_text(json.dumps({"servers": {"a": {"command": "a", key: True}}}))
    with pytest.raises(ab.UsageError, match=key):
        MCP.from_file(file)


def test_another_unknown_key_is_named_in_a_warning(file, caplog):
    file.write_text(json.dumps({"servers": {"a": {"command": "a", "off": True}}}))
    MCP.from_file(file)
    assert "'off' is ignored" in caplog.text
