// One evaluation: its figures, and a row for each trial that is scored.

import { address, place } from "./api.js";
import { text } from "./blocks.js";
import { count, empty, fill, h, keepingFocus, money, number, status, tokens } from "./dom.js";
import { extent, scoreRemark, toCompare } from "./evaluations.js";
import { filtered, follow, hasEnded, here, score, searchBox, table, tile } from "./sheet.js";

/** The least score that is a pass. */
const PASS = 1;
const FILTERS = {
  all: ["All", () => true],
  short: ["Short of a pass", (row) => row.score < PASS],
  errors: ["Errors", (row) => row.problem],
};
const ORDERS = {
  score: (a, b) => a.score - b.score,
  case: () => 0,
  tokens: (a, b) => b.tokens - a.tokens,
};

export const rowScore = (value) =>
  h("b.mark", { class: value >= PASS ? "rose" : value <= 0 && "fell" }, +value.toFixed(3));

export const clamped = (words, kind) =>
  words && h("p.clamped", { class: kind, title: words }, words);

export const outcome = ({ answer, feedback, problem }) => [
  clamped(answer),
  clamped(problem, "fell"),
  clamped(feedback, "quiet"),
];

/** What the header shows of an evaluation or an optimisation. */
export const title = ({ id, flow, status: now }) => [
  h("h1", flow),
  h("code.quiet", id),
  status(now),
  h("a.action", { href: address({ run: id }) }, "Its own run"),
];

export const spending = ({ usage }) =>
  tile("Spent", money(usage.cost), [
    count(usage.requests, "model call"),
    ", ",
    count(tokens(usage), "token"),
  ]);

function figures({ heading, passes, repeats }) {
  const interval = scoreRemark(heading.figures);
  const each = repeats > 1 && `, ${repeats} of each case`;
  return h(
    ".tiles",
    tile("Mean score", score(heading.figures.score), interval && `95% interval ${interval}`),
    tile("Passed", `${number(passes)} of ${number(heading.figures.made)}`, [
      extent(heading),
      " scored",
      each,
    ]),
    spending(heading),
  );
}

function trials(rows, repeats) {
  const { order } = place();
  const by = Object.hasOwn(ORDERS, order) ? order : "score";
  const shown = rows.toSorted(ORDERS[by]);
  const sorter = (name, label) =>
    h("a.sorts", { href: here({ order: name }), "aria-current": name === by && "true" }, label);
  const titles = [sorter("score", "Score"), sorter("case", "Case"), "Expected", "Outcome"];
  const cells = (row) => [
    rowScore(row.score),
    [
      h("a.opens", { href: address({ run: row.run }) }, clamped(row.case || row.run)),
      repeats > 1 && h("span.quiet", `Try ${row.repeat + 1}`),
    ],
    clamped(row.expected),
    outcome(row),
    number(row.tokens),
  ];
  return table("trials", [...titles, sorter("tokens", "Tokens")], shown, cells);
}

export function open(screen) {
  const { subject: id, bar } = screen;
  // It outlasts each drawing, so that typing goes on while rows come in.
  const search = searchBox("Search the rows", () => moved());

  function draw(report) {
    const { heading, rows } = report;
    const compare = h("a.action", { href: toCompare(id) }, "Compare");
    keepingFocus(bar, () => fill(bar, title(heading), compare));
    const [kept, navigation] = filtered(rows, FILTERS);
    return [
      text(heading.error, "p.error"),
      figures(report),
      h(".filters", navigation, search),
      heading.figures.made ? trials(kept, report.repeats) : empty("No trial is scored yet."),
    ];
  }

  const isFinal = ({ heading }) => hasEnded(heading);
  const values = () => ({ id, search: place().search });
  const moved = follow(screen, { route: "evaluation", values, draw, isFinal });
  return () => {
    search.querySelector("input").value = place().search ?? "";
    moved();
  };
}
