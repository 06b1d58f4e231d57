// What the two tabs share: a list of turns above a form, and one request at a time.

import { element, say } from "./dom.js";
import { Reply } from "./reply.js";

const NEAR_END_PX = 40;

export class Panel {
  /** `{ question, reply }`, oldest first. */
  turns = [];

  #node;
  #handlers;
  #running = null;
  #isReady = false;
  #isFollowing = true;

  /**
   * A draft is what a person has written. Of `handlers`, `takeDraft()` reads one from the form,
   * `showDraft(draft)` puts one there, `describe(draft)` gives `{ path, request, question }`,
   * and `onError()` follows a failed request.
   */
  constructor(node, handlers) {
    this.#node = node;
    this.#handlers = handlers;
    this.form = node.querySelector("form");
    this.inputs = this.form.elements;
    this.list = node.querySelector(".turns");

    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#canSend) return;
      const draft = handlers.takeDraft();
      if (draft) this.#send(draft);
    });
    this.inputs.message.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.form.requestSubmit();
    });
    this.inputs.stop.addEventListener("click", () => this.stop());
    this.inputs.clear.addEventListener("click", () => this.#clear());
    this.#followTheEnd(node.querySelector(".scroller"));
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
      const onclick = () => {
        if (!this.#canSend) return;
        this.#handlers.showDraft?.(draft);
        this.#send(draft);
      };
      return element("button", { type: "button", className: "chip", onclick }, label);
    });
    this.#node.querySelector(".examples").replaceChildren(...buttons);
    this.#refresh();
  }

  stop() {
    this.#running?.stop();
  }

  async #send(draft) {
    const { path, request, question } = this.#handlers.describe(draft);
    const reply = new Reply(path, request);
    const bubble = question ? [element("p", { className: "question", dir: "auto" }, question)] : [];
    const node = element("div", { className: "turn" }, ...bubble, reply.node);
    const turn = { question, reply };
    reply.onRetry(() => {
      if (!this.#canSend) return;
      node.remove();
      this.turns = this.turns.filter((each) => each !== turn);
      this.inputs.message.focus();
      this.#handlers.showDraft?.(draft);
      this.#send(draft);
    });
    this.turns.push(turn);
    this.list.append(node);
    this.#isFollowing = true;
    this.#running = reply;
    this.#refresh();
    await reply.run();
    this.#running = null;
    this.#refresh();
    if (reply.error) this.#handlers.onError();
  }

  #clear() {
    this.stop();
    this.turns = [];
    this.list.replaceChildren();
    this.inputs.message.focus();
    this.#refresh();
  }

  #refresh() {
    const { send, stop, clear, message } = this.inputs;
    // The button that has the focus is about to be hidden.
    if (document.activeElement === (this.#running ? send : stop)) message.focus();
    send.disabled = !this.#isReady;
    send.hidden = Boolean(this.#running);
    stop.hidden = !this.#running;
    clear.hidden = this.turns.length === 0;
    this.#node.querySelector(".welcome").hidden = this.turns.length > 0;
    for (const chip of this.form.querySelectorAll(".chip")) chip.ariaDisabled = !this.#canSend;
  }

  /** Keeps the newest text in view, unless the person has scrolled up. */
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
