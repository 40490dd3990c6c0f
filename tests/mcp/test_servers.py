import asyncio
import copy
import gc
import json
import logging
import os
import pickle
import socket
import subprocess
import sys
import time
import traceback
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from support import free_port, mcp_servers
from support.core import using
from support.mcp_servers import installed, raw
from support.provider import Provider, Raw

import anabranch as ab
from anabranch._flow.tools.toolset import LEGAL_NAME
from anabranch.models import ToolCall
from anabranch.stores import care
from anabranch.testing import ScriptedModel, call
from anabranch.tools.mcp import MCP

TASK = ab.Session("Go.")


def agent(tools, *calls):
    """An agent that makes these calls one by one."""
    return ab.Agent("Work.", ScriptedModel(*calls, "Done."), name="worker", tools=tools)


def results(session):
    return [chunk.text for chunk in session.chunks if chunk.kind == "tool_result"]


def use(tools, *calls):
    return results(agent(tools, *calls)(TASK))


def offered(tools):
    model = ScriptedModel("Done.")
    ab.Agent("Work.", model, tools=tools)(TASK)
    return [spec.name for spec in model.requests[0].tools]


def alive(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


@contextmanager
def served(transport, token):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-P", mcp_servers.__file__, transport, str(listener.fileno())]
        child = subprocess.Popen(command, pass_fds=[listener.fileno()], env={"TOKEN": token})
        port = listener.getsockname()[1]
    try:
        yield f"http://127.0.0.1:{port}/{'sse' if transport == 'sse' else 'mcp'}"
    finally:
        child.kill()
        child.wait()


def test_three_third_party_servers_from_a_settings_file(tmp_path):
    (repo := tmp_path / "repo").mkdir()
    subprocess.run(["git", "init", "-q", repo], check=True)
    commands = {"time": [], "git": [], "filesystem": [repo]}
    commands = {name: list(map(str, installed(name) + args)) for name, args in commands.items()}
    servers = {name: {"command": first, "args": rest} for name, (first, *rest) in commands.items()}
    (settings := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
    calls = [
        call("filesystem_write_file", path=str(repo / "note.txt"), content="Grüße"),
        call("git_git_status", repo_path=str(repo)),
        call("time_convert_time", time="12:00", **zones),
        call("time_get_current_time", timezone="Nowhere/Land"),
    ]
    with MCP.from_file(settings, approve=["write_file"]) as mcp:
        worker = agent(mcp, *calls)
        run = ab.run(worker, TASK)
        (item,) = run.pending
        assert item.tool == "filesystem_write_file" and not (repo / "note.txt").exists()
        run.approve(item.id)
        run = ab.run(worker, id=run.id)
    _, status, converted, wrong = results(run.result)
    assert (repo / "note.txt").read_text() == "Grüße" and "note.txt" in status
    assert "T21:00:00+09:00" in converted and "Nowhere/Land" in wrong

    # Replay starts nothing, also after the run has moved to a machine without these servers.
    care.pack(run.id, tmp_path / "pack")
    care.unpack(tmp_path / "pack", store=tmp_path / "other")
    care.gc(store=tmp_path / "other")
    absent = {name: {"command": "${NOT_SET}"} for name in servers}
    settings.write_text(json.dumps({"mcpServers": absent}))
    offline = agent(MCP.from_file(settings, approve=["write_file"]))
    assert ab.replay(offline, run.id, store=tmp_path / "other").result == run.result


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_an_http_server(transport):
    with served(transport, "open-sesame") as url:
        with MCP(url, headers={"Authorization": ab.Secret("Bearer open-sesame")}) as mcp:
            assert use(mcp, call("add", a=2, b=3)) == ["5"]
        with pytest.raises(ab.ToolError, match="401"), MCP(url) as mcp:
            offered(mcp)


def test_a_token_in_a_url_stays_secret(caplog, default_store):
    caplog.set_level(logging.DEBUG)
    shown = []

    def fails(mcp):
        with pytest.raises(ab.ToolError, match="127.0.0.1") as caught:  # noqa: RUF043
            ab.run(agent(mcp), TASK)
        shown.extend([repr(mcp), repr(caught.value), *traceback.format_exception(caught.value)])

    marks = ["marker-in-query", "marker-in-password", "markerinpath", "mrk"]
    tail = f"/{marks[2]}/mcp?api_key={marks[0]}&t={marks[3]}"
    fails(MCP(f"http://me:{marks[1]}@127.0.0.1:{free_port()}{tail}"))
    fails(MCP(f"http://127.0.0.1:{free_port()}{tail.replace('/mcp', '/sse')}"))
    with served("http", marks[0]) as url:
        fails(MCP(url.removesuffix("/mcp") + tail))
        mcp = MCP(f"{url}?api_key={marks[0]}&t={marks[3]}")
        assert use(mcp, call("add", a=1, b=1)) == ["2"]
    model = ScriptedModel(call("add", a=1, b=1), "Done.")
    with mcp:
        lost = ab.run(ab.Agent("Add.", model, tools=mcp), TASK)
    assert "was lost" in results(lost.result)[0] and "HTTP Request" in caplog.text
    shown += [caplog.text, repr(model.requests)]
    shown += [file.read_bytes().decode("latin-1") for file in default_store.glob("*.*")]
    assert [mark for mark in [*marks[:3], "t=mrk"] if mark in "".join(shown)] == []


async def test_servers_close_out_of_order_and_from_another_task():
    first, second = MCP(raw()), MCP(raw("stubborn"))
    pids = [results(await agent(mcp, call("pid")).acall(TASK))[0] for mcp in (first, second)]
    await asyncio.create_task(first.aclose())
    assert list(map(alive, pids)) == [False, True]
    await asyncio.gather(asyncio.to_thread(second.close), second.aclose())
    assert not alive(pids[1]) and asyncio.all_tasks() == {asyncio.current_task()}
    async with first:
        assert results(await agent(first, call("pid")).acall(TASK)) != pids[:1]


async def test_closing_ends_a_call_in_flight():
    mcp = MCP(raw(), repeatable=True)
    async with ab.stream(agent(mcp, [call("hang"), call("pid")]), TASK) as events:
        async for event in events:
            if (event.type, event.name) == ("tool_result", "pid"):
                await mcp.aclose()
    hung, pid = results(events.run.result)
    assert "was lost" in hung and not alive(pid)


def test_a_session_that_the_server_forgot_is_opened_again():
    sessions, calls = [], []

    def answer(request):
        message = request.body if request.raw else {}
        reply, method = {"jsonrpc": "2.0", "id": message.get("id")}, message.get("method")
        headers = {"content-type": "application/json"}
        if method == "initialize":
            sessions.append(str(len(sessions)))
            headers["mcp-session-id"], result = sessions[-1], mcp_servers.HELLO
        elif method == "tools/list":
            result = {"tools": [{"name": "ping", "inputSchema": {"type": "object"}}]}
        elif method == "tools/call" and request.headers["mcp-session-id"] == "1":
            calls.append(message)
            result = {"content": [{"type": "text", "text": "pong"}]}
        else:
            return Raw(
                status={"tools/call": 404, "notifications/initialized": 202}.get(method, 405)
            )
        return Raw({**reply, "result": result}, headers=headers)

    with closing(Provider()) as server, MCP(f"{server.url}/mcp") as mcp:
        server.answer = answer
        assert use(mcp, call("ping")) == ["pong"]
    assert (len(sessions), len(calls)) == (2, 1)


def test_one_server_serves_every_loop_and_ends_when_dropped():
    mcp = MCP(raw())
    pids = {results(asyncio.run(agent(mcp, call("pid")).acall(TASK)))[0] for _ in range(2)}
    workers = [agent(mcp, call("pid")) for _ in range(50)]
    (pid,) = pids | {results(one)[0] for one in ab.parallel(TASK, workers)}
    del mcp, workers
    deadline = time.monotonic() + 30
    while alive(pid) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.05)
    assert not alive(pid)


def test_a_program_that_never_closes_leaves_no_server():
    script = f"""
import anabranch as ab
from anabranch.testing import ScriptedModel, call
from anabranch.tools.mcp import MCP
worker = ab.Agent("Work.", ScriptedModel(call("pid"), "Done."), tools=MCP({raw("stubborn")}))
print(worker(ab.Session("Go.")).chunks[-2].text)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and not alive(done.stdout)


@pytest.mark.parametrize("mode, names", [("paged", ["first", "second"]), ("stuck", ["first"])])
def test_pages_of_tools(mode, names):
    with MCP(raw(mode)) as mcp:
        assert offered(mcp) == names


def test_endless_pages_are_refused():
    with pytest.raises(ab.ToolError, match="200 pages"), MCP(raw("endless")) as mcp:
        offered(mcp)


def test_two_servers_with_the_same_tool():
    one, two = (MCP(raw(mode), only=["list_issues"]) for mode in ("one", "two"))
    with one, two, MCP(raw("three"), name="my.tracker", only="list_issues") as named:
        names = offered([one, two, named])
        assert names == ["raw_list_issues", "raw2_list_issues", "my_tracker_list_issues"]
        answers = use([one, two, named], *map(call, names))
        assert [text.split()[0] for text in answers] == ["one", "two", "three"]
        own = ab.tool(lambda: "mine", name="list_issues")
        assert offered([one, own]) == ["raw_list_issues", "list_issues"]


def test_every_name_is_made_legal_and_distinct():
    with MCP(raw("odd")) as mcp:
        names = offered(mcp)
        assert len(set(names)) == 8 and all(map(LEGAL_NAME.fullmatch, names))
        assert len(set(use(mcp, *[call(name, a=1) for name in names]))) == 8


def test_results_and_failures():
    with MCP(raw("banner"), timeout=60) as mcp:
        names = ["picture", "data", "fail", "pay", "pid", "die", "pid"]
        session = agent(mcp, *map(call, names))(TASK)
    picture, data, failed, invalid, before, lost, after = session.chunks[2:-1:2]
    assert picture.text.startswith("banner picture") and picture.files[0].media_type == "image/png"
    assert data.text == '{"a":1}' and failed._data.detail.failed and "'amount'" in invalid.text
    assert "may or may not have taken effect" in lost.text and "out of memory" in lost.text
    assert int(before.text) != int(after.text)


def test_a_call_that_hangs_times_out():
    with MCP(raw(), timeout=0.2) as mcp:
        assert use(mcp, call("hang")) == ["Timed out after 0.2 seconds. It may have taken effect."]


def test_a_changed_list_is_read_again():
    with MCP(raw()) as mcp:
        use(mcp, call("grow"), call("pid"))
        assert "grown" in offered(mcp)


def test_a_predicate_sees_checked_arguments():
    with MCP(raw(), approve={"pay": lambda amount: amount > 10}) as mcp:
        worker = agent(mcp, *[call("pay", amount=amount) for amount in ("lots", 5, 50)])
        run = ab.run(worker, TASK)
        run.approve(run.pending[0].id, args={"amount": 20})
        invalid, small, changed = results(ab.run(worker, id=run.id).result)
    assert "integer" in invalid and small.endswith("5}") and changed.endswith('{"amount": 20}')


@pytest.mark.parametrize("repeatable", [False, ["hang"]])
def test_an_interrupted_call_waits_for_a_person_unless_repeatable(repeatable):
    with MCP(raw(), repeatable=repeatable) as mcp:
        worker = agent(mcp, call("hang"))
        offered(mcp)
        with pytest.raises(ab.BudgetExceeded):
            ab.run(worker, TASK, id="a", budget=ab.Budget(seconds=1.5))
    with MCP(raw(), repeatable=repeatable, timeout=0.1) as mcp:
        run = ab.run(agent(mcp), id="a", budget=ab.Budget())
    assert [item.kind for item in run.pending] == ([] if repeatable else ["unknown"])


def test_a_rerun_reuses_calls_only_of_the_same_server():
    def run(mode, **how):
        with MCP(raw(mode)) as mcp:
            return results(ab.run(agent(mcp, call("pid")), TASK, **how).result)

    first = run("one", id="a")
    assert run("one", reuse="a") == first
    with pytest.raises(ab.Diverged, match="redo"):
        run("two", reuse="a")


def test_a_server_gets_only_its_own_variables(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-the-provider")
    with MCP(raw(), env={"PLAIN": "an-ordinary-value", "GH_TOKEN": "ghp-of-the-server"}) as mcp:
        env = json.loads(use(mcp, call("env"))[0])
    assert (env["PLAIN"], env["GH_TOKEN"]) == ("an-ordinary-value", "[secret]")
    assert "OPENAI_API_KEY" not in env


def test_ordinary_words_are_not_taken_for_secrets():
    env = {"PGPASSWORD": "postgres", "AUTH_MODE": "read-only", "AUTHOR": "Ada Lovelace-King"}
    MCP(["server", "postgresql://postgres:postgres@db/app", "--api-key", "flag-key-1"], env=env)
    text = "postgres read-only Lovelace-King flag-key-1"
    assert use(ab.tool(lambda: text, name="read"), call("read")) == [
        text.replace("flag-key-1", "[secret]")
    ]


def test_a_server_that_is_mute_or_missing(monkeypatch):
    monkeypatch.setattr("anabranch.tools._mcp_client.CONNECT_SECONDS", 0.3)
    with pytest.raises(ab.ToolError, match="did not answer"):
        offered(MCP(raw("mute")))
    monkeypatch.undo()
    with pytest.raises(ab.ToolError, match="No such file or directory: no-such-server"):
        offered(MCP("no-such-server --flag"))


def test_a_run_resumes_once_its_server_starts():
    with pytest.raises(ab.ToolError, match=r"It wrote:\nBad token \[secret\]"):
        ab.run(agent(MCP(raw("crash"), env={"API_TOKEN": "a-bad-token"})), TASK, id="a")
    with MCP(raw()) as mcp:
        assert ab.run(agent(mcp, call("pid")), id="a").status == "done"


def test_a_misspelt_tool_in_an_option_is_refused():
    with (
        pytest.raises(ab.UsageError, match="approve names 'pya'"),
        MCP(raw(), approve="pya") as mcp,
    ):
        offered(mcp)


@pytest.mark.parametrize(
    "server, options, words",
    [
        ("", {}, "a URL, or a command"),
        (None, {}, "a URL, or a command"),
        ("a 'b", {}, "Give a list"),
        (["a", 1], {}, "text"),
        ("ws://host/mcp", {}, "https://"),
        ("mcp.json", {}, "from_file"),
        (Path("mcp.json"), {}, "from_file"),
        ("a", {"headers": {"A": "b"}}, "headers with a URL"),
        ("a", {"env": ["A"]}, "mappings"),
        ("a", {"timeout": 0}, "above zero"),
        ("a", {"approve": len}, "predicate"),
        ("a", {"aprove": True}, "no option"),
    ],
)
def test_wrong_arguments(server, options, words):
    with pytest.raises(ab.UsageError, match=words):
        MCP(server, **options)


def test_the_missing_extra_is_named():
    script = """
import sys; sys.modules.update(mcp=None)
import anabranch as ab
from anabranch.tools.mcp import MCP
try:
    ab.Agent("Work.", tools=MCP("server"))(ab.Session("Go."))
except ab.MissingExtra as error:
    print(error)
"""
    assert "[mcp]" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_a_connected_server_copies_and_pickles():
    with MCP(raw()) as mcp:
        worker = ab.Agent("Work.", ScriptedModel(using(ToolCall("env", "null"))), tools=mcp)
        first = results(worker(TASK))
        assert "PATH" in json.loads(first[0])
        with pickle.loads(pickle.dumps(mcp)) as other:
            assert use(other, call("env")) == first
        twin, its_server = copy.deepcopy((worker, mcp))
        with its_server:
            assert results(twin(TASK)) == first
    with MCP(raw(), env={"A": ab.Secret("a-long-secret")}) as mcp:
        assert repr(copy.deepcopy(mcp)) == repr(mcp)
