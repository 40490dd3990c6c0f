// Settling what a paused run waits for.

import { link, send } from "./api.js";
import { args, badge, text } from "./blocks.js";
import { fill, h, notice } from "./dom.js";

const TITLES = { approval: "asks to call", question: "asks", unknown: "may have called" };

/** `settled` is called once the server has the person's word. */
export function pendingCard(run, item, settled) {
  const { id, kind, agent, tool, question, schema, node } = item;
  const problem = h("div");
  const field = (tag, label, ...content) =>
    h(tag, { placeholder: label, "aria-label": label }, content);
  const isText = kind === "question" && schema?.type === "string";
  const reason = field("input", "Reason, if you reject it");
  const value = field(
    "textarea",
    isText ? "Your answer" : kind === "approval" ? "Arguments as JSON" : "The answer as JSON",
  );
  if (kind === "approval") value.value = item.args;
  const first = value.value;

  const act = (label, action, style, fields = () => ({})) => {
    const onclick = () =>
      send("settle", {}, { run, id, action, by: "viewer", ...fields() }).then(
        () => (card.remove(), settled()),
        (error) => fill(problem, notice(error)),
      );
    return h("button", { class: style, onclick }, label);
  };
  // An edit that is out of sight must not be sent: the person approves what is on screen.
  const editor = h(
    "details",
    h("summary", kind === "approval" ? "Change the arguments" : "Supply its result"),
    value,
  );
  const edited = () =>
    kind === "approval" && editor.open && value.value !== first ? { json_text: value.value } : {};
  const answer = () => ({ json_text: isText ? JSON.stringify(value.value) : value.value });
  const reject = act("Reject", "reject", null, () => ({ reason: reason.value }));
  if (kind === "unknown") editor.append(act("Use this result", "answer", null, answer));

  const card = h(
    "article.pending",
    h(
      "a.by",
      { href: link({ node }) },
      badge("approval", "decision"),
      h("b", agent),
      TITLES[kind],
      tool && h("code", tool),
    ),
    text(question),
    kind === "question"
      ? [
          value,
          !isText &&
            h("details", h("summary", "Its schema"), text(JSON.stringify(schema, null, 2), "pre")),
          h(".actions", act("Answer", "answer", "primary", answer)),
        ]
      : [
          args(item.args),
          editor,
          h(
            ".actions",
            act(kind === "approval" ? "Approve" : "Run it again", "approve", "primary", edited),
            reject,
            reason,
          ),
        ],
    problem,
  );
  return card;
}
