// Calls to the gateway.

// Found from this file's own address, so that the page works behind a proxy's prefix.
const ROOT = new URL("..", import.meta.url);
const STORED = "latency-router.key";
const TIMEOUT_MS = 10_000;

export const key = {
  get: () => sessionStorage.getItem(STORED),
  set: (value) => sessionStorage.setItem(STORED, value),
  forget: () => sessionStorage.removeItem(STORED),
};

/** A GET, or with a body a POST. A refusal throws an error with the gateway's message and code. */
export async function call(path, body, options = {}) {
  const signal = options.signal ?? AbortSignal.timeout(TIMEOUT_MS);
  const headers = { "content-type": "application/json", ...options.headers };
  if (key.get()) headers.authorization = `Bearer ${key.get()}`;
  const method = body ? "POST" : "GET";
  const url = new URL(path, ROOT);
  const reply = await fetch(url, { method, headers, body: JSON.stringify(body), signal });
  if (reply.ok) return reply;
  const { error } = await reply.json().catch(() => ({}));
  const message = error?.message ?? `The gateway answered ${reply.status}.`;
  throw Object.assign(new Error(message), { code: error?.code });
}

export const json = async (path, body) => (await call(path, body)).json();

export const decisions = (query) => json(`admin/decisions?${new URLSearchParams(query)}`);

/** The JSON events of a stream, up to `[DONE]`. */
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reader.read()).done;) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
    }
  }
}
