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
  constructor(message, status = 0, code = undefined) {
    super(message);
    this.status = status;
    this.code = code;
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
    const report = await (
      await call("health", { signal: AbortSignal.timeout(PATIENCE_MS) })
    ).json();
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

async function post(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  if (response.ok) return response;
  const { error } = (await response.json().catch(() => null)) ?? {};
  throw new ServerError(error?.message ?? "the request was refused", response.status, error?.code);
}

/** Returns a text's parsed Markdown, or undefined on failure, in which case it stays plain. */
export async function markdown(text, signal) {
  const signals = [AbortSignal.timeout(PATIENCE_MS), signal].filter(Boolean);
  try {
    return await (await post("playground/markdown", { text }, AbortSignal.any(signals))).json();
  } catch {
    return undefined;
  }
}

/** Returns once the model is in memory. */
export const load = (model) => post("models/load", { model });

export async function countTokens(model, messages, signal) {
  return (await (await post("tokenize", { model, messages }, signal)).json()).count;
}

/** Yields a request's events, up to and including `final`. */
export async function* stream(path, request, signal) {
  const streamed = {
    ...request,
    stream: true,
    stream_mode: "denoise_changes",
    token_details: true,
  };
  const response = await post(path, streamed, signal);
  let isComplete = false;
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data: {")) continue;
    const event = JSON.parse(line.slice("data: ".length));
    if (event.event === "error") throw new ServerError(event.message, 0, event.code);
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

/** Asks the server to end a request. Its stream then sends the final event. */
export function abort(id) {
  const options = { method: "DELETE", signal: AbortSignal.timeout(PATIENCE_MS) };
  call(`requests/${encodeURIComponent(id)}`, options).catch(() => null);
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
