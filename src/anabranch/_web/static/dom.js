// Building elements. Strings only ever become text nodes: no markup is parsed anywhere.

// biome-ignore lint/suspicious/noControlCharactersInRegex: they are what it looks for
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** These take no room. Emoji and some scripts need them, so ordinary text keeps them. */
const WIDTHLESS = /\p{Default_Ignorable_Code_Point}/gu;

/** As Python would write it. */
function spelled(mark) {
  const code = mark.codePointAt(0).toString(16);
  if (code.length > 4) return `\\U${code.padStart(8, "0")}`;
  return code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`;
}

/** Spells out controls, and the marks that could make a command read as another. */
export const visible = (text) => text.replaceAll("\r\n", "\n").replace(UNSEEN, spelled);

/** For what a person is to approve, where no character may go unseen. */
export const exact = (text) => text.replace(WIDTHLESS, spelled);

const present = (value) => value != null && value !== false && value !== "";

export function fill(element, ...children) {
  const all = document.createDocumentFragment();
  for (const child of children.flat(Infinity).filter(present)) {
    all.append(child instanceof Node ? child : visible(String(child)));
  }
  element.replaceChildren(all);
  return element;
}

function build(create, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag || "div");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "class") classes.push(...[value].flat().filter(present));
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (present(value)) element.setAttribute(name, value);
  }
  if (classes.length) element.classList.add(...classes);
  return fill(element, rest);
}

/** `h("a.chip", {href}, "text", child)` */
export const h = (selector, ...rest) => build((tag) => document.createElement(tag), selector, rest);

export const svg = (selector, ...rest) =>
  build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, rest);

/** Paths on a grid of 16 by 16. */
export const ICONS = {
  agent: "M8 1.5 9.7 6.3 14.5 8 9.7 9.7 8 14.5 6.3 9.7 1.5 8 6.3 6.3Z",
  approval: "M8 1.8 13.2 3.8V8c0 3-2.2 5.2-5.2 6.3C5 13.2 2.8 11 2.8 8V3.8ZM5.8 8l1.6 1.6 2.9-3.1",
  close: "M4 4l8 8M12 4l-8 8",
  decision: "M8 1.8 14.2 8 8 14.2 1.8 8ZM8 7.9v.2",
  down: "M8 2.5v8M4.5 7.5 8 11l3.5-3.5M3 13.5h10",
  failure: "M8 2.2 14.3 13.3H1.7ZM8 6.5v3M8 11.3v.1",
  file: "M4 1.8h5l3.5 3.5v8.9H4ZM9 1.8v3.5h3.5",
  fit: "M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10",
  fork: "M1.5 11.5h13M3 11.5c5 0 3-7 8-7h3.5",
  link: "M6.5 9.5l3-3M7 4.5l1-1a3.1 3.1 0 0 1 4.5 4.5l-1 1M9 11.5l-1 1A3.1 3.1 0 0 1 3.5 8l1-1",
  memory: "M4 2h8v12l-4-3-4 3Z",
  merge: "M1.5 8h13M2 3c5 0 3 5 8 5M2 13c5 0 3-5 8-5",
  message: "M2.5 3h11v8H7.5l-3 2.8V11h-2Z",
  minus: "M3.5 8h9",
  place: "M2.5 3.5h11v9h-11ZM2.5 6.5h11",
  plus: "M3.5 8h9M8 3.5v9",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9ZM10.5 10.5l3 3",
  start: "M5.2 3.2 12.6 8 5.2 12.8Z",
  summary: "M2.5 3.5h11M4.5 8h7M6.5 12.5h3",
  theme: "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2ZM8 2v12M8 5.5h4.8M8 8h6M8 10.5h4.8",
  tool: "M3 4.5 6.8 8 3 11.5M8.5 12H13",
  write: "M2.8 13.2l.7-3 7.6-7.6 2.3 2.3-7.6 7.6Z",
};

export const icon = (name) =>
  svg("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));

export const iconButton = (name, label, onclick) =>
  h("button.ghost", { title: label, "aria-label": label, onclick }, icon(name));

/** Lets `redraw` replace what is in `element`, and keeps the focus on what stands for the same. */
export function keepingFocus(element, redraw) {
  const focused = document.activeElement;
  const hadFocus = element.contains(focused);
  redraw();
  if (!hadFocus || focused === document.activeElement) return;
  const links = [...element.querySelectorAll("a")];
  const twin = focused.isConnected ? focused : links.find(({ href }) => href === focused.href);
  const first = element.querySelector("a.opens") ?? element;
  (twin ?? first).focus({ preventScroll: true });
}

/** A `details` whose content is made by `content` when it first opens. */
export function disclosure(selector, summary, content, { isOpen = false } = {}) {
  const element = h(selector, { open: isOpen && "open" }, summary);
  const draw = () => fill(element, summary, content());
  if (isOpen) return draw();
  const onOpen = () => keepingFocus(element, draw);
  element.addEventListener("toggle", onOpen, { once: true });
  return element;
}

/** A long list, a page at a time. */
export function paged(items, render, size = 100, from = 0) {
  const left = items.length - from - size;
  const next = () => more.replaceWith(...paged(items, render, size, from + size));
  const more = h("button.more", { onclick: next }, `Show more (${number(left)} left)`);
  const page = items.slice(from, from + size).map((item, at) => render(item, from + at));
  return [...page.flat(), ...(left > 0 ? [more] : [])].filter(present);
}

export const number = (value) => value.toLocaleString("en");
export const count = (value, noun, plural = `${noun}s`) =>
  `${number(value)} ${value === 1 ? noun : plural}`;
export const tokens = (usage) => usage.input_tokens + usage.output_tokens;
export function money(cost) {
  if (cost === null) return "unknown";
  if (cost === 0) return "$0";
  return `$${cost.toFixed(cost < 1 ? 4 : 2)}`;
}
/** Tokens, and the cost where there is one. */
export const spent = (usage) =>
  count(tokens(usage), "token") + (usage.cost ? ` · ${money(usage.cost)}` : "");
export const clip = (text, width) => (text.length > width ? `${text.slice(0, width - 1)}…` : text);
/** For names, which tend to differ at their ends. */
export function clipMiddle(text, width) {
  if (text.length <= width) return text;
  const head = Math.floor(width / 3);
  return `${text.slice(0, head)}…${text.slice(head + 1 - width)}`;
}
/** The least of 1, 2 or 5 times a power of ten that is no less than `least`. */
export function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((times) => times * power).find((step) => step >= least);
}
export const short = (id) => id.slice(0, 11);

const DATES = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
export const when = (seconds) => DATES.format(seconds * 1000);

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 59.95) return `${+seconds.toFixed(1)} s`;
  return seconds < 3600 ? inSixties(seconds, "min", "s") : inSixties(seconds / 60, "h", "min");
}

function inSixties(amount, large, small) {
  const whole = Math.round(amount);
  const rest = whole % 60 ? ` ${whole % 60} ${small}` : "";
  return `${Math.floor(whole / 60)} ${large}${rest}`;
}

export const status = (name) => h("span.status", { class: name }, name);
export const notice = (error) => h("p.error", { role: "alert" }, error.message ?? error);
export const empty = (text) => h("p.empty", text);
