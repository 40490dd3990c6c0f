// Two evaluations, case by case, with the regressions first.

import { address, get } from "./api.js";
import { count, empty, fill, h, notice, spent, status } from "./dom.js";
import { clamped, outcome, rowScore } from "./evaluation.js";
import { extent, list } from "./evaluations.js";
import { filtered, follow, hasEnded, ofTwo, score, signed, table, tile, trend } from "./sheet.js";
import { letter } from "./sides.js";

const change = ({ before, after }) => after - before;
const FILTERS = {
  all: ["All", () => true],
  worse: ["Worse", (one) => change(one) < 0],
  better: ["Better", (one) => change(one) > 0],
  same: ["The same", (one) => change(one) === 0],
};

/** The earlier report becomes A, so that a regression is what got worse since. */
function choose(screen) {
  const offer = ({ run: chosen }) => {
    const leadsTo = ({ id, created }) => {
      const [a, b] = created < chosen.created ? [id, chosen.id] : [chosen.id, id];
      return a !== b && address({ reports: a, with: b });
    };
    if (!screen.signal.aborted) list(`Compare ${chosen.id} with…`, leadsTo).open(screen);
  };
  get("head", { run: screen.subject }).then(offer, (error) => fill(screen.main, notice(error)));
}

function reportTile(name, heading) {
  const { id, flow, status: now, usage, figures } = heading;
  const opens = h("a", { href: address({ evaluation: id }) }, flow, " ", h("code", id));
  const title = h("span.by", letter(name), opens, now !== "done" && status(now));
  return tile(title, score(figures.score), `${extent(heading)} · ${spent(usage)}`);
}

function differenceTile({ difference, interval, cases }) {
  const title = `B less A, on ${count(cases.length, "case")}`;
  if (difference === null) return tile(title, "–");
  const mayBeChance = !interval || (interval[0] <= 0 && interval[1] >= 0);
  const remarks = [
    interval && `95% interval ${interval.map(signed).join(" to ")}. `,
    mayBeChance && "That may be chance.",
  ];
  return tile(title, signed(difference), remarks, !mayBeChance && trend(difference));
}

function cells(one) {
  const { a, b, before, after } = one;
  const href = address({ compare: a.run, with: b.run });
  const scored = (value, { run }) =>
    h("a.over", { href: address({ run }), title: `Open run ${run}` }, rowScore(value));
  return [
    h("b", { class: trend(change(one)) }, change(one) === 0 ? "0" : signed(change(one))),
    [
      h("a.opens", { href }, clamped(b.case || b.run)),
      b.expected && clamped(`Expected: ${b.expected}`, "quiet"),
    ],
    scored(before, a),
    outcome(a),
    scored(after, b),
    outcome(b),
  ];
}

function draw(paired) {
  const { a, b, cases, unpaired } = paired;
  const [kept, navigation] = filtered(cases, FILTERS);
  const titles = ["Change", "Case", letter("A"), "Outcome", letter("B"), "Outcome"];
  const leftOut = `Left out, as only one report has them: ${count(unpaired, "case")}.`;
  return [
    h(".tiles", reportTile("A", a), reportTile("B", b), differenceTile(paired)),
    h(".filters", navigation, unpaired > 0 && h("span.quiet", leftOut)),
    cases.length
      ? table("regressions", titles, kept, cells)
      : empty("They have no scored case in common. Cases are paired by name, or else by input."),
  ];
}

function show(screen, other) {
  const { subject, bar } = screen;
  const swap = h("a.action", { href: address({ reports: other, with: subject }) }, "Swap sides");
  fill(bar, h("h1", "Two reports"), swap);
  const isFinal = ({ a, b }) => hasEnded(a) && hasEnded(b);
  const values = () => ({ a: subject, b: other });
  return follow(screen, { route: "reports", values, draw, isFinal });
}

export const open = (screen) => ofTwo(screen, choose, show);
