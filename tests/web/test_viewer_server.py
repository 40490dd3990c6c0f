"""The viewer's server, over real HTTP: its guards, and what it makes of bad input."""

import http.client
import json
import random
import socket
import time
from urllib.parse import quote, urlencode, urlsplit

import jsonschema
import pytest
from support import audited
from support.chromium import viewer

import anabranch as ab
from anabranch import audit
from anabranch._web import serve_viewer
from anabranch.evals import Case, evaluate
from anabranch.optim import optimize
from anabranch.stores import care
from anabranch.testing import ScriptedModel


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("viewer") / "store"
    audited.release(store)
    audited.hostile(store, id="hostile")
    ab.Thread("chat", store=store).send(ab.Agent("Chat.", audited.priced(lambda *_: "Hi.")), "Hi.")
    agent = ab.Agent("Agree.", audited.priced(lambda *_: "Yes."))
    cases = [Case(str(n)) for n in range(4)]
    evaluate(agent, cases, lambda result, case: 1, id="report", store=store)
    optimize(agent, cases, lambda result, case: 1, id="search", store=store)
    return store


@pytest.fixture(scope="module")
def address(store):
    with viewer(store) as address:
        yield urlsplit(address)


@pytest.fixture
def ask(address):
    right = address.query.removeprefix("token=")

    def ask(path, body=None, *, token=right, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= {"authorization": f"Bearer {token}"} if token else {}
        headers["content-type"] = "application/json"
        connection = http.client.HTTPConnection(address.netloc)
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        response.body = response.read()
        connection.close()
        return response

    return ask


@pytest.fixture
def described(ask):
    return json.loads(ask("/openapi.json").body)


def test_every_route_needs_the_token(ask, address, described):
    assert address.hostname == "127.0.0.1"
    for path in ["/", "/openapi.json", "/static", *described["paths"]]:
        for token in None, "wrong", "é", address.query[6:-1]:
            assert ask(path, token=token).status == 401
    assert ask(f"/?{address.query}", token=None).status == 200
    assert ask(f"/viewer/settle?{address.query}", "{}", token=None).status == 401
    for escape in "../viewer/runs", "..%2fguards.py", "%2e%2e/viewer/runs":
        assert ask(f"/static/{escape}", token=None).status == 404


def test_other_hosts_and_origins_are_refused(ask, address):
    for headers in [
        {"host": "rebound.example"},
        {"host": f"127.0.0.1.rebound.example:{address.port}"},
        {"host": ""},
        {"origin": "http://other.example"},
        {"origin": f"http://127.0.0.1:{address.port + 1}"},
        {"origin": "null"},
        {"sec_fetch_site": "cross-site", "sec_fetch_mode": "no-cors"},
    ]:
        for path in "/viewer/runs", "/static/main.js":
            assert ask(path, **headers).status == 403, headers
    local = f"localhost:{address.port}"
    assert ask("/viewer/runs", host=local, origin=f"http://{local}").status == 200


def test_every_reply_forbids_foreign_content(ask):
    for response in ask("/"), ask("/nothing"), ask("/", token=None):
        assert "default-src 'none'" in response.getheader("content-security-policy")
        assert response.getheader("referrer-policy") == "no-referrer"
        assert response.getheader("access-control-allow-origin") is None


def test_replies_fit_their_schemas(ask, described, store):
    run = ab.load_run("release", store=store)
    call = next(call.id for call in audit.timeline(run).calls if call.kind == "model")
    subjects = {
        "/viewer/compare": {"a": "release", "b": "hostile"},
        "/viewer/evaluation": {"id": "report"},
        "/viewer/reports": {"a": "report", "b": "report"},
        "/viewer/optimisation": {"id": "search"},
    }
    for path, methods in described["paths"].items():
        content = methods.get("get", {}).get("responses", {}).get("200", {}).get("content", {})
        if "application/json" not in content:
            continue
        schema = {**content["application/json"]["schema"], "components": described["components"]}
        nodes = audit.lineage(run).nodes if path == "/viewer/node" else [run.result]
        for node in nodes:
            query = {"run": "release", "node": node.id, "path": "calc.py", "call": call}
            response = ask(f"{path}?{urlencode(subjects.get(path, query))}&name=chat")
            assert response.status == 200, path
            jsonschema.Draft202012Validator(schema).validate(json.loads(response.body))
    exported = ask("/viewer/export?run=release&format=mermaid").body.decode()
    assert exported == audit.lineage(run).to_mermaid()


def test_no_query_is_a_server_error(ask, described):
    chance = random.Random(0)
    odd = ["", "%00", "%ff", "%ed%a0%80", "-1", "9" * 30, "../a", "/", ".git", "s2-", "s2-000000"]
    odd += ["a" * 5000, "calc.py", "calc.py/a", "parent", "jsonl", quote(audited.HOSTILE)]
    for path in [path for path, methods in described["paths"].items() if "get" in methods]:
        names = [parameter["name"] for parameter in described["paths"][path]["get"]["parameters"]]
        for value in odd:
            given = {name: value for name in names if chance.random() < 0.7 or len(names) < 3}
            if len(names) > 1:
                given["run"] = chance.choice(["release", "hostile"])
            query = "&".join(f"{name}={one}" for name, one in given.items())
            assert ask(f"{path}?{query}").status in (200, 400, 404, 422), (path, query)


def test_a_bad_settlement_changes_nothing(ask, store):
    run = ab.load_run("hostile", store=store)
    good = {"run": run.id, "id": run.pending[0].id, "action": "approve"}
    texts = ["{", "[]", "NaN", "[" * 5000, "\ud800", "7"]
    changes = [{"json_text": text} for text in texts]
    changes += [{name: value} for name in good for value in ("\ud800", "\0", None, float("nan"))]
    changes += [{"action": "answer"}, {"action": "answer", "json_text": "1"}, {"args": {}}]
    for body in [b"\xff", b"", b"[" * 100_000, *(json.dumps(good | one) for one in changes)]:
        response = ask("/viewer/settle", body)
        assert 400 <= response.status < 500 and json.loads(response.body)["error"], body[:200]
    assert ask("/viewer/settle", json.dumps(good | {"reason": "x" * (1 << 20)})).status == 413
    assert len(run.pending) == 1


def test_an_id_that_is_used_again_shows_the_new_run(ask, store):
    for text in "First.", "Second.":
        flow = ab.Agent("Say.", ScriptedModel(text))
        ab.run(flow, ab.Session("Go."), id="twice", store=store)
        deadline = time.monotonic() + 60
        while text not in (seen := ask("/viewer/lineage?run=twice").body.decode()):
            assert time.monotonic() < deadline
        assert len(json.loads(seen)["nodes"]) == 2
        care.remove("twice", store=store)


def test_a_port_that_is_taken(store):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port in taken.getsockname()[1], 70_000:
            with pytest.raises(ab.UsageError, match="another --port"):
                serve_viewer(store, port)
