// The graph on screen: panning, zooming and the keyboard. Only what is near the window is drawn.

import { linkToSelect } from "./api.js";
import { fill, h, iconButton, svg, visible } from "./dom.js";
import { fold, isLit } from "./fold.js";
import { layout } from "./layout.js";
import { describe, dress, mark } from "./marks.js";

const [SMALLEST, READABLE, NATURAL, LARGEST] = [0.2, 0.66, 1.2, 2.5];
const MARGIN = 56;
const UNFOLD = 24;
const HELP = "Graph of the run. Arrow keys move, Enter unfolds, plus and minus zoom, 0 fits.";

export class Graph {
  #view = { x: 0, y: 0, scale: 1 };
  #wanted = new Set();
  #extra = new Map();
  #nodes = [];
  #items = [];
  #steered = false; // until somebody moves it, it keeps a growing run in view
  #flags;
  #itemOf;
  #edges;
  #box;
  #cursor;
  #drawn;

  constructor() {
    this.scene = svg("g");
    this.canvas = svg("svg", { "aria-hidden": "true" }, this.scene);
    this.spoken = h(".unseen", { "aria-live": "polite" });
    const attributes = { tabindex: "0", role: "application", "aria-label": HELP };
    this.stage = h(
      ".stage",
      { ...attributes, onkeydown: (event) => this.#key(event) },
      this.canvas,
    );
    this.legend = h(".legend");
    const controls = h(
      ".controls",
      iconButton("minus", "Zoom out", () => this.#zoom(0.8)),
      iconButton("plus", "Zoom in", () => this.#zoom(1.25)),
      iconButton("fit", "Fit", () => this.#fit(SMALLEST)),
    );
    this.element = h("section.graph", this.stage, this.legend, controls, this.spoken);
    this.#listen();
    new ResizeObserver(() => this.#settle()).observe(this.stage);
  }

  /** `flags` maps a node's id to a word that is shown above it. */
  show(nodes, flags) {
    [this.#nodes, this.#flags] = [nodes, flags];
    for (const id of flags.keys()) this.#wanted.add(id);
    const roles = new Set(nodes.map((node) => node.role));
    const names = {
      kept: "led to the result",
      open: "so far",
      discarded: "discarded",
      aside: "aside",
    };
    fill(
      this.legend,
      Object.keys(names).map(
        (role) => roles.has(role) && h("span", h("i", { class: role }), names[role]),
      ),
      nodes.some((node) => node.wrote) && h("span", h("i.wrote"), "changed files"),
    );
    this.#arrange();
    this.#settle();
  }

  select(node) {
    if (node && !this.#itemOf.get(node).node) {
      this.#wanted.add(node.id);
      this.#arrange();
    }
    const item = this.#itemOf.get(node);
    if (item?.key !== this.#cursor) this.#point(item);
  }

  get #current() {
    return this.#items.find((item) => item.key === this.#cursor);
  }

  get #end() {
    return this.#items.findLast((item) => this.#flags.has(item.key)) ?? this.#items.at(-1);
  }

  /** Folds and lays out afresh. The anchor stays where it is on screen. */
  #arrange(anchor = this.#current) {
    ({ items: this.#items, itemOf: this.#itemOf } = fold(this.#nodes, this.#wanted, this.#extra));
    this.#items.forEach(dress);
    ({ box: this.#box, edges: this.#edges } = layout(this.#items));
    const moved = anchor && this.#items.find((item) => item.key === anchor.key);
    if (moved) {
      this.#view.x += (anchor.x - moved.x) * this.#view.scale;
      this.#view.y += (anchor.y - moved.y) * this.#view.scale;
    }
    this.#drawn = null;
  }

  #settle() {
    if (!this.#items.length) return;
    if (this.#steered) return this.#draw();
    this.#fit(READABLE, 0.85);
    this.#bring(this.#current ?? this.#end);
  }

  /** Shows the whole graph or, if that would take less than `smallest`, its middle. */
  #fit(smallest, otherwise = smallest) {
    const { left, right, top, bottom } = this.#box;
    const { clientWidth: width, clientHeight: height } = this.stage;
    const fits = Math.min(
      (width - MARGIN) / (right - left),
      (height - 2.4 * MARGIN) / (bottom - top + 1),
    );
    const scale = fits < smallest ? otherwise : Math.min(NATURAL, fits);
    const x = (width - (left + right) * scale) / 2;
    const middle = (bottom - top) * scale < height ? top + bottom : 0; // else the first lane
    this.#view = { scale, x, y: (height - middle * scale) / 2 - 12 };
    this.#draw();
  }

  #bring(item) {
    const { x, y, scale } = this.#view;
    const inside = (at, size, margin) => Math.max(margin, Math.min(size - margin, at)) - at;
    this.#view.x += inside(
      x + item.x * scale,
      this.stage.clientWidth,
      (item.width / 2 + 20) * scale,
    );
    this.#view.y += inside(y + item.y * scale, this.stage.clientHeight, MARGIN * 0.8);
    this.#draw();
  }

  #zoom(by, x = this.stage.clientWidth / 2, y = this.stage.clientHeight / 2) {
    const old = this.#view;
    const scale = Math.max(SMALLEST, Math.min(LARGEST, old.scale * by));
    by = scale / old.scale;
    this.#view = { scale, x: x - (x - old.x) * by, y: y - (y - old.y) * by };
    this.#pan(0, 0);
  }

  #pan(x, y) {
    this.#view.x += x;
    this.#view.y += y;
    this.#steered = true;
    this.#draw();
  }

  #draw() {
    const { x, y, scale } = this.#view;
    this.scene.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
    const [width, height] = [this.stage.clientWidth / scale, this.stage.clientHeight / scale];
    const [left, top] = [-x / scale, -y / scale];
    const around = (by) => ({
      left: left - by,
      top: top - by,
      right: left + width + by,
      bottom: top + height + by,
    });
    const [needed, area, old] = [around(150), around(550), this.#drawn];
    const across = old?.left < needed.left && old.right > needed.right;
    if (across && old.top < needed.top && old.bottom > needed.bottom) return;
    const crosses = (a, b) =>
      b.x > area.left &&
      a.x < area.right &&
      Math.max(a.y, b.y) > area.top &&
      Math.min(a.y, b.y) < area.bottom;
    const paths = { discarded: "", aside: "", open: "", earlier: "", kept: "" };
    for (const { from, to, path } of this.#edges) if (crosses(from, to)) paths[to.role] += path;
    const near = this.#items.filter((item) => crosses(item, item));
    fill(
      this.scene,
      svg("path.glow", { d: paths.kept }),
      Object.entries(paths).map(([role, d]) => svg("path.edge", { class: role, d })),
      near.map((item) => mark(item, this.#flags.get(item.key))),
    );
    this.#drawn = area;
    this.#highlight();
  }

  #highlight() {
    for (const element of this.scene.querySelectorAll(".item")) {
      element.classList.toggle("selected", element.dataset.key === this.#cursor);
    }
  }

  #point(item) {
    this.#cursor = item?.key;
    this.spoken.textContent = item ? visible(describe(item)) : "";
    if (item) this.#bring(item);
    this.#highlight();
  }

  #unfold(item) {
    this.#extra.set(item.key, (this.#extra.get(item.key) ?? 0) + UNFOLD);
    this.#steered = true;
    this.#arrange(item.above);
    this.#draw();
  }

  #key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.#items.length) return;
    const at = this.#current;
    const nearest = (sign) => {
      const far = (item) => Math.abs(item.y - at.y) + Math.abs(item.x - at.x) * 3;
      const beyond = this.#items.filter((item) => (item.y - at.y) * sign > 0);
      return beyond.reduce((best, item) => (far(item) < far(best) ? item : best), beyond[0]);
    };
    const moves = {
      ArrowLeft: () => at.above,
      ArrowRight: () =>
        at.heir ??
        at.below.find(isLit) ??
        at.below[0] ??
        this.#edges.find((e) => e.from === at)?.to,
      ArrowUp: () => nearest(-1),
      ArrowDown: () => nearest(1),
      Home: () => this.#items[0],
      End: () => this.#end,
    };
    if (event.key in moves)
      this.#go(at || !event.key.startsWith("Arrow") ? moves[event.key]() : this.#items[0]);
    else if (event.key === "Enter" && at && !at.node) {
      this.#unfold(at);
      this.#go(this.#itemOf.get(at.members[0]));
    } else if (event.key === "+" || event.key === "=") this.#zoom(1.25);
    else if (event.key === "-") this.#zoom(0.8);
    else if (event.key === "0") this.#fit(SMALLEST);
    else return;
    event.preventDefault();
  }

  #go(item) {
    if (!item) return;
    this.#point(item);
    if (item.node) location.replace(linkToSelect(item.node.id));
  }

  #listen() {
    const { stage } = this;
    let drag = null;
    stage.addEventListener("pointerdown", ({ clientX: x, clientY: y, button }) => {
      drag = button === 0 ? { x, y } : null;
    });
    stage.addEventListener("pointermove", ({ clientX: x, clientY: y, buttons, pointerId }) => {
      if (!drag || !buttons || (!drag.moved && Math.hypot(x - drag.x, y - drag.y) < 5)) return;
      stage.setPointerCapture(pointerId); // which also keeps the drag from ending in a click
      this.#pan(x - drag.x, y - drag.y);
      drag = { x, y, moved: true };
    });
    stage.addEventListener("dragstart", (event) => event.preventDefault());
    stage.addEventListener("click", ({ target }) => {
      const key = target.closest(".item")?.dataset.key;
      const item = this.#items.find((one) => one.key === key);
      if (item && !item.node) this.#unfold(item);
      // The tab may have changed since the link was drawn.
      else if (item) target.closest(".item").setAttribute("href", linkToSelect(item.node.id));
      stage.focus({ preventScroll: true });
    });
    const wheel = (event) => {
      event.preventDefault();
      const { left, top } = stage.getBoundingClientRect();
      const by = Math.exp(-Math.max(-30, Math.min(30, event.deltaY)) / 120);
      if (event.ctrlKey || event.metaKey) this.#zoom(by, event.clientX - left, event.clientY - top);
      else this.#pan(-event.deltaX, -event.deltaY);
    };
    stage.addEventListener("wheel", wheel, { passive: false });
  }
}
