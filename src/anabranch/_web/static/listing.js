// What the lists of runs and of threads share: tags, pages, the arrow keys and staying up to date.
//
// The filters and the page are in the address, and a tag is there as `tag.NAME=VALUE`.

import { address, get, place, poll } from "./api.js";
import { clip, count, empty, fill, h, icon, keepingFocus, notice } from "./dom.js";

const TAG = "tag.";
/** The service gives these to every run, for its own use. */
const UNTOLD_TAGS = ["message", "service"];

export const toldTags = (tags) =>
  Object.entries(tags).filter(([name]) => !UNTOLD_TAGS.includes(name));

/** The address of a list that has only what has this tag. */
export const tagged = (screen, name, value) => address({ [screen]: "", [TAG + name]: value });

const wantedTags = () =>
  Object.entries(place())
    .filter(([key]) => key.startsWith(TAG))
    .map(([key, value]) => [key.slice(TAG.length), value]);

export class Listing {
  #count = h("span.quiet", { role: "status" });
  #chosen = h(".chips.chosen");
  #list = h(".runs");
  #pages = h("nav.pages", { "aria-label": "Pages" });
  #screen;
  #shown = null;
  #requests = 0;

  /**
   * The screen's `name` is also its route's, which takes the `filters` that the address has.
   * `row` draws an item, with one `a.opens`. `nothing` is said of a store that has none.
   */
  constructor(screen) {
    this.#screen = screen;
    const top = h(".top", h("h1", screen.title), this.#count, screen.controls, this.#tagBox());
    const events = { onkeydown: (event) => this.#step(event), onclick: rememberRow };
    this.element = h(".listing", events, top, this.#chosen, this.#list, this.#pages);
  }

  follow(signal) {
    poll(signal, async () => {
      const began = performance.now();
      await this.load();
      return Math.max(2000, 10 * (performance.now() - began));
    });
  }

  /** This list's address with some filters changed. It leads to the first page. */
  with(changes) {
    return address({ [this.#screen.name]: "", ...place(), before: null, ...changes });
  }

  tags(tags) {
    const chip = ([name, value]) => {
      const label = `${name}=${value}`;
      const href = this.with({ [TAG + name]: value });
      return h("a.chip", { href, title: `Only those with ${label}` }, clip(label, 32));
    };
    return toldTags(tags).map(chip);
  }

  async load() {
    const mine = ++this.#requests;
    const { name, filters } = this.#screen;
    const asked = { tag: wantedTags().map((pair) => pair.join("=")) };
    for (const filter of [...filters, "before"]) asked[filter] = place()[filter];
    const found = await get(name, asked).catch(({ message }) => ({ error: message }));
    const summary = JSON.stringify([asked, found]);
    if (mine !== this.#requests || summary === this.#shown) return;

    const isFirst = this.#shown === null;
    this.#shown = summary;
    const isNarrowed = Object.values(asked).some((value) => value?.length);
    keepingFocus(this.element, () => this.#show(found, isNarrowed));
    if (isFirst) this.#returnToRow();
  }

  #show({ items = [], older, error }, isNarrowed) {
    const { titles, row, noun, nothing } = this.#screen;
    const { before } = place();
    const remover = ([name, value]) =>
      h(
        "a.chip.kept",
        { href: this.with({ [TAG + name]: null }), title: "Remove this filter" },
        clip(`${name}=${value}`, 80),
        icon("close"),
      );
    fill(this.#chosen, wantedTags().map(remover));
    fill(this.#count, !error && count(items.length, noun), (older || before) && " on this page");
    if (error) fill(this.#list, notice(error));
    else if (items.length) fill(this.#list, titles, items.map(row));
    else fill(this.#list, empty(isNarrowed ? `No ${noun} matches.` : nothing));

    const onclick = () => this.element.scrollIntoView();
    fill(
      this.#pages,
      before && h("a", { href: this.with({}), onclick }, "Newest"),
      older && h("a", { href: this.with({ before: older }), onclick }, "Older"),
    );
  }

  #tagBox() {
    const add = ({ key, target }) => {
      if (key !== "Enter") return;
      const [, name, value] = /^([^=]+)=(.*)$/.exec(target.value) ?? [];
      target.setCustomValidity(name ? "" : "Give a tag as name=value, such as user=ada.");
      if (!target.reportValidity()) return;
      target.value = "";
      location.hash = this.with({ [TAG + name.trim()]: value.trim() });
    };
    const oninput = ({ target }) => target.setCustomValidity("");
    const label = { "aria-label": "Filter by a tag", placeholder: "Tag, such as user=ada" };
    return h("input.tag", { ...label, onkeydown: add, oninput });
  }

  #rows() {
    return [...this.#list.querySelectorAll("a.opens")];
  }

  #step(event) {
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!by || event.target.matches("select")) return;
    const stops = [this.element.querySelector("input"), ...this.#rows()];
    const current = event.target.closest(".run")?.querySelector("a.opens") ?? stops[0];
    stops[stops.indexOf(current) + by]?.focus();
    event.preventDefault();
  }

  #returnToRow() {
    const left = this.#rows().find((row) => row.hash === history.state?.opened);
    left?.focus();
  }
}

/** So that Back comes to the row that was opened. */
function rememberRow({ target }) {
  const opened = target.closest("a.opens")?.hash;
  if (opened) history.replaceState({ opened }, "");
}
