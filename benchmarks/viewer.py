"""The viewer in Chromium, on a large run and on a large store.

Usage: python benchmarks/viewer.py [run | list]

`run` opens a run of 1,000 branches and over 20,000 Sessions, and then uses it. Every opening is
cold: a new server that has read nothing, and a new page.

`list` filters and pages 100,000 runs, which are made as in `listing.py`. Then an evaluation's
10,000 trials are put on top of them. A figure is the median of 7: the server's CPU time for the
page, and the time by the clock from the change of address until the rows are painted.
"""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlencode

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from listing import add_run
from support import audited
from support.chromium import chromium, viewer

from anabranch import audit
from anabranch._web import listing
from anabranch.stores import open_store

BRANCHES, TURNS, OPENINGS = 1000, 10, 3
ACTIONS = ("select", 6), ("unfold", 8), ("pan", 60)
RUNS, TRIALS, LOOKS = 100_000, 10_000, 7
VIEWS = {
    "newest": {},
    "a page from the middle": {"before": "run-50000"},
    "failed, 1 in 500": {"status": "failed"},
    "a user's tag": {"tag.user": "u7"},
    "a rare word": {"search": "w3001x"},
    "a common word": {"search": "w1x"},
    "a first letter": {"search": "w"},
    "word, tag and status": {"search": "w1x", "tag.user": "u7", "status": "done"},
}

# From the event until the frame after the page has dealt with it.
TIMED = """async ([action, times]) => {
  const stage = document.querySelector(".stage");
  const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  const fire = (target, event) => target.dispatchEvent(event);
  const actions = {
    pan: () => fire(stage, new WheelEvent("wheel", { deltaY: 40 })),
    unfold: () => fire(
      [...document.querySelectorAll(".fold")].find((fold) => / more /.test(fold.textContent))
        ?? document.querySelector(".fold"),
      new MouseEvent("click", { bubbles: true }),
    ),
    select: async () => {
      const body = document.querySelector(".body");
      const watch = (done) => new MutationObserver(done).observe(body, { childList: true });
      const filled = new Promise(watch);
      fire(stage, new KeyboardEvent("keydown", { key: times % 2 ? "End" : "Home" }));
      await filled;
    },
  };
  const taken = [];
  while (times--) {
    const began = performance.now();
    await actions[action]();
    await frame();
    taken.push(performance.now() - began);
  }
  return taken;
}"""
PAINTED = """(selector) => new Promise(function look(done) {
  requestAnimationFrame(() => document.querySelector(selector)
    ? setTimeout(() => done(performance.now() / 1000)) : look(done));
})"""
# From another screen to this list, until its rows are painted.
LISTED = """async (address) => {
  const shown = (selector) => new Promise(function look(done) {
    requestAnimationFrame(() => document.querySelector(selector) ? setTimeout(done) : look(done));
  });
  location.hash = "threads=";
  await shown(".runs .empty");
  const began = performance.now();
  location.hash = address;
  await shown(".opens");
  return performance.now() - began;
}"""


def cpu_milliseconds(store, view) -> float:
    tags = {"user": view["tag.user"]} if "tag.user" in view else {}
    began = time.process_time()
    listing.runs(store, view.get("search", ""), view.get("status"), tags, view.get("before"))
    return (time.process_time() - began) * 1000


def time_view(page, store, name, view) -> None:
    server = statistics.median(cpu_milliseconds(store, view) for _ in range(LOOKS))
    address = urlencode({"runs": "", **view})
    painted = statistics.median(page.evaluate(LISTED, address) for _ in range(LOOKS))
    print(f"  {name:<28}server {server:4.0f} ms, painted after {painted:4.0f} ms", flush=True)


def large_store() -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = open_store(folder)
        chance = random.Random(0)
        for number in range(RUNS):
            add_run(store, number, chance)
        with viewer(folder) as address, chromium() as browser:
            page = browser.new_page(viewport={"width": 1280, "height": 720})
            page.goto(address)
            print(f"Among {RUNS:,} runs:")
            for name, view in VIEWS.items():
                time_view(page, store, name, view)
            for number in range(RUNS, RUNS + TRIALS):
                add_run(store, number, chance, trial_of="run-0")
            time_view(page, store, f"newest, under {TRIALS:,} trials", {})


def large_run() -> None:
    with tempfile.TemporaryDirectory() as store, chromium() as browser:
        run = audited.wide(store, BRANCHES, TURNS)
        began = time.perf_counter()
        audit.why(run)
        print(f"audit.why: {time.perf_counter() - began:.2f} s")
        print(f"{BRANCHES:,} branches, {len(audit.lineage(run).nodes):,} Sessions")
        graphs, panels = [], []
        for opening in range(OPENINGS):
            with viewer(store) as address:
                page = browser.new_page(viewport={"width": 1500, "height": 900})
                page.request.get(address)  # waits for the server to start
                page.goto(f"{address}#run={run.id}", wait_until="commit")
                graphs.append(page.evaluate(PAINTED, ".item.result"))
                panels.append(page.evaluate(PAINTED, ".path"))
                page.wait_for_load_state("networkidle")
                for action, times in ACTIONS if opening == 0 else ():
                    taken = page.evaluate(TIMED, [action, times])
                    middle = statistics.median(taken)
                    print(f"{action}: median {middle:.0f} ms, worst {max(taken):.0f} ms")
                page.close()
        for name, taken in ("graph drawn", graphs), ("'why' shown", panels):
            print(f"{name}: median {statistics.median(taken):.2f} s, worst {max(taken):.2f} s")


if __name__ == "__main__":
    parts = {"run": large_run, "list": large_store}
    for part in sys.argv[1:] or parts:
        parts[part]()
