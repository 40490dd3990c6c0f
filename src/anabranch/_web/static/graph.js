// The graph on screen, and its cursor. Only what is near the window is drawn.

import { linkToSelect } from "./api.js";
import { Camera } from "./camera.js";
import { fill, h, iconButton, svg, visible } from "./dom.js";
import { fold, isLit } from "./fold.js";
import { layout } from "./layout.js";
import { describe, dress, mark } from "./marks.js";

const HELP = "Graph of the run. Arrow keys move, Enter unfolds, plus and minus zoom, 0 fits.";
const LEGEND = {
  kept: "led to the result",
  open: "so far",
  discarded: "discarded",
  aside: "aside",
};
const ZOOM_STEP = 1.25;
/** How many more branches or steps a fold shows each time that it is opened. */
const UNFOLD = 24;
/** So much is drawn around what is in sight, and drawn again when less than the least is left. */
const MARGIN = 550;
const LEAST_MARGIN = 150;
/** Going up or down, a step sideways counts as so many times its length. */
const SIDEWAYS = 3;

const encloses = (outer, inner) =>
  outer.left < inner.left &&
  outer.right > inner.right &&
  outer.top < inner.top &&
  outer.bottom > inner.bottom;

/** Whether any of the way from one item to another lies in the area. */
const crosses = (area, from, to) =>
  to.x > area.left &&
  from.x < area.right &&
  Math.max(from.y, to.y) > area.top &&
  Math.min(from.y, to.y) < area.bottom;

function legendOf(nodes) {
  const roles = new Set(nodes.map((node) => node.role));
  const entry = (kind, words) => h("span", h("i", { class: kind }), words);
  return [
    Object.entries(LEGEND).map(([role, words]) => roles.has(role) && entry(role, words)),
    nodes.some((node) => node.wrote) && entry("wrote", "changed files"),
  ];
}

export class Graph {
  #scene = svg("g");
  #legend = h(".legend");
  #spoken = h(".unseen", { "aria-live": "polite" });
  /** The ids of the nodes that no fold may hide. */
  #wanted = new Set();
  /** By a fold's key, how far it was opened. */
  #extra = new Map();
  #nodes = [];
  #items = [];
  /** The key of the item that is selected. */
  #cursor;
  /** The area that the scene holds. */
  #drawn = null;
  #flags;
  #itemOf;
  #edges;
  #box;
  #stage;
  #camera;

  constructor() {
    const attributes = {
      tabindex: "0",
      role: "application",
      "aria-label": HELP,
      onkeydown: (event) => this.#pressed(event),
      onclick: (event) => this.#clicked(event),
    };
    this.#stage = h(".stage", attributes, svg("svg", { "aria-hidden": "true" }, this.#scene));
    this.#camera = new Camera(this.#stage, () => this.#draw());
    const controls = h(
      ".controls",
      iconButton("minus", "Zoom out", () => this.#camera.zoom(1 / ZOOM_STEP)),
      iconButton("plus", "Zoom in", () => this.#camera.zoom(ZOOM_STEP)),
      iconButton("fit", "Fit", () => this.#box && this.#camera.fit(this.#box)),
    );
    this.element = h("section.graph", this.#stage, this.#legend, controls, this.#spoken);
    new ResizeObserver(() => this.#settle()).observe(this.#stage);
  }

  /** `flags` maps a node's id to a word that is shown above it. */
  show(nodes, flags) {
    this.#nodes = nodes;
    this.#flags = flags;
    for (const id of flags.keys()) this.#wanted.add(id);
    fill(this.#legend, legendOf(nodes));
    this.#arrange();
    this.#settle();
  }

  select(node) {
    const isFolded = node && !this.#itemOf.get(node).node;
    if (isFolded) {
      this.#wanted.add(node.id);
      this.#arrange();
    }
    const item = this.#itemOf.get(node);
    if (item?.key !== this.#cursor) this.#point(item);
  }

  #find(key) {
    return this.#items.find((item) => item.key === key);
  }

  get #current() {
    return this.#find(this.#cursor);
  }

  get #end() {
    return this.#items.findLast((item) => this.#flags.has(item.key)) ?? this.#items.at(-1);
  }

  /** Folds and lays out afresh. The anchor stays where it is on screen. */
  #arrange(anchor = this.#current) {
    const { items, itemOf } = fold(this.#nodes, this.#wanted, this.#extra);
    items.forEach(dress);
    const { box, edges } = layout(items);
    this.#items = items;
    this.#itemOf = itemOf;
    this.#box = box;
    this.#edges = edges;
    this.#drawn = null;
    const moved = anchor && this.#find(anchor.key);
    if (moved) this.#camera.hold(anchor, moved);
  }

  #settle() {
    if (this.#camera.isSteered || !this.#items.length) return this.#draw();
    this.#camera.fitReadably(this.#box);
    this.#camera.bring(this.#current ?? this.#end);
  }

  #draw() {
    if (!this.#items.length) return;
    this.#scene.setAttribute("transform", this.#camera.transform);
    if (this.#drawn && encloses(this.#drawn, this.#camera.sight(LEAST_MARGIN))) return;

    const area = this.#camera.sight(MARGIN);
    // One path for each role, in the order in which they lie on each other.
    const paths = { discarded: "", aside: "", open: "", earlier: "", kept: "" };
    for (const { from, to, path } of this.#edges) {
      if (crosses(area, from, to)) paths[to.role] += path;
    }
    const near = this.#items.filter((item) => crosses(area, item, item));
    fill(
      this.#scene,
      svg("path.glow", { d: paths.kept }),
      Object.entries(paths).map(([role, d]) => svg("path.edge", { class: role, d })),
      near.map((item) => mark(item, this.#flags.get(item.key))),
    );
    this.#drawn = area;
    this.#highlight();
  }

  #highlight() {
    for (const element of this.#scene.querySelectorAll(".item")) {
      element.classList.toggle("selected", element.dataset.key === this.#cursor);
    }
  }

  #point(item) {
    this.#cursor = item?.key;
    this.#spoken.textContent = item ? visible(describe(item)) : "";
    if (item) this.#camera.bring(item);
    this.#highlight();
  }

  #go(item) {
    if (!item) return;
    this.#point(item);
    if (item.node) location.replace(linkToSelect(item.node.id));
  }

  #unfold(item) {
    this.#extra.set(item.key, (this.#extra.get(item.key) ?? 0) + UNFOLD);
    this.#camera.isSteered = true;
    this.#arrange(item.above);
    this.#draw();
  }

  #clicked({ target }) {
    const element = target.closest(".item");
    const item = this.#find(element?.dataset.key);
    // The tab may have changed since the link was drawn.
    if (item?.node) element.setAttribute("href", linkToSelect(item.node.id));
    else if (item) this.#unfold(item);
    this.#stage.focus({ preventScroll: true });
  }

  #pressed(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.#items.length) return;
    const action = this.#actions()[event.key];
    if (!action) return;
    action();
    event.preventDefault();
  }

  /** By key. With nothing selected, any arrow goes to the first item. */
  #actions() {
    const at = this.#current;
    const [first] = this.#items;
    const move = (next) => () => this.#go(at ? next() : first);
    const zoomIn = () => this.#camera.zoom(ZOOM_STEP);
    const enterFold = () => {
      this.#unfold(at);
      this.#go(this.#itemOf.get(at.members[0]));
    };
    return {
      ArrowLeft: move(() => at.above),
      ArrowRight: move(() => this.#after(at)),
      ArrowUp: move(() => this.#nearest(at, (item) => item.y < at.y)),
      ArrowDown: move(() => this.#nearest(at, (item) => item.y > at.y)),
      Home: () => this.#go(first),
      End: () => this.#go(this.#end),
      Enter: at && !at.node && enterFold,
      "+": zoomIn,
      "=": zoomIn,
      "-": () => this.#camera.zoom(1 / ZOOM_STEP),
      0: () => this.#camera.fit(this.#box),
    };
  }

  /** The next in its lane, or else a branch from it, or else the merge that it goes into. */
  #after(item) {
    const child = item.heir ?? item.below.find(isLit) ?? item.below[0];
    return child ?? this.#edges.find(({ from }) => from === item)?.to;
  }

  #nearest(from, isEligible) {
    const distance = ({ x, y }) => Math.abs(y - from.y) + Math.abs(x - from.x) * SIDEWAYS;
    const nearer = (best, item) => (distance(item) < distance(best) ? item : best);
    const eligible = this.#items.filter(isEligible);
    return eligible.reduce(nearer, eligible[0]);
  }
}
