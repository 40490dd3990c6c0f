// What the screens that compare have in common: a page that follows the store, tabs and tables.

import { address, get, place, poll } from "./api.js";
import { empty, fill, h, icon, keepingFocus, notice, number, paged } from "./dom.js";
import { Listing } from "./listing.js";

const SHORTEST_WAIT = 1500;

/** This screen's address with some values changed. */
export const here = (changes) => address({ ...place(), ...changes });

export const score = (value) => (value === null ? "–" : value.toFixed(3));
export const signed = (value) => (value > 0 ? "+" : "") + value.toFixed(3).replace("-", "−");
export const trend = (value) => ["fell", "", "rose"][Math.sign(value) + 1];

/** A large figure, with what it is above it and a remark below. */
export const tile = (title, value, remark, kind) =>
  h(".tile", h("span.quiet", title), h("b", { class: kind }, value), h("span.quiet", remark));

/** `views` has a title and a remark for each name. The first is shown unless the address names one. */
export function tabs(views) {
  const { tab } = place();
  const current = Object.hasOwn(views, tab) ? tab : Object.keys(views)[0];
  const entry = ([name, [title, remark]]) =>
    h(
      "a",
      { href: here({ tab: name }), "aria-current": name === current && "true" },
      title,
      remark && [" ", h("span.chip", remark)],
    );
  return [current, h("nav.tabs", { "aria-label": "Views" }, Object.entries(views).map(entry))];
}

/** Tabs that each keep some of the `items`. `filters` has a title and a test for each name. */
export function filtered(items, filters) {
  const view = ([name, [title, test]]) => [name, [title, number(items.filter(test).length)]];
  const [current, navigation] = tabs(Object.fromEntries(Object.entries(filters).map(view)));
  return [items.filter(filters[current][1]), navigation];
}

/** Up and Down move between the rows, each of which has one `a.opens`. */
function stepRows(event) {
  const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const row = event.target.closest(".line");
  if (!by || !row) return;
  const next = by > 0 ? row.nextElementSibling : row.previousElementSibling;
  (next?.matches("button") ? next : next?.querySelector("a.opens"))?.focus();
  event.preventDefault();
}

/** "Show more" is replaced by the rows that it shows, so the first of them takes the focus. */
function keepPlace({ target }) {
  if (!target.matches(".grid > .more")) return;
  const last = target.previousElementSibling;
  setTimeout(() => last.nextElementSibling?.querySelector("a.opens")?.focus());
}

/** A table, a page at a time. Its `kind` sets the columns, and `cells` gives those of an item. */
export function table(kind, titles, items, cells) {
  if (!items.length) return h(".grid", empty("No row matches."));
  const line = (contents, role, ...classes) =>
    h(
      ".line",
      { role: "row", class: classes },
      contents.map((content) => h("div", { role }, content)),
    );
  const rows = paged(items, (item) => line(cells(item), "cell"));
  const attributes = { role: "table", class: kind, onkeydown: stepRows };
  const element = h(".grid", attributes, line(titles, "columnheader", "titles"), rows);
  element.addEventListener("click", keepPlace, { capture: true });
  return element;
}

/** A box whose words are the address's `search`. Back does not take them apart letter by letter. */
export function searchBox(label, onchange) {
  const oninput = ({ target, isComposing }) => {
    if (isComposing) return; // to draw again would end what an input method has begun
    history.replaceState(null, "", here({ search: target.value || null, before: null }));
    onchange();
  };
  const labels = { placeholder: label, "aria-label": label, maxlength: 1000 };
  const events = { oninput, oncompositionend: oninput };
  const input = h("input", { type: "search", value: place().search, ...events, ...labels });
  return h("label.search", icon("search"), input);
}

/** The name on a row of a list. With no address, it is the one that a partner is sought for. */
export function named({ flow, id }, href) {
  const words = [h("b", flow), h("code", id)];
  return href ? h("a.opens", { href }, words) : [h("span", words), h("span.chip.kept", "this one")];
}

/** A list with a search, whose links stay on the screen that it is on. */
export class Chooser extends Listing {
  constructor({ label, ...screen }) {
    super({ ...screen, controls: searchBox(label, () => this.load()) });
  }

  with(changes) {
    return here({ before: null, ...changes });
  }

  open({ main, signal }) {
    fill(main, this.element).querySelector("input").focus();
    this.follow(signal);
  }
}

/**
 * Shows what `route` gives for `values()`, by `draw`, and asks again until it `isFinal`. Once the
 * reader has opened something, news is offered and not drawn. It returns a function to call when
 * the address has changed.
 */
export function follow({ main, signal }, { route, values, draw, isFinal }) {
  const content = h(".content", { tabindex: "-1" });
  const news = h(".news", { role: "status" });
  let latest = null;
  let summary = "";
  let isInUse = false;
  /** The values of the latest request, as JSON. */
  let asked = "";
  let isAsking = false;
  const isOutdated = () => asked !== JSON.stringify(values());
  const noteUse = ({ target }) => {
    isInUse ||= Boolean(target.closest("summary, button"));
  };
  content.addEventListener("click", noteUse, { capture: true });
  fill(main, h(".sheet", content, news));
  fill(content, empty("Reading…"));

  function redraw() {
    if (!latest) return;
    isInUse = false;
    fill(news);
    keepingFocus(content, () => fill(content, draw(latest)));
  }

  /** One request at a time, however quickly somebody types. */
  async function ask() {
    isAsking = true;
    try {
      let found;
      do {
        asked = JSON.stringify(values());
        found = await get(route, values());
      } while (!signal.aborted && isOutdated());
      return found;
    } finally {
      isAsking = false;
    }
  }

  async function refresh() {
    if (isAsking) return SHORTEST_WAIT;
    const began = performance.now();
    try {
      const found = await ask();
      if (signal.aborted) return Infinity;
      const isNews = JSON.stringify(found) !== summary;
      latest = found;
      summary = JSON.stringify(found);
      const offer = h("button", { onclick: redraw }, "It has moved on. Refresh");
      if (isNews && !isInUse) redraw();
      else if (isNews && !news.querySelector("button")) fill(news, offer);
      if (isFinal(found)) return Infinity;
    } catch (error) {
      summary = "";
      fill(latest ? news : content, notice(error));
    }
    return Math.max(SHORTEST_WAIT, 10 * (performance.now() - began));
  }

  poll(signal, refresh);
  return () => {
    redraw();
    if (isOutdated()) refresh();
  };
}

export const hasEnded = ({ status }) => ["done", "cancelled"].includes(status);

/**
 * For a screen of two: `#name=A` lets the reader `choose` the other, and `#name=A&with=B` is what
 * `show` draws. Each is opened like a screen.
 */
export function ofTwo(screen, choose, show) {
  let shown = null;
  function moved() {
    const other = place().with;
    if (shown?.moved && shown.other === other) return shown.moved();
    shown?.leave.abort();
    shown = { other, leave: new AbortController() };
    const inner = { ...screen, signal: AbortSignal.any([screen.signal, shown.leave.signal]) };
    fill(screen.bar);
    shown.moved = other ? show(inner, other) : choose(inner);
  }
  moved();
  return moved;
}
