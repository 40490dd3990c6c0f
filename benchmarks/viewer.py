"""Opens a run of 1,000 branches and over 20,000 Sessions in Chromium, and then uses it.

Every opening is cold: a new server that has read nothing, and a new page.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import audited
from support.chromium import chromium, viewer

from anabranch import audit

BRANCHES, TURNS, OPENINGS = 1000, 10, 3
ACTIONS = ("select", 6), ("unfold", 8), ("pan", 60)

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


def main() -> None:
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
    main()
