// What the two tabs share: a list of turns above a form, and one request at a time.

import { element, say } from "./dom.js";
import { Reply } from "./reply.js";
import { load, save } from "./storage.js";

const NEAR_END_PX = 40;
const REPLAYABLE = 8; // how many recent turns are saved with their tokens, for replay

export class Panel {
  /** `{ draft, question, reply, node }`, oldest first. */
  turns = [];

  #node;
  #handlers;
  #cleared = [];
  #running = null;
  #isReady = false;
  #isFollowing = true;

  /**
   * A draft is the form's text, by input name. `handlers` has:
   * - `describe(draft, turns)`: returns `{ path, request, question }`, or nothing if it is invalid.
   * - `onEdit()`: called when the form changes.
   * - `onError()`: called when a request fails.
   * - `keepsDraft`: if true, sending does not clear the form.
   */
  constructor(node, handlers) {
    this.#node = node;
    this.#handlers = handlers;
    this.form = node.querySelector("form");
    this.inputs = this.form.elements;
    this.list = node.querySelector(".turns");

    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.draft.message.trim()) this.#send(this.draft);
    });
    this.form.addEventListener("input", () => this.edited());
    // Stop replaces Send, so ignore the second click of a double click, which would hit Stop.
    const once = (event) => event.detail > 1 && (event.preventDefault(), event.stopPropagation());
    this.form.querySelector(".row").addEventListener("click", once, { capture: true });
    this.inputs.message.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.form.requestSubmit();
    });
    this.inputs.stop.addEventListener("click", () => this.stop());
    this.inputs.clear.addEventListener("click", () => this.#clearOrUndo());
    this.#followTheEnd(node.querySelector(".scroller"));

    this.#fill(load(`${node.id}-draft`, {}));
    for (const { draft, question, state } of load(`${node.id}-turns`, [])) {
      this.#add(draft, question, state).reply.restore();
    }
    this.#refresh();
  }

  get draft() {
    return Object.fromEntries(this.#boxes.map((input) => [input.name, input.value]));
  }

  get #boxes() {
    return [...this.form.querySelectorAll("textarea, .line input")];
  }

  get #canSend() {
    return this.#isReady && !this.#running;
  }

  setReady(isReady) {
    this.#isReady = isReady;
    this.#refresh();
  }

  /** `examples` are `{ label, draft }`, and a click sends one. */
  introduce(about, examples) {
    say(this.#node.querySelector(".about"), about);
    const buttons = examples.map(({ label, draft }) => {
      const onclick = ({ detail }) => {
        if (!this.#canSend || detail > 1) return;
        const isSpare = [{}, ...examples.map((each) => each.draft)].some((each) => this.#holds(each));
        if (this.#handlers.keepsDraft && isSpare) this.#offer(draft);
        this.#send(draft);
      };
      return element("button", { type: "button", className: "chip", onclick }, label);
    });
    this.#node.querySelector(".examples").replaceChildren(...buttons);
    this.#refresh();
  }

  edited() {
    save(`${this.#node.id}-draft`, this.draft);
    this.#handlers.onEdit?.();
  }

  stop() {
    this.#running?.stop();
  }

  #holds(draft) {
    return this.#boxes.every((input) => input.value === (draft[input.name] ?? ""));
  }

  #fill(draft) {
    for (const input of this.#boxes) input.value = draft[input.name] ?? "";
  }

  #offer(draft) {
    this.#fill(draft);
    this.edited();
  }

  async #send(draft, replaced) {
    const others = this.turns.filter((each) => each !== replaced);
    const asked = this.#canSend && this.#handlers.describe(draft, others);
    if (!asked) return;
    if (!this.#handlers.keepsDraft && this.#holds(draft)) this.#offer({});
    replaced?.node.remove();
    this.turns = others;
    const { reply } = this.#add(draft, asked.question, { path: asked.path, request: asked.request });
    this.#cleared = [];
    this.#isFollowing = true;
    this.#running = reply;
    this.#changed();
    await reply.run();
    this.#running = null;
    this.#changed();
    if (!reply.state.error) return;
    if (this.#holds({})) this.#offer(draft); // so that the user can correct it
    this.#handlers.onError();
  }

  #add(draft, question, state) {
    const reply = new Reply(state);
    const bubble = question ? [element("p", { className: "question", dir: "auto" }, question)] : [];
    const node = element("div", { className: "turn" }, ...bubble, reply.node);
    const turn = { draft, question, reply, node };
    reply.onRetry(() => {
      this.inputs.message.focus();
      this.#send(draft, turn);
    });
    this.turns.push(turn);
    this.list.append(node);
    return turn;
  }

  #clearOrUndo() {
    this.stop();
    [this.turns, this.#cleared] = [this.#cleared, this.turns];
    this.list.replaceChildren(...this.turns.map((turn) => turn.node));
    this.inputs.message.focus();
    this.#changed();
  }

  #changed() {
    const kept = this.turns.map(({ draft, question, reply }, index) => {
      const isRecent = index >= this.turns.length - REPLAYABLE;
      return { draft, question, state: isRecent ? reply.state : reply.abridged };
    });
    save(`${this.#node.id}-turns`, kept);
    this.#refresh();
  }

  #refresh() {
    const { send, stop, clear, message } = this.inputs;
    // The button that has the focus is about to be hidden.
    if (document.activeElement === (this.#running ? send : stop)) message.focus();
    send.disabled = !this.#isReady;
    send.hidden = Boolean(this.#running);
    stop.hidden = !this.#running;
    clear.hidden = this.turns.length + this.#cleared.length === 0;
    clear.textContent = this.turns.length ? "Clear" : "Undo clear";
    this.#node.querySelector(".welcome").hidden = this.turns.length > 0;
    for (const chip of this.form.querySelectorAll(".chip")) chip.ariaDisabled = !this.#canSend;
  }

  /** Keeps the newest text in view, unless the user has scrolled up. */
  #followTheEnd(scroller) {
    let top = 0;
    scroller.addEventListener("scroll", () => {
      const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
      if (below < NEAR_END_PX) this.#isFollowing = true;
      else if (scroller.scrollTop < top) this.#isFollowing = false;
      top = scroller.scrollTop;
    });
    const observer = new ResizeObserver(() => {
      if (this.#isFollowing && this.turns.length) scroller.scrollTop = scroller.scrollHeight;
    });
    observer.observe(this.list);
    observer.observe(scroller);
  }
}
