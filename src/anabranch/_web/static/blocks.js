// The pieces that the panel's tabs are made of.

import { link, place } from "./api.js";
import {
  clip,
  clipMiddle,
  count,
  disclosure,
  empty,
  fill,
  h,
  icon,
  number,
  paged,
  short,
} from "./dom.js";

const LONG = 1200;
/** Nothing; a number, constant or quoted text of JSON's; or one line with a space at an end. */
const MISTAKABLE = /^(|-?\d+(\.\d+)?|true|false|null|".*"| .*|.* )$/;
const HUES = {
  answer: "agent",
  tool_call: "agent",
  tool_result: "tool",
  summary: "summary",
  memory: "memory",
};

export const BEFORE_UPGRADE = "Before the upgrade";

export const section = (title, ...content) => h("section", h("h3", title), content);
export const branch = (name, role) =>
  h("span.chip", { class: role, title: name }, clipMiddle(name, 34));
export const figures = (pairs) =>
  h(
    "dl.figures",
    pairs.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
export const badge = (name, hue) => h("span.badge", { class: hue }, icon(name));

/** Text of any length. A long one shows its start until it is asked or searched for. */
export function text(content, tag = "p.text") {
  if (!content) return null;
  const sought = place().find?.toLowerCase();
  const holdsHit = sought && content.toLowerCase().includes(sought);
  if (content.length < LONG * 1.3 || holdsHit) return h(tag, content);
  const all = () => fill(element, content);
  const label = `Show all ${number(content.length)} characters`;
  const element = h(tag, content.slice(0, LONG), "…", h("button.more", { onclick: all }, label));
  return element;
}

/** A model's text, with its fenced code set apart. Nothing else of Markdown is read. */
export function prose(content, { isWhole = false } = {}) {
  const draw = (part, at) => {
    const words = part.replace(/^\n+/, "").trimEnd();
    const tag = at % 2 ? "pre" : "p.text";
    return isWhole && words ? h(tag, words) : text(words, tag);
  };
  return content.split(/^```[\w-]*[ \t]*$/m).map(draw);
}

export const attachments = (names) => names.map((name) => h("span.chip", icon("file"), name));

/** Only a web address becomes a link. It is shown in full, since a title can say anything. */
function source({ url, title }) {
  const parsed = URL.canParse(url) ? new URL(url) : null;
  const isWeb = ["http:", "https:"].includes(parsed?.protocol);
  if (!isWeb) return h("li", title, title && " ", h("span.quiet", url));
  const opens = { href: parsed.href, target: "_blank", rel: "noopener noreferrer" };
  return h("li", h("a", opens, title || parsed.host), " ", h("span.quiet", parsed.href));
}

export const sources = (citations) =>
  citations.length > 0 && h("ol.sources", { "aria-label": "Sources" }, citations.map(source));

/** Numbers keep their digits, for `JSON.stringify` to write again. */
const parseExactly = (json) =>
  JSON.parse(json, (_, value, about) =>
    typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(about.source) : value,
  );

/** A text is shown bare, unless it would then pass for another value, as "500" or " ada" would. */
function spell(value) {
  const isBare = typeof value === "string" && !MISTAKABLE.test(value);
  return isBare ? value : JSON.stringify(value);
}

/**
 * A call's arguments, one to a row, so that a command or a file's content reads as written.
 * `draw` is like `text`.
 */
export function args(json, draw = text) {
  let given;
  try {
    given = parseExactly(json);
  } catch {
    return draw(json, "pre");
  }
  if (given?.constructor !== Object) return draw(json, "pre");
  const rows = Object.entries(given).map(([name, value]) => [
    draw(name, "dt") ?? h("dt"),
    h("dd", draw(spell(value), "pre")),
  ]);
  return h("dl.args", rows);
}

export const call = ({ id, name, arguments: json }) =>
  h(".call", h("b", icon("tool"), name, id && h("span.quiet", id)), args(json));

/** A call that the model's provider ran itself, such as a web search. */
const hostedCall = ({ name, arguments: json, result, failed }) =>
  h(
    ".call.hosted",
    h(
      "b",
      icon("tool"),
      name,
      h("span.chip", "run by the provider"),
      failed && h("span.chip", "failed"),
    ),
    args(json),
    text(result, "pre.output"),
  );

export function turn({
  node,
  block,
  kind,
  author,
  text: said,
  tool,
  calls = [],
  failed,
  edited,
  reasoning,
  files = [],
  citations = [],
  hosted = [],
}) {
  const isResult = kind === "tool_result";
  const title = h("b", isResult ? tool : author);
  const about = isResult ? `for ${author}` : kind.replace("_", " ");
  return h(
    "article.turn",
    { class: failed ? "bad" : (HUES[kind] ?? "person") },
    h(
      ".by",
      node ? h("a", { href: link({ node }) }, title) : title,
      h("span.quiet", about),
      block && branch(block),
      edited && h("span.chip", "arguments changed by a person"),
    ),
    reasoning && h("details", h("summary", "Reasoning"), text(reasoning)),
    isResult
      ? [calls.map((made) => args(made.arguments)), text(said, "pre.output")]
      : [hosted.map(hostedCall), prose(said), sources(citations), calls.map(call)],
    attachments(files),
  );
}

const STEPS = {
  agent: ["agent", "agent"],
  tool: ["tool", "tool"],
  decision: ["decision", "decision"],
  approval: ["approval", "decision"],
  merge: ["merge", "flow"],
  summary: ["summary", "summary"],
  recall: ["memory", "memory"],
  commit: ["memory", "memory"],
  failure: ["failure", "bad"],
};

/** The values of a call's arguments, on one line. */
export function values(json) {
  try {
    return Object.values(parseExactly(json))
      .map((one) => (typeof one === "string" ? one : JSON.stringify(one)))
      .join(" · ");
  } catch {
    return json;
  }
}

/** A step of the path to the result. It names its branch if the `previous` one differs. */
export function step({ kind, by, branch: on, node, text: said, reason, tools }, previous) {
  const title =
    { tool: tools[0], merge: "merge", recall: "recalled", commit: "committed" }[kind] ?? by;
  const used = kind === "agent" && [...new Set(tools)].join(", ");
  const shown =
    kind === "tool" ? values(said.slice(title.length + 1, -1)) : said.replace(/^```\w*$/gm, "");
  return h(
    "a.step",
    { href: link({ node }) },
    badge(...STEPS[kind]),
    h(
      "div",
      h(
        ".by",
        h("b", title),
        used && h("span.quiet", used),
        previous !== undefined && on !== previous && branch(on, "kept"),
      ),
      h("p.gist", { class: kind === "tool" && "code" }, clip(shown, 400)),
      reason && h("blockquote", reason),
    ),
  );
}

function patch(content) {
  const start = content.search(/^@@ /m);
  if (start < 0) {
    const binary = content.includes("GIT binary patch");
    return empty(binary ? "A binary file." : "No line changed.");
  }
  const kinds = { "+": "added", "-": "deleted", "@": "hunk", "\\": "hunk" };
  const line = (row) => h(".row", { class: kinds[row[0]] }, row);
  return h(".code", paged(content.slice(start, -1).split("\n"), line, 300));
}

/** Changed files. `node` is the Session whose version a blame explains. */
export function changes({ files, more }, node) {
  const file = ({ path, status, patch: content }, at) => {
    const body = () => (content === null ? empty("Too large to show.") : patch(content));
    const blame =
      status !== "deleted" && h("a.small", { href: link({ node, tab: "files", path }) }, "Blame");
    const summary = h("summary", h("code", path), h("span.quiet", status), blame);
    return disclosure("details.file", summary, body, { isOpen: at < 5 });
  };
  return [files.map(file), more && empty("More files changed. `anabranch diff` shows them all.")];
}

export function blame({ lines }) {
  const row = (line, at) => [
    (at === 0 || lines[at - 1].node !== line.node) &&
      h(
        "a.origin",
        {
          class: line.tool && "made",
          href: link({ node: line.node }),
          title: clip(line.arguments ?? "", 500),
        },
        h("b", line.tool ?? line.author),
        line.tool && h("span.quiet", `by ${line.author}`),
        (line.tool || line.branch !== "main") && branch(line.branch, line.tool && "kept"),
        h("span.quiet.id", short(line.node)),
      ),
    h(".row", { class: line.tool && "made" }, h("span.number", at + 1), text(line.text, "span")),
  ];
  return lines.length ? h(".code.blame", paged(lines, row, 500)) : empty("The file is empty.");
}

const VERBS = {
  recall: "recalled",
  commit: "committed",
  search: "found",
  facts: "listed",
  add: "added",
};

const heading = (node, mark, title, on, role) =>
  h(node ? "a.by" : ".by", { href: node && link({ node }) }, mark, h("b", title), branch(on, role));

function originOfFact(run) {
  if (!run) return h("span", "from no stored run");
  if (run === place().run) return h("span", "from this run");
  return h("a.small", { href: link({ run, tab: "memory" }) }, `from run ${run}`);
}

export function memory({ action, scope, agent, branch: on, node, role, facts }) {
  const fact = ({ id, text: said, score, run, sources, supersedes }) =>
    h(
      "article.turn.memory",
      text(said),
      h(
        ".by.quiet",
        h("code", id),
        score !== null && h("span", `score ${score.toFixed(2)}`),
        supersedes && h("span", `supersedes ${supersedes}`),
        originOfFact(run),
      ),
      sources.length > 0 &&
        h("details", h("summary", count(sources.length, "source")), sources.map(turn)),
    );
  const title = `${agent} ${VERBS[action]} ${count(facts.length, "fact")}`;
  return h(
    "section",
    heading(node, badge("memory", "memory"), title, on, role),
    h("p.quiet", `In scope ${scope}`),
    paged(facts, fact, 20),
  );
}

export function omission(
  { how, by, branch: on, node, role, chunks, summary, calls },
  { withSummary = true, nodeOfCall = new Map() } = {},
) {
  const what = count(chunks.length, "chunk");
  const times = count(calls.length, "call");
  const title = {
    summarised: `${by} replaced ${what} by a summary`,
    merged: `A merge of answers left out ${what}`,
    dropped: `${by} was not shown ${what} in ${times}`,
    masked: `${by} saw a reference to ${what} in ${times}`,
    clipped: `${by} saw the ends of ${what} in ${times}`,
  }[how];
  const lacking = (id) =>
    h("a.chip", { href: link({ node: nodeOfCall.get(id), view: "input" }) }, `call ${id}`);
  return h(
    "section",
    heading(node, badge("summary", "summary"), title, on, role),
    withSummary && summary !== null && turn({ kind: "summary", author: by, text: summary }),
    calls.length > 0 && h(".chips", paged(calls, lacking, 12)),
    disclosure("details.originals", h("summary", "The original text"), () =>
      paged(chunks, turn, 30),
    ),
  );
}
