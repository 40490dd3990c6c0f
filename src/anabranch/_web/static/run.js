// The page of one run: its graph, its timeline and the panel. It follows the run while that lasts.

import { ANSWERS } from "./answers.js";
import { address, get, link, place, poll, send } from "./api.js";
import { branch, text } from "./blocks.js";
import { duration, empty, fill, h, icon, money, notice, number, status, tokens } from "./dom.js";
import { connect } from "./fold.js";
import { Graph } from "./graph.js";
import { inspect } from "./inspector.js";
import { MOST_CARDS, Waiting } from "./pending.js";
import { results, reveal, searchBox } from "./search.js";
import { Timeline } from "./timeline.js";

/** The search has no tab of its own: its box is over the graph. */
const PANELS = { ...ANSWERS, search: ["Search", results] };

function heading({ run }, nodes) {
  const download = (format, name, ending) => {
    const onclick = async () => {
      const href = URL.createObjectURL(
        await (await send("export", { run: run.id, format })).blob(),
      );
      h("a", { href, download: `${run.id}.${ending}` }).click();
      URL.revokeObjectURL(href);
    };
    return h("button.ghost", { onclick, title: `Save the lineage as ${name}` }, icon("down"), name);
  };
  const forks = nodes.filter((node) => node.op === "fork").length;
  const totals = [
    [number(forks), forks === 1 ? "branch" : "branches"],
    [number(run.usage.requests), "model calls"],
    [number(tokens(run.usage)), "tokens"],
    [money(run.usage.cost), "cost"],
    run.seconds > 0 && [duration(run.seconds), "run time"],
  ];
  return [
    h("h1", run.flow),
    h("code.quiet", { title: run.id }, run.id),
    status(run.status),
    run.thread &&
      h("a.chip.kept", { href: address({ thread: run.thread }) }, icon("message"), "Its thread"),
    h("a.chip", { href: address({ compare: run.id }) }, "Compare"),
    h(
      ".totals",
      totals.map((pair) => pair && h("span", h("b", pair[0]), pair[1])),
    ),
    h(".exports", download("jsonl", "JSONL", "jsonl"), download("mermaid", "Mermaid", "mmd")),
  ];
}

function tabAt({ tab, node }) {
  if (Object.hasOwn(PANELS, tab)) return tab;
  return node ? "node" : "why";
}

async function contentOf(tab, ask, node, view) {
  if (tab !== "node") return PANELS[tab][1](ask);
  return node ? inspect(ask, node, view) : empty("This run has no such node.");
}

function failureCard({ error, agent, branch: on, node, traceback }) {
  const where = h("b", agent ? `It failed in ${agent}` : "It failed here");
  return h(
    "article.error.failure",
    h("a.by", { href: link({ node }) }, icon("failure"), where, branch(on)),
    text(error),
    text(traceback, "pre"),
  );
}

export function open({ subject: run, bar, main, signal }) {
  const graph = new Graph();
  const timeline = new Timeline(signal);
  const tabs = h("nav.tabs", { "aria-label": "Questions" });
  const body = h(".body", { tabindex: "0" });
  graph.element.append(searchBox());
  const news = h("div", { role: "status" });
  const trouble = h("div");
  const state = h("div");
  const waiting = new Waiting(refresh);
  // The cards come first, so that no notice can push another button under the pointer.
  const panel = h("aside", h(".alerts", waiting.element, trouble, state), tabs, body, news);
  // What somebody has typed in or opened is not drawn afresh until they ask.
  let isInUse = false;
  body.addEventListener("input", () => {
    isInUse = true;
  });
  body.addEventListener(
    "click",
    ({ target }) => {
      isInUse ||= Boolean(target.closest("summary, button, input"));
    },
    { capture: true },
  );
  const close = ({ key, target }) => {
    if (key === "Escape" && !target.matches("input, textarea")) location.hash = link({});
  };
  fill(
    main,
    h(".workspace", { onkeydown: close }, h(".picture", graph.element, timeline.element), panel),
  );

  let version = null;
  let byId = null;
  let view = "step";
  /** The address that the panel was last drawn for. */
  let shown = "";
  // These number the requests, since a later one may be answered first.
  let turns = 0;
  let refreshes = 0;
  const answers = new Map();

  function ask(route, values = {}) {
    if (Object.keys(values).length) return get(route, { run, ...values });
    if (!answers.has(route)) answers.set(route, get(route, { run }));
    return answers.get(route);
  }

  function offerNews() {
    const onclick = () => {
      body.focus();
      moved();
    };
    if (!news.firstChild)
      fill(news, h("button.more", { onclick }, "The run has moved on. Refresh"));
  }

  /** `isUnasked` if it is the run that changed, and not the address. */
  async function showPanel(node, isUnasked) {
    const here = place();
    const tab = tabAt(here);
    view = here.view ?? view; // stepping through the graph keeps to the same view
    if (tab === "node" && view !== "step") history.replaceState(null, "", link({ ...here, view }));
    const mine = ++turns;
    const focused = document.activeElement?.closest("nav a")?.textContent;
    const titles = [
      ["node", "Node"],
      ...Object.entries(ANSWERS).map(([name, [title]]) => [name, title]),
    ];
    const href = (name) =>
      name === "node"
        ? link({ node: here.node ?? [...byId.keys()].at(-1) })
        : link({ node: here.node, tab: name });
    fill(
      tabs,
      titles.map(([name, title]) =>
        h("a", { href: href(name), "aria-current": name === tab && "true" }, title),
      ),
    );
    const content = await contentOf(tab, ask, node, view).catch(notice);
    if (mine !== turns) return;
    if (isUnasked && isInUse) return offerNews();
    const hadFocus = body.contains(document.activeElement);
    isInUse = false;
    fill(news);
    const scrolled = shown === location.hash ? body.scrollTop : 0;
    fill(body, content).scrollTop = scrolled;
    if (tab === "node" && here.find && !scrolled) reveal(body, here.find);
    shown = location.hash;
    const sameTab = [...panel.querySelectorAll("nav a")].find((a) => a.textContent === focused);
    (sameTab ?? (hadFocus ? body : null))?.focus({ preventScroll: true });
  }

  function moved({ panelToo = true, isUnasked = false } = {}) {
    if (!byId) return;
    const { node: id = "" } = place();
    const node =
      byId.get(id) ??
      (id.length > 5 ? [...byId.values()].find((one) => one.id.startsWith(id)) : null);
    graph.select(node);
    timeline.select(node?.id);
    if (panelToo) showPanel(node, isUnasked);
  }

  function showState({ run: { status: now }, error, failure, pending, resume }) {
    const stopped = ["paused", "failed", "interrupted"].includes(now) && !pending.length;
    const left = pending.length - MOST_CARDS;
    fill(
      state,
      failure ? failureCard(failure) : text(error, "p.error"),
      stopped && h("p.resume", "To go on: ", h("code", resume)),
      left > 0 && h("p.resume", `${number(left)} more wait behind these.`),
    );
  }

  async function load(head) {
    answers.clear();
    const lineage = await ask("lineage");
    if (signal.aborted) return;
    const first = !byId;
    byId = connect(lineage);
    const flags = new Map(head.pending.slice(0, MOST_CARDS).map(({ node }) => [node, "waiting"]));
    if (head.failure) flags.set(head.failure.node, "failed");
    if (lineage.result) flags.set(lineage.result, "result");
    fill(bar, heading(head, lineage.nodes));
    showState(head);
    graph.show(lineage.nodes, flags);
    // A node never changes, so what is being read of one is left alone until the run ends.
    const { node, tab } = place();
    const panelToo = first || head.run.status !== "running" || !node || Boolean(tab);
    moved({ panelToo, isUnasked: shown === location.hash });
    timeline.show((await ask("timeline")).calls, byId);
  }

  async function refresh() {
    const began = performance.now();
    const mine = ++refreshes;
    try {
      const head = await get("head", { run });
      if (mine !== refreshes) return 600;
      waiting.show(head);
      if (head.version !== version) await load(head);
      version = head.version;
      fill(trouble);
      if (["done", "cancelled"].includes(head.run.status)) return Infinity;
    } catch (error) {
      if (trouble.textContent !== error.message) fill(trouble, notice(error));
    }
    return Math.max(600, 2 * (performance.now() - began));
  }

  poll(signal, refresh);
  return moved;
}
