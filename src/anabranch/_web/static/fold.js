// From a run's nodes to the items that are drawn: wide fan-outs and long chains are folded.

const WIDEST = 12; // branches from one node that are all shown
const SAMPLE = 8; // and how many are, if there are more
const LONGEST = 8; // plain steps in a row that are all shown
const ENDS = 2; // and how many are at each end, if there are more
const PLAIN = new Set(["say", "call", "tool", "answer", "feedback", "write"]);
const BRANCHING = new Set(["fork", "delegate", "aside"]);

/** Claims to a lane, each beyond any depth that is added to the one before. */
const CLAIMS = { none: 0, branch: 1, step: 1e9, unlitMerge: 2e9 };

export const isLit = ({ role }) => role === "kept" || role === "earlier";

/** How well a child continues its parent's lane. */
function claim(child, parent) {
  const turnsOff = child.role !== parent.role && !isLit(child) && child.role !== "open";
  if (turnsOff || !child.from.length) return CLAIMS.none;
  // Among branches that are still growing, depth would make lanes swap as the run goes on.
  if (BRANCHING.has(child.op)) return CLAIMS.branch + (isLit(child) ? child.depth : 0);
  if (child.op === "merge" && !isLit(child)) return CLAIMS.unlitMerge + child.depth;
  return CLAIMS.step + child.depth;
}

/**
 * Links the nodes, which come parents first, and gives them by their ids. Each gets:
 *
 * - `from`, its parents, and `uses`, how many nodes it is a parent of;
 * - `above` and `below`, its place in the tree that first parents make;
 * - `heir`, the child that stays in its lane;
 * - `depth`, how far nodes of its role go on below it;
 * - `troubled`, whether it or any node below it failed.
 */
export function connect({ nodes, input }) {
  const byId = new Map();
  for (const node of nodes) {
    node.from = node.parents.map((id) => byId.get(id));
    // A further root hangs from the input by no edge, so that many of them fold like a fan-out.
    node.above = node.from[0] ?? byId.get(input) ?? byId.get(nodes[0].id);
    node.above?.below.push(node);
    node.below = [];
    node.uses = 0;
    for (const parent of node.from) parent.uses++;
    byId.set(node.id, node);
  }
  for (const node of nodes.toReversed()) {
    const alike = node.below.filter((child) => child.role === node.role);
    node.depth = alike.reduce((deepest, child) => Math.max(deepest, child.depth + 1), 0);
    node.troubled = node.failed || node.below.some((child) => child.troubled);
    node.heir = heirOf(node);
  }
  return byId;
}

function heirOf(node) {
  let heir;
  let best = CLAIMS.none;
  for (const child of node.below) {
    const strength = claim(child, node);
    if (strength > best) {
      heir = child;
      best = strength;
    }
  }
  return heir;
}

/** A fan-out has one fold for its lit branches, and one for the others. */
const keyOfBranches = (fork, areLit) => `${fork.id} ${areLit}`;

const isPlain = (node) =>
  PLAIN.has(node.op) && node.from.length === 1 && node.uses <= 1 && !node.failed;

class Folding {
  items = [];
  /** By node, the item that stands for it. */
  itemOf = new Map();
  /** The wanted nodes, and all that are above them. */
  #needed = new Set();
  /** By key. */
  #folds = new Map();
  /** By a node with too many branches, those that are shown. */
  #samples = new Map();
  /** By each step of a chain, the key of its fold, or null if it is shown. */
  #chained = new Map();
  #wanted;
  #extra;

  constructor(nodes, wanted, extra) {
    this.#wanted = wanted;
    this.#extra = extra;
    for (const node of nodes.toReversed()) {
      if (wanted.has(node.id) || this.#needed.has(node)) this.#needed.add(node).add(node.above);
    }
    for (const node of nodes) {
      const item = this.#itemFor(node);
      item.members.push(node);
      this.itemOf.set(node, item);
    }
  }

  #itemFor(node) {
    const above = this.itemOf.get(node.above);
    if (above?.branches) return above;

    const sample = this.#samples.get(node.above);
    if (sample && !sample.has(node)) {
      const fold = this.#fold(keyOfBranches(node.above, isLit(node)), node, { branches: [] });
      fold.branches.push(node);
      return fold;
    }

    this.#sample(node);
    if (!this.#chained.has(node)) this.#chain(node);
    const key = this.#chained.get(node);
    return key ? this.#fold(key, node, { steps: true }) : this.#add(node.id, node, { node });
  }

  #fold(key, first, fields) {
    if (!this.#folds.has(key)) this.#folds.set(key, this.#add(key, first, fields));
    return this.#folds.get(key);
  }

  #add(key, first, fields) {
    const above = this.itemOf.get(first.above);
    const from = fields.branches ? first.from.slice(0, 1) : first.from;
    const parents = [...new Set(from.map((parent) => this.itemOf.get(parent)))];
    const item = { key, role: first.role, above, parents, below: [], members: [], ...fields };
    above?.below.push(item);
    if (above && first.above.heir === first) above.heir = item;
    this.items.push(item);
    return item;
  }

  #unfolded(key) {
    return this.#extra.get(key) ?? 0;
  }

  /** Chooses which of too many branches show: some of both outcomes, and any that are needed. */
  #sample(fork) {
    const branches = fork.below.filter((child) => child !== fork.heir);
    if (branches.length <= WIDEST) return;
    const won = branches.filter(isLit);
    const lost = branches.filter((child) => !isLit(child));
    lost.sort((a, b) => Boolean(b.troubled) - Boolean(a.troubled));
    const roomForWinners = Math.max(SAMPLE / 2 + 1, SAMPLE - lost.length);
    const winners = Math.min(won.length, roomForWinners);
    const losers = SAMPLE - winners;
    const shown = [
      fork.heir,
      ...branches.filter((child) => this.#needed.has(child)),
      ...won.slice(0, winners + this.#unfolded(keyOfBranches(fork, true))),
      ...lost.slice(0, losers + this.#unfolded(keyOfBranches(fork, false))),
    ];
    this.#samples.set(fork, new Set(shown));
  }

  /** Chooses which of the plain steps from this one on are folded. */
  #chain(first) {
    const steps = [];
    for (let node = first; node?.role === first.role; node = node.heir) {
      if (!isPlain(node) || this.#wanted.has(node.id) || node.below.length > 1) break;
      steps.push(node);
      this.#chained.set(node, null);
    }
    const key = `${first.id} steps`;
    const middle = steps.slice(ENDS + this.#unfolded(key), -ENDS);
    if (steps.length <= LONGEST || middle.length < 2) return;
    for (const step of middle) this.#chained.set(step, key);
  }
}

/**
 * The `items`, parents first, and `itemOf` each node. One stands for a `node`, or for folded
 * `branches` or `steps`. `wanted` holds the ids of nodes that must show, and `extra` how far each
 * fold was opened.
 */
export const fold = (nodes, wanted, extra) => new Folding(nodes, wanted, extra);
