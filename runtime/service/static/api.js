// Talks to the service, or answers from the data in a page that `mea report --html` wrote.

const embedded = document.getElementById("saved");

export const saved = embedded && JSON.parse(embedded.textContent);

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function useToken(token) {
  sessionStorage.setItem("token", encodeURIComponent(token));
}

async function request(path, { headers, ...options } = {}) {
  const token = decodeURIComponent(sessionStorage.getItem("token") ?? "").replace(/[^!-~]/g, "");
  let response;
  try {
    response = await fetch(`api/${path}`, { ...options, headers: { ...headers, Authorization: `Bearer ${token}` } });
  } catch {
    throw new Refusal("The service does not answer. Is it still running?", 0);
  }
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("locked"));
  const problem = await response.json().catch(() => ({}));
  throw new Refusal(problem.error ?? `The service answered ${response.status}.`, response.status);
}

export async function get(path, signal) {
  return (await request(path, { signal })).json();
}

export async function post(path, body = {}, key = null) {
  const headers = { "Content-Type": "application/json", ...(key && { "Idempotency-Key": key }) };
  return (await request(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

export async function read(run, path, signal) {
  if (!saved) return get(`runs/${run}/${path}`, signal);
  if (Object.hasOwn(saved.answers, path)) return saved.answers[path];
  throw new Refusal("This was left out to keep the file small. `mea logs` and `mea diff` show it.", 404);
}

// Calls `changed` when a run's ledger grows. Gives the run once it is at rest, or null if the stream broke off.
// EventSource is no use here, since it can't send the token in a header.
export async function follow(run, after, changed, signal) {
  const response = await request(`runs/${run}/events?after=${after}`, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const events = (rest + chunk.value).split("\n\n");
    rest = events.pop();
    if (events.some((event) => event.startsWith("id:"))) changed();
    const end = events.find((event) => event.startsWith("event: end"));
    if (end) return JSON.parse(end.slice(end.indexOf("{")));
  }
  return null;
}
