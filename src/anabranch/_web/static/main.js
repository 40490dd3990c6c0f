import { place } from "./api.js";
import { fill, h, iconButton } from "./dom.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";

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

const bar = h(".heading");
const main = h("main");
const logo = h("img", { src: "static/icon.svg", "aria-hidden": "true" });
const brand = h("a.brand", { href: "#", title: "All runs" }, logo, h("span", "Anabranch"));
fill(
  document.body,
  h("header", brand, bar, iconButton("theme", "Light or dark", switchTheme)),
  main,
);

let page = null;

function route() {
  const { run } = place();
  if (page && page.run === run) return page.moved?.();
  page?.leave.abort();
  const leave = new AbortController();
  document.title = run ? `${run} · Anabranch` : "Anabranch";
  fill(bar);
  const moved = run ? runPage(run, bar, main, leave.signal) : runsPage(main, leave.signal);
  page = { run, leave, moved };
}

system.addEventListener("change", paint);
addEventListener("hashchange", route);
paint();
route();
