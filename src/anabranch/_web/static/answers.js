// The tabs about the whole run. Each takes `ask`, which reads a route, and gives its content.

import { link, place } from "./api.js";
import {
  BEFORE_UPGRADE,
  blame,
  branch,
  changes,
  figures,
  memory,
  omission,
  section,
  step,
} from "./blocks.js";
import { count, duration, empty, h, icon, money, number, paged, spent, tokens } from "./dom.js";

async function why(ask) {
  const { path, discarded, usage, discarded_usage: lost, result, status } = await ask("why");
  const share = tokens(lost) / (tokens(usage) || 1);
  const bar = h("i");
  bar.style.width = `${100 - share * 100}%`;
  const loser = ({ branch: name, node, text, error, usage: cost, seconds }) =>
    h(
      "a.lost",
      { href: link({ node }) },
      h(".by", branch(name), h("span.quiet.end", `${spent(cost)} · ${duration(seconds)}`)),
      h("p.gist", { class: error && "bad" }, (error ?? text).slice(0, 300)),
    );
  const waste = `${count(discarded.length, "branch", "branches")} discarded · ${spent(lost)}`;
  return [
    discarded.length > 0 &&
      h(
        ".waste",
        h(".bar", bar),
        h(".by.quiet", waste, h("span.end", `${Math.round(share * 100)}%`)),
      ),
    section(
      result ? "The path to the result" : `The path so far (${status})`,
      path.length
        ? h(
            ".path",
            paged(path, (one, at) => step(one, path[at - 1]?.branch ?? "main"), 60),
          )
        : empty("No agent or tool has had a part in it."),
    ),
    discarded.length > 0 && section("Discarded", paged(discarded, loser, 30)),
  ];
}

async function files(ask) {
  const { node, path } = place();
  const label = "Blame any file, by its path";
  const go = ({ key, target }) => {
    if (key === "Enter") location.hash = link({ node, tab: "files", path: target.value || null });
  };
  const input = h("input", { value: path, placeholder: label, "aria-label": label, onkeydown: go });
  const search = h("label.search", icon("file"), input);
  const where = node ? "the selected node" : "the end of the run";
  if (path) {
    const back = h("a.small", { href: link({ node, tab: "files" }) }, "All changes");
    const found = await ask("blame", { path, node }).then(blame, (error) => empty(error.message));
    return [search, section([`Who wrote each line, at ${where}`, back], found)];
  }
  const changed = await ask("changes", { node });
  const shown = changed.files.length
    ? changes(changed, node)
    : empty("No file differs from the input.");
  return [search, section(`From the input to ${where}`, shown)];
}

async function recalled(ask) {
  const { events } = await ask("recalled");
  return events.length
    ? paged(events, memory, 30)
    : empty("This run recalled and committed nothing.");
}

async function dropped(ask) {
  const [{ omissions }, { calls }] = await Promise.all([ask("dropped"), ask("timeline")]);
  const nodeOfCall = new Map(calls.map(({ id, node }) => [id, node]));
  const none = "This run kept nothing from its models.";
  return omissions.length
    ? paged(omissions, (one) => omission(one, { nodeOfCall }), 30)
    : empty(none);
}

export const usageFigures = (usage) => [
  ["Tokens in", number(usage.input_tokens)],
  usage.cached_tokens > 0 && ["Cached", number(usage.cached_tokens)],
  ["Tokens out", number(usage.output_tokens)],
  ["Cost", money(usage.cost)],
];

async function usage(ask) {
  const [{ usage: all, agents, branches }, { calls }] = await Promise.all([
    ask("spending"),
    ask("timeline"),
  ]);
  const table = (title, rows) => {
    const most = rows.reduce((top, row) => Math.max(top, tokens(row.usage)), 1);
    const line = ({ name, node, usage: own, seconds }) => {
      const label = h("span.name", { title: name }, name);
      label.style.setProperty("--share", `${(100 * tokens(own)) / most}%`);
      const cells = [number(tokens(own)), money(own.cost), duration(seconds)].map((cell) =>
        h("span.figure", cell),
      );
      return h(node ? "a.share" : ".share", { href: node && link({ node }) }, label, cells);
    };
    const titles = ["Tokens", "Cost", "Time"].map((cell) => h("span.figure", cell));
    return h("section", h(".share.titles", h("h3", title), titles), paged(rows, line, 25));
  };
  const named = calls.map((call) => ({
    ...call,
    name: `${call.branch} · ${call.kind === "model" ? call.agent.split(".").at(-1) : call.name || call.kind}`,
  }));
  const old = named.filter((call) => call.before_upgrade);
  const current = named.filter((call) => !call.before_upgrade);
  return [
    figures([["Requests", number(all.requests)], ...usageFigures(all)]),
    table("By agent", agents),
    table("By branch", branches),
    old.length > 0 && table(BEFORE_UPGRADE, old),
    table(old.length ? "Since the upgrade" : "Calls, in order", current),
  ];
}

export const ANSWERS = {
  why: ["Why", why],
  files: ["Files", files],
  memory: ["Memory", recalled],
  dropped: ["Dropped", dropped],
  usage: ["Usage", usage],
};
