// The list of threads.

import { address } from "./api.js";
import { fill, h, icon, status, when } from "./dom.js";
import { Listing } from "./listing.js";

function row({ name, tags, updated, turn }, listing) {
  const opens = h("a.opens", { href: address({ thread: name }) }, h("b", name));
  return h(
    ".run.of-thread",
    h("span", turn && status(turn.status)),
    h(".what", h(".named", opens, listing.tags(tags)), h(".prompt", turn?.prompt)),
    h("span.figure.when", when(updated)),
  );
}

function nameBox() {
  const label = "Open or start a thread by its name";
  const go = ({ key, target }) => {
    const thread = target.value.trim();
    if (key === "Enter" && thread) location.hash = address({ thread });
  };
  return h("input", { placeholder: label, "aria-label": label, maxlength: 500, onkeydown: go });
}

export function open({ main, signal }) {
  const name = nameBox();
  const titles = [h("span", "Last turn"), h("span", "Thread"), h("span.figure", "Changed")];
  const listing = new Listing({
    name: "threads",
    title: "Threads",
    noun: "thread",
    filters: [],
    controls: h("label.search", icon("message"), name),
    titles: h(".run.of-thread.titles", titles),
    row: (thread) => row(thread, listing),
    nothing: "This store has no threads yet. ab.Thread starts one, or a name above under serve.",
  });
  fill(main, listing.element);
  name.focus();
  listing.follow(signal);
  return () => listing.load();
}
