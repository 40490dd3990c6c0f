// The server, and the place in the page that the address names.

const token = new URLSearchParams(location.search).get("token") ?? "";

/** It leaves out what is null, and repeats a name for each value of a list. */
function query(values) {
  const pairs = Object.entries(values).flatMap(([name, value]) =>
    [value ?? []].flat().map((one) => [name, one]),
  );
  return new URLSearchParams(pairs);
}

/** A GET, or with a `body` a POST. A refusal is thrown, in the server's words. */
export async function request(path, body = undefined, signal = undefined) {
  const headers = { authorization: `Bearer ${token}`, "content-type": "application/json" };
  const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server does not answer. Start it again, and open the address it prints.");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  const error = new Error(problem.error ?? `The server answered ${response.status}.`);
  error.status = response.status;
  throw error;
}

/** The service's server-sent events. `EventSource` could not put the token in a header. */
export async function* events(path, signal) {
  const response = await request(path, undefined, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const frames = (unfinished + read.value).split("\n\n");
    unfinished = frames.pop();
    for (const frame of frames) {
      const [, event, json] = /^event: (.*)\ndata: (.*)$/.exec(frame) ?? [];
      if (event) yield { event, data: JSON.parse(json) };
    }
  }
}

/** Asks one of the viewer's own routes. */
export const send = (route, values = {}, body = undefined) =>
  request(`viewer/${route}?${query(values)}`, body);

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
