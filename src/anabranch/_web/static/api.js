// The server, and the place in the page that the address names.

const token = new URLSearchParams(location.search).get("token") ?? "";
const query = (values) =>
  new URLSearchParams(Object.entries(values).filter(([, value]) => value != null));

export async function send(route, values = {}, body = undefined) {
  const headers = { authorization: `Bearer ${token}`, "content-type": "application/json" };
  const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body) };
  const response = await fetch(`viewer/${route}?${query(values)}`, options).catch(() => {
    throw new Error("The server does not answer. Start it again, and open the address it prints.");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.error ?? `The server answered ${response.status}.`);
}

export const get = async (route, values) => (await send(route, values)).json();

/** All of a screen's state is in the address, so that any view has a link and Back returns to it. */
export const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** The address of any view. The first name is its screen's, as in `{ run: id, tab: "files" }`. */
export const address = (values) => `#${query(values)}`;

/** The address of a view of the run that is open. */
export const link = (values) => address({ run: place().run, ...values });

/** Selecting a node opens its own tab, unless Files is open, which also shows a node. */
export function linkToSelect(node) {
  const { tab, path } = place();
  return link(tab === "files" ? { node, tab, path } : { node });
}

/** Calls `work` again and again until `signal` aborts. It gives the milliseconds to wait. */
export async function poll(signal, work) {
  while (!signal.aborted) {
    const wait = await work();
    if (wait === Infinity) return;
    await new Promise((resolve) => setTimeout(resolve, document.hidden ? wait * 5 : wait));
  }
}
