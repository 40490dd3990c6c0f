// The tab about one node.

import { usageFigures } from "./answers.js";
import { link } from "./api.js";
import {
  attachments,
  BEFORE_UPGRADE,
  badge,
  branch,
  call,
  changes,
  figures,
  memory,
  omission,
  section,
  step,
  text,
  turn,
} from "./blocks.js";
import {
  count,
  duration,
  empty,
  fill,
  h,
  icon,
  notice,
  paged,
  short,
  spent,
  tokens,
} from "./dom.js";
import { look } from "./marks.js";

const ROLES = {
  kept: "Led to the result",
  discarded: "Discarded",
  aside: "Done aside",
  earlier: "From before this run",
  open: "",
};

async function what(ask, node, detail) {
  const [made] = detail.calls;
  const changed =
    (node.wrote || node.op === "root") &&
    (await ask("changes", { node: node.id, since: "parent" }));
  const merged = (parent) =>
    h("a", { href: link({ node: parent.id }) }, branch(parent.branch, parent.role));
  return [
    made?.before_upgrade && h(".chips", h("span.chip", BEFORE_UPGRADE)),
    made &&
      figures([
        [made.reused ? "Reused" : "Took", duration(made.seconds)],
        ...(made.kind === "model" ? usageFigures(made.usage) : []),
        [
          made.kind === "model" ? "Model" : "Called by",
          made.kind === "model" ? made.name : made.agent,
        ],
      ]),
    detail.remarks.map((one) => step(one)),
    node.op === "merge" && section("Parents", h(".chips", paged(node.from, merged, 40))),
    detail.conflicts.length > 0 && notice(`In conflict: ${detail.conflicts.join(", ")}`),
    detail.memory ? memory(detail.memory) : detail.turns.map((one) => turn({ ...one, node: null })),
    detail.omission && omission(detail.omission, { withSummary: false }),
    changed &&
      changed.files.length > 0 &&
      section(node.op === "root" ? "Files" : "Changed files", changes(changed, node.id)),
    tokens(detail.usage) > 0 &&
      h(
        "p.quiet.foot",
        `Its lineage spent ${spent(detail.usage)}, in ${count(detail.usage.requests, "request")}.`,
      ),
  ];
}

async function conversation(ask, node, _, before = null) {
  const { start, turns } = await ask("conversation", { node: node.id, before });
  const earlier = async () => more.replaceWith(...(await conversation(ask, node, _, start)));
  const more = h("button.more", { onclick: earlier }, `Show earlier turns (${start} left)`);
  return turns.length
    ? [...(start ? [more] : []), ...turns.map(turn)]
    : empty("Nothing has been said yet.");
}

const modelCalls = (detail) => detail.calls.filter(({ kind }) => kind === "model");

async function input(ask, _node, detail) {
  const requests = await Promise.all(
    modelCalls(detail)
      .slice(0, 10)
      .map(({ id }) => ask("request", { call: id })),
  );
  const message = ({ role, text: said, calls, answers, failed, files }) =>
    h(
      "article.turn",
      { class: failed ? "bad" : { user: "person", assistant: "agent", tool: "tool" }[role] },
      h(
        ".by",
        h("b", role),
        answers && h("span.quiet", `for ${answers}`),
        failed && h("span.chip", "failed"),
      ),
      text(said, "pre.plain"),
      calls.map(call),
      attachments(files),
    );
  const tool = ({ name, description, parameters }) =>
    h(
      "details",
      h("summary", h("code", name)),
      text(description),
      text(JSON.stringify(parameters, null, 2), "pre"),
    );
  return requests.map(({ verified, model, instructions, tools, messages }) => [
    verified
      ? h(
          "p.verified",
          icon("approval"),
          `Sent to ${model}. Rebuilt from the graph; it matches the recorded digest.`,
        )
      : notice("This was rebuilt from the graph, but does not match the recorded digest."),
    h("article.turn.summary", h(".by", h("b", "instructions")), text(instructions, "pre.plain")),
    tools.length > 0 && section(count(tools.length, "tool"), tools.map(tool)),
    paged(messages, message, 60),
  ]);
}

const VIEWS = {
  step: ["Step", what],
  conversation: ["Conversation", conversation],
  input: ["Model input", input],
};

function copyLink(node) {
  const label = h("span", { "aria-live": "polite" }, short(node.id));
  const onclick = async () => {
    try {
      await navigator.clipboard.writeText(location.href);
      fill(label, "Copied");
    } catch {
      fill(label, "Copy it from the address bar"); // only a secure page has a clipboard
    }
  };
  const title = "Copy a link to this view. It holds the viewer's token.";
  return h("button.ghost.end", { onclick, title }, icon("link"), label);
}

export async function inspect(ask, node, view) {
  const detail = await ask("node", { node: node.id });
  const views = Object.keys(VIEWS).filter((name) => name !== "input" || modelCalls(detail).length);
  if (!views.includes(view)) view = "step";
  const { icon: name, hue, title, label } = look(node);
  const tab = (one) =>
    h(
      "a",
      { href: link({ node: node.id, view: one }), "aria-current": one === view && "true" },
      VIEWS[one][0],
    );
  return [
    h(
      ".subject",
      badge(name, node.failed ? "bad" : hue),
      h(
        "div",
        h(
          ".by",
          h("h2", node.op === "fork" ? node.name : label),
          h("span.quiet", title),
          copyLink(node),
        ),
        h(".by", branch(node.branch, node.role), h("span.quiet", ROLES[node.role])),
      ),
    ),
    h("nav.views", { "aria-label": "Views of this node" }, views.map(tab)),
    await VIEWS[view][1](ask, node, detail),
  ];
}
