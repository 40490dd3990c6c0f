// Writing to a thread, or to a fork of it. What was typed stays until the server has taken it.

import { address, request } from "./api.js";
import { clip, fill, h, icon, notice } from "./dom.js";

const randomName = () => `fork-${Math.random().toString(36).slice(2, 8)}`;

export const pathOf = (thread) => `threads/${encodeURIComponent(thread)}`;

export class Composer {
  #box = h("textarea", { "aria-label": "Message", placeholder: "Write a message", rows: 2 });
  #name = h("input", { "aria-label": "Name of the new thread", maxlength: 200 });
  #button = h("button.primary", { onclick: () => this.#send() }, "Send");
  #forking = h(".forking");
  #problem = h("div");
  #hint = h("p.quiet.hint");
  /** `{ after: TURN }` or `{ replaces: TURN }`, while a fork is being written. */
  #fork = null;
  #draft = "";
  #isSending = false;
  #thread;
  #sent;
  #forked;

  /** `sent` is called after a message to this thread, and `forked` with the fork, or with null. */
  constructor(thread, { sent, forked }) {
    this.#thread = thread;
    this.#sent = sent;
    this.#forked = forked;
    const onkeydown = (event) => this.#pressed(event);
    const entry = h(".entry", this.#box, this.#button);
    this.element = h(".composer", { onkeydown }, this.#problem, this.#forking, entry, this.#hint);
  }

  focus() {
    this.#box.focus();
  }

  /** `user` is the one whose thread it is, if it is a user's. */
  showOwner(user) {
    const keys = "Enter sends; Shift and Enter starts a new line.";
    fill(this.#hint, user && `You write as ${user}, and tools act for them. `, keys);
  }

  /** Asks something of the server, and shows why if it is refused. */
  async attempt(work) {
    fill(this.#problem);
    await work().catch((error) => fill(this.#problem, notice(error)));
  }

  forkAfter({ run, message }) {
    this.#beginFork({ after: run.id }, `Fork after “${clip(message?.text ?? run.id, 40)}” as`);
  }

  forkInsteadOf({ run, message }) {
    this.#beginFork({ replaces: run.id }, `Fork in place of “${clip(message.text, 40)}” as`);
    this.#box.value = message.text;
  }

  #beginFork(fork, words) {
    if (!this.#fork) this.#draft = this.#box.value;
    this.#fork = fork;
    this.#name.value ||= randomName();
    const cancel = h("button.ghost", { onclick: () => this.#endFork() }, "Cancel");
    fill(this.#forking, icon("fork"), h("span", words), this.#name, cancel);
    fill(this.#button, "Send to the fork");
    fill(this.#problem);
    this.#forked(fork);
    this.focus();
  }

  #endFork() {
    if (this.#fork.replaces) this.#box.value = this.#draft;
    this.#fork = null;
    fill(this.#forking);
    fill(this.#button, "Send");
    fill(this.#problem);
    this.#forked(null);
    this.focus();
  }

  #pressed(event) {
    if (event.key === "Escape" && this.#fork) this.#endFork();
    const isEnter = event.key === "Enter" && !event.shiftKey && !event.isComposing;
    if (isEnter && event.target.matches("textarea, input")) {
      event.preventDefault();
      this.#send();
    }
  }

  async #send() {
    const prompt = this.#box.value;
    if (this.#isSending || !prompt.trim()) return;
    this.#isSending = true;
    const fork = this.#fork;
    const thread = fork ? this.#name.value.trim() : this.#thread;
    await this.attempt(async () => {
      if (fork) await checkIsNew(thread);
      await request(`${pathOf(thread)}/turns`, { prompt, ...fork });
      this.#box.value = this.#box.value.replace(prompt, ""); // more may have been typed since
      if (fork) location.hash = address({ thread });
      else this.#sent();
    });
    this.#isSending = false;
  }
}

/** Sent to a thread that exists, a fork would take the place of that thread's later turns. */
async function checkIsNew(thread) {
  if (!thread) throw new Error("Give the fork a name.");
  try {
    await request(pathOf(thread));
  } catch (error) {
    if (error.status === 404) return;
    throw error;
  }
  throw new Error(`There is already a thread “${thread}”. Give the fork another name.`);
}
