// How the graph's items look.

import { link } from "./api.js";
import { clip, clipMiddle, count, ICONS, number, spent, svg, visible } from "./dom.js";

/** For each op: its icon, its colour, and what it is called. */
const OPS = {
  root: ["start", "person", "Input"],
  say: ["message", "person", "Message"],
  ask: ["message", "person", "Question"],
  delegate: ["message", "person", "Task"],
  aside: ["message", "decision", "Question to a selector"],
  feedback: ["failure", "decision", "Rejected answer"],
  refusal: ["failure", "decision", "Rejected answer"],
  call: ["agent", "agent", "Model call"],
  answer: ["agent", "agent", "Answer"],
  tool: ["tool", "tool", "Tool call"],
  write: ["write", "tool", "File written"],
  to: ["place", "person", "Sandbox changed"],
  fork: ["fork", "flow", "Fork"],
  merge: ["merge", "flow", "Merge"],
  detach: ["fork", "person", "Detached"],
  decision: ["decision", "decision", "Decision"],
  summary: ["summary", "summary", "Summary"],
  recall: ["memory", "memory", "Memory recalled"],
  commit: ["memory", "memory", "Memory committed"],
};
const NAMED = new Set(["say", "call", "answer", "tool", "decision", "fork"]);
const LABELS = { root: "input", delegate: "task", aside: "ask", to: "sandbox" };

/** Widths, in pixels. */
const NARROWEST = 42;
const PILL_ENDS = 22;
const PLUS_SIGN = 16;

export function look(node) {
  const [icon, hue, title] = OPS[node.op] ?? ["message", "person", node.op];
  const writes = node.op === "tool" && /^(write|edit)_file$/.test(node.name);
  const label = NAMED.has(node.op)
    ? node.name.replace(/:selector$/, "").replace(/^transfer_to_/, "to ")
    : (LABELS[node.op] ?? node.op);
  return { icon: writes ? "write" : icon, hue, title, label };
}

const ruler = document.createElement("canvas").getContext("2d");
const widths = new Map();

function measure(text) {
  if (!widths.size) ruler.font = `550 12px ${getComputedStyle(document.body).fontFamily}`;
  if (!widths.has(text)) widths.set(text, Math.ceil(ruler.measureText(visible(text)).width));
  return widths.get(text);
}

function total(nodes) {
  const sum = (name) => nodes.reduce((all, node) => all + node[name], 0);
  const usage = { input_tokens: sum("tokens"), output_tokens: 0, cost: sum("cost") };
  return usage.input_tokens ? spent(usage) : "";
}

/** Gives an item its `label`, `width` and, at the end of a lane that leads nowhere, `caption`. */
export function dress(item) {
  item.label = labelOf(item);
  item.pill = !item.node || item.node.op === "fork";
  item.width = widthOf(item);
  item.caption = item.role === "discarded" && total(wasted(item));
}

function labelOf({ node, branches, members, role }) {
  if (branches) {
    const outcome = { kept: "more merged", discarded: "more discarded" }[role] ?? "more";
    return `${number(branches.length)} ${outcome}`;
  }
  if (!node) return count(members.length, "step");
  if (node.op === "fork") return clipMiddle(node.name.split("/").at(-1) || node.name, 24);
  return clip(look(node).label, 14);
}

function widthOf({ node, pill, label }) {
  if (!pill) return Math.max(NARROWEST, measure(label));
  return measure(label) + PILL_ENDS + (node ? 0 : PLUS_SIGN);
}

/** The nodes that a discarded item accounts for: its folded branches, or the lane that it ends. */
function wasted(item) {
  if (item.branches) return item.members;
  if (item.members.at(-1).uses) return [];
  const lane = [item];
  const continues = (one) => one.above?.heir === one && one.above.role === one.role;
  while (continues(lane.at(-1))) lane.push(lane.at(-1).above);
  return lane.flatMap((one) => one.members);
}

export function describe(item) {
  const { node } = item;
  if (!node) return `${item.label}, folded. Click or press Enter to show more.`;
  const text = node.text && `\n${node.text}`;
  return `${look(node).title} ${node.name}, on ${node.branch}, ${node.role}${text}`;
}

const glyph = (name, x = 0) =>
  svg("path.glyph", { d: ICONS[name], transform: `translate(${x - 7} -7) scale(.875)` });

/** `flag` is a word to show above it, such as "result". */
export function mark(item, flag) {
  const { node, width, label } = item;
  const pill = (name, grow = 0, y = 0) =>
    svg(`rect.${name}`, {
      x: -width / 2 - grow,
      y: y - 12 - grow,
      width: width + 2 * grow,
      height: 24 + 2 * grow,
      rx: 12 + grow,
    });
  const parts = item.pill
    ? [
        pill("ring", 4),
        item.branches && [pill("shape", -4, 11), pill("shape", -2, 5)],
        pill("shape"),
        !node && glyph("plus", 15 - width / 2),
        svg("text.name", { x: node ? 0 : 8, y: 4 }, label),
      ]
    : [
        svg("circle.ring", { r: 18 }),
        svg("circle.shape", { r: 14 }),
        glyph(look(node).icon),
        node.wrote && svg("circle.wrote", { cx: 11, cy: -11, r: 4.5 }),
        svg("text.label", { y: 29 }, label),
      ];
  return svg(
    "a.item",
    {
      class: [item.role, node ? look(node).hue : "fold", node?.op, node?.failed && "failed", flag],
      href: node && link({ node: node.id }),
      tabindex: -1,
      transform: `translate(${item.x} ${item.y})`,
      "data-key": item.key,
    },
    svg("title", describe(item)),
    parts,
    flag && svg("text.flag", { y: -19 }, flag),
    item.caption &&
      svg("text.caption", { x: (item.pill ? width / 2 : 14) + 12, y: 4 }, item.caption),
  );
}
