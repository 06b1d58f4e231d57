// Draws a reply's tokens as they stood after a given step.

import { element } from "./dom.js";

export const percent = (confidence) => `${Math.floor(confidence * 100)}%`;

export class Canvas {
  #node;
  #cells = [];

  /** `onPoint` gets the token under the pointer, or null. */
  constructor(node, onPoint) {
    this.#node = node;
    node.addEventListener("pointerover", ({ target }) => {
      onPoint(this.#cells.find((cell) => cell.word === target && cell.isShown)?.token ?? null);
    });
    node.addEventListener(
      "pointerleave",
      (event) => event.pointerType === "touch" || onPoint(null),
    );
    // Touch has no hover to end, so a tap elsewhere clears the selected token.
    node
      .closest("article")
      .addEventListener("pointerdown", ({ target }) => node.contains(target) || onPoint(null));
  }

  draw(tokens, step) {
    for (const cell of this.#cells.splice(tokens.length)) cell.node.remove();
    tokens.forEach((token, index) => {
      this.#cells[index] ??= new Cell(this.#node);
      this.#cells[index].draw(token, token.step !== null && token.step <= step);
    });
  }
}

class Cell {
  constructor(parent) {
    this.word = element("span");
    this.node = parent.appendChild(element("span"));
  }

  draw(token, isShown) {
    const isSame = this.token?.text === token.text && this.isShown === isShown;
    const confidence = token.confidence ?? 1;
    if (confidence !== this.confidence) this.word.style.setProperty("--confidence", confidence);
    this.token = token;
    this.isShown = isShown;
    this.confidence = confidence;
    if (isSame) return;

    // The spaces around a word are left untinted.
    const text = token.text ?? "";
    const core = text.trim();
    const before = text.slice(0, text.length - text.trimStart().length);
    const after = text.slice(before.length + core.length);
    this.node.replaceChildren(before, this.word, after);
    this.word.textContent = isShown ? core : "";
    // A mask is as wide as the word that it hides, if that is known, so a replay never reflows.
    this.word.dataset.hides = isShown ? "" : core;
    if (token.text === null) this.word.className = "mask blank";
    else if (!core) this.word.className = "";
    else if (!isShown) this.word.className = "mask";
    else this.word.className = token.step === 0 ? "given" : "token";
  }
}
