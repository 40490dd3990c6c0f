"""`anabranch serve`, killed while an approval waits and started again with another prompt."""

import time

import pytest
from support import until
from support.postgres import postgres, postgres_url  # noqa: F401
from support.service import Service, calls, read_until
from support.temporal import temporal  # noqa: F401

import anabranch as ab
from anabranch.stores import open_store

DESK = "support.deployed:Desk"
BEFORE_THE_PAUSE = [("model", ""), ("tool", "emailed ada"), ("model", "")]
AFTER_THE_PAUSE = [("tool", "refunded ada"), ("model", "Help kindly.")]


@pytest.fixture
def service(tmp_path):
    with Service(tmp_path) as service:
        yield service


def paused_then_changed(service, *flags, prompt="ada"):
    """Gives the run's id, and its events up to the pause."""
    id = service.start(*flags, flow=DESK).begin(prompt)
    with service.follow(id) as events:
        seen = read_until(events, "status", status="paused")
    service.kill()
    service.env["PROMPT"] = "Help kindly."
    return id, seen


def is_left_alone(service, id):
    """Whether nobody takes the run up in the time of several of the server's looks."""
    store = open_store(service.store)
    row = store.run(id)
    for _ in range(100):
        time.sleep(0.02)
        if store.run(id) != row:
            return False
    return True


def test_without_upgrade_a_run_stays_paused_and_says_why(service):
    id, seen = paused_then_changed(service, prompt="ada bob")
    service.start(flow=DESK)
    first, second = seen[-1].json()["pending"]
    with service.follow(id, seen[-1].id) as events:
        service.settle(id, first).raise_for_status()
        told = next(e.json() for e in events if e.event == "status" and e.json()["error"])
    assert (told["status"], told["pending"]) == ("paused", [second])
    assert told["error"].startswith("Diverged: ") and "--upgrade" in told["error"]
    assert service.read(id) == told
    assert is_left_alone(service, id)

    service.settle(id, second).raise_for_status()  # on which the server tries once more
    until(lambda: is_left_alone(service, id), 30)
    assert service.rest(id, "paused")["error"].startswith("Diverged: ")
    assert is_left_alone(service, id)
    assert service.log.count(f"Run {id} was begun under other code, and needs --upgrade") == 1
    assert sorted(service.ledger) == ["emailed ada", "emailed bob"]

    service.kill()
    assert service.start("--upgrade", flow=DESK).rest(id)["error"] is None
    assert sorted(service.ledger[2:]) == ["refunded ada", "refunded bob"]


def test_with_upgrade_nothing_is_done_or_told_twice(service):
    id, seen = paused_then_changed(service)
    service.start("--upgrade", flow=DESK)
    (item,) = service.read(id)["pending"]
    assert [item] == seen[-1].json()["pending"]
    with service.follow(id, seen[-1].id) as events:
        service.settle(id, item, by="ann").raise_for_status()
        seen += events
    assert seen[-1].json()["result"]["text"] == "Help kindly."
    assert service.ledger == ["emailed ada", "refunded ada"]
    for events in seen, service.events(id):
        assert calls(events) == BEFORE_THE_PAUSE + AFTER_THE_PAUSE
        settled = [event.json() for event in events if event.event == "settled"]
        assert settled == [{"id": item["id"], "action": "approve", "by": "ann"}]
    assert id not in service.log


def test_a_refusal_ends_once_somebody_else_moves_the_run_on(service):
    id, seen = paused_then_changed(service, prompt="ada bob")
    service.start(flow=DESK)
    first, second = seen[-1].json()["pending"]
    service.settle(id, first).raise_for_status()
    assert service.rest(id, "paused")["error"]
    assert service.command("resume", id, "--upgrade").returncode == 3
    assert service.read(id)["error"] is None
    ab.load_run(id, store=service.store).approve(second["id"])
    service.rest(id)
    assert service.ledger[2:] == ["refunded ada", "refunded bob"]


def test_a_refused_run_can_be_cancelled(service):
    id, seen = paused_then_changed(service)
    service.start(flow=DESK).settle(id, seen[-1].json()["pending"][0]).raise_for_status()
    assert service.rest(id, "paused")["error"]
    service.http.post(f"/runs/{id}/cancel").raise_for_status()
    assert service.rest(id, "cancelled")["error"] is None


def test_in_front_of_a_cluster(tmp_path, postgres_url, temporal):  # noqa: F811
    with Service(tmp_path, postgres_url) as service:
        cluster = "--temporal", temporal.address
        temporal.worker(DESK, service.store, **service.env)
        id, seen = paused_then_changed(service, *cluster)
        temporal.stop_workers()
        temporal.worker(DESK, service.store, **service.env)
        service.start(*cluster, flow=DESK)
        service.settle(id, seen[-1].json()["pending"][0]).raise_for_status()
        assert until(lambda: service.read(id)["error"]).startswith("Diverged: ")
        until(lambda: is_left_alone(service, id), 30)
        assert service.read(id)["status"] == "paused"

        service.kill()
        service.start(*cluster, "--upgrade", flow=DESK)
        until(lambda: service.read(id)["status"] == "done")
        assert calls(service.events(id)) == BEFORE_THE_PAUSE + AFTER_THE_PAUSE
        assert service.ledger == ["emailed ada", "refunded ada"]


def test_a_workflow_that_leaks_a_cancellation_fails_once(service):
    id = service.start(flow="support.deployed:leaky").begin("at the top")
    assert "raised CancelledError" in service.rest(id, "failed")["error"]
    assert is_left_alone(service, id)
    assert service.ledger == ["leaked"]
    assert service.log.count(f"Run {id} stopped: The workflow raised CancelledError") == 1
