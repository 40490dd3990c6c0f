// What ran when: a row for each branch. It is a canvas, since there may be 100,000 calls.

import { linkToSelect } from "./api.js";
import { BEFORE_UPGRADE } from "./blocks.js";
import { clipMiddle, duration, fill, h, spent, tokens, visible } from "./dom.js";

const [LABELS, AXIS, RIGHT, TALLEST] = [150, 20, 20, 20];
const HUES = { model: "agent", tool: "tool", memory: "memory" };

/** Gives each call its time `at`, with long waits cut out: a pause may last for days. */
function squeeze(calls) {
  const gaps = [];
  let [end, busy] = [calls[0].started, 0];
  for (const call of calls) {
    if (call.started > end) gaps.push({ from: end, to: call.started });
    busy += Math.max(0, call.started + call.seconds - Math.max(end, call.started));
    end = Math.max(end, call.started + call.seconds);
  }
  const cuts = gaps.filter(({ from, to }) => to - from > Math.max(2, busy));
  const squeezed = (time) =>
    cuts.reduce(
      (at, { from, to }) => (to <= time ? at - (to - from) : at),
      time - calls[0].started,
    );
  for (const call of calls) call.at = squeezed(call.started);
  return {
    span: Math.max(squeezed(end), 0.001),
    cuts: cuts.map((cut) => ({ ...cut, at: squeezed(cut.to) })),
  };
}

export class Timeline {
  #calls = [];
  #rows = new Map();
  #time;
  #byId;
  #selected;

  constructor(signal) {
    this.canvas = h("canvas", {
      role: "img",
      "aria-label": "When each call ran. The Usage tab lists the same calls.",
      onmousemove: (event) => this.#hover(this.#find(event)),
      onclick: (event) => {
        const node = this.#find(event)?.node;
        if (node) location.hash = linkToSelect(node);
      },
    });
    this.keys = h("span.keys");
    this.element = h(
      "details.timeline",
      { open: "open" },
      h("summary", "Timeline", this.keys),
      this.canvas,
    );
    new ResizeObserver(() => this.#draw()).observe(this.canvas);
    addEventListener("theme", () => this.#draw(), { signal });
  }

  show(calls, byId) {
    [this.#calls, this.#byId, this.#rows] = [calls, byId, new Map()];
    for (const { branch } of calls)
      if (!this.#rows.has(branch)) this.#rows.set(branch, this.#rows.size);
    const kinds = Object.keys(HUES).filter((kind) => calls.some((call) => call.kind === kind));
    fill(
      this.keys,
      kinds.map((kind) => h("span", h("i", { class: HUES[kind] }), kind)),
    );
    if (calls.length) this.#time = squeeze(calls);
    this.canvas.style.height = `${AXIS + 8 + Math.min(170, Math.max(1, this.#rows.size) * 16)}px`;
    this.#draw();
  }

  select(id) {
    this.#selected = id;
    this.#draw();
  }

  get #scale() {
    const { clientWidth, clientHeight } = this.canvas;
    const row = Math.min(TALLEST, (clientHeight - AXIS - 8) / this.#rows.size);
    return { row, second: (clientWidth - LABELS - RIGHT) / this.#time.span };
  }

  #box(call, { row, second }) {
    const pad = row > 5 ? row * 0.2 : 0;
    const [x, y] = [LABELS + call.at * second, AXIS + this.#rows.get(call.branch) * row + pad];
    return [x, y, Math.max(2, call.seconds * second - 1), Math.max(1, row - 2 * pad)];
  }

  #find({ offsetX, offsetY }) {
    const scale = this.#calls.length && this.#scale;
    return this.#calls.findLast((call) => {
      const [x, y, width, height] = this.#box(call, scale);
      return (
        offsetX > x - 2 && offsetX < x + width + 2 && offsetY > y - 2 && offsetY < y + height + 2
      );
    });
  }

  #hover(call) {
    const facts = call && [
      call.branch,
      call.name,
      call.before_upgrade && BEFORE_UPGRADE,
      duration(call.seconds),
      tokens(call.usage) && spent(call.usage),
    ];
    this.canvas.title = call ? visible(facts.filter(Boolean).join(" · ")) : "";
    this.canvas.style.cursor = call?.node ? "pointer" : "";
  }

  #draw() {
    const { canvas } = this;
    const { clientWidth: width, clientHeight: height } = canvas;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    if (!this.#calls.length || width <= LABELS + RIGHT) return;
    const [pen, style, scale] = [canvas.getContext("2d"), getComputedStyle(canvas), this.#scale];
    const names = ["agent", "tool", "memory", "person", "bad", "line", "quiet", "text", "decision"];
    const colours = Object.fromEntries(
      names.map((name) => [name, style.getPropertyValue(`--${name}`)]),
    );
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${style.fontFamily}`;
    pen.textBaseline = "middle";
    const written = new Map(); // by height, how far the labels there reach
    const rule = (at, label, colour, textColour, y) => {
      const x = Math.round(LABELS + at * scale.second);
      pen.fillStyle = colour;
      pen.fillRect(x, 4, 1, height - 10);
      pen.fillStyle = textColour;
      const end = x + pen.measureText(label).width + 8;
      if (x < (written.get(y) ?? 0) || end > width) return;
      pen.fillText(label, x + 5, y);
      written.set(y, end);
    };
    const least = Math.max(0.001, 90 / scale.second);
    const decade = 10 ** Math.floor(Math.log10(least));
    const step =
      [10, 15, 30, 60, 120, 300, 600, 1800, 3600].find((s) => least > 5 && s >= least) ??
      decade * [1, 2, 5, 10].find((times) => decade * times >= least);
    for (let at = 0; at < this.#time.span; at += step)
      rule(at, at ? duration(at) : "0", colours.line, colours.quiet, 10);
    for (const { at, from, to } of this.#time.cuts) {
      rule(at, `waited ${duration(to - from)}`, colours.decision, colours.decision, height - 6);
    }
    pen.fillStyle = colours.quiet;
    const every = Math.ceil(11.5 / scale.row);
    for (const [branch, row] of this.#rows) {
      if (row % every === 0)
        pen.fillText(
          visible(clipMiddle(branch, 22)),
          16,
          AXIS + (row + 0.5) * scale.row,
          LABELS - 24,
        );
    }
    for (const call of this.#calls) {
      const box = this.#box(call, scale);
      pen.globalAlpha = this.#byId.get(call.node)?.role === "discarded" ? 0.28 : 0.9;
      pen.fillStyle = colours[call.error ? "bad" : (HUES[call.kind] ?? "person")];
      if (scale.row > 5) {
        pen.beginPath();
        pen.roundRect(...box, 2);
        pen.fill();
      } else pen.fillRect(...box);
    }
    [pen.globalAlpha, pen.strokeStyle, pen.lineWidth] = [1, colours.text, 1.5];
    for (const call of this.#calls.filter(({ node }) => node && node === this.#selected)) {
      const [x, y, wide, tall] = this.#box(call, scale);
      pen.beginPath();
      pen.roundRect(x - 1.5, y - 1.5, wide + 3, tall + 3, 3);
      pen.stroke();
    }
  }
}
