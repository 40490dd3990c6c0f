// The frame around every screen: the header, the theme, and the way from an address to its screen.

import { address, place } from "./api.js";
import { fill, h, iconButton, notice } from "./dom.js";

/**
 * The first name in the address picks the screen, and its value is the screen's `subject`:
 * `#run=ID&tab=files` opens `run.js` on ID. One with a `title` is in the navigation, and another
 * says which of those it is `under`.
 *
 * A screen's file exports `open({ subject, bar, main, signal })`, which fills `main` and perhaps
 * the header's `bar`. `signal` aborts when the screen is left. `open` may return a function, which
 * is called when the rest of the address changes. Without one, the screen is then opened afresh.
 */
const SCREENS = {
  runs: { title: "Runs" },
  run: { under: "runs" },
  threads: { title: "Threads" },
  thread: { under: "threads" },
  compare: { under: "runs" },
  evaluations: { title: "Evaluations" },
  evaluation: { under: "evaluations" },
  reports: { under: "evaluations" },
  optimisation: { under: "evaluations" },
};

const root = document.documentElement;
const system = matchMedia("(prefers-color-scheme: dark)");

function paint() {
  root.dataset.theme = localStorage.getItem("theme") ?? (system.matches ? "dark" : "light");
  dispatchEvent(new Event("theme"));
}

function switchTheme() {
  const dark = root.dataset.theme !== "dark";
  if (dark === system.matches) localStorage.removeItem("theme");
  else localStorage.setItem("theme", dark ? "dark" : "light");
  paint();
}

const navigation = h("nav.screens", { "aria-label": "Screens" });
const bar = h(".heading");
const main = h("main");
const logo = h("img", { src: "static/icon.svg", "aria-hidden": "true" });
const brand = h("a.brand", { href: "#", title: "All runs" }, logo, h("span", "Anabranch"));
const theme = iconButton("theme", "Light or dark", switchTheme);
fill(document.body, h("header", brand, navigation, bar, theme), main);

function showNavigation(current) {
  const entry = ([name, { title }]) =>
    title &&
    h("a", { href: address({ [name]: "" }), "aria-current": name === current && "page" }, title);
  fill(navigation, Object.entries(SCREENS).map(entry));
}

function addressed() {
  const [name, subject] = Object.entries(place())[0] ?? [];
  return Object.hasOwn(SCREENS, name) ? { name, subject } : { name: "runs", subject: "" };
}

let shown = null;

async function route() {
  const { name, subject } = addressed();
  const staysOpen = shown?.moved && shown.name === name && shown.subject === subject;
  if (staysOpen) return shown.moved();

  shown?.leave.abort();
  shown = { name, subject, leave: new AbortController() };
  const { signal } = shown.leave;
  document.title = `${subject || SCREENS[name].title || name} · Anabranch`;
  showNavigation(SCREENS[name].under ?? name);
  fill(bar);
  fill(main);
  try {
    const { open } = await import(`./${name}.js`);
    if (!signal.aborted) shown.moved = open({ subject, bar, main, signal });
  } catch (error) {
    fill(main, notice(error));
    throw error;
  }
}

system.addEventListener("change", paint);
addEventListener("hashchange", route);
paint();
route();
