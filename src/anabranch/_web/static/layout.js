// Where each item goes. Time runs to the right, and a branch is a straight lane beside its parent.
//
// A general layered layout spends its time on reducing crossings, bends branches to do so, and
// rearranges all of them when one node is added. Forks and merges nest, so lanes can be stacked
// directly: in one pass, in the order of the code, and steadily while a run grows.

import { isLit } from "./fold.js";

const [LANE, GAP, BEND] = [60, 8, 30];
const position = ({ node }) => (node ? Number(/\[(\d+)\]$/.exec(node.name)?.[1] ?? -1) : 1e12);
/** As the code listed the branches, whichever finished first; folds come last. */
const inOrder = (a, b) => position(a) - position(b);

/** Sets `x` and `y` on items that have a `width`. Gives their bounds, and the edges. */
export function layout(items) {
  const lanes = [];
  for (const item of items) {
    item.column = item.above ? item.above.column + 1 : 0;
    for (const parent of item.parents) item.column = Math.max(item.column, parent.column + 1);
    if (item.above?.heir === item) item.lane = item.above.lane;
    else {
      const start = item.above?.column ?? 0;
      item.lane = { first: item, from: item.above, lit: isLit(item), start, end: 0, sides: [] };
      item.above?.lane.sides.push(item.lane);
      lanes.push(item.lane);
    }
    // A lane is taken until its merge, or else one column further, for its caption.
    item.lane.end = Math.max(item.lane.end, item.column + (item.caption ? 2 : 1));
    for (const { lane } of item.parents) lane.end = Math.max(lane.end, item.column);
  }
  for (const lane of lanes.toReversed()) stack(lane);
  for (const lane of lanes) lane.row = lane.from ? lane.from.lane.row + lane.offset : 0;

  const columns = [];
  for (const item of items) {
    columns[item.column] ??= { width: 0, rise: 0 };
    const column = columns[item.column];
    column.width = Math.max(column.width, item.width);
    item.y = item.lane.row * LANE;
    item.parents.forEach((parent, at) => {
      const bent = at === 0 ? columns[parent.column + 1] : column;
      bent.rise = Math.max(bent.rise, Math.abs(parent.y - item.y));
    });
  }
  let x = 0;
  for (const column of columns) {
    column.gapStart = x;
    column.left = x + (column.rise ? BEND + Math.min(80, column.rise / 7) : GAP);
    x = column.left + column.width;
  }
  const box = { left: 0, right: x, top: 0, bottom: 0 };
  for (const item of items) {
    const column = columns[item.column];
    item.x = column.left + (column.width > 100 ? item.width : column.width) / 2;
    box.top = Math.min(box.top, item.y);
    box.bottom = Math.max(box.bottom, item.y);
    if (item.caption) box.right = Math.max(box.right, item.x + item.width / 2 + 90);
  }
  const edges = items.flatMap((item) =>
    item.parents.map((from, at) => edge(from, item, at, columns)),
  );
  return { box, edges };
}

/** Puts a lane's side lanes above and below it, each as near as what is already there allows. */
function stack(lane) {
  lane.up = lane.down = 0;
  const taken = { up: new Map(), down: new Map() }; // by column, how far out lanes reach
  const groups = new Map();
  for (const side of lane.sides) groups.get(side.from)?.push(side) ?? groups.set(side.from, [side]);
  // Later forks first: a lane that passes over a fork must go around that fork's lanes.
  for (const sides of [...groups.values()].sort((a, b) => b[0].start - a[0].start)) {
    sides.sort((a, b) => inOrder(a.first, b.first));
    // Lanes that merge go innermost, so that their way back crosses no other lane.
    const [inner, outer] = [true, false].map((lit) => sides.filter((side) => side.lit === lit));
    const near = Math.floor(inner.length / 2);
    const far = Math.floor(sides.length / 2) - near;
    for (const [way, back, sign, chosen] of [
      ["up", "down", -1, [...outer.slice(0, far), ...inner.slice(0, near)].reverse()],
      ["down", "up", 1, [...inner.slice(near), ...outer.slice(far)]],
    ]) {
      for (const side of chosen) {
        const columns = Array.from(
          { length: side.span - side.start - 1 },
          (_, at) => side.start + 1 + at,
        );
        const reach = columns.reduce((most, at) => Math.max(most, taken[way].get(at) ?? 0), 0);
        const distance = reach + 1 + side[back];
        side.offset = sign * distance;
        for (const at of columns) taken[way].set(at, distance + side[way]);
        lane[way] = Math.max(lane[way], distance + side[way]);
      }
    }
  }
  lane.span = lane.sides.reduce((end, side) => Math.max(end, side.span), lane.end);
}

/** A fork bends as soon as it leaves, and a merge just before it arrives. */
function edge(from, to, at, columns) {
  const gap = columns[at === 0 ? from.column + 1 : to.column];
  const start = at === 0 || from.heir ? from.x : gap.gapStart;
  const end = at === 0 ? gap.left : to.x;
  const middle = (start + end) / 2;
  const bend =
    from.y === to.y ? "" : `H${start}C${middle} ${from.y} ${middle} ${to.y} ${end} ${to.y}`;
  return { from, to, path: `M${from.x} ${from.y}${bend}H${to.x}` };
}
