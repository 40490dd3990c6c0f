"""The viewer in Chromium, as a place to approve calls and to find what went wrong."""

import os
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect
from support.audited import priced
from support.chromium import chromium, viewer

import anabranch as ab
from anabranch import audit
from anabranch.testing import call

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("work") / "store"


@pytest.fixture(scope="module")
def elsewhere():
    """Playwright's sync API keeps a loop running on its thread, so workflows use this one."""
    with ThreadPoolExecutor(1) as pool:
        yield pool


@pytest.fixture
def start(store, elsewhere):
    """Starts a run, or resumes the one with this `id`."""

    def start(flow, script=lambda instructions, messages: "Done.", id=None):
        given = () if id else (ab.Session("Go."),)
        options = {"id": id, "store": store, "model": priced(script)}
        return elsewhere.submit(ab.run, flow, *given, **options).result()

    return start


@pytest.fixture(scope="module")
def served(store):
    with viewer(store) as address, chromium() as browser:
        yield address, browser


@pytest.fixture
def visit(served, request):
    """Opens a place in a page of its own, which must raise nothing."""
    address, browser = served
    permissions = ["clipboard-read", "clipboard-write"]
    context = browser.new_context(viewport={"width": 1280, "height": 720}, permissions=permissions)
    faults = []

    def visit(**place):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.goto(f"{address}#{urlencode(place)}")
        return page

    yield visit
    if folder := os.environ.get("VIEWER_SCREENSHOTS"):
        context.pages[-1].screenshot(path=f"{folder}/{request.node.name}.png")
    context.close()
    assert not faults


@ab.tool(approve=True)
def refund(amount: int, notify_all: bool = False) -> str:
    """Refunds."""
    return f"Refunded {amount}, notify_all={notify_all}."


@ab.tool(approve=True)
def close_account(name: str) -> str:
    """Closes an account."""
    return "Closed."


clerk = ab.Agent("Help.", name="clerk", tools=[refund, close_account])


def asking_for(*calls):
    return lambda instructions, messages: messages[-1].text if len(messages) > 1 else list(calls)


def button(page, name):
    return page.get_by_role("button", name=name).first


def test_a_second_click_approves_nothing_else(visit, start):
    run = start(clerk, asking_for(call("refund", amount=5), call("close_account", name="ada")))
    page = visit(run=run.id)
    expect(page.locator(".pending")).to_have_count(2)
    second = page.locator(".pending", has_text="close_account")
    before = second.bounding_box()
    box = button(page, "Approve").bounding_box()
    spot = box["x"] + 9, box["y"] + 9
    page.mouse.dblclick(*spot)
    expect(page.locator(".receipt")).to_contain_text("You approved this.")
    expect(page.locator(".path")).to_contain_text("approved refund")
    page.mouse.click(*spot)
    assert second.bounding_box() == before
    assert [item.tool for item in run.pending] == ["close_account"]


@pytest.mark.parametrize("by_agent", [True, False])
def test_a_call_runs_with_what_its_card_shows(visit, start, by_agent):
    script = asking_for(call("refund", amount=500, notify_all=True))
    direct = ab.workflow(lambda session: refund.call(session, amount=500, notify_all=True))
    flow = clerk if by_agent else direct
    run = start(flow, script)
    page = visit(run=run.id)
    page.get_by_text("Change the arguments").click()
    page.get_by_label("Arguments as JSON").fill('{"amount": 50}')
    page.get_by_text("Change the arguments").click()
    expect(page.locator(".pending .args dd")).to_have_text(["50"])
    expect(page.locator(".pending")).to_contain_text("notify_all is left out")
    button(page, "Approve as changed").click()
    expect(page.locator(".resume")).to_contain_text(f"anabranch resume {run.id} --store /")
    assert "Refunded 50, notify_all=False." in start(flow, script, run.id).result.text
    assert "500" not in audit.why(run).path[-1].text
    page = visit(run=run.id, node=next(n.id for n in audit.lineage(run).nodes if n.op == "tool"))
    expect(page.locator(".body .args dd")).to_have_text(["50"])
    expect(page.locator(".body .turn")).to_contain_text("changed by a person")


def test_cards_name_their_branches(visit, start):
    flow = ab.workflow(lambda session: session.merge(*ab.parallel(session, [clerk, clerk])))
    page = visit(run=start(flow, asking_for(call("refund", amount=5))).id)
    expect(page.locator(".pending .chip")).to_have_text(["clerk[0]", "clerk[1]"])


def test_an_empty_answer_takes_a_second_thought(visit, start):
    flow = ab.workflow(lambda session: ab.ask(session, "Anything else?"))
    run = start(flow)
    page = visit(run=run.id)
    button(page, "Answer").click()
    expect(page.locator(".pending .error")).to_have_text("The answer is empty.")
    assert len(run.pending) == 1
    button(page, "Send it empty").click()
    expect(page.locator(".resume")).to_be_visible()
    assert start(flow, id=run.id).status == "done"


def test_a_refused_answer_is_listed_as_refused(visit, start):
    flow = ab.workflow(lambda session: ab.ask(session, "How many?", output=int))
    run = start(flow)
    page = visit(run=run.id)
    page.get_by_label("The answer as JSON").fill('"many"')
    button(page, "Answer").click()
    expect(page.locator(".resume")).to_be_visible()
    start(flow, id=run.id)
    expect(page.locator(".path")).to_contain_text('was refused the answer "many" to How many?')
    page.get_by_label("The answer as JSON").fill("3")
    button(page, "Answer").click()
    expect(page.locator(".path")).to_contain_text("answered How many?")
    assert [step.text.split()[0] for step in audit.why(run).path] == ["was", "answered"]


def test_of_two_people_one_settles_it_and_the_other_is_told(visit, start):
    run = start(clerk, asking_for(call("refund", amount=5)))
    item = run.pending[0]
    first, second = visit(run=run.id), visit(run=run.id)
    expect(second.locator(".pending")).to_be_visible()
    second.route("**/viewer/head*", lambda route: route.abort())  # it has not heard yet
    button(first, "Reject").click()
    expect(first.locator(".resume")).to_be_visible()
    button(second, "Approve").click()
    expect(second.locator(".pending .error")).to_contain_text("already rejected by viewer")
    second.unroute("**/viewer/head*")
    expect(second.locator(".receipt")).to_contain_text("it was rejected by viewer")
    with pytest.raises(ab.NotFound, match="already rejected by viewer"):
        run.approve(item.id)
    assert [step.text.split()[0] for step in audit.why(run).path[1:]] == ["rejected"]
