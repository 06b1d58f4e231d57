// One request, and the card that shows it. Its figures are the server's, not the animation's.

import { byId, element, say } from "./dom.js";
import { Player } from "./player.js";
import * as server from "./server.js";

const ENDINGS = { abort: "Stopped.", length: "Cut off at the limit. Raise Max tokens for more." };
const COPIED_MS = 1500;

export class Reply {
  node = byId("reply").content.firstElementChild.cloneNode(true);
  /** The text, once the server has given it whole. */
  text = null;
  error = null;

  #path;
  #request;
  #id = null;
  #connection = new AbortController();
  #player = new Player(this.node);

  constructor(path, request) {
    this.#path = path;
    this.#request = request;
    this.#part("copy").addEventListener("click", () => this.#copy());
    say(this.#part("note"), "Waiting for the model…");
  }

  async run() {
    let isCutShort = true;
    try {
      for await (const event of server.stream(this.#path, this.#request, this.#connection.signal)) {
        this.#id = event.id;
        if (event.event === "final") {
          isCutShort = event.finish_reason === "abort";
          this.#finish(event);
        } else if (!event.finished) {
          say(this.#part("note"), "");
          this.#player.update(event.tokens);
          this.#showFigures([[event.nfe, "pass", "passes"]]);
        }
      }
    } catch (error) {
      if (this.#connection.signal.aborted) say(this.#part("note"), ENDINGS.abort);
      else this.#fail(error);
    }
    this.#player.end(isCutShort);
    this.node.ariaBusy = "false";
  }

  /** Closing the connection aborts too, but loses the figures. It is for when asking fails. */
  async stop() {
    const id = this.#id;
    this.#id = null; // so that a second press does not wait for the server
    if (!id || !(await server.abort(id))) this.#connection.abort();
  }

  onRetry(retry) {
    this.#part("retry").addEventListener("click", retry);
  }

  #part(name) {
    return this.node.querySelector(`.${name}`);
  }

  #finish({ text, tokens, finish_reason: reason, usage, nfe, timings, params }) {
    this.text = text;
    // A stopped reply keeps its last canvas, with what was written beyond the first mask.
    if (reason !== "abort") this.#player.update(tokens);
    const isFull = reason === "length" && this.#path === "infill";
    const ending = isFull ? "" : ENDINGS[reason];
    say(this.#part("note"), ending ?? (text ? "" : "The model gave an empty reply."));
    this.#showFigures([
      [timings.tokens_per_second, "token/s", "tokens/s"],
      [usage.completion_tokens, "token", "tokens"],
      [nfe, "pass", "passes"],
      timings.generate_s < 1 ? [timings.generate_s * 1000, "ms"] : [timings.generate_s, "s"],
    ]);
    if (params.temperature > 0 || params.remasking === "random") {
      this.#request = { ...this.#request, seed: params.seed }; // so that curl repeats this reply
    }
    byId("announcer").textContent = text;
  }

  #fail(error) {
    this.error = error;
    say(this.#part("note"), "");
    const title = element("b", {}, error.status ? `Error ${error.status}` : "Error");
    this.#part("error").hidden = this.#part("retry").hidden = false;
    this.#part("error").replaceChildren(title, " ", error.message);
  }

  #showFigures(figures) {
    const nodes = figures.map(([value, one, many = one]) => {
      const digits = value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
      return element("span", {}, element("b", {}, digits), ` ${digits === "1" ? one : many}`);
    });
    this.#part("figures").replaceChildren(...nodes);
  }

  async #copy() {
    const command = server.asCurl(this.#path, this.#request);
    const button = this.#part("copy");
    try {
      await navigator.clipboard.writeText(command);
      byId("announcer").textContent = button.textContent = "Copied";
      setTimeout(() => (button.textContent = "Copy as curl"), COPIED_MS);
    } catch {
      // A page served over plain HTTP from another machine has no clipboard.
      say(this.#part("command"), command);
      this.#part("command").focus();
      getSelection().selectAllChildren(this.#part("command"));
    }
  }
}
