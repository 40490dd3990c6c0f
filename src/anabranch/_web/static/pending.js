// Settling what a paused run waits for.
//
// A click must mean what the person saw. So a card shows exactly what its buttons would send, and
// no card moves while it may be aimed at: a settled one keeps its room until the pointer leaves.

import { address, get, send } from "./api.js";
import { args, badge, branch, text } from "./blocks.js";
import { exact, fill, h, notice } from "./dom.js";

export const MOST_CARDS = 20;

const TITLES = { approval: "asks to call", question: "asks", unknown: "may have called" };
const DONE = {
  approve: "You approved this.",
  reject: "You rejected this.",
  answer: "You answered.",
};

const field = (tag, label) => h(tag, { placeholder: label, "aria-label": label });

/** In place of `text`, which shortens: the end of a command matters as much as its start. */
const whole = (content, tag) => content && h(tag, exact(content));

/** The names of the arguments that an edit takes away. */
function leftOut(before, after) {
  try {
    const kept = JSON.parse(after);
    return Object.keys(JSON.parse(before)).filter((name) => !Object.hasOwn(kept, name));
  } catch {
    return []; // it is still being typed
  }
}

class Card {
  /** `open`, `sending`, `settled` here, or `gone` by somebody else's doing. */
  state = "open";
  #problem = h("div");
  #item;
  #title;
  #changed;

  /** `changed` is called once the server has taken or refused the person's word. */
  constructor(run, item, changed) {
    this.run = run;
    this.#item = item;
    this.#changed = changed;
    this.#title = h(
      "a.by",
      { href: address({ run, node: item.node }) },
      badge("approval", "decision"),
      h("b", item.agent),
      TITLES[item.kind],
      item.tool && h("code", item.tool),
      branch(item.branch),
    );
    const forms = {
      approval: () => this.#approval(),
      question: () => this.#question(),
      unknown: () => this.#unknown(),
    };
    const form = forms[item.kind]();
    const question = item.question && h("p.text", item.question);
    const content = [this.#title, question, form, this.#problem];
    this.element = h("article.pending", { tabindex: "-1" }, content);
  }

  get isClosed() {
    return this.state === "settled" || this.state === "gone";
  }

  /** It stopped waiting, and not by a word from this page. */
  async lose() {
    const told = h("p", { role: "alert" }, "This no longer waits.");
    this.#close("gone", told);
    const asked = { run: this.run, id: this.#item.id };
    const { outcome } = await get("settled", asked).catch(() => ({}));
    if (outcome) fill(told, `Somebody else was first: it was ${outcome}. Their word stands.`);
  }

  shrink() {
    this.element.style.height = "";
  }

  #close(state, message) {
    const { element } = this;
    const hadFocus = element.contains(document.activeElement);
    this.state = state;
    element.style.height = `${element.getBoundingClientRect().height}px`;
    element.className = `receipt ${state}`;
    fill(element, h(".in-sight", this.#title, message));
    if (hadFocus) element.focus({ preventScroll: true });
  }

  async #send(action, fields) {
    if (this.state !== "open") return;
    this.state = "sending";
    const word = { run: this.run, id: this.#item.id, action, by: "viewer", ...fields };
    try {
      await send("settle", {}, word);
      this.#close("settled", h("p", { role: "status" }, DONE[action]));
    } catch (error) {
      this.state = "open";
      fill(this.#problem, notice(error));
    }
    this.#changed();
  }

  /** The second half of a double click was aimed at whatever was there before. */
  #button(selector, label, act) {
    return h(selector, { onclick: ({ detail: clicks }) => clicks < 2 && act() }, label);
  }

  #actions(approve) {
    const reason = field("input", "Reason, if you reject it");
    const reject = () => this.#send("reject", { reason: reason.value });
    return h(".actions", approve, this.#button("button", "Reject", reject), reason);
  }

  #approval() {
    const { args: asked, schema } = this.#item;
    const editor = field("textarea", "Arguments as JSON");
    editor.value = asked;
    const unchanged = editor.value;
    const isEdited = () => editor.value !== unchanged;
    const approve = this.#button("button.primary", "Approve", () =>
      this.#send("approve", isEdited() ? { json_text: editor.value } : {}),
    );
    const omitted = (name) => {
      const usual = schema?.properties?.[name]?.default;
      const instead = usual === undefined ? "" : `, so it is ${JSON.stringify(usual)}`;
      return h("p.quiet", `${name} is left out${instead}.`);
    };
    const table = h("div", args(asked, whole));
    editor.addEventListener("input", () => {
      fill(table, args(editor.value, whole), leftOut(asked, editor.value).map(omitted));
      fill(approve, isEdited() ? "Approve as changed" : "Approve");
    });
    const folded = h("details", h("summary", "Change the arguments"), editor);
    return [table, folded, this.#actions(approve)];
  }

  #question() {
    const { schema } = this.#item;
    const isText = schema?.type === "string";
    const input = field("textarea", isText ? "Your answer" : "The answer as JSON");
    const answer = () =>
      this.#send("answer", { json_text: isText ? JSON.stringify(input.value) : input.value });
    const answerUnlessEmpty = () => {
      if (input.value.trim()) return answer();
      const anyway = isText && this.#button("button.more", "Send it empty", answer);
      fill(this.#problem, notice("The answer is empty."), anyway);
      input.focus();
    };
    input.addEventListener("input", () => fill(this.#problem));
    const shape = text(JSON.stringify(schema, null, 2), "pre");
    return [
      input,
      !isText && h("details", h("summary", "Its schema"), shape),
      h(
        ".actions",
        this.#button("button.primary", "Answer", answerUnlessEmpty),
        this.#item.tool && this.#button("button", "Decline", () => this.#send("reject", {})),
      ),
    ];
  }

  #unknown() {
    const input = field("textarea", "The answer as JSON");
    const supply = () => this.#send("answer", { json_text: input.value });
    const use = this.#button("button", "Use this result", supply);
    return [
      args(this.#item.args, whole),
      h("details", h("summary", "Supply its result"), input, use),
      this.#actions(this.#button("button.primary", "Run it again", () => this.#send("approve"))),
    ];
  }
}

/** The cards. One stays as it is while its item waits, since somebody may be typing. */
export class Waiting {
  /** By run and item, since the turns of a thread use the same ids for their items. */
  #cards = new Map();
  #changed;

  constructor(changed) {
    this.#changed = changed;
    const onpointerleave = ({ pointerType }) => {
      if (pointerType !== "mouse") return;
      for (const card of this.#cards.values()) card.shrink();
    };
    this.element = h("div", { onpointerleave });
  }

  get hasCards() {
    return this.#cards.size > 0;
  }

  /** Given a run's head. The first of its pending items get a card. */
  show({ run, pending }) {
    const waiting = new Map(pending.map((item) => [`${run.id} ${item.id}`, item]));
    for (const [key, card] of this.#cards) {
      if (card.state === "open" && !waiting.has(key)) card.lose();
      else if (card.state === "gone" && waiting.has(key)) this.#remove(key);
    }
    const fresh = [...waiting].slice(0, MOST_CARDS).filter(([key]) => !this.#cards.has(key));
    const isIdle = [...this.#cards.values()].every((card) => card.isClosed);
    if (isIdle && !this.element.matches(":hover")) {
      for (const [key, card] of this.#cards) {
        const isNews = card.state === "gone" && card.run === run.id && !fresh.length;
        if (isNews || waiting.has(key)) card.shrink();
        else this.#remove(key);
      }
    }
    for (const [key, item] of fresh) {
      const card = new Card(run.id, item, this.#changed);
      this.#cards.set(key, card);
      this.element.append(card.element);
    }
  }

  #remove(key) {
    this.#cards.get(key).element.remove();
    this.#cards.delete(key);
  }
}
