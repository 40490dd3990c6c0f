// Two runs: where they part and why, and then all of both side by side.

import { address } from "./api.js";
import { branch, text } from "./blocks.js";
import {
  count,
  disclosure,
  duration,
  empty,
  fill,
  h,
  money,
  number,
  paged,
  spent,
  status,
  tokens,
  when,
} from "./dom.js";
import { Chooser, follow, hasEnded, named, ofTwo, table, tabs } from "./sheet.js";
import { letter, marked, sides, splitDiff } from "./sides.js";

const CAUSES = {
  input: "Input",
  instructions: "Instructions",
  model: "Model",
  tools: "Tools",
  answer: "The model's answer",
  result: "A tool's result",
  person: "A person",
  chance: "Chance",
  flow: "Control flow",
};
/** Longer texts are shortened, and so are not marked word by word. */
const LONGEST_MARKED = 4000;
/** More rows than this that are alike are folded. */
const MOST_ALIKE = 4;

function choose(screen) {
  const { subject } = screen;
  const row = (run) => {
    const href = run.id !== subject && address({ compare: subject, with: run.id });
    const what = h(".what", h(".named", named(run, href)), h(".prompt", run.prompt));
    const started = h("span.figure.when", when(run.created));
    return h(".run.of-thread", h("span", status(run.status)), what, started);
  };
  new Chooser({
    name: "runs",
    title: `Compare ${subject} with…`,
    noun: "run",
    label: "Search prompts, workflows and ids",
    filters: ["search"],
    row,
    nothing: "This store has no runs.",
  }).open(screen);
}

const reusedMark = (isReused) =>
  isReused && h("span.chip.kept", { title: "Taken from an earlier run, at no cost" }, "reused");

function runCard(name, { run, flow, status: now, error, seconds, usage }) {
  const title = h("a", { href: address({ run }) }, h("b", flow), " ", h("code.quiet", run));
  const totals = [count(usage.requests, "model call"), spent(usage), duration(seconds)];
  return [
    h(".by", letter(name), title, status(now)),
    h("p.quiet", totals.join(" · ")),
    text(error, "p.error"),
  ];
}

function partingCard({ cause, summary, a, b, diff }, runs, isFirst) {
  const opens = (name, { run }, { call }) => {
    const view = call?.kind === "model" && cause !== "answer" ? "input" : null;
    const href = address({ run, node: call?.node, view });
    return call && h("a.small", { href }, `Open in ${name}`);
  };
  const call = b.call ?? a.call;
  const heading = h(
    "summary",
    h("span.cause", CAUSES[cause]),
    h("b", summary),
    call && call.branch !== "main" && branch(call.branch),
  );
  const links = call && sides(opens("A", runs.a, a), opens("B", runs.b, b), "links");
  return h("details.parting", { open: isFirst && "open" }, heading, splitDiff(diff), links);
}

function partings(comparison) {
  const [first, ...rest] = comparison.partings;
  if (!first) return h("p.agreed", "They do not part: the same calls gave the same results.");
  return [
    h("h2", "Where they first part"),
    partingCard(first, comparison, true),
    rest.length > 0 && h("h2", "Where else they part"),
    paged(rest, (parting) => partingCard(parting, comparison, false), 5),
  ];
}

/** `heading` draws what stands over an item's text. */
function pairRow({ a, b, same }, runs, heading) {
  const isMarked = !same && a && b && a.text.length + b.text.length < 2 * LONGEST_MARKED;
  const bodies = isMarked
    ? marked(a.text, b.text).map((words) => h("p.text", words))
    : [text(a?.text), text(b?.text)];
  const side = (item, { run }, body) => item && h("article", heading(item, run), body);
  return sides(side(a, runs.a, bodies[0]), side(b, runs.b, bodies[1]), same ? "alike" : "unlike");
}

/** The pairs in order, with each long stretch that is alike folded. */
function pairRows(pairs, noun, row, isReused) {
  const stretches = [];
  for (const pair of pairs) {
    if (pair.same && stretches.at(-1)?.[0].same) stretches.at(-1).push(pair);
    else stretches.push([pair]);
  }
  const draw = (stretch) => {
    if (stretch.length <= MOST_ALIKE) return stretch.map(row);
    const folded = stretch.slice(0, -1);
    const reused = folded.filter(({ a, b }) => isReused(a) || isReused(b)).length;
    const remark = reused > 0 && `, ${number(reused)} reused`;
    const summary = h("summary", `${count(folded.length, noun)} alike`, remark);
    return [disclosure("details.folded", summary, () => paged(folded, row)), row(stretch.at(-1))];
  };
  return pairs.length ? paged(stretches, draw) : empty(`Neither run has any ${noun}.`);
}

function conversation(comparison) {
  const heading = ({ by, kind, node, failed, reused }, run) =>
    h(
      ".by",
      h("a", { href: address({ run, node }) }, h("b", by)),
      kind !== by && h("span.quiet", kind.replace("_", " ")),
      failed && h("span.chip", "failed"),
      reusedMark(reused),
    );
  const row = (pair) => pairRow(pair, comparison, heading);
  return pairRows(comparison.conversation, "turn", row, (said) => said.reused);
}

function calls(comparison) {
  const heading = ({ call }, run) =>
    h(
      ".by",
      h("a", { href: address({ run, node: call.node }) }, h("b", call.agent)),
      h("span.quiet", call.kind, " ", call.name),
      call.branch !== "main" && branch(call.branch),
      call.error && h("span.chip", "failed"),
      reusedMark(call.reused),
      tokens(call.usage) > 0 && h("span.quiet.end", spent(call.usage)),
    );
  const row = (pair) => pairRow(pair, comparison, heading);
  return pairRows(comparison.calls, "call", row, (made) => made.call.reused);
}

function files(comparison) {
  const remarks = { added: "only in B", deleted: "only in A", changed: "differs" };
  const file = ({ path, status: how, patch }, at) => {
    const body = () => (patch === null ? empty("Too much to show.") : splitDiff(patch));
    const summary = h("summary", h("code", path), h("span.quiet", remarks[how]));
    return disclosure("details.file", summary, body, { isOpen: at < 5 });
  };
  return comparison.files.length ? paged(comparison.files, file) : empty("No file differs.");
}

function cost({ a, b, agents }) {
  const rows = [
    ...agents.map((pair) => [(pair.a ?? pair.b).name, pair.a?.usage, pair.b?.usage]),
    [h("b", "Spent"), a.usage, b.usage],
    a.reused.requests + b.reused.requests > 0 && ["Reused, and not paid for", a.reused, b.reused],
  ];
  const figures = (usage) =>
    usage ? [number(usage.requests), number(tokens(usage)), money(usage.cost)] : ["–", "–", "–"];
  const titles = (name) => [[letter(name), " Model calls"], "Tokens", "Cost"];
  const cells = ([name, ours, theirs]) => [name, ...figures(ours), ...figures(theirs)];
  return table("costs", ["Agent", ...titles("A"), ...titles("B")], rows.filter(Boolean), cells);
}

function draw(comparison) {
  const differences = (amount) => (amount ? count(amount, "differs", "differ") : "alike");
  const unlike = (pairs) => differences(pairs.filter((pair) => !pair.same).length);
  const [tab, navigation] = tabs({
    conversation: ["Conversation", unlike(comparison.conversation)],
    calls: ["Calls", unlike(comparison.calls)],
    files: ["Files", differences(comparison.files.length)],
    cost: ["Cost"],
  });
  return [
    sides(runCard("A", comparison.a), runCard("B", comparison.b), "cards"),
    partings(comparison),
    navigation,
    h(".pairs", { conversation, calls, files, cost }[tab](comparison)),
  ];
}

function show(screen, other) {
  const { subject, bar } = screen;
  const swap = h("a.action", { href: address({ compare: other, with: subject }) }, "Swap sides");
  fill(bar, h("h1", "Two runs"), swap);
  const isFinal = ({ a, b }) => hasEnded(a) && hasEnded(b);
  const values = () => ({ a: subject, b: other });
  return follow(screen, { route: "compare", values, draw, isFinal });
}

export const open = (screen) => ofTwo(screen, choose, show);
