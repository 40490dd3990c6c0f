// Where each item goes. Time runs to the right, and a branch is a straight lane beside its parent.
//
// A general layered layout spends its time on reducing crossings, bends branches to do so, and
// rearranges all of them when one node is added. Forks and merges nest, so lanes can be stacked
// directly: in one pass, in the order of the code, and steadily while a run grows.

import { isLit } from "./fold.js";

const LANE_HEIGHT = 60;
/** The room before a column: plain, or with a bend in it, which widens as the bend rises. */
const GAP = 8;
const BEND = 30;
const MOST_WIDENING = 80;
const RISE_PER_WIDENING = 7;
/** The items of a wider column stand at its left, and not in its middle. */
const WIDEST_CENTRED = 100;
const CAPTION_WIDTH = 90;

const UP = { name: "up", opposite: "down", sign: -1 };
const DOWN = { name: "down", opposite: "up", sign: 1 };

/** A row of items, each the heir of the one before. */
class Lane {
  /** The lanes that fork from it. */
  sides = [];
  /** The column at which it is free again, and the same with all its sides. */
  end = 0;
  span = 0;
  /** How many rows its sides take, above it and below it. */
  reach = { up: 0, down: 0 };
  /** In rows: from the lane that it forks from, and from the first lane. */
  offset = 0;
  row = 0;

  constructor(first) {
    this.first = first;
    this.fork = first.above;
    this.start = this.fork?.column ?? 0;
  }

  takeUntil(column) {
    this.end = Math.max(this.end, column);
  }
}

/** Sets `x` and `y` on items that have a `width`. Gives their bounds, and the edges. */
export function layout(items) {
  for (const item of items) item.column = columnOf(item);
  const lanes = lanesOf(items);
  for (const lane of lanes.toReversed()) stackSides(lane);
  for (const lane of lanes) {
    if (lane.fork) lane.row = lane.fork.lane.row + lane.offset;
  }
  for (const item of items) item.y = item.lane.row * LANE_HEIGHT;

  const columns = columnsOf(items);
  for (const item of items) {
    const { left, width } = columns[item.column];
    item.x = left + (width > WIDEST_CENTRED ? item.width : width) / 2;
  }
  const edges = items.flatMap((to) => to.parents.map((from) => edge(from, to, columns)));
  return { box: boundsOf(items, columns), edges };
}

function columnOf({ above, parents }) {
  const first = above ? above.column + 1 : 0;
  return parents.reduce((column, parent) => Math.max(column, parent.column + 1), first);
}

/** Gives each item its `lane`. A lane comes before its sides. */
function lanesOf(items) {
  const lanes = [];
  for (const item of items) {
    if (item.above?.heir === item) {
      item.lane = item.above.lane;
    } else {
      item.lane = new Lane(item);
      item.above?.lane.sides.push(item.lane);
      lanes.push(item.lane);
    }
    // A lane is taken until its merge, or else one column further, for its caption.
    item.lane.takeUntil(item.column + (item.caption ? 2 : 1));
    for (const parent of item.parents) parent.lane.takeUntil(item.column);
  }
  return lanes;
}

/** Puts a lane's sides above and below it, each as near as what is already there allows. */
function stackSides(lane) {
  const taken = { up: new Map(), down: new Map() }; // by column, how many rows out
  const place = (side, way) => {
    const rows = taken[way.name];
    let inTheWay = 0;
    for (let column = side.start + 1; column < side.span; column++) {
      inTheWay = Math.max(inTheWay, rows.get(column) ?? 0);
    }
    const distance = inTheWay + 1 + side.reach[way.opposite];
    const outermost = distance + side.reach[way.name];
    for (let column = side.start + 1; column < side.span; column++) rows.set(column, outermost);
    side.offset = way.sign * distance;
    lane.reach[way.name] = Math.max(lane.reach[way.name], outermost);
  };

  // Later forks first: a lane that passes over a fork must go around that fork's lanes.
  const forks = [...Map.groupBy(lane.sides, (side) => side.fork).values()];
  forks.sort((a, b) => b[0].start - a[0].start);
  for (const sides of forks) {
    const { upper, lower } = divide(sides);
    for (const side of upper) place(side, UP);
    for (const side of lower) place(side, DOWN);
  }
  lane.span = lane.sides.reduce((end, side) => Math.max(end, side.span), lane.end);
}

/** Where the code listed a branch, whichever finished first. Folds come last. */
function position({ first: { node } }) {
  if (!node) return Number.MAX_SAFE_INTEGER;
  const index = /\[(\d+)\]$/.exec(node.name);
  return index ? Number(index[1]) : -1;
}

/**
 * One fork's lanes in two halves, each from the inside out. Those that merge go innermost, so that
 * their way back crosses no other lane.
 */
function divide(sides) {
  const inOrder = sides.toSorted((a, b) => position(a) - position(b));
  const inner = inOrder.filter((side) => isLit(side.first));
  const outer = inOrder.filter((side) => !isLit(side.first));
  const innerAbove = Math.floor(inner.length / 2);
  const outerAbove = Math.floor(sides.length / 2) - innerAbove;
  return {
    upper: [...outer.slice(0, outerAbove), ...inner.slice(0, innerAbove)].reverse(),
    lower: [...inner.slice(innerAbove), ...outer.slice(outerAbove)],
  };
}

const isMerging = (from, to) => from !== to.parents[0];

/** The column before which an edge bends: a fork as soon as it leaves, a merge as it arrives. */
const bendOf = (from, to) => (isMerging(from, to) ? to.column : from.column + 1);

/** Each has a `width` from its `left`, and before that a gap from `gapStart`, where edges bend. */
function columnsOf(items) {
  const columns = [];
  for (const item of items) {
    columns[item.column] ??= { width: 0, rise: 0 };
    const column = columns[item.column];
    column.width = Math.max(column.width, item.width);
    for (const parent of item.parents) {
      const bent = columns[bendOf(parent, item)];
      bent.rise = Math.max(bent.rise, Math.abs(parent.y - item.y));
    }
  }
  let x = 0;
  for (const column of columns) {
    const widening = Math.min(MOST_WIDENING, column.rise / RISE_PER_WIDENING);
    column.gapStart = x;
    column.left = x + (column.rise ? BEND + widening : GAP);
    x = column.left + column.width;
  }
  return columns;
}

function boundsOf(items, columns) {
  const last = columns.at(-1);
  const box = { left: 0, right: last ? last.left + last.width : 0, top: 0, bottom: 0 };
  for (const item of items) {
    box.top = Math.min(box.top, item.y);
    box.bottom = Math.max(box.bottom, item.y);
    if (item.caption) box.right = Math.max(box.right, item.x + item.width / 2 + CAPTION_WIDTH);
  }
  return box;
}

function edge(from, to, columns) {
  const { gapStart, left } = columns[bendOf(from, to)];
  const merges = isMerging(from, to);
  const endsItsLane = merges && !from.heir;
  const start = endsItsLane ? gapStart : from.x;
  const end = merges ? to.x : left;
  const middle = (start + end) / 2;
  const curve = `H${start}C${middle} ${from.y} ${middle} ${to.y} ${end} ${to.y}`;
  const bend = from.y === to.y ? "" : curve;
  return { from, to, path: `M${from.x} ${from.y}${bend}H${to.x}` };
}
