// The list of runs.

import { get, link, poll } from "./api.js";
import {
  count,
  duration,
  empty,
  fill,
  h,
  icon,
  money,
  notice,
  number,
  status,
  tokens,
} from "./dom.js";

const WHEN = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

const row = (run) =>
  h(
    "a.run",
    { href: link({ run: run.id }) },
    h("span", status(run.status)),
    h(".what", h("div", h("b", run.flow), h("code", run.id)), h(".prompt", run.prompt)),
    h("span.figure", number(tokens(run.usage))),
    h("span.figure", money(run.usage.cost)),
    h("span.figure", run.seconds ? duration(run.seconds) : ""),
    h("span.figure.when", WHEN.format(run.created * 1000)),
  );

export function open({ main, signal }) {
  let [limit, shown, asked] = [100, "", 0];
  const label = "Search by name, status or prompt";
  const search = h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    oninput: load,
  });
  const [total, list] = [h("span.quiet", { role: "status" }), h(".runs")];
  const top = h(".top", h("h1", "Runs"), total, h("label.search", icon("search"), search));
  fill(main, h(".listing", { onkeydown: step }, top, list));
  search.focus();

  function step(event) {
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!by) return;
    const stops = [search, ...list.querySelectorAll("a")];
    stops[stops.indexOf(document.activeElement) + by]?.focus();
    event.preventDefault();
  }

  function show(found) {
    const focused = document.activeElement?.getAttribute("href");
    const titles = ["Tokens", "Cost", "Time", "Started"].map((title) => h("span.figure", title));
    const more = () => {
      limit += 200;
      load();
    };
    const none = search.value
      ? "No run matches."
      : "This store has no runs yet. ab.run records one.";
    fill(total, count(found.total, "run"));
    fill(
      list,
      found.total ? h(".run.titles", h("span", "Status"), h("span", "Run"), titles) : empty(none),
      found.runs.map(row),
      found.total > limit && h("button.more", { onclick: more }, "Show more"),
    );
    [...list.querySelectorAll("a")].find((a) => a.getAttribute("href") === focused)?.focus();
  }

  async function load() {
    const mine = ++asked;
    const found = await get("runs", { search: search.value, limit }).catch((error) => error);
    const text = found.message ?? JSON.stringify([found, !search.value]);
    if (mine === asked && text !== shown) {
      shown = text;
      if (found instanceof Error) fill(list, notice(found));
      else show(found);
    }
    return 2000;
  }

  poll(signal, load);
}
