// What ran when: a row for each branch. It is a canvas, since there may be 100,000 calls.

import { linkToSelect } from "./api.js";
import { BEFORE_UPGRADE } from "./blocks.js";
import { clipMiddle, duration, fill, h, roundStep, spent, tokens, visible } from "./dom.js";

/** In pixels: the room around the bars, where the branches' names and the times stand. */
const ROOM = { left: 150, top: 20, right: 20, bottom: 8 };
const ROW = { usual: 16, tallest: 20, thin: 5 };
const TALLEST_BARS = 170;
const NAME = { left: 16, width: ROOM.left - 24, height: 11.5, characters: 22 };
const BETWEEN_TICKS = 90;
const NEAR_A_BAR = 2;

/** In seconds. */
const SHORTEST_SPAN = 0.001;
const SHORTEST_CUT = 2;
const CLOCK_STEPS = [10, 15, 30, 60, 120, 300, 600, 1800, 3600];

const HUES = { model: "agent", tool: "tool", memory: "memory" };
const COLOURS = ["agent", "tool", "memory", "person", "bad", "line", "quiet", "text", "decision"];

/**
 * Gives each call its time `at`, with long waits cut out: a pause may last for days. Gives those
 * `cuts`, and the `span` that is left.
 */
function squeeze(calls) {
  const start = calls[0].started;
  const waits = [];
  let end = start;
  let busy = 0;
  for (const { started, seconds } of calls) {
    if (started > end) waits.push({ until: started, seconds: started - end });
    busy += Math.max(0, started + seconds - Math.max(end, started));
    end = Math.max(end, started + seconds);
  }
  const long = waits.filter(({ seconds }) => seconds > Math.max(SHORTEST_CUT, busy));
  const squeezed = (time) => {
    const earlier = long.filter(({ until }) => until <= time);
    return earlier.reduce((at, { seconds }) => at - seconds, time - start);
  };
  for (const call of calls) call.at = squeezed(call.started);
  const cuts = long.map(({ until, seconds }) => ({ at: squeezed(until), seconds }));
  return { span: Math.max(squeezed(end), SHORTEST_SPAN), cuts };
}

/** A round time of at least so many seconds. Above a few, round is as on a clock. */
function timeStep(least) {
  const decimal = roundStep(Math.max(SHORTEST_SPAN, least));
  if (decimal < CLOCK_STEPS[0]) return decimal;
  return CLOCK_STEPS.find((step) => step >= least) ?? decimal;
}

function hint(call) {
  const facts = [
    call.branch,
    call.name,
    call.before_upgrade && BEFORE_UPGRADE,
    duration(call.seconds),
    tokens(call.usage) && spent(call.usage),
  ];
  return visible(facts.filter(Boolean).join(" · "));
}

/** Where times and calls are on a canvas of its present size. */
class Grid {
  constructor({ clientWidth, clientHeight }, rows, span) {
    this.width = clientWidth;
    this.height = clientHeight;
    this.rows = rows;
    this.span = span;
    this.rowHeight = Math.min(ROW.tallest, (clientHeight - ROOM.top - ROOM.bottom) / rows.size);
    this.perSecond = (clientWidth - ROOM.left - ROOM.right) / span;
    this.isThin = this.rowHeight <= ROW.thin;
  }

  x(seconds) {
    return ROOM.left + seconds * this.perSecond;
  }

  y(row) {
    return ROOM.top + row * this.rowHeight;
  }

  /** A call's bar, larger on each side by `grown`. */
  bar(call, grown = 0) {
    const padding = this.isThin ? 0 : this.rowHeight / 5;
    return {
      x: this.x(call.at) - grown,
      y: this.y(this.rows.get(call.branch)) + padding - grown,
      width: Math.max(2, call.seconds * this.perSecond - 1) + 2 * grown,
      height: Math.max(1, this.rowHeight - 2 * padding) + 2 * grown,
    };
  }
}

/** One drawing, in the theme of the moment. */
class Painter {
  #pen;
  #grid;
  #colours;

  constructor(canvas, grid) {
    const style = getComputedStyle(canvas);
    const colour = (name) => [name, style.getPropertyValue(`--${name}`)];
    this.#colours = Object.fromEntries(COLOURS.map(colour));
    this.#grid = grid;
    this.#pen = canvas.getContext("2d");
    this.#pen.scale(devicePixelRatio, devicePixelRatio);
    this.#pen.font = `11px ${style.fontFamily}`;
    this.#pen.textBaseline = "middle";
  }

  axis() {
    const step = timeStep(BETWEEN_TICKS / this.#grid.perSecond);
    const ticks = [{ at: 0, label: "0" }];
    for (let at = step; at < this.#grid.span; at += step) ticks.push({ at, label: duration(at) });
    this.#rules(ticks, { line: "line", words: "quiet", y: ROOM.top / 2 });
  }

  cuts(cuts) {
    const marks = cuts.map(({ at, seconds }) => ({ at, label: `waited ${duration(seconds)}` }));
    this.#rules(marks, { line: "decision", words: "decision", y: this.#grid.height - 6 });
  }

  /** Upright lines, from left to right. A label that has no room is left out. */
  #rules(marks, { line, words, y }) {
    const pen = this.#pen;
    const grid = this.#grid;
    let freeFrom = 0;
    for (const { at, label } of marks) {
      const x = Math.round(grid.x(at));
      pen.fillStyle = this.#colours[line];
      pen.fillRect(x, 4, 1, grid.height - 10);
      const end = x + pen.measureText(label).width + 8;
      if (x < freeFrom || end > grid.width) continue;
      pen.fillStyle = this.#colours[words];
      pen.fillText(label, x + 5, y);
      freeFrom = end;
    }
  }

  /** As many of the branches' names as have room. */
  names() {
    const every = Math.ceil(NAME.height / this.#grid.rowHeight);
    this.#pen.fillStyle = this.#colours.quiet;
    for (const [branch, row] of this.#grid.rows) {
      if (row % every !== 0) continue;
      const name = visible(clipMiddle(branch, NAME.characters));
      this.#pen.fillText(name, NAME.left, this.#grid.y(row + 0.5), NAME.width);
    }
  }

  bar(call, isDiscarded) {
    const pen = this.#pen;
    const { x, y, width, height } = this.#grid.bar(call);
    const hue = HUES[call.kind] ?? "person";
    pen.globalAlpha = isDiscarded ? 0.28 : 0.9;
    pen.fillStyle = this.#colours[call.error ? "bad" : hue];
    if (this.#grid.isThin) return pen.fillRect(x, y, width, height);
    pen.beginPath();
    pen.roundRect(x, y, width, height, 2);
    pen.fill();
  }

  outline(call) {
    const pen = this.#pen;
    pen.globalAlpha = 1;
    pen.strokeStyle = this.#colours.text;
    pen.lineWidth = 1.5;
    const { x, y, width, height } = this.#grid.bar(call, pen.lineWidth);
    pen.beginPath();
    pen.roundRect(x, y, width, height, 3);
    pen.stroke();
  }
}

export class Timeline {
  #keys = h("span.keys");
  #calls = [];
  /** By branch, the number of its row. */
  #rows = new Map();
  #canvas;
  #time;
  #byId;
  #selected;

  constructor(signal) {
    this.#canvas = h("canvas", {
      role: "img",
      "aria-label": "When each call ran. The Usage tab lists the same calls.",
      onmousemove: (event) => this.#hover(this.#callAt(event)),
      onclick: (event) => {
        const node = this.#callAt(event)?.node;
        if (node) location.hash = linkToSelect(node);
      },
    });
    const summary = h("summary", "Timeline", this.#keys);
    this.element = h("details.timeline", { open: "open" }, summary, this.#canvas);
    new ResizeObserver(() => this.#draw()).observe(this.#canvas);
    addEventListener("theme", () => this.#draw(), { signal });
  }

  /** `byId` has the run's nodes. */
  show(calls, byId) {
    const branches = [...new Set(calls.map((call) => call.branch))];
    this.#calls = calls;
    this.#byId = byId;
    this.#rows = new Map(branches.map((branch, row) => [branch, row]));
    if (calls.length) this.#time = squeeze(calls);

    const kinds = Object.keys(HUES).filter((kind) => calls.some((call) => call.kind === kind));
    const key = (kind) => h("span", h("i", { class: HUES[kind] }), kind);
    fill(this.#keys, kinds.map(key));
    const bars = Math.min(TALLEST_BARS, Math.max(1, branches.length) * ROW.usual);
    this.#canvas.style.height = `${ROOM.top + bars + ROOM.bottom}px`;
    this.#draw();
  }

  select(id) {
    this.#selected = id;
    this.#draw();
  }

  #grid() {
    return new Grid(this.#canvas, this.#rows, this.#time.span);
  }

  #callAt({ offsetX, offsetY }) {
    if (!this.#calls.length) return undefined;
    const grid = this.#grid();
    return this.#calls.findLast((call) => {
      const { x, y, width, height } = grid.bar(call, NEAR_A_BAR);
      return offsetX > x && offsetX < x + width && offsetY > y && offsetY < y + height;
    });
  }

  #hover(call) {
    this.#canvas.title = call ? hint(call) : "";
    this.#canvas.style.cursor = call?.node ? "pointer" : "";
  }

  #draw() {
    const canvas = this.#canvas;
    canvas.width = canvas.clientWidth * devicePixelRatio; // which also clears it
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const hasRoom = canvas.clientWidth > ROOM.left + ROOM.right;
    if (!this.#calls.length || !hasRoom) return;

    const painter = new Painter(canvas, this.#grid());
    painter.axis();
    painter.cuts(this.#time.cuts);
    painter.names();
    for (const call of this.#calls) {
      painter.bar(call, this.#byId.get(call.node)?.role === "discarded");
    }
    for (const call of this.#calls) {
      if (call.node && call.node === this.#selected) painter.outline(call);
    }
  }
}
