// The list of evaluations and optimisations.

import { address } from "./api.js";
import { count, h, money, number, status, when } from "./dom.js";
import { Chooser, named, score } from "./sheet.js";

/** How far it has got. */
export function extent({ kind, figures: { made, planned } }) {
  if (kind === "optimisation") return count(made, "attempt");
  const all = count(planned ?? 0, "trial");
  return made < planned ? `${number(made)} of ${all}` : all;
}

export function scoreRemark({ interval, original }) {
  if (original !== null) return `from ${score(original)}`;
  return interval?.map(score).join(" to ");
}

function row(item, href, chips) {
  const about = `${item.kind === "evaluation" ? "Evaluation" : "Optimisation"}, ${extent(item)}`;
  return h(
    ".run.of-report",
    h("span", status(item.status)),
    h(".what", h(".named", named(item, href), chips), h(".prompt", about)),
    h(".figure", h("b", score(item.figures.score)), h(".quiet", scoreRemark(item.figures))),
    h("span.figure", money(item.usage.cost)),
    h("span.figure.when", when(item.created)),
  );
}

/** `leadsTo` gives an item's address, if it has one. */
export function list(title, leadsTo, chipsOf = () => null) {
  const figures = ["Score", "Cost", "Started"].map((name) => h("span.figure", name));
  const listing = new Chooser({
    name: "evaluations",
    title,
    noun: "report",
    label: "Search workflows and ids",
    filters: ["search", "kind"],
    titles: h(".run.of-report.titles", h("span", "Status"), h("span", "Workflow"), figures),
    row: (item) => row(item, leadsTo(item), [chipsOf(item), listing.tags(item.tags)]),
    nothing: "This store has no evaluations yet. anabranch.evals.evaluate makes one.",
  });
  return listing;
}

/** The address at which another report is chosen to set beside this one. */
export const toCompare = (id) => address({ reports: id, kind: "evaluation" });

export function open(screen) {
  const leadsTo = ({ kind, id }) => address({ [kind]: id });
  const chipsOf = ({ kind, id }) =>
    kind === "evaluation" && h("a.chip", { href: toCompare(id) }, "Compare");
  list("Evaluations", leadsTo, chipsOf).open(screen);
}
