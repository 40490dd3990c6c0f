"""The viewer in Chromium."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect
from support import audited
from support.chromium import chromium, viewer

import anabranch as ab
from anabranch import audit

expect.set_options(timeout=30_000)

# Folds and lays out random graphs of forks and merges, and gives what is wrong with them.
LAY_OUT = """async () => {
  const { connect, fold } = await import("/static/fold.js");
  const { layout } = await import("/static/layout.js");
  const faults = [];
  for (let seed = 1; seed <= 200; seed++) {
    let state = seed * 7919;
    const below = (size) => (state = (state * 48271) % 2147483647) % size;
    const nodes = [];
    const add = (op, parents) => {
      const role = ["kept", "discarded", "discarded", "aside"][seed % 3 ? below(4) : 0];
      nodes.push({ id: `n${nodes.length}`, op, parents, role, name: "" });
      return nodes.at(-1).id;
    };
    const any = () => nodes[below(nodes.length)].id;
    add("root", []);
    for (let round = 0; round < 12; round++) {
      const from = below(10) ? any() : add("root", []);
      const tips = Array.from({ length: 1 + below(18) }, () => {
        let tip = add("fork", [from]);
        for (let steps = below(14); steps > 0; steps--) tip = add("answer", [tip]);
        return tip;
      });
      if (below(3)) add("merge", [below(4) ? from : any(), ...tips.filter(() => below(2)), any()]);
    }
    const wanted = connect({ nodes, input: "n0" }).get(any());
    const { items, itemOf } = fold(nodes, new Set([wanted.id]), new Map());
    for (const item of items) item.width = 42;
    const { edges } = layout(items);
    const held = items.reduce((sum, item) => sum + item.members.length, 0);
    const checks = {
      overlap: new Set(items.map(({ x, y }) => `${x} ${y}`)).size === items.length,
      backwards: edges.every(({ from, to }) => from.x < to.x),
      lost: held === nodes.length,
      hidden: itemOf.get(wanted).node === wanted,
    };
    for (const name in checks) if (!checks[name]) faults.push(`${name} ${seed}`);
  }
  return faults;
}"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("viewer") / "store"


@pytest.fixture(scope="module")
def elsewhere():
    """Playwright's sync API keeps a loop running on its thread, so workflows use this one."""
    with ThreadPoolExecutor(1) as pool:
        yield pool


@pytest.fixture(scope="module")
def release(store, elsewhere):
    return elsewhere.submit(audited.release, store).result()[0]


@pytest.fixture(scope="module")
def served(store, release):
    with viewer(store) as address, chromium() as browser:
        yield address, browser


@pytest.fixture
def visit(served):
    """Opens a place. The page must raise nothing and ask nothing of any other server."""
    address, browser = served
    page, faults = browser.new_page(viewport={"width": 1600, "height": 800}), []
    origin = address.partition("?")[0]
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
    page.on("request", lambda asked: origin in asked.url or faults.append(asked.url))

    def visit(**place):
        page.goto(f"{address}#{urlencode(place)}")
        return page

    yield visit
    page.close()
    assert not faults


def tab(page, name):
    link = page.locator("nav").get_by_role("link", name=name, exact=True)
    link.click()
    expect(link).to_have_attribute("aria-current", "true")
    return page.locator(".body")


def test_from_the_list_to_the_four_answers(visit, release):
    page = visit()
    page.get_by_role("searchbox").fill("SHIP")
    expect(page.locator("a.opens")).to_have_count(1)
    expect(page.locator(".runs")).to_contain_text("$0.1400")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator(".item.fork.kept .name")).to_have_text(["careful[1]", "writer[2]"])
    expect(page.locator(".item.fork.discarded .name")).to_have_text(["sloppy[0]"])
    expect(page.locator(".path")).to_contain_text("The review found no fault.")
    expect(page.locator(".lost")).to_contain_text("$0.0200")
    files = tab(page, "Files")
    expect(files.locator(".row.deleted")).to_have_text("-    return sum(xs) - 1")
    files.locator("summary", has_text="calc.py").get_by_text("Blame").click()
    expect(files.locator(".origin.made")).to_contain_text("shell")
    expect(tab(page, "Memory")).to_contain_text("from run lesson")
    tab(page, "Dropped").get_by_text("The original text").first.click()
    expect(page.locator(".body")).to_contain_text("line 19: total() is one short")
    expect(tab(page, "Usage")).to_contain_text("Release.careful")
    with page.expect_download() as saved:
        page.get_by_role("button", name="JSONL").click()
    assert saved.value.path().read_text() == audit.lineage(release).to_jsonl()


def test_a_node_has_a_link_and_shows_its_work(visit, release):
    nodes = audit.lineage(release).nodes
    shell = next(node for node in nodes if node.name == "shell")
    page = visit(run="release")
    page.locator(f'[data-key="{shell.id}"] .ring').click(force=True)
    expect(page).to_have_url(re.compile(f"node={shell.id}"))
    page.reload()
    expect(page.locator(".item.selected")).to_have_attribute("data-key", shell.id)
    expect(page.locator(".args")).to_contain_text("sed -i 's/ - 1//' calc.py")
    expect(page.locator(".row.added")).to_have_text("+    return sum(xs)")
    expect(tab(page, "Conversation")).to_contain_text("total() subtracts one.")
    visit(run="release", node=next(node.id for node in nodes if node.name == "reviewer")[:11])
    expect(page.locator("h2")).to_have_text("reviewer")
    expect(tab(page, "Model input")).to_contain_text("characters hidden")
    expect(page.locator(".verified")).to_be_visible()


def test_the_keyboard_and_the_themes(visit):
    page = visit(run="release")
    expect(page.locator(".item.result")).to_be_visible()
    page.locator(".stage").focus()
    keys = ["Home", "ArrowRight", "End", "ArrowLeft", "ArrowDown"]
    for key, title in zip(keys, ["input", "recall", "commit", "shipper", "task"], strict=True):
        page.keyboard.press(key)
        expect(page.locator("h2")).to_have_text(title)
    page.keyboard.press("Escape")
    expect(page.locator(".item.selected")).to_have_count(0)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(12, 17, 23)")
    page.get_by_label("Light or dark").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(247, 248, 250)")


def test_the_graph_is_dragged_and_zoomed_about_the_pointer(visit):
    page = visit(run="release")
    shape = page.locator(".item.result .shape")

    def where():
        box = shape.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, box["width"]

    # The graph is fitted again when the timeline takes its room.
    expect(page.locator(".timeline .keys")).to_contain_text("model")
    shape.hover()
    x, y, width = where()
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x - 200, y + 30, steps=2)
    page.mouse.up()
    assert where() == pytest.approx((x - 200, y + 30, width), abs=1)
    expect(page.locator(".item.selected")).to_have_count(0)

    wheel = {"deltaY": -30, "ctrlKey": True, "clientX": x - 200, "clientY": y + 30}
    page.locator(".stage").dispatch_event("wheel", wheel)
    assert where() == pytest.approx((x - 200, y + 30, width * 1.284), abs=1)
    page.locator(".stage").press("-")
    assert where()[2] == pytest.approx(width * 1.284 / 1.25, abs=1)


def test_a_bar_of_the_timeline_opens_its_call(visit, release):
    first = audit.timeline(release).calls[0]
    page = visit(run="release")
    expect(page.locator(".timeline .keys")).to_contain_text("model")
    page.locator("canvas").click(position={"x": 149, "y": 28})
    expect(page.locator(".item.selected")).to_have_attribute("data-key", first.node)


def test_a_wide_run_is_folded(visit, store, elsewhere):
    run = elsewhere.submit(audited.wide, store, 60, 6).result()
    page = visit(run="wide")
    expect(page.locator(".item.fork")).to_have_count(8)
    page.locator(".fold .name", has_text="51 more discarded").click()
    page.get_by_label("Fit", exact=True).click()
    expect(page.locator(".fold", has_text="27 more discarded")).to_have_count(1)
    hidden = [node for node in audit.lineage(run).nodes if node.branch == "attempt[59]"][6]
    visit(run="wide", node=hidden.id)
    expect(page.locator(f'.selected[data-key="{hidden.id}"]')).to_be_in_viewport()


def test_any_graph_is_laid_out_without_overlap(visit):
    assert visit().evaluate(LAY_OUT) == []


def test_it_follows_a_run_and_settles_what_is_pending(visit, store, elsewhere):
    began, go = threading.Event(), threading.Event()

    async def slow(instructions, messages):
        began.set()
        await asyncio.to_thread(go.wait, 60)
        return "Ready."

    @ab.workflow
    def flow(session):
        session = ab.Agent("Wait.", name="waiter")(session)
        return audited.publish.call(ab.ask(session, "Which channel?"), version="1")

    def start():
        options = {"id": "live", "store": store, "model": audited.priced(slow)}
        return elsewhere.submit(ab.run, flow, ab.Session("Go."), **options)

    running = start()
    assert began.wait(60)
    page = visit(run="live")
    expect(page.locator("header .status")).to_have_text("running")
    expect(page.locator(".item")).to_have_count(1)
    go.set()
    expect(page.locator(".item.waiting .label")).to_have_text("waiter")
    running.result()
    page.get_by_label("Your answer").fill("stable")
    page.get_by_role("button", name="Answer").click()
    expect(page.locator(".resume")).to_contain_text("anabranch resume live")

    start().result()
    page.get_by_text("Change the arguments").click()
    page.get_by_label("Arguments as JSON").fill("{")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".pending .error")).to_contain_text("not valid JSON")
    page.get_by_label("Arguments as JSON").fill('{"version": "2"}')
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".pending")).to_have_count(0)

    result = start().result().result
    assert (result.chunks[-2].text, result.output) == ("stable", "Published 2.")
    expect(page.locator(".item.result .label")).to_have_text("publish")


def test_calls_that_older_code_made_are_marked(visit, store, elsewhere):
    def upgraded():
        def flow(prompt):
            writer = ab.Agent(prompt, name="writer")
            return ab.workflow(lambda session: writer(ab.ask(writer(session), "And now?")))

        model = audited.priced(lambda instructions, messages: instructions)
        run = ab.run(flow("Old."), ab.Session("Go."), store=store, model=model)
        run.answer(run.pending[0].id, "More.")
        return ab.run(flow("New."), id=run.id, store=store, upgrade=True)

    page = visit(run=elsewhere.submit(upgraded).result().id)
    for title, text, marks in ("Before the upgrade", "Old.", 1), ("Since the upgrade", "New.", 0):
        calls = tab(page, "Usage").locator("section", has_text=title)
        calls.get_by_role("link", name="writer").click()
        expect(page.locator(".body .turn")).to_contain_text(text)
        expect(page.locator(".chip", has_text="Before the upgrade")).to_have_count(marks)


def test_hostile_text_stays_text(visit, store, elsewhere):
    run = elsewhere.submit(audited.hostile, store).result()
    answer = next(node.id for node in audit.lineage(run).nodes if node.op == "answer")
    places = [{"tab": name} for name in ("why", "files", "memory", "dropped", "usage")]
    places += [{"node": answer, "view": name} for name in ("step", "conversation", "input")]
    for place in [*places, {"tab": "files", "path": "<i>.txt"}]:
        page = visit(run=run.id, node="none")
        expect(page.locator(".body")).to_have_text("This run has no such node.")
        visit(run=run.id, **place)
        expect(page.locator(".body")).to_contain_text('<img src=x onerror="window.pwned=1">')
        assert page.locator("main img, main script").count() == 0
        assert not re.search("[\x1b\u202e]", page.locator("body").text_content())
    page.get_by_label("Reason, if you reject it").fill("No.")
    page.get_by_role("button", name="Reject").click()
    expect(page.locator(".pending")).to_have_count(0)
    assert audit.why(run).path[-1].reason == "No."
    assert page.evaluate("window.pwned") is None


def test_a_run_that_is_not_there(visit):
    expect(visit(run="nothing").get_by_role("alert")).to_contain_text("There is no run 'nothing'")
