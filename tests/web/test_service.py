"""The routes of `anabranch serve`, against one server process."""

import base64
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support.service import FLOW, TOKEN, Service, calls, read_until

import anabranch as ab
from anabranch._cli import main
from anabranch.testing import ScriptedModel


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service")) as service:
        yield service.start("--max-body", "100000", "--budget", "requests=4")


def count(service):
    return len(ab.list_runs(store=service.store))


def test_a_run_takes_files_inline_and_gives_them_back(service):
    binary = {"base64": base64.b64encode(bytes(range(256))).decode()}
    reply = service.post("Hello", files={"a/b.txt": "text", "c.bin": binary})
    id = reply.json()["id"]
    assert (reply.status_code, reply.headers["location"]) == (201, f"/runs/{id}")
    run = service.rest(id)
    result = run["result"]
    assert (result["text"], result["output"]) == ("Heard: Hello", "Heard: Hello")
    assert (result["changed"], result["deleted"]) == (["seen.txt"], [])
    assert (run["flow"], run["usage"]["input_tokens"], run["error"]) == ("Desk", 100, None)
    assert service.http.get(f"/runs/{id}/files/seen.txt").text == "a/b.txt c.bin"
    assert service.http.get(f"/runs/{id}/files/a/b.txt").text == "text"
    assert service.http.get(f"/runs/{id}/files/c.bin").content == bytes(range(256))
    for path in ("a", "nothing", "%2e%2e/ledger", str(service.folder / "ledger")):
        assert service.http.get(f"/runs/{id}/files/{path}").status_code == 404
    assert ab.load_run(id, store=service.store).result.id == result["id"]
    assert json.loads(service.command("show", id, "--json").stdout)["budget"] == {"requests": 4}


def test_an_attachment_reaches_the_model(service):
    content = base64.b64encode(b"\x89PNG and so on").decode()
    image = {"name": "a.png", "media_type": "image/png", "base64": content}
    service.rest(service.begin("Look", attachments=[image]))
    assert f"data:image/png;base64,{content}" in json.dumps(service.model.last)


def test_one_key_starts_one_run(service):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: service.post("book once", key="k/1"), range(8)))
    assert sorted(reply.status_code for reply in replies) == [200] * 7 + [201]
    (id,) = {reply.json()["id"] for reply in replies}
    done = service.rest(id)
    assert service.post("book once", key="k/1").json() == done
    assert service.ledger.count("booked once") == 1
    for other in ({"prompt": "book twice"}, {"prompt": "book once", "files": {"a": ""}}):
        conflict = service.post(key="k/1", **other)
        assert conflict.status_code == 409 and "another body" in conflict.json()["error"]
    assert service.post("book once", key="k/2").json()["id"] != id


def test_a_failed_run_is_not_tried_again_by_its_key(service):
    id = service.post("fail", key="failing").json()["id"]
    failed = service.rest(id, "failed")
    assert failed["error"] == "ValueError: no such luck"
    assert service.post("fail", key="failing").json() == failed
    assert service.events(id)[-1].json() == failed
    assert service.http.get(f"/runs/{id}/files/seen.txt").status_code == 409


def test_a_workflow_that_exits_leaves_the_server_up(service):
    id = service.begin("exit")
    assert "SystemExit" in service.rest(id, "failed")["error"]
    service.rest(service.begin("Hello"))


def test_a_stream_goes_through_a_pause_and_resumes_from_any_id(service):
    id = service.begin("pay 5")
    with service.follow(id) as events:
        seen = read_until(events, "status", status="paused")
        (item,) = seen[-1].json()["pending"]
        assert (item["kind"], item["tool"], item["args"]) == ("approval", "pay", {"amount": 5})
        assert service.settle(id, item, args={"amount": "many"}).status_code == 400
        assert service.settle(id, item, "answer", value=1).status_code == 400
        settled = service.settle(id, item, args={"amount": 6}, by="ann").json()
        assert settled["status"] in ("running", "done") and not settled["pending"]
        seen += events
    assert service.settle(id, item).status_code == 404
    assert seen[-1].json() == service.rest(id)
    stored = [(e.id, e.event, e.data) for e in seen if e.event in ("call", "settled")]
    assert [name for _, name, _ in stored] == ["call", "settled", "call", "call"]
    assert json.loads(stored[0][2])["calls"] == [{"tool": "pay", "args": '{"amount": 5}'}]
    assert json.loads(stored[1][2]) == {"id": item["id"], "action": "approve", "by": "ann"}
    assert "paid 6" in service.ledger and "paid 5" not in service.ledger
    for at, (last, *_) in enumerate(stored):
        *rest, end = service.events(id, last)
        assert [(e.id, e.event, e.data) for e in rest] == stored[at + 1 :]
        assert end.json()["status"] == "done"


def test_text_stays_inside_its_event(service):
    prompt = "a\n\nevent: status\nid: 99\ndata: {}\r\r\u2028\0é"
    events = service.events(service.begin(prompt))
    assert calls(events) == [("model", f"Heard: {prompt}")]
    assert "99" not in {event.id for event in events}


def test_a_question_is_answered_with_a_typed_value(service):
    id = service.begin("ask")
    (item,) = service.rest(id, "paused")["pending"]
    assert (item["question"], item["schema"]) == ("How many?", {"type": "integer"})
    assert service.events(id, follow=False)[-1].json()["pending"] == [item]
    assert service.settle(id, item, "answer", value="several").status_code == 400
    for value in ("NaN", '"\\ud800"', "[" * 500 + "]" * 500):
        body = f'{{"action": "answer", "value": {value}}}'
        headers = {"content-type": "application/json"}
        where = f"/runs/{id}/pending/{item['id']}"
        assert service.http.post(where, content=body, headers=headers).status_code == 422
    service.settle(id, item, "answer", value=3).raise_for_status()
    assert service.rest(id)["result"]["output"] == 3


def test_two_items_settled_at_once_both_count(service):
    id = service.begin("both")
    first, second = service.rest(id, "paused")["pending"]
    service.settle(id, first).raise_for_status()
    service.settle(id, second, "reject", reason="too much").raise_for_status()
    service.rest(id)
    paid = [line for line in service.ledger if line in ("paid 1", "paid 2")]
    assert paid == [f"paid {first['args']['amount']}"]
    assert any("too much" in (e.json().get("error") or "") for e in service.events(id))


@pytest.mark.parametrize("where", ["viewer", "command line"])
def test_a_run_goes_on_when_it_is_settled_elsewhere(service, where):
    id = service.begin("pay 7")
    (item,) = service.rest(id, "paused")["pending"]
    if where == "viewer":
        word = {"run": id, "id": item["id"], "action": "approve"}
        service.http.post("/viewer/settle", json=word).raise_for_status()
    else:
        assert main(["approve", id, item["id"], "--store", service.store]) == 0
    assert service.rest(id)["result"]["text"] == "Heard: paid 7"


def test_a_run_that_another_process_executes_can_be_followed(service):
    @ab.workflow
    def mine(session):
        return ab.Agent("Help.")(ab.ask(session, "Go on?"))

    options = {"id": "made here", "store": service.store, "model": ScriptedModel("Gone on.")}
    run = ab.run(mine, ab.Session("Hello"), **options)
    with service.follow(run.id) as events:
        (item,) = read_until(events, "status", status="paused")[-1].json()["pending"]
        # It is not the service's to resume.
        assert service.settle(run.id, item, "answer", value="yes").json()["status"] == "paused"
        ab.run(mine, **options)
        assert calls(events) == [("ask", "yes"), ("model", "Gone on.")]


def test_cancelling(service):
    paused, running = service.begin("ask"), service.begin("slow")
    service.rest(paused, "paused")
    for id in (paused, running):
        with service.follow(id) as events:
            assert service.http.post(f"/runs/{id}/cancel").status_code == 202
            assert list(events)[-1].json()["status"] == "cancelled"
        assert service.http.post(f"/runs/{id}/cancel").status_code == 202
    done = service.rest(service.begin("Hello"))["id"]
    assert service.http.post(f"/runs/{done}/cancel").status_code == 409
    assert service.http.post("/runs/nothing/cancel").status_code == 404


@pytest.mark.parametrize(
    "extra",
    [
        {"flow": "support.served:other"},
        {"sandbox": "local:unconfined"},
        {"model": "openai:other"},
        {"store": "elsewhere"},
        {"id": "mine"},
        {"budget": {"requests": 99}},
        {"files": "."},
        {"files": {"a": {"path": "ledger"}}},
        {"files": {"../a": ""}},
        {"files": {"/a": ""}},
        {"files": {".git/config": ""}},
        {"files": {"a": "", "a/b": ""}},
        {"files": {"a": {"base64": "é!"}}},
        {"attachments": ["ledger"]},
    ],
    ids=str,
)
def test_a_client_chooses_nothing_but_its_input(service, extra):
    before = count(service)
    reply = service.post("Hello", **extra)
    assert reply.status_code in (400, 422) and reply.json()["error"]
    assert count(service) == before


def test_a_large_request_is_refused(service):
    assert service.post("x" * 100_000).status_code == 413
    pieces = iter([b'{"prompt": "', *[b"x" * 10_000] * 11, b'"}'])
    assert service.http.post("/runs", content=pieces).status_code == 413


def test_all_but_the_health_checks_need_the_token(service):
    paths = service.http.get("/openapi.json").json()["paths"]
    assert {"/runs", "/runs/{id}/events", "/health/live", "/health/ready"} <= paths.keys()
    for given in ({}, {"authorization": f"Bearer {TOKEN}x"}):
        with httpx.Client(base_url=service.url, headers=given, trust_env=False) as stranger:
            for path, methods in {**paths, "/openapi.json": ["get"]}.items():
                for method in methods:
                    expected = 200 if path.startswith("/health/") else 401
                    assert stranger.request(method, path).status_code == expected, path


def test_the_token_reaches_no_workflow_record_or_log(service):
    assert service.rest(service.begin("token"))["result"]["text"] == "None"
    assert TOKEN not in service.printed + service.log


class Listening(BaseException):
    pass


@pytest.fixture
def serve(monkeypatch, capsys):
    """The command, stopped short of binding anything."""

    def create_server(address, **_):
        raise Listening(address)

    def run(*flags):
        return main(["serve", FLOW, *flags]), capsys.readouterr().err

    monkeypatch.setattr(socket, "create_server", create_server)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.delenv("ANABRANCH_TOKEN", raising=False)
    return run


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1", "127.0.0.1.example"])
def test_an_address_beyond_loopback_needs_a_token(serve, monkeypatch, host):
    code, said = serve("--host", host)
    assert code == 2 and "needs a token" in said and "ANABRANCH_TOKEN" in said
    monkeypatch.setenv("ANABRANCH_TOKEN", TOKEN)
    with pytest.raises(Listening):
        serve("--host", host)


@pytest.mark.parametrize("token", ["", " \n", "hunter2", "has a space in the middle"])
def test_a_weak_token_is_refused(serve, monkeypatch, token):
    monkeypatch.setenv("ANABRANCH_TOKEN", token)
    code, said = serve()
    assert code == 2 and "16 to 512" in said and "hunter2" not in said


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--token-file", "nothing"], "nothing"),
        (["--max-runs", "0"], "above zero"),
        (["--grace", "-1"], "whole number"),
        (["--name", "a/b"], "--name"),
        (["--sandbox", "nothing"], "nothing"),
        (["--model", "nothing:m"], "nothing"),
        (["--temporal", "nothing"], "HOST:PORT"),
    ],
)
def test_wrong_flags_are_refused_before_it_listens(serve, flags, words):
    code, said = serve(*flags)
    assert code == 2 and words in said
