"""The service's own routes for threads, mounted under a prefix in a user's application."""

import asyncio
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.testclient import TestClient
from support import hosted, until
from support.desk import Customer, streamed, texts
from support.postgres import postgres, postgres_url  # noqa: F401
from support.service import AUTH, TOKEN
from support.shop import Shop

import anabranch as ab
from anabranch import web
from anabranch._run.order import known_models
from anabranch.testing import ScriptedModel, call

PAY = 'pay {"amount": 5}'


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Shop(tmp_path_factory.mktemp("shop")) as shop:
        yield shop.host()


@pytest.fixture
def ada(shop):
    return Customer(shop, "ada")


def test_a_turn_streams_its_text_and_calls_and_is_read_back_the_same(ada):
    events = ada.stream("one", 'book {"label": "x"}')
    turn = events[-1][1]
    assert events[0] == ("start", {"id": turn["id"]})
    assert streamed(events) == texts(turn) == ["On it.", "Done."]
    calls = [data for name, data in events if name == "tool"]
    assert [(call["state"], call["result"]) for call in calls][-1] == ("done", "booked x")
    assert calls[-1] in turn["parts"]
    assert ada.get("/threads/one")["turns"] == [turn]
    assert ada.get(f"/runs/{turn['id']}")["result"]["text"] == "Done."
    assert ada.ask("GET", f"/runs/{turn['id']}/files/owner.txt").text == "ada's request"


def test_without_a_stream_it_answers_at_once_and_a_key_gets_the_same_turn(ada):
    def send(prompt):
        return ada.ask(
            "POST", "/threads/keyed/turns", {"prompt": prompt}, **{"idempotency-key": "k"}
        )

    first = send("hi")
    assert first.status_code == 201
    assert first.headers["location"] == f"/v1/agent/runs/{first.json()['id']}"
    ada.rest("keyed")
    assert send("hi").json()["id"] == first.json()["id"]
    assert send("other").status_code == 409
    assert ada.history("keyed") == [("hi", "Echo hi.")]


def test_a_dropped_connection_does_not_stop_the_turn_and_the_client_catches_up(shop, ada):
    with ada.events("POST", "/threads/drop/turns", {"prompt": "slow"}) as events:
        assert next(data for name, data in events if name == "text")["text"] == "Half"
    assert ada.ask("POST", "/threads/drop/turns", {"prompt": "more"}).status_code == 409
    with ada.events("GET", "/threads/drop/events") as events:
        early = [next(events), next(events)]
        assert streamed(early) == ["Half"]
        shop.model.release()
        assert streamed([*early, *events]) == ["Half and whole."]
    assert streamed(ada.follow("drop")) == ["Half and whole."]


def test_of_sends_at_once_one_runs_and_the_others_are_refused(shop, ada):
    def send(_):
        return ada.ask("POST", "/threads/race/turns", {"prompt": "slow"}).status_code

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(send, range(6))) == [201, *[409] * 5]
    shop.model.release()
    ada.rest("race")
    assert ada.history("race") == [("slow", "Half and whole.")]


def test_editing_and_regenerating_are_forks(shop, ada):
    first, second, third = (ada.say("edit", word) for word in ("a", "b", "c"))
    again = ada.say("edit", replaces=third["id"])
    assert again["id"] != third["id"]
    assert [said for said, _ in ada.history("edit")] == ["a", "b", "c"]
    ada.say("edit", "B", replaces=second["id"])
    assert [said for said, _ in ada.history("edit")] == ["a", "B"]
    assert [m["content"] for m in shop.model.requests[-1].body["messages"]].count("b") == 0

    ada.say("side", "d", after=third["id"])
    ada.say("side-of-side", "A", replaces=first["id"])
    assert [said for said, _ in ada.history("side")] == ["a", "b", "c", "d"]
    assert [said for said, _ in ada.history("side-of-side")] == ["A"]
    assert [said for said, _ in ada.history("edit")] == ["a", "B"]
    foreign = {"prompt": "x", "after": ada.rest("side")["id"]}
    assert ada.ask("POST", "/threads/edit/turns", foreign).status_code == 409

    names = [line["name"] for line in ada.get("/threads?limit=2")["threads"]]
    assert names == ["side-of-side", "side"]
    assert ada.get("/threads?limit=1&before=side")["threads"][0]["name"] == "edit"


def test_a_message_while_an_approval_waits(shop, ada):
    waiting = ada.say("wait", PAY)
    assert ada.ask("POST", "/threads/wait/turns", {"prompt": "hi"}).status_code == 409
    assert ada.settle(waiting, args={"amount": 500}).status_code == 400
    assert ada.say("wait", "hi", pending="reject")["status"] == "done"
    assert "did not happen" in str(shop.model.requests[-1].body)
    assert ada.settle(waiting).status_code == 404
    assert ada.history("wait") == [(PAY, "On it."), ("hi", "Echo hi.")]


def test_a_secret_that_the_workflow_says_is_not_shown(ada):
    events = ada.stream("token", "token")
    assert len(streamed(events)) == 1
    assert TOKEN not in str(events) + str(ada.get("/threads/token"))


def test_a_word_is_recorded_as_the_users_own(shop, ada):
    waiting = ada.say("word", PAY)
    assert ada.settle(waiting, "reject", by="the boss").status_code == 200
    assert [part.get("state") for part in ada.rest("word")["parts"]] == [None, "rejected", None]
    assert [e.json()["by"] for e in shop.events(waiting["id"]) if e.event == "settled"] == ["ada"]


def test_a_private_tool_is_for_operators_to_see_and_approve(shop, ada):
    turn = ada.say("private", 'waive {"amount": 9}')
    assert (turn["status"], turn["pending"], texts(turn)) == ("paused", [], ["On it."])
    refusal = ada.ask("POST", "/threads/private/turns", {"prompt": "hi"})
    assert refusal.status_code == 409 and "waits for an operator" in refusal.text
    seen = shop.http.get("/threads/ada/private").json()["turns"][0]
    assert ada.settle(seen).status_code == 404
    assert shop.settle(turn["id"], seen["pending"][0]).status_code == 200
    assert "waive" not in str([data for _, data in ada.follow("private")][1:-1])
    assert shop.ledger[-1] == "waived 9 for ada's request"


def test_an_approval_behind_the_scenes_shows_only_the_call(ada):
    turn = ada.say("inner", 'payer {"task": "pay {\\"amount\\": 7}"}')
    assert [(part["name"], part["args"]) for part in turn["parts"]] == [("pay", {"amount": 7})]
    ada.settle(turn)
    assert texts(ada.rest("inner")) == ["On it.", "Done."]


def test_a_user_is_not_told_why_something_failed_and_can_resume(shop, ada):
    assert ada.say("crash", "crash {}")["parts"][1]["state"] == "failed"
    shop.is_down = True
    turn = ada.say("fail", 'book {"label": "once"}')
    shop.is_down = False
    assert (turn["status"], turn["error"]) == ("failed", "Something went wrong. Try again.")
    assert "BACKSTAGE" in shop.read(turn["id"])["error"]
    with ada.events("GET", f"/runs/{turn['id']}/events") as events:
        assert [name for name, _ in events] == ["status"]
    assert ada.ask("POST", f"/runs/{turn['id']}/resume").status_code == 202
    assert texts(ada.rest("fail")) == ["On it.", "Done."]
    assert shop.ledger.count("booked once") == 1
    assert ada.ask("POST", f"/runs/{turn['id']}/resume").status_code == 409


def test_a_failed_turn_that_the_thread_has_left_behind_stays_failed(shop, ada):
    shop.is_down = True
    turn = ada.say("left", 'book {"label": "y"}')
    shop.is_down = False
    ada.say("left", "hi")
    assert "gone on" in ada.ask("POST", f"/runs/{turn['id']}/resume").json()["error"]
    assert [said for said, *_ in ada.history("left")] == ['book {"label": "y"}', "hi"]


def routes_of(app):
    def below(routes):
        for route in routes:
            if hasattr(route, "methods"):
                yield from ((method, route.path) for method in route.methods - {"HEAD"})
            else:
                yield from below(route.original_router.routes)

    return sorted(set(below(app.api.routes)))


def test_every_route_tells_the_wrong_user_what_it_would_if_there_were_nothing(
    shop, ada, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    done = ada.say("secret", "MARKER")
    paused = ada.say("secret", 'pay {"amount": 31337}')
    item = paused["pending"][0]["id"]
    before = ada.get("/threads/secret")
    nothing = f"shop-{'0' * 24}"

    def bodies(run, thread):
        part = {"type": "tool-pay", "state": "approval-responded"}
        part["approval"] = {"id": item, "approved": True}
        answer = {"id": run, "role": "assistant", "parts": [part]}
        resume = [{"interruptId": item, "status": "resolved", "payload": {"approved": True}}]
        call = {"name": "Shop", "arguments": {"thread": thread}}
        return {
            "/runs": [{"prompt": "x", "id": run}],
            "/runs/{id}/pending/{item}": [{"action": "approve"}],
            "/runs/{id}/cancel": [None],
            "/runs/{id}/resume": [None],
            "/threads/{name:path}/turns": [{"replaces": run}, {"prompt": "x", "after": run}],
            "/vercel": [{"id": thread, "messages": [answer]}],
            "/ag-ui": [{"threadId": thread, "runId": run, "messages": [], "resume": resume}],
            "/mcp": [{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}],
            "/viewer/settle": [{"run": run, "id": item, "action": "approve"}],
        }

    def attempts(user, method, route, run, thread):
        values = {"id": run, "item": item, "name": thread, "path": "owner.txt"}
        path = re.sub(r"\{(\w+)(:path)?\}", lambda found: values[found[1]], route)
        for body in bodies(run, thread)[route] if method == "POST" else [None]:
            reply = user.ask(method, f"{path}?run={run}&user=ada", body)
            assert "MARKER" not in reply.text and "31337" not in reply.text
            assert shop.store not in reply.text
            yield reply.status_code, reply.text.replace(run, "RUN").replace(thread, "THREAD")

    routes = routes_of(hosted.agent())
    assert len(routes) > 35
    open_to_all = {"/threads", "/vercel/{name}", "/vercel/{name}/stream"}
    for user in (Customer(shop, "bob"), Customer(shop, "ada/secret"), Customer(shop, "ad")):
        for method, route in routes:
            for thread, unused in (("secret", "unused"), ("ada%2Fsecret", "ada%2Funused")):
                expected = list(attempts(user, method, route, nothing, unused))
                for run in (done["id"], paused["id"]):
                    got = list(attempts(user, method, route, run, thread))
                    assert got == expected, (method, route)
                is_refused = all(400 <= status < 500 for status, _ in expected)
                assert is_refused or route in open_to_all or "/health/" in route, (method, route)
    assert ada.get("/threads/secret") == before
    assert "paid 31337" not in shop.ledger


def test_two_users_may_choose_the_same_names_and_keys(shop, ada):
    bob = Customer(shop, "bob")
    ids = set()
    for user, word in ((ada, "a"), (bob, "b")):
        for path in ("/threads/same/turns", "/runs"):
            ids.add(
                user.ask("POST", path, {"prompt": word}, **{"idempotency-key": "1"}).json()["id"]
            )
        user.rest("same")
        assert user.history("same") == [(word, f"Echo {word}.")]
    assert len(ids) == 4
    assert [line["name"] for line in bob.get("/threads")["threads"]] == ["same"]
    assert ab.Thread("bob/same", store=shop.store).tags["user"] == "bob"


def test_who_is_let_in(shop, ada):
    assert shop.http.get("/threads", headers={"authorization": ""}).status_code == 401
    assert Customer(shop, "banned").ask("GET", "/threads").json() == {"error": "No entry."}
    assert ada.ask("GET", "/").status_code == 403
    assert 'src="static/main.js"' in shop.http.get("/").text
    assert shop.http.get("/static/main.js", headers={"authorization": ""}).status_code == 200
    assert ada.ask("GET", "/threads", origin="https://other.example.com").status_code == 403
    invited = ada.ask("GET", "/threads", origin="https://app.example.com")
    assert invited.headers["access-control-allow-origin"] == "https://app.example.com"
    for body in ({}, {"prompt": "x", "replaces": "a", "after": "b"}):
        assert ada.ask("POST", "/threads/bad/turns", body).status_code == 400
    assert ada.ask("POST", "/threads/bad/turns", {"prompt": "x", "history": []}).status_code == 422
    assert ada.ask("GET", "/threads/bad").status_code == 404


@pytest.mark.parametrize("where", ["folder", "postgres"])
def test_a_turn_that_was_running_when_the_server_died_gets_its_users_deps(where, tmp_path, request):
    store = request.getfixturevalue("postgres_url") if where == "postgres" else None
    with Shop(tmp_path, store) as shop:
        shop.host()
        ada, bob = Customer(shop, "ada"), Customer(shop, "bob")
        ids = [
            u.ask("POST", "/threads/t/turns", {"prompt": "slow"}).json()["id"] for u in (ada, bob)
        ]
        until(lambda: len(shop.model.requests) == 2)
        shop.kill()
        shop.stalls = False

        shop.host()  # with no deps_for, each waits for its own user
        until(lambda: all("deps_for" in (shop.read(id)["error"] or "") for id in ids))
        assert texts(ada.rest("t")) == ["Echo slow."]
        assert ada.ask("GET", f"/runs/{ids[0]}/files/owner.txt").text == "ada's request"
        assert shop.read(ids[1])["status"] == "interrupted"
        shop.kill()

        shop.host("in_starlette", DEPS_FOR="1")  # and no request comes
        run = ab.load_run(ids[1], store=shop.store)
        until(lambda: run.status == "done")
        assert run.result.files["owner.txt"] == b"bob's record"


def test_a_mounted_service_lets_its_turns_end_when_the_host_is_stopped(tmp_path):
    with Shop(tmp_path) as shop:
        ada = Customer(shop.host(), "ada")
        paused = ada.say("paused", PAY)
        with (
            ada.events("GET", f"/runs/{paused['id']}/events") as endless,
            ada.events("POST", "/threads/t/turns", {"prompt": "slow"}) as events,
        ):
            until(lambda: len(shop.model.requests) == 2)
            shop.process.send_signal(signal.SIGTERM)
            until(lambda: shop.http.get("/health/ready").status_code == 503)
            refused = ada.ask("POST", "/threads/new/turns", {"prompt": "hi"})
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            shop.model.release()
            assert list(events)[-1][1]["status"] == "done"
            assert [name for name, _ in endless] == ["status"]
        shop.process.wait(100)


def test_a_test_client_works_with_and_without_a_lifespan(tmp_path):
    model = ScriptedModel(lambda request: "Hello.")
    app = web.app(ab.Agent("Hi.", model), authenticate=None, tokens=[TOKEN], store=tmp_path)
    headers = AUTH | {"accept": "text/event-stream"}

    def talk(client):
        for _ in range(2):
            reply = client.post("/threads/t/turns", json={"prompt": "Hi."}, headers=headers)
            assert '"status": "done"' in reply.text.replace('":"', '": "')

    with TestClient(app) as client:
        talk(client)
    talk(TestClient(app))
    assert len(ab.Thread("t", store=tmp_path).runs) == 4


async def test_a_host_that_is_cancelled_lets_its_runs_end(tmp_path):
    posted, began, is_cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @ab.workflow
    async def slow(session):
        began.set()
        await is_cancelled.wait()
        await asyncio.sleep(0.3)
        return session

    app = web.app(slow, authenticate=None, tokens=[TOKEN], store=tmp_path, grace=200)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), headers=AUTH)

    async def host():
        async with app.lifespan(), client:
            await client.post("http://127.0.0.1/runs", json={"prompt": "Go."})
            posted.set()
            await asyncio.Event().wait()

    hosting = asyncio.ensure_future(host())
    await asyncio.gather(began.wait(), posted.wait())
    hosting.cancel()
    is_cancelled.set()
    await asyncio.wait([hosting])
    assert [run.status for run in ab.list_runs(store=tmp_path)] == ["done"]


def test_a_paused_turn_gets_again_a_model_that_no_record_can_hold(tmp_path):
    @ab.tool(approve=True)
    def pay() -> str:
        """Pay."""
        return "Paid."

    def client(reply):
        options = {"tokens": [TOKEN], "store": tmp_path, "model": ScriptedModel(reply)}
        app = web.app(ab.Agent("Hi.", tools=[pay]), authenticate=None, **options)
        return TestClient(app, headers=AUTH | {"accept": "text/event-stream"})

    with client(call("pay")) as first:
        first.post("/threads/t/turns", json={"prompt": "Hi."})
    (run,) = ab.Thread("t", store=tmp_path).runs
    run.approve(run.pending[0].id)
    known_models.clear()  # as in a new process
    with client("Done.") as second:
        second.get("/threads/t/events")
    assert run.result.text == "Done."


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"authenticate": None}, "nobody can be served"),
        ({"tokens": TOKEN}, "tokens is a list"),
        ({"tokens": ["short"]}, "16 to 512"),
        ({"origins": ["*"]}, "An origin is like"),
        ({"private_tools": "refund"}, "private_tools is a list"),
        ({"pending": "queue"}, "refuse"),
        ({"engine": "localhost:7233"}, "engine is an object"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, says, tmp_path):
    with pytest.raises(ab.UsageError, match=says):
        web.app(hosted.shop, **{"authenticate": hosted.sign_in, "store": tmp_path} | options)
