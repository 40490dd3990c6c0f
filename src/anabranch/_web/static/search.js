// Searching one run, and opening a node at what was found.

import { link, place } from "./api.js";
import { branch, section } from "./blocks.js";
import { count, empty, h, icon, paged } from "./dom.js";

export function searchBox() {
  const label = "Search this run";
  const go = ({ key, target }) => {
    const find = target.value.trim();
    if (key === "Enter") location.hash = link(find ? { tab: "search", find } : {});
  };
  const attributes = { type: "search", placeholder: label, "aria-label": label, maxlength: 1000 };
  const input = h("input", { ...attributes, value: place().find, onkeydown: go });
  return h("label.search.in-run", icon("search"), input);
}

export async function results(ask) {
  const { find = "" } = place();
  const { hits, total } = await ask("search", { text: find });
  if (!total) return empty(`Nothing in this run has “${find}”.`);
  const hit = ({ node, name, branch: on, role, before, match, after }) =>
    h(
      "a.lost.hit",
      { href: link({ node, view: "step", find }) },
      h(".by", h("b", name), branch(on, role)),
      h("p.quiet", before, h("mark", match), after),
    );
  const rest = total > hits.length ? `, of which these are the first ${hits.length}` : "";
  return section(`Found in ${count(total, "node")}${rest}`, paged(hits, hit, 50));
}

/** Marks the first place where a node's view has the text, and scrolls there. */
export function reveal(element, find) {
  const pattern = new RegExp(find.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"), "i");
  const texts = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const match = pattern.exec(texts.currentNode.data);
    if (!match) continue;
    const range = new Range();
    range.setStart(texts.currentNode, match.index);
    range.setEnd(texts.currentNode, match.index + match[0].length);
    const mark = h("mark");
    range.surroundContents(mark);
    return mark.scrollIntoView({ block: "center" });
  }
}
