// From a run's nodes to the items that are drawn: wide fan-outs and long chains are folded.

const WIDEST = 12; // branches from one node that are all shown
const SAMPLE = 8; // and how many are, if there are more
const LONGEST = 8; // plain steps in a row that are all shown
const ENDS = 2; // and how many are at each end, if there are more
const PLAIN = new Set(["say", "call", "tool", "answer", "feedback", "write"]);

export const isLit = ({ role }) => role === "kept" || role === "earlier";

/** How well a child continues its parent's lane; 0 if it may not. */
function claim(child, parent) {
  const turnsOff = child.role !== parent.role && !isLit(child) && child.role !== "open";
  if (turnsOff || !child.from.length) return 0;
  // Among branches that are still growing, depth would make lanes swap as the run goes on.
  if (["fork", "delegate", "aside"].includes(child.op)) return 1 + (isLit(child) ? child.depth : 0);
  return (child.op === "merge" && !isLit(child) ? 2e9 : 1e9) + child.depth;
}

/**
 * Links the nodes, which come parents first. First parents make a tree: `above` and `below`.
 * A node's `heir` is the child that stays in its lane.
 */
export function connect({ nodes, input }) {
  const byId = new Map();
  for (const node of nodes) {
    node.from = node.parents.map((id) => byId.get(id));
    // A further root hangs from the input by no edge, so that many of them fold like a fan-out.
    node.above = node.from[0] ?? byId.get(input) ?? byId.get(nodes[0].id);
    node.below = [];
    node.uses = node.depth = 0;
    node.above?.below.push(node);
    for (const parent of node.from) parent.uses++;
    byId.set(node.id, node);
  }
  for (const node of nodes.toReversed()) {
    let best = 0;
    for (const child of node.below) {
      const score = claim(child, node);
      if (score > best) [best, node.heir] = [score, child];
      if (child.role === node.role) node.depth = Math.max(node.depth, child.depth + 1);
      node.troubled ||= child.troubled;
    }
    node.troubled ||= node.failed;
  }
  return byId;
}

/** The branches from this node that are shown: a sample with both outcomes, and any asked for. */
function sample(node, needed, extra) {
  const branches = node.below.filter((child) => child !== node.heir);
  if (branches.length <= WIDEST) return null;
  const won = branches.filter(isLit);
  const lost = branches.filter((child) => !isLit(child));
  lost.sort((a, b) => Boolean(b.troubled) - Boolean(a.troubled));
  const winners = Math.min(won.length, Math.max(SAMPLE / 2 + 1, SAMPLE - lost.length));
  const more = (lit) => extra.get(`${node.id} ${lit}`) ?? 0;
  return new Set([
    node.heir,
    ...branches.filter((child) => needed.has(child)),
    ...won.slice(0, winners + more(true)),
    ...lost.slice(0, SAMPLE - winners + more(false)),
  ]);
}

/** The plain steps from this one on, if they are enough to fold. */
function chain(first, wanted) {
  const steps = [];
  const plain = (node) =>
    PLAIN.has(node.op) && node.from.length === 1 && node.uses <= 1 && !node.failed;
  for (let node = first; node?.role === first.role; node = node.heir) {
    if (!plain(node) || wanted.has(node.id) || node.below.length > 1) break;
    steps.push(node);
  }
  return steps;
}

/**
 * The items, parents first. One stands for a node, or for folded `branches` or `steps`.
 * `wanted` holds the ids of nodes that must show, and `extra` how far each fold was opened.
 */
export function fold(nodes, wanted, extra) {
  const needed = new Set();
  for (const node of nodes.toReversed()) {
    if (wanted.has(node.id) || needed.has(node)) needed.add(node).add(node.above);
  }
  const [items, itemOf, folds, samples, hidden] = [[], new Map(), new Map(), new Map(), new Map()];
  const add = (key, node, fields) => {
    const above = itemOf.get(node.above);
    const from = new Set(fields.branches ? node.from.slice(0, 1) : node.from);
    const parents = [...new Set([...from].map((parent) => itemOf.get(parent)))];
    const item = { key, role: node.role, above, parents, below: [], ...fields };
    above?.below.push(item);
    if (above && node.above.heir === node) above.heir = item;
    items.push(item);
    return item;
  };
  const foldOf = (key, node, fields) =>
    folds.get(key) ?? folds.set(key, add(key, node, { members: [], ...fields })).get(key);

  for (const node of nodes) {
    let item = itemOf.get(node.above);
    if (!item?.branches) {
      if (samples.get(node.above)?.has(node) === false) {
        item = foldOf(`${node.above.id} ${isLit(node)}`, node, { branches: [] });
        item.branches.push(node);
      } else {
        if (!hidden.has(node)) {
          const steps = chain(node, wanted);
          const key = steps.length > LONGEST && `${node.id} steps`;
          const from = ENDS + (extra.get(key) ?? 0);
          const folded = (at) =>
            at >= from && at < steps.length - ENDS && steps.length - from > ENDS + 1;
          for (const [at, step] of steps.entries()) hidden.set(step, folded(at) && key);
        }
        const key = hidden.get(node);
        item = key ? foldOf(key, node, { steps: true }) : add(node.id, node, { node, members: [] });
        samples.set(node, sample(node, needed, extra));
      }
    }
    item.members.push(node);
    itemOf.set(node, item);
  }
  return { items, itemOf };
}
