"""Instructions, resources, changing tools, questions and OAuth, against a server of the SDK's."""

import json
import logging
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import support
from mcp.client.oauth import BrowserAuth
from support.mcp_servers import raw

import anabranch as ab
from anabranch import _editions, audit
from anabranch.testing import ScriptedModel, call
from anabranch.tools.mcp import MCP

TASK = ab.Session("Go.")
SHOP = [sys.executable, "-P", str(Path(support.__file__).with_name("mcp_shop.py"))]


class Log:
    def __init__(self, folder):
        self.path = folder / "log"
        self.path.touch()

    def take(self):
        lines = self.path.read_text().splitlines()
        self.path.write_text("")
        return lines


@contextmanager
def served(mode, log):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd = listener.fileno()
        child = subprocess.Popen([*SHOP, mode, log.path, str(fd)], pass_fds=[fd])
        port = listener.getsockname()[1]
    try:
        yield f"http://127.0.0.1:{port}/mcp"
    finally:
        child.kill()
        child.wait()


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return Log(tmp_path_factory.mktemp("shop"))


@pytest.fixture(autouse=True)
def empty_log(log):
    log.take()


@pytest.fixture(scope="module")
def url(log):
    with served("http", log) as url:
        yield url


@pytest.fixture(scope="module")
def old(log):
    with MCP([*SHOP, "old", log.path]) as mcp:
        yield mcp


@pytest.fixture(params=["2026", "2025"])
def shop(request):
    if request.param == "2025":
        yield request.getfixturevalue("old")
    else:
        with MCP(request.getfixturevalue("url")) as mcp:
            yield mcp


def agent(tools, *turns):
    return ab.Agent("Work.", ScriptedModel(*turns, "Done."), name="worker", tools=tools)


def results(session):
    return [chunk.text for chunk in session.chunks if chunk.kind == "tool_result"]


def first_request(tools):
    model = ScriptedModel("Done.")
    ab.Agent("Work.", model, tools=tools)(TASK)
    return model.requests[0]


def names(request):
    return {spec.name for spec in request.tools}


def answered(worker, run, value):
    (item,) = run.pending
    assert item.kind == "question"
    run.answer(item.id, value, by="ada")
    return ab.run(worker, id=run.id)


def test_instructions_reach_the_model_once(shop):
    assert first_request(shop).instructions == (
        "Work.\n\nThe MCP server shop says this about its tools:\nPrices are in cents."
    )


def test_instructions_and_resources_can_be_left_out(url):
    with MCP(url, instructions=False, only=["order"]) as mcp:
        request = first_request(mcp)
    assert request.instructions == "Work." and names(request) == {"order"}


def test_a_run_of_the_first_edition_gets_neither(url):
    with MCP(url) as mcp:
        assert "read_resource" in names(first_request(mcp))
        token = _editions.in_force.set(_editions.edition(1))
        try:
            request = first_request(mcp)
        finally:
            _editions.in_force.reset(token)
    assert request.instructions == "Work." and "read_resource" not in names(request)


def test_resources_are_listed_read_and_replayed(shop):
    uris = ["shop://terms", "shop://photos/hat", "shop://nothing"]
    calls = [call("list_resources"), *[call("read_resource", uri=uri) for uri in uris]]
    run = ab.run(agent(shop, *calls), TASK)
    listed, terms, _, missing = results(run.result)
    assert listed == "shop://terms | terms | The small print.\nshop://photos/{item} | photo"
    assert terms == "No refunds." and "shop://nothing" in missing
    assert [file.media_type for chunk in run.result.chunks for file in chunk.files] == ["image/png"]
    assert ab.replay(agent(MCP(["not-installed"])), run.id).result == run.result


def test_a_result_may_lack_content():
    with MCP(raw()) as mcp:
        assert results(agent(mcp, call("data", bare=True))(TASK)) == ['{"a":1}']


def test_an_agent_gets_the_tools_that_its_own_call_brought(log):
    with served("http", log) as url, MCP(url) as mcp, MCP(url) as bystander:
        assert "gift_wrap" not in names(first_request(bystander))
        run = ab.run(agent(mcp, call("open_counter"), call("gift_wrap")), TASK)
        assert results(run.result) == ["Open.", "Wrapped."]
        assert "gift_wrap" in names(first_request(bystander))
    assert ab.replay(agent(MCP(["not-installed"])), run.id).result == run.result
    with MCP(raw()) as mcp:
        turns = call("grow"), call("pid"), call("grown")
        assert results(agent(mcp, *turns)(TASK))[-1] == "grown grown {}"


def test_questions_pause_the_run_and_the_tool_works_once(shop, log):
    worker = agent(shop, call("tailor", item="coat"))
    run = ab.run(worker, TASK)
    (item,) = run.pending
    assert (item.tool, item.args) == ("tailor", {"item": "coat"})
    assert item.question.endswith("asks: Which size of coat?")
    with pytest.raises(ab.UsageError, match="integer"):
        run.answer(item.id, {"size": "large"})
    assert ab.run(worker, id=run.id).pending == [item] and log.take() == []
    run = answered(worker, run, {"size": 40})
    assert run.pending[0].question.endswith("Which colour in size 40?")
    run = answered(worker, run, {"colour": "red"})
    assert results(run.result) == ["red coat"] and log.take() == ["tailored coat red"]
    assert ab.replay(agent(MCP(["not-installed"])), run.id).result == run.result
    assert "answered The MCP server" in str(audit.why(run))


def test_a_person_declines(shop, log):
    worker = agent(shop, call("order", item="hat"))
    run = ab.run(worker, TASK)
    run.reject(run.pending[0].id)
    (result,) = results(ab.run(worker, id=run.id).result)
    assert "decline" in result and log.take() == []


def test_a_bare_call_dismisses_the_question(shop, log, caplog):
    (result,) = results(agent(shop, call("order", item="hat"))(TASK))
    assert "cancel" in result and log.take() == [] and "ab.run" in caplog.text


def test_a_page_to_visit(shop, log):
    worker = agent(shop, call("pay"))
    run = ab.run(worker, TASK)
    assert run.pending[0].question.endswith("https://pay.example/7?a=b")
    paid = Path(f"{log.path}.paid")
    paid.touch()
    run = answered(worker, run, True)
    paid.unlink()
    assert results(run.result) == ["Paid."]


def test_each_question_goes_to_the_run_whose_call_asked(shop, log):
    def order(item):
        worker = agent(shop, call("order", item=item))
        run = ab.run(worker, TASK)
        if run.status == "paused":
            assert run.pending[0].question.endswith(f"of {item}?")
            run = answered(worker, run, {"size": len(item)})
        return results(run.result)[0]

    items = ["a" * size for size in range(1, 7)]
    with ThreadPoolExecutor(len(items)) as pool:
        outcomes = dict(zip(items, pool.map(order, items), strict=True))
    made = [item for item, text in outcomes.items() if "again, alone" not in text]
    assert made and sorted(log.take()) == sorted(f"ordered {item} {len(item)}" for item in made)


FLOW = """
import sys
import anabranch as ab
from anabranch.testing import ScriptedModel, call
from anabranch.tools.mcp import MCP

def reply(request):
    return "Done." if len(request.messages) > 1 else call({tool!r}, item="hat")

flow = ab.Agent("Work.", ScriptedModel(reply), name="worker", tools=MCP({url!r}))
"""


def command(*words):
    return [sys.executable, "-m", "anabranch", *map(str, words)]


def test_the_answer_is_given_in_another_process(url, log, tmp_path):
    (flow := tmp_path / "flow.py").write_text(FLOW.format(tool="order", url=url))
    start = command("run", f"{flow}:flow", "Go.", "--id", "a")
    paused = subprocess.run(start, capture_output=True, text=True)
    assert "Which size of hat?" in paused.stdout + paused.stderr
    ab.load_run("a").answer(ab.load_run("a").pending[0].id, {"size": "seven"})
    worker = agent(MCP(url))
    run = ab.run(worker, id="a")
    assert "does not fit" in run.pending[0].question
    assert results(answered(worker, run, {"size": 7}).result) == ["hat in 7"]
    assert log.take() == ["ordered hat 7"]


def test_a_kill_after_the_answer_leaves_the_outcome_to_a_person(url, log, tmp_path):
    (flow := tmp_path / "flow.py").write_text(FLOW.format(tool="order_slowly", url=url))
    worker = agent(MCP(url), call("order_slowly", item="hat"))
    run = ab.run(worker, TASK)
    run.answer(run.pending[0].id, {"size": 7})
    child = subprocess.Popen(command("resume", run.id, "--flow", f"{flow}:flow"))
    while not log.take():
        assert child.poll() is None
        time.sleep(0.05)
    child.kill()
    child.wait()
    (item,) = ab.run(worker, id=run.id).pending
    assert item.kind == "unknown" and log.take() == []


@pytest.mark.parametrize(("mode", "repeatable"), [("stdio", False), ("old", False), ("old", True)])
def test_a_server_that_has_restarted_has_forgotten_the_call(mode, repeatable, log):
    with MCP([*SHOP, mode, log.path], repeatable=repeatable) as mcp:
        worker = agent(mcp, call("tailor", item="coat"))
        run = answered(worker, ab.run(worker, TASK), {"size": 40})
        mcp.close()
        run = answered(worker, run, {"colour": "red"})
        if not repeatable:
            (item,) = ab.run(worker, id=run.id).pending
            assert item.kind == "unknown" and "forgotten" in item.question and log.take() == []
            run.approve(item.id)
            run = ab.run(worker, id=run.id)
    assert results(run.result) == ["red coat"] and log.take() == ["tailored coat red"]


def test_arguments_in_headers_on_a_connection_that_has_listed_nothing(url):
    with MCP(url, approve=True) as mcp:
        worker = agent(mcp, call("stock", region="EU"))
        run = ab.run(worker, TASK)
        mcp.close()
        run.approve(run.pending[0].id)
        assert results(ab.run(worker, id=run.id).result) == ["Plenty in EU."]


def test_oauth_signs_in_once_refreshes_and_records_no_token(log, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "mcp")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr("webbrowser.open", lambda url: httpx.get(url, follow_redirects=True))
    store = tmp_path / "store"

    def whoami(mcp):
        with mcp:
            return results(ab.run(agent(mcp, call("whoami")), TASK, store=store).result)

    with served("oauth", log) as url:
        with pytest.raises(ab.ToolError, match='auth="oauth"'):
            whoami(MCP(url))
        assert whoami(MCP(url, auth="oauth")) == ["You are [secret]."]
        assert log.take() == ["sign-in"]

        log.path.write_text("revoke\n")
        settings = tmp_path / "mcp.json"
        settings.write_text(json.dumps({"mcpServers": {"": {"url": url, "Auth": "OAuth"}}}))
        assert whoami(MCP.from_file(settings)) == ["You are [secret]."]
        assert log.take() == ["revoke", "refresh"]

        async def no_browser(url):
            raise OSError("no display")

        with pytest.raises(ab.ToolError, match="Signing in failed"):
            whoami(MCP(url, auth=BrowserAuth("Test", open_url=no_browser)))
    stored = b"".join(path.read_bytes() for path in store.rglob("*") if path.is_file())
    assert b"You are" in stored and b"access-" not in stored and "access-" not in caplog.text


def test_auth_that_is_not_one():
    with pytest.raises(ab.UsageError, match="A token goes in its headers"):
        MCP("http://127.0.0.1/mcp", auth="Bearer abc")
    with pytest.raises(ab.UsageError, match="auth and headers with a URL"):
        MCP(raw(), auth="oauth")
