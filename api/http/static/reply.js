// One request, and the card that shows it. Its statistics come from the server, not the animation.

import { fit } from "./context.js";
import { byId, element, say } from "./dom.js";
import { Player } from "./player.js";
import { build, codeBlock, copies } from "./reading.js";
import * as server from "./server.js";

const SAVE_MS = 500;
const ABORT_MS = 300; // how long Stop waits for the server's statistics
const ENDINGS = {
  stopped: "Stopped.",
  closed: "Stopped when the page was closed or reloaded.",
};
const UNFINISHED = "Unfinished. Another tab may still be writing it.";
const CLOSED = "It ran out of room, and was closed early to stay valid. Raise Max tokens.";
const TOO_LONG = "This is too long for the model. Edit it to be shorter, or lower Max tokens.";

export class Reply {
  node = byId("reply").content.firstElementChild.cloneNode(true);
  /**
   * Everything needed to restore it:
   * - the request: `draft`, `question`, `model`, `path`, `request`, the text that it continues
   *   (`given`), and how many turns were `omitted`;
   * - what has arrived: `text`, `reasoning`, `tokens`, `nfe`, and the Markdown's `trees`;
   * - how it ended: the server's `result`, an `error`, or an `ending` of the page's own.
   */
  state;

  #id = null;
  #connection = new AbortController();
  #player = new Player(this.node, () => this.#isReadable && this.#isWhole && this.#show("reading"));
  #onChange = null;
  #saveTimer = null;
  #parsing = null;

  constructor(state) {
    this.state = state;
    copies(this.#part("copy-text"), () => state.text);
    copies(this.#part("copy-curl"), () => server.asCurl(state.path, this.#repeatable));
    this.#part("view").addEventListener("click", () => {
      this.#player.finish();
      this.#show(this.node.dataset.view === "reading" ? "denoising" : "reading");
    });
    this.#showOrigin();
  }

  /** Sends the request to `model`. `onChange()` is called whenever the state should be saved. */
  async run(model, onChange) {
    const { state } = this;
    const { signal } = this.#connection;
    this.#onChange = onChange;
    say(this.#part("note"), "Waiting for the model…");
    if (state.given) this.#receive([]);
    try {
      if (state.request.messages) {
        const { messages, omitted } = await fit(state.request, model, signal);
        Object.assign(state, { request: { ...state.request, messages }, omitted });
        this.#showOrigin();
      }
      const earlierReasoning = state.reasoning ?? "";
      for await (const event of server.stream(state.path, state.request, signal)) {
        this.#id = event.id;
        if (event.event === "final") this.#takeFinal(event, earlierReasoning);
        else if (!event.finished) this.#takeSnapshot(event);
      }
    } catch ({ message, status, code }) {
      if (!state.ending && !state.result) state.error = { message, status, code };
    }
    this.#save();
    if (!state.ending && state.result) {
      await this.format();
      this.#save();
    }
    this.#end(!state.result || state.result.finish_reason === "abort");
    if (state.result) byId("announcer").textContent = state.text;
  }

  /** Shows a reply that was saved. */
  restore() {
    if (this.state.tokens) this.#player.update(this.state.tokens);
    this.#end(true);
    return this;
  }

  /** Has the server parse the text's Markdown, if that is still to do. Until then it is plain. */
  format() {
    const { state } = this;
    if (state.trees || !state.text || !this.#isMarkdown) return null;
    const signal = state.ending ? undefined : this.#connection.signal;
    return (this.#parsing ??= server.markdown(state.text, signal).then((trees) => {
      state.trees = trees;
      this.#showText();
    }));
  }

  /** Asks the server to abort, which gives the statistics, but does not wait long for it. */
  stop() {
    this.state.ending = "stopped";
    this.#save();
    if (!this.#id) return this.#connection.abort();
    server.abort(this.#id);
    setTimeout(() => this.#connection.abort(), ABORT_MS);
  }

  /** Saves what has arrived, because the page is going away. */
  close() {
    this.state.ending ??= "closed";
    this.#save();
    this.#connection.abort();
  }

  /** Stops without saving, because the conversation was deleted. */
  discard() {
    this.#onChange = null;
    this.stop();
  }

  get hasEnded() {
    return Boolean(this.state.result || this.state.error || this.state.ending);
  }

  get #isConstrained() {
    return Boolean(this.state.request.regex || this.state.request.json_schema);
  }

  get #isMarkdown() {
    return this.state.path === "generate" && !this.state.request.raw && !this.#isConstrained;
  }

  /** An infill stays in the canvas view, which distinguishes the fills from the fixed text. */
  get #isReadable() {
    const { path, text, tokens } = this.state;
    return Boolean(text) && (path === "generate" || !tokens);
  }

  /** A reply that broke off stays in the canvas view too, which has the tokens after a mask. */
  get #isWhole() {
    return Boolean(this.state.result) || !this.state.tokens;
  }

  get #seed() {
    const params = this.state.result?.params;
    const isSampled = params && (params.temperature > 0 || params.remasking === "random");
    return isSampled ? params.seed : undefined;
  }

  get #repeatable() {
    return { ...this.state.request, seed: this.#seed ?? this.state.request.seed };
  }

  get #note() {
    const { path, text, given, result, error, ending } = this.state;
    if (!result) return error ? "" : (ENDINGS[ending] ?? UNFINISHED);
    if (result.finish_reason === "abort") return ENDINGS.stopped;
    if (result.finish_reason !== "length") {
      if (text === given) return "The model had nothing to add.";
      return text ? "" : "The model gave an empty reply.";
    }
    if (path === "infill") return "";
    if (this.#isConstrained) return CLOSED;
    const limit = result.params.max_tokens;
    if (!limit) return "Cut off at the end of the model's context.";
    const advice = text ? "Continue, or raise Max tokens." : "Raise Max tokens.";
    return `Cut off at the limit of ${limit} tokens. ${advice}`;
  }

  #part(name) {
    return this.node.querySelector(`.${name}`);
  }

  #save() {
    clearTimeout(this.#saveTimer);
    this.#saveTimer = null;
    this.#onChange?.();
  }

  /** Replaces the canvas from `offset` on. Text that is being continued is its first token. */
  #receive(tokens, offset = 0) {
    const { state } = this;
    const given = state.given ? [{ text: state.given, confidence: null, step: 0 }] : [];
    state.tokens ??= given;
    const first = given.length + offset;
    if (!this.#player.hasTokens) this.#player.update(given);
    state.tokens = [...state.tokens.slice(0, first), ...tokens];
    this.#player.update(tokens, first);
  }

  #takeSnapshot({ tokens, token_offset: offset, nfe }) {
    this.#receive(tokens, offset);
    Object.assign(this.state, textSoFar(this.state), { nfe });
    this.#saveTimer ??= setTimeout(() => this.#save(), SAVE_MS);
    say(this.#part("note"), "");
    this.#showFigures();
  }

  #takeFinal(
    { text, reasoning, tokens, nfe, finish_reason, usage, timings, params },
    earlierReasoning,
  ) {
    const { state } = this;
    // A stopped reply keeps its last canvas, including the tokens after the first mask.
    if (tokens && (finish_reason !== "abort" || !state.nfe)) this.#receive(tokens);
    state.text = (state.given ?? "") + text;
    state.reasoning = earlierReasoning + (reasoning ?? "");
    state.nfe = nfe;
    state.result = { finish_reason, usage, timings, params };
  }

  #show(view) {
    this.node.dataset.view = view;
    this.#part("view").textContent = view === "reading" ? "Show denoising" : "Show text";
  }

  #end(atOnce) {
    const { path, text, reasoning, tokens, error, isAbridged } = this.state;
    this.#showText();
    this.#showFigures();
    this.#show(this.node.dataset.view);
    say(this.#part("note"), this.#note);
    if (error) this.#part("error").replaceChildren(...explain(error));
    this.#part("error").hidden = !error;
    this.#part("thought").textContent = reasoning ?? "";
    this.#part("reasoning").hidden = !reasoning;
    this.#part("retry").hidden = false;
    this.#part("continue").hidden = !text?.trim() || path === "infill" || this.#isConstrained;
    this.#part("view").hidden = !(this.#isReadable && tokens);
    this.#part("copy-text").hidden = !text;
    this.#part("copy-curl").hidden = Boolean(isAbridged);
    this.#player.end(atOnce);
    this.node.ariaBusy = "false";
  }

  #showOrigin() {
    const { model, omitted } = this.state;
    say(this.#part("author"), model ?? "");
    const turns = omitted === 1 ? "The oldest turn was" : `The ${omitted} oldest turns were`;
    say(this.#part("omitted"), omitted ? `${turns} left out, to fit the model's context.` : "");
  }

  #showText() {
    const { text = "", request, trees } = this.state;
    const plain = request.json_schema ? codeBlock(text, "json") : element("p", {}, text);
    this.#part("reading").replaceChildren(...(trees?.map(build) ?? [plain]));
  }

  #showFigures() {
    const { nfe, result } = this.state;
    const nodes = nfe === undefined ? [] : [figure(nfe, "pass", "passes")];
    if (result) {
      const { tokens_per_second: speed, generate_s: seconds } = result.timings;
      nodes.unshift(
        figure(speed, "token/s", "tokens/s"),
        figure(result.usage.completion_tokens, "token", "tokens"),
      );
      nodes.push(seconds < 1 ? figure(seconds * 1000, "ms") : figure(seconds, "s"));
    }
    if (this.#seed !== undefined)
      nodes.push(element("span", {}, "seed ", element("b", {}, String(this.#seed))));
    this.#part("figures").replaceChildren(...nodes);
  }
}

function figure(value, one, many = one) {
  const digits = value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
  return element("span", {}, element("b", {}, digits), ` ${digits === "1" ? one : many}`);
}

function explain({ message, status, code }) {
  if (code === "context_length_exceeded")
    return [element("b", {}, TOO_LONG), ` The server says: ${message}`];
  return [element("b", {}, status ? `Error ${status}` : "Error"), ` ${message}`];
}

/** Returns the text before the first mask. A snapshot does not set its reasoning apart. */
function textSoFar({ tokens, path }) {
  if (path === "infill") return { text: tokens.map(({ text }) => text ?? "___").join("") };
  const firstMask = tokens.findIndex(({ text }) => text === null);
  const written = firstMask < 0 ? tokens : tokens.slice(0, firstMask);
  const text = written.map((token) => token.text).join("");
  const end = text.indexOf("</think>");
  if (end >= 0) return { text: text.slice(end + "</think>".length).trimStart() };
  return { text: /^\s*(<think>|thought\n)/.test(text) ? "" : text };
}
