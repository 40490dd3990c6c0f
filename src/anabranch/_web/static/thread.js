// One thread as a chat, beside its state and what it waits for. Under `serve`, it can be talked to.

import { address, events, get, poll, request } from "./api.js";
import { args, section } from "./blocks.js";
import { Composer, pathOf } from "./composer.js";
import { count, empty, fill, h, icon, keepingFocus, notice, spent, status, when } from "./dom.js";
import { LiveLines, line } from "./lines.js";
import { tagged, toldTags } from "./listing.js";
import { Waiting } from "./pending.js";

const PAGE = 30;
/** Within so many pixels of the end, the reader is taken to be following the chat. */
const NEAR_THE_END = 80;

const stateTables = (state) =>
  Object.entries(state).map(([name, json]) => h(".held", h("b", name), args(json)));

function facts({ state, holder, tags }) {
  const { from, ...others } = tags;
  const chip = ([name, value]) =>
    h("a.chip", { href: tagged("threads", name, value) }, `${name}=${value}`);
  const chips = toldTags(others).map(chip);
  const tables = stateTables(state);
  return [
    holder && section("Last handed to", h("p.holder", holder)),
    section("State", tables.length ? tables : h("p.quiet", "None. session.set keeps some.")),
    from && section("Forked from", h("a.small", { href: address({ thread: from }) }, from)),
    chips.length > 0 && section("Tags", h(".chips", chips)),
  ];
}

class ThreadScreen {
  #log = h(".log", { role: "log", "aria-label": "Conversation", tabindex: "0" });
  #foot = h(".foot-of-chat");
  #waiting = new Waiting(() => this.refresh());
  #trouble = h("div");
  #facts = h(".body", { tabindex: "0" });
  #status = h("span");
  /** By a turn's JSON, its element. One that has not changed keeps what was opened in it. */
  #drawn = new Map();
  #most = PAGE;
  #chat = null;
  #fork = null;
  #refreshes = 0;
  /** Of the latest turn: its `run`, and its `live` lines while it streams. */
  #latest = null;
  #name;
  #signal;
  #composer;

  constructor({ subject: name, bar, main, signal }) {
    this.#name = name;
    this.#signal = signal;
    this.#composer = new Composer(name, {
      sent: () => this.#sent(),
      forked: (fork) => this.#markFork(fork),
    });
    // The cards have a place of their own, where the growing chat cannot move them.
    const panel = h("aside", h(".alerts", this.#waiting.element, this.#trouble), this.#facts);
    fill(bar, h("h1", name), this.#status);
    fill(main, h(".workspace.talk", h(".chat", this.#log, this.#foot), panel));
  }

  /** Gives the milliseconds until it is due again. */
  async refresh({ known = this.#chat?.version } = {}) {
    const mine = ++this.#refreshes;
    try {
      const chat = await get("thread", { name: this.#name, turns: this.#most, known });
      if (mine !== this.#refreshes || this.#signal.aborted) return 1000;
      if (chat) this.#show(chat);
      fill(this.#trouble);
      this.#stream();
      await this.#showCards();
    } catch (error) {
      if (this.#trouble.textContent !== error.message) fill(this.#trouble, notice(error));
    }
    return 1000;
  }

  async #sent() {
    await this.refresh();
    this.#log.scrollTop = this.#log.scrollHeight;
  }

  #show(chat) {
    const isFirst = this.#chat === null;
    this.#chat = chat;
    const run = chat.turns.at(-1)?.run;
    if (run?.id !== this.#latest?.run.id) this.#latest = run && { run, live: null };
    if (run) this.#latest.run = run;
    fill(this.#status, run && status(run.status));
    keepingFocus(this.#facts, () => fill(this.#facts, facts(chat)));
    this.#followingTheEnd(() => keepingFocus(this.#log, () => this.#showTurns()));
    this.#composer.showOwner(chat.tags.user);
    if (isFirst) this.#showFoot();
  }

  #showFoot() {
    const advice = [
      "To talk here, open the address that ",
      h("code", "anabranch serve"),
      " prints.",
    ];
    this.#followingTheEnd(() => {
      fill(this.#foot, this.#chat.is_served ? this.#composer.element : h("p.resume", advice));
    });
    this.#focus();
  }

  #focus() {
    if (this.#chat.is_served) this.#composer.focus();
    else this.#log.focus();
  }

  #followingTheEnd(change) {
    const log = this.#log;
    const wasAtTheEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END;
    change();
    if (wasAtTheEnd) log.scrollTop = log.scrollHeight;
  }

  #showTurns() {
    const { turns, earlier } = this.#chat;
    const drawn = new Map();
    for (const turn of turns) {
      const isLatest = turn === turns.at(-1);
      const key = JSON.stringify([turn, isLatest && turn.run?.status === "failed"]);
      drawn.set(key, this.#drawn.get(key) ?? this.#turn(turn, isLatest));
    }
    this.#drawn = drawn;
    const label = `Show earlier turns (${earlier} left)`;
    const more = earlier > 0 && h("button.more", { onclick: () => this.#showEarlier() }, label);
    const first = !turns.length && empty("Nothing has been said yet.");
    fill(this.#log, more, first, [...drawn.values()]);
    this.#showLiveLines();
    this.#markFork(this.#fork);
  }

  async #showEarlier() {
    const [top] = this.#drawn.values();
    this.#most += PAGE;
    await this.refresh({ known: null });
    this.#log.focus();
    top.scrollIntoView({ block: "center" });
  }

  #turn(turn, isLatest) {
    const { run, message, lines } = turn;
    // What a thread keeps of a turn that did not finish is in part not that run's own.
    const isInItsRun = ["done", "paused"].includes(run?.status);
    const recorded = lines.map((one) => line(one, isInItsRun && run.id));
    if (!run) return h("section.exchange", h(".lines", recorded));
    const changed = Object.keys(run.state).join(", ");
    return h(
      "section.exchange",
      { "data-run": run.id },
      message && line(message),
      h(".lines", recorded),
      changed && h("details.apart", h("summary", `Changed ${changed}`), stateTables(run.state)),
      run.error && notice(run.error),
      h(
        ".by.quiet.about",
        run.status !== "done" && status(run.status),
        h("span", when(run.created)),
        run.usage.requests > 0 &&
          h("span", `${count(run.usage.requests, "model call")} · ${spent(run.usage)}`),
        h("a.small.end", { href: address({ run: run.id }) }, "Open the run"),
        this.#chat.is_served && this.#actions(turn, isLatest),
      ),
    );
  }

  #actions(turn, isLatest) {
    const { run, message } = turn;
    const button = (label, onclick) => h("button.ghost", { onclick }, label);
    const isUnderWay = ["running", "paused", "interrupted"].includes(run.status);
    return [
      isUnderWay && button("Cancel the turn", () => this.#steer(run, "cancel")),
      isLatest && run.status === "failed" && button("Resume", () => this.#steer(run, "resume")),
      message &&
        button([icon("write"), "Edit in a fork"], () => this.#composer.forkInsteadOf(turn)),
      run.status === "done" &&
        button([icon("fork"), "Fork after this"], () => this.#composer.forkAfter(turn)),
    ];
  }

  async #steer(run, action) {
    await this.#composer.attempt(() => request(`runs/${encodeURIComponent(run.id)}/${action}`, {}));
    this.#composer.focus();
    this.refresh();
  }

  /** Dims the turns that a fork would not have. */
  #markFork(fork) {
    this.#fork = fork;
    let isLeftOut = false;
    for (const element of this.#drawn.values()) {
      const id = element.dataset.run ?? null;
      isLeftOut ||= id === fork?.replaces;
      element.classList.toggle("left-out", isLeftOut);
      isLeftOut ||= id === fork?.after;
    }
  }

  async #showCards() {
    const run = this.#latest?.run;
    if (run?.status !== "paused" && !this.#waiting.hasCards) return;
    const mine = this.#refreshes;
    const head = run ? await get("head", { run: run.id }) : { run: {}, pending: [] };
    if (mine !== this.#refreshes) return;
    const hadFocus = this.#waiting.element.contains(document.activeElement);
    this.#waiting.show(head);
    if (hadFocus && !this.#waiting.hasCards) this.#focus();
  }

  /** Follows the latest turn's events while it runs. If they break off, a refresh begins again. */
  async #stream() {
    const latest = this.#latest;
    if (!this.#chat.is_served || latest?.run.status !== "running" || latest.live) return;
    latest.live = new LiveLines();
    try {
      for await (const { event, data } of events(`${pathOf(this.#name)}/events`, this.#signal)) {
        this.#followingTheEnd(() => {
          latest.live.hear(event, data);
          this.#showLiveLines();
        });
      }
      await this.refresh();
    } catch {
      // The next refresh says what is wrong.
    }
    latest.live = null;
  }

  #showLiveLines() {
    const { run, live } = this.#latest ?? {};
    if (run?.status !== "running" || !live?.element.firstChild || live.element.isConnected) return;
    this.#log.lastChild.querySelector(".lines").replaceWith(live.element);
  }
}

export function open(screen) {
  const thread = new ThreadScreen(screen);
  poll(screen.signal, () => thread.refresh());
}
