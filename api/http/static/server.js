// All of the page's API calls. Paths are relative, so that they work under a proxy's path prefix.

const KEY = "unmask-api-key";
const PATIENCE_MS = 5000;
let key = "";
try {
  key = sessionStorage.getItem(KEY) ?? "";
} catch {
  // With storage blocked, the key lasts until the page is reloaded.
}

export class ServerError extends Error {
  /** `status` is 0 when there was no answer, or the error came within a stream. */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  try {
    sessionStorage.setItem(KEY, value);
  } catch {
    // As above.
  }
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  try {
    return await fetch(path, { ...options, headers, cache: "no-store" });
  } catch {
    throw new ServerError("the server cannot be reached");
  }
}

export async function health() {
  try {
    const report = await (await call("health", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
    if (typeof report.status === "string") return report;
  } catch {
    // No answer, or a proxy's own error page.
  }
  return { status: "unreachable", error: "The page keeps trying." };
}

/** Returns whether a valid API key is missing. `/health` needs no key, so it cannot tell. */
export async function isLocked() {
  const response = await call("v1/models").catch(() => null);
  return response?.status === 401;
}

/** Returns a text's parsed Markdown, or undefined on failure, in which case it stays plain. */
export async function markdown(text) {
  const options = { method: "POST", body: JSON.stringify({ text }), signal: AbortSignal.timeout(PATIENCE_MS) };
  const response = await call("playground/markdown", options).catch(() => null);
  return response?.ok ? response.json().catch(() => undefined) : undefined;
}

/** Yields a request's events, up to and including `final`. */
export async function* stream(path, request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_mode: "denoise_changes", token_details: true });
  const response = await call(path, { method: "POST", body, signal });
  if (!response.ok) {
    const refusal = await response.json().catch(() => null);
    throw new ServerError(refusal?.error?.message ?? "the request was refused", response.status);
  }
  let isComplete = false;
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data: {")) continue;
    const event = JSON.parse(line.slice("data: ".length));
    if (event.event === "error") throw new ServerError(event.message);
    isComplete ||= event.event === "final";
    yield event;
  }
  if (!isComplete) throw new ServerError("the connection was lost before the reply ended");
}

async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const whole = (rest + value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}

/** Returns whether the server accepted the abort. If so, the stream still sends its final event. */
export async function abort(id) {
  const path = `requests/${encodeURIComponent(id)}`;
  const response = await call(path, { method: "DELETE" }).catch(() => null);
  return Boolean(response?.ok);
}

/** Returns the request as a curl command, with $UNMASK_API_KEY in place of the key itself. */
export function asCurl(path, request) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quote(new URL(path, document.baseURI).href)}`,
    ...(key ? ['-H "Authorization: Bearer $UNMASK_API_KEY"'] : []),
    `-d ${quote(JSON.stringify(request))}`,
  ].join(" \\\n  ");
}
