// The list of runs.

import { address, place } from "./api.js";
import { clip, duration, fill, h, icon, money, number, status, tokens, when } from "./dom.js";
import { Listing, tagged } from "./listing.js";

/** In milliseconds. A first letter alone is the slowest search, and seldom wanted. */
const TYPING_PAUSE = 120;
const STATUSES = ["running", "paused", "done", "failed", "interrupted", "cancelled"];

/** Where else a run leads. An evaluation's trials are listed only by their tag. */
function relatives({ id, thread, tags }) {
  const hasTrials = ["evaluation", "optimisation"].includes(tags.anabranch);
  return [
    thread && h("a.chip.kept", { href: address({ thread }) }, icon("message"), clip(thread, 32)),
    hasTrials && h("a.chip.kept", { href: tagged("runs", "trial_of", id) }, "Trials"),
    hasTrials && h("a.chip.kept", { href: address({ [tags.anabranch]: id }) }, "Report"),
    h("a.chip", { href: address({ compare: id }) }, "Compare"),
  ];
}

function row(run, listing) {
  const opens = h(
    "a.opens",
    { href: address({ run: run.id }) },
    h("b", run.flow),
    h("code", run.id),
  );
  return h(
    ".run",
    h("span", status(run.status)),
    h(
      ".what",
      h(".named", opens, relatives(run), listing.tags(run.tags)),
      h(".prompt", run.prompt),
    ),
    h("span.figure", number(tokens(run.usage))),
    h("span.figure", money(run.usage.cost)),
    h("span.figure", run.seconds > 0 && duration(run.seconds)),
    h("span.figure.when", when(run.created)),
  );
}

export function open({ main, signal }) {
  const label = "Search prompts, workflows and ids";
  const search = h("input", { type: "search", placeholder: label, "aria-label": label });
  search.maxLength = 1000;
  const options = STATUSES.map((name) => h("option", name));
  const wanted = h("select", { "aria-label": "Status" }, new Option("Any status", ""), options);
  const figures = ["Tokens", "Cost", "Time", "Started"].map((title) => h("span.figure", title));
  const listing = new Listing({
    name: "runs",
    title: "Runs",
    noun: "run",
    filters: ["search", "status"],
    controls: [h("label.search", icon("search"), search), wanted],
    titles: h(".run.titles", h("span", "Status"), h("span", "Run"), figures),
    row: (run) => row(run, listing),
    nothing: "This store has no runs yet. ab.run records one.",
  });

  let typing = null;
  search.addEventListener("input", () => {
    // Back should not take a search apart letter by letter.
    history.replaceState(null, "", listing.with({ search: search.value || null }));
    clearTimeout(typing);
    typing = setTimeout(() => signal.aborted || listing.load(), TYPING_PAUSE);
  });
  wanted.addEventListener("change", () => {
    location.hash = listing.with({ status: wanted.value || null });
  });

  function showFilters() {
    search.value = place().search ?? "";
    wanted.value = place().status ?? "";
  }

  fill(main, listing.element);
  showFilters();
  search.focus();
  listing.follow(signal);
  return () => {
    showFilters();
    listing.load();
  };
}
