// One request, and the card that shows it. Its statistics come from the server, not the animation.

import { byId, element, say } from "./dom.js";
import { Player } from "./player.js";
import { build, codeBlock, copies } from "./reading.js";
import * as server from "./server.js";

const STOPPED = "Stopped.";
const CUT = "Cut off at the limit. Raise Max tokens for more.";
const CLOSED = "It ran out of room, and was closed early to stay valid. Raise Max tokens.";
const INTERRUPTED = { message: "the page was closed before the reply ended" };

export class Reply {
  node = byId("reply").content.firstElementChild.cloneNode(true);
  /** Everything needed to restore it: `path`, `request`, and `result` with `trees`, or `error`. */
  state;

  #id = null;
  #connection = new AbortController();
  #player = new Player(this.node, () => this.#isReadable && this.#show("reading"));

  constructor(state) {
    this.state = state;
    copies(this.#part("copy-text"), () => state.result.text);
    copies(this.#part("copy-curl"), () => server.asCurl(state.path, this.#repeatable));
    this.#part("view").addEventListener("click", () => {
      this.#player.finish();
      this.#show(this.node.dataset.view === "reading" ? "denoising" : "reading");
    });
  }

  async run() {
    const { state } = this;
    say(this.#part("note"), "Waiting for the model…");
    try {
      for await (const event of server.stream(state.path, state.request, this.#connection.signal)) {
        this.#id = event.id;
        if (event.event === "final") {
          const { full_text, full_token_ids, token_ids, speculation, ...result } = event;
          state.result = result;
        } else if (!event.finished) {
          say(this.#part("note"), "");
          this.#player.update(event.tokens, event.token_offset);
          this.#showFigures([[event.nfe, "pass", "passes"]]);
        }
      }
      if (this.#isMarkdown) state.trees = await server.markdown(state.result.text);
    } catch ({ message, status }) {
      if (!this.#connection.signal.aborted) state.error = { message, status };
    }
    this.#end(!state.result || state.result.finish_reason === "abort");
  }

  /** The state without the tokens and the chat history, which take most of its size. */
  get abridged() {
    const { request, result } = this.state;
    const less = { request: { ...request, messages: null }, result: result && { ...result, tokens: null } };
    return { ...this.state, ...less, isAbridged: true };
  }

  /** Shows a reply that was saved before the page was reloaded. */
  restore() {
    if (!this.state.result) this.state.error ??= INTERRUPTED;
    this.#end(true);
  }

  /** Asks the server to abort. The fallback, closing the connection, loses the statistics. */
  async stop() {
    const id = this.#id;
    this.#id = null; // so that a second press does not wait for the server
    if (!id || !(await server.abort(id))) this.#connection.abort();
  }

  onRetry(retry) {
    this.#part("retry").addEventListener("click", retry);
  }

  get #isMarkdown() {
    const { path, request } = this.state;
    return path === "generate" && !request.raw && !request.regex && !request.json_schema;
  }

  /** An infill stays in the canvas view, which distinguishes the fills from the fixed text. */
  get #isReadable() {
    const { path, result } = this.state;
    return Boolean(result?.text) && (path === "generate" || !result.tokens);
  }

  get #seed() {
    const params = this.state.result?.params;
    const isSampled = params && (params.temperature > 0 || params.remasking === "random");
    return isSampled ? params.seed : undefined;
  }

  get #repeatable() {
    return { ...this.state.request, seed: this.#seed ?? this.state.request.seed };
  }

  #part(name) {
    return this.node.querySelector(`.${name}`);
  }

  #show(view) {
    this.node.dataset.view = view;
    this.#part("view").textContent = view === "reading" ? "Show denoising" : "Show text";
  }

  #end(atOnce) {
    const { result, error } = this.state;
    if (result) this.#showResult(result);
    else say(this.#part("note"), error ? "" : STOPPED);
    if (error) {
      const title = element("b", {}, error.status ? `Error ${error.status}` : "Error");
      this.#part("error").replaceChildren(title, " ", error.message);
    }
    this.#part("error").hidden = !error;
    this.#part("retry").hidden = !error;
    this.#part("copy-curl").hidden = Boolean(this.state.isAbridged);
    this.#player.end(atOnce);
    this.node.ariaBusy = "false";
  }

  #showResult({ text, reasoning, tokens, finish_reason: reason, usage, nfe, timings }) {
    const { path, request, trees } = this.state;
    // A stopped reply keeps its last canvas, including the tokens after the first mask.
    if (tokens && (reason !== "abort" || !this.#player.hasTokens)) this.#player.update(tokens);
    const plain = request.json_schema
      ? codeBlock(text, "json")
      : element("p", { className: "plain" }, text);
    this.#part("reading").replaceChildren(...(trees?.map(build) ?? [plain]));
    this.#part("reasoning").hidden = !reasoning;
    this.#part("thought").textContent = reasoning ?? "";
    this.#part("copy-text").hidden = !text;
    this.#part("view").hidden = !(this.#isReadable && tokens);
    const cut = path === "infill" ? "" : request.json_schema || request.regex ? CLOSED : CUT;
    const usual = text ? "" : "The model gave an empty reply.";
    say(this.#part("note"), { abort: STOPPED, length: cut }[reason] ?? usual);
    this.#showFigures([
      [timings.tokens_per_second, "token/s", "tokens/s"],
      [usage.completion_tokens, "token", "tokens"],
      [nfe, "pass", "passes"],
      timings.generate_s < 1 ? [timings.generate_s * 1000, "ms"] : [timings.generate_s, "s"],
    ]);
    if (this.#seed !== undefined) {
      this.#part("figures").append(element("span", {}, "seed ", element("b", {}, String(this.#seed))));
    }
    if (this.#id) byId("announcer").textContent = text;
  }

  #showFigures(figures) {
    const nodes = figures.map(([value, one, many = one]) => {
      const digits = value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
      return element("span", {}, element("b", {}, digits), ` ${digits === "1" ? one : many}`);
    });
    this.#part("figures").replaceChildren(...nodes);
  }
}
