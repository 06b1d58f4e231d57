// What the two modes share: a conversation's turns above a form.

import { Conversation } from "./conversation.js";
import * as database from "./database.js";
import { arrange, element, onEnter, say } from "./dom.js";
import { Reply } from "./reply.js";
import { load, save } from "./storage.js";
import { Turn } from "./turn.js";

const NEAR_END_PX = 40;

export class Panel {
  /** The `Conversation` that is on screen. */
  conversation;

  #node;
  #handlers;
  #views = new Map(); // each turn's `Turn`, by id
  #busy = new Map(); // the conversations that have a reply under way, by id
  #wanted = null; // the id that is being opened
  #model = null; // null unless requests can be sent
  #isOnline = false;
  #isFollowing = true;

  /**
   * A draft is the form's text, by input name. `handlers` has:
   * - `describe(draft, earlier, continued)`: returns `{ path, request, question }`, or null if it
   *   is invalid. `earlier` has the states of the turns before, and `continued` the one to extend.
   * - `onEdit()`: called when the form changes.
   * - `onOpen()`: called when another conversation is shown.
   * - `onError()`: called when a request fails.
   * - `attachments`: the form's `Attachments`, whose images a draft gets as `images`.
   * - `keepsDraft`: if true, sending does not clear the form.
   */
  constructor(node, handlers) {
    this.#node = node;
    this.#handlers = handlers;
    this.conversation = new Conversation(node.id);
    this.form = node.querySelector("form");
    this.inputs = this.form.elements;
    this.list = node.querySelector(".turns");

    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      const images = handlers.attachments?.images;
      const draft = images?.length ? { ...this.draft, images } : this.draft;
      if (draft.message.trim() && this.#ask(draft)) handlers.attachments?.clear();
    });
    this.form.addEventListener("input", () => this.edited());
    // Stop replaces Send, so ignore the second click of a double click, which would hit Stop.
    const once = (event) => event.detail > 1 && (event.preventDefault(), event.stopPropagation());
    this.form.querySelector(".row").addEventListener("click", once, { capture: true });
    onEnter(this.inputs.message, () => this.form.requestSubmit());
    this.inputs.stop.addEventListener("click", () => this.stop());
    this.#followTheEnd(node.querySelector(".scroller"));

    database.watch((key, isFromAnotherTab) => {
      if (isFromAnotherTab && key.startsWith(this.conversation.prefix)) this.#reload();
    });
    // A tab that the browser had put to sleep has missed the other tabs' messages.
    document.addEventListener("visibilitychange", () => document.hidden || this.#reload());
    addEventListener("pagehide", () => this.#busy.forEach(({ running }) => running.close()));
  }

  get draft() {
    return Object.fromEntries(this.#boxes.map((input) => [input.name, input.value]));
  }

  get #boxes() {
    return [...this.form.querySelectorAll("textarea, .line input")];
  }

  get #canAsk() {
    return Boolean(this.#model) && !this.conversation.running;
  }

  /** Opens the conversation that was open last, and keeps anything that has been typed already. */
  async resume() {
    const typed = this.#holds({}) ? null : this.draft;
    await this.open(load(`${this.#node.id}-conversation`));
    if (typed) this.#offer(typed);
  }

  /** Shows a conversation, or with no `id` a new one. A reply under way goes on unseen. */
  async open(id) {
    this.#wanted = id;
    const conversation = id ? await this.find(id) : new Conversation(this.#node.id);
    if (this.#wanted !== id) return;
    this.conversation = conversation;
    save(`${this.#node.id}-conversation`, id ?? null);
    this.#fill(load(conversation.draftName, {}));
    this.#isFollowing = true;
    this.#refresh();
    this.#handlers.onEdit?.();
    this.#handlers.onOpen();
  }

  find(id) {
    const known = id === this.conversation.id ? this.conversation : this.#busy.get(id);
    return (known ?? new Conversation(this.#node.id, id)).load();
  }

  delete(conversation) {
    conversation.delete();
    if (conversation.id === this.conversation.id) this.open();
  }

  /** `model` is null if none can take a request. `isOnline` says that the server answers. */
  setServer(model, isOnline) {
    this.#model = model;
    this.#isOnline = isOnline;
    this.#refresh();
  }

  /** `examples` are `{ label, draft }`, and a click sends one. */
  introduce(about, examples) {
    say(this.#node.querySelector(".about"), about);
    const buttons = examples.map(({ label, draft }) => {
      const onclick = ({ detail }) => {
        if (!this.#canAsk || detail > 1) return;
        const isSpare = [{}, ...examples.map((each) => each.draft)].some((each) =>
          this.#holds(each),
        );
        if (this.#handlers.keepsDraft && isSpare) this.#offer(draft);
        this.#ask(draft);
      };
      return element("button", { type: "button", className: "chip", onclick }, label);
    });
    this.#node.querySelector(".examples").replaceChildren(...buttons);
    this.#refresh();
  }

  edited() {
    save(this.conversation.draftName, this.#holds({}) ? undefined : this.draft);
    this.#handlers.onEdit?.();
  }

  stop() {
    this.conversation.running?.stop();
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

  async #reload() {
    await this.conversation.load();
    this.#refresh();
  }

  /** Asks for a new last turn, or for a new version of `turn`. Returns whether it was sent. */
  #ask(draft, turn, continued) {
    const { conversation } = this;
    const { turns } = conversation;
    const place = turn ? turns.findIndex(({ id }) => id === turn.id) : turns.length;
    const earlier = turns.slice(0, place).map(({ shown }) => shown);
    const asked = this.#canAsk && this.#handlers.describe(draft, earlier, continued);
    if (!asked) return false;

    const { model } = this.#model;
    const isSpent = !turn && !this.#handlers.keepsDraft && this.#holds(draft);
    save(conversation.draftName, undefined); // a first turn changes that name
    const state = conversation.add(
      { ...asked, draft, model, request: { model, ...asked.request } },
      turn,
    );
    const isBlank =
      turn && !turn.shown.text && !turn.shown.tokens && (turn.shown.error || turn.shown.ending);
    if (isBlank && turn.shown.draft === draft) conversation.remove(turn.shown);
    this.#offer(isSpent ? {} : this.draft);
    save(`${this.#node.id}-conversation`, conversation.id);
    navigator.storage?.persist?.(); // or a browser that is short of disk may drop the conversations

    this.#isFollowing = place >= turns.length - 1;
    if (turn) this.inputs.message.focus({ preventScroll: true }); // the pressed button is replaced
    this.#run(conversation, new Reply(state));
    return true;
  }

  async #run(conversation, reply) {
    conversation.running = reply;
    this.#busy.set(conversation.id, conversation);
    this.#refresh();
    await reply.run(this.#model, () => conversation.save(reply.state));
    conversation.running = null;
    this.#busy.delete(conversation.id);
    this.#refresh();
    if (reply.state.error) this.#handlers.onError();
  }

  #refresh() {
    const { send, stop, message } = this.inputs;
    const { running, turns } = this.conversation;
    // The button that has the focus is about to be hidden.
    if (document.activeElement === (running ? send : stop)) message.focus();
    send.disabled = !this.#model;
    send.hidden = Boolean(running);
    stop.hidden = !running;
    this.#node.querySelector(".welcome").hidden = turns.length > 0;
    for (const chip of this.form.querySelectorAll(".chip")) chip.ariaDisabled = !this.#canAsk;

    const actions = {
      ask: (...request) => this.#ask(...request),
      choose: (state) => {
        this.conversation.choose(state);
        this.#refresh();
      },
    };
    this.#views = new Map(turns.map(({ id }) => [id, this.#views.get(id) ?? new Turn(actions)]));
    for (const turn of turns) {
      const view = this.#views.get(turn.id);
      view.show(turn, running, this.#canAsk);
      if (this.#isOnline && view.reply !== running && view.reply.hasEnded) view.reply.format();
    }
    arrange(
      this.list,
      [...this.#views.values()].map(({ node }) => node),
    );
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
      if (this.#isFollowing && this.#views.size) scroller.scrollTop = scroller.scrollHeight;
    });
    observer.observe(this.list);
    observer.observe(scroller);
  }
}
