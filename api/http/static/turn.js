// One turn on screen: the question, its editor, the reply's card, and the arrows between versions.

import { thumbnail } from "./attachments.js";
import { byId, element, onEnter, say } from "./dom.js";
import { Reply } from "./reply.js";

const LABELS = { prompt: "Edited prompt", message: "Edited message" };

export class Turn {
  node = byId("turn").content.firstElementChild.cloneNode(true);
  reply = null;

  #turn;

  /**
   * `ask(draft, turn, continued)` requests a new version, and returns whether it was sent.
   * `choose(state)` shows another version.
   */
  constructor({ ask, choose }) {
    const step = (by) => choose(this.#turn.versions[this.#index + by]);
    const actions = {
      retry: () => ask(this.#turn.shown.draft, this.#turn),
      continue: () => ask(this.#turn.shown.draft, this.#turn, this.#turn.shown),
      edit: () => this.#edit(),
      cancel: () => this.#closeEditor(),
      earlier: () => step(-1),
      later: () => step(1),
    };
    this.node.addEventListener("click", ({ target }) => {
      if (target.ariaDisabled !== "true") actions[target.dataset.action]?.();
    });
    const editor = this.#part("editor");
    editor.addEventListener("submit", (event) => {
      event.preventDefault();
      const draft = { ...this.#turn.shown.draft, ...Object.fromEntries(new FormData(editor)) };
      if (draft.message.trim() && ask(draft, this.#turn)) this.#closeEditor();
    });
    editor.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation();
      this.#closeEditor();
    });
    onEnter(editor, () => editor.requestSubmit());
  }

  /** `running` is the `Reply` that is being written in this conversation, if any. */
  show(turn, running, canAsk) {
    this.#turn = turn;
    const { shown, versions } = turn;
    if (this.reply?.state !== shown) {
      this.reply?.node.remove();
      this.reply = running?.state === shown ? running : new Reply(shown).restore();
      this.node.append(this.reply.node);
      say(this.#part("question"), shown.question ?? "");
      this.#part("images").replaceChildren(...(shown.draft.images ?? []).map(thumbnail));
    }
    this.#part("versions").hidden = versions.length < 2;
    this.#part("count").textContent = `${this.#index + 1} / ${versions.length}`;
    this.#part("earlier").ariaDisabled = this.#index === 0;
    this.#part("later").ariaDisabled = this.#index === versions.length - 1;
    for (const button of this.node.querySelectorAll(".asks")) button.ariaDisabled = !canAsk;
  }

  get #index() {
    return this.#turn.versions.indexOf(this.#turn.shown);
  }

  #part(name) {
    return this.node.querySelector(`.${name}`);
  }

  #edit() {
    const { draft, path } = this.#turn.shown;
    const names = path === "infill" ? ["prompt", "message"] : ["message"];
    const boxes = names.map((name) => {
      const properties = {
        name,
        value: draft[name] ?? "",
        ariaLabel: LABELS[name],
        rows: 1,
        dir: "auto",
      };
      return element("textarea", { ...properties, placeholder: LABELS[name] });
    });
    this.#part("boxes").replaceChildren(...boxes);
    this.#part("editor").hidden = false;
    boxes.at(-1).focus();
  }

  #closeEditor() {
    this.#part("editor").hidden = true;
    this.#part("edit").focus();
  }
}
