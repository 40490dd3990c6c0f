// Two of a kind in two columns: A on the left, and B on the right.

import { empty, h, paged } from "./dom.js";

/** The most lines of a text that are drawn at once. */
const PAGE = 200;

export const letter = (name) => h("span.letter", { class: name.toLowerCase() }, name);

export const sides = (a, b, kind = "") =>
  h(".sides", { class: kind }, h(".side", a), h(".side", b));

/** Both texts, with the words marked that lie between their common start and their common end. */
export function marked(a, b) {
  const [old, fresh] = [a, b].map((text) => text.split(/(\s+)/));
  const most = Math.min(old.length, fresh.length);
  const agree = (at) => old.at(at) === fresh.at(at);
  let start = 0;
  while (start < most && agree(start)) start++;
  let end = 0;
  while (start + end < most && agree(-1 - end)) end++;
  const draw = (words, tag) => {
    const middle = words.slice(start, words.length - end).join("");
    const after = words.slice(words.length - end).join("");
    return [words.slice(0, start).join(""), middle && h(tag, middle), after];
  };
  return [draw(old, "del"), draw(fresh, "ins")];
}

/** The rows of a unified diff. Each removed line stands beside the one that was added for it. */
function rowsOf(diff) {
  const rows = [];
  let unmatched = [];
  for (const line of diff.replace(/\n$/, "").split("\n")) {
    const mark = line[0];
    const words = line.slice(1);
    if (mark === "-") {
      rows.push({ a: words, changed: true });
      unmatched.push(rows.at(-1));
    } else if (mark === "+" && unmatched.length) {
      unmatched.shift().b = words;
    } else if (mark === "+") {
      rows.push({ b: words, changed: true });
    } else if (mark !== "\\") {
      unmatched = [];
      rows.push(mark === "@" ? { hunk: line } : { a: words, b: words });
    }
  }
  return rows;
}

function drawRow({ a, b, changed, hunk }, at) {
  if (hunk) {
    const line = Number(/\+(\d+)/.exec(hunk)[1]);
    return (at > 0 || line > 1) && h(".hunk", `From line ${line}`);
  }
  const texts = changed && a && b ? marked(a, b) : [a, b];
  const side = (given, text, kind) =>
    h(".side", { class: changed && (given === undefined ? "lacking" : kind) }, text);
  return h(".sides", side(a, texts[0], "old"), side(b, texts[1], "new"));
}

/** A unified diff in two columns. */
export function splitDiff(diff) {
  const start = diff.search(/^@@ /m);
  if (start < 0) {
    return empty(diff.includes("GIT binary patch") ? "A binary file." : "No line differs.");
  }
  return h(".split.code", paged(rowsOf(diff.slice(start)), drawRow, PAGE));
}
