// Draws the controls that decoding.js offers, and remembers the user's choices.

import { resolve } from "./decoding.js";
import { arrange, byId, element, paintTrack } from "./dom.js";
import { load, save } from "./storage.js";

export class Settings {
  #model = null;
  #gapTokens = null;
  #wishes = load("settings", {});
  #widgets = new Map();
  #reveal;

  /** `reveal()` brings the settings into view. */
  constructor(reveal) {
    this.#reveal = reveal;
    byId("reset").addEventListener("click", () => {
      const { json_schema, regex, system } = this.#wishes; // keep what the user typed
      this.#wish({ json_schema, regex, system });
    });
  }

  /** `gapTokens` is how many tokens an infill has to write, and null in a chat. */
  adapt(model, gapTokens) {
    this.#model = model;
    this.#gapTokens = gapTokens;
    this.#draw();
  }

  fields(gapTokens) {
    return resolve(this.#model, this.#wishes, gapTokens).fields;
  }

  /** Returns whether the settings are valid. If not, focuses the invalid control. */
  check() {
    const faulty = byId("controls").querySelector("[aria-invalid=true]");
    if (faulty) this.#reveal();
    faulty?.focus();
    return !faulty;
  }

  #wish(wishes) {
    save("settings", (this.#wishes = wishes));
    this.#draw();
  }

  #draw() {
    if (!this.#model) return;
    const nodes = resolve(this.#model, this.#wishes, this.#gapTokens).controls.map((control) => {
      const key = [control.name, control.label, ...Object.keys(control.options ?? {})].join();
      if (!this.#widgets.has(key)) {
        const wish = (value) => this.#wish({ ...this.#wishes, [control.name]: value });
        this.#widgets.set(key, WIDGETS[control.kind](control, wish));
      }
      const widget = this.#widgets.get(key);
      widget.show(control);
      return widget.node;
    });
    arrange(byId("controls"), nodes);
  }
}

function labelled({ name, label }, input, ...beside) {
  input.id = `set-${name}`;
  const caption = element("label", { htmlFor: input.id }, label);
  return element("div", { className: `control ${name}` }, caption, ...beside, input);
}

const WIDGETS = {
  // The slider's position is an index into the valid values, so no other value can be chosen.
  slider(control, wish) {
    const input = element("input", { type: "range", min: 0 });
    const shown = element("span", { className: "value" });
    input.addEventListener("input", () => wish(control.values[input.value] / (control.per ?? 1)));
    return {
      node: labelled(control, input, shown),
      show(now) {
        control = now;
        input.max = now.values.length - 1;
        input.value = now.values.indexOf(now.value);
        input.ariaValueText = shown.textContent = now.names?.[now.value] ?? String(now.value);
        paintTrack(input);
      },
    };
  },

  segments({ name, label, options }, wish) {
    const radios = Object.keys(options).map((value) =>
      element("input", { type: "radio", name, value, onchange: () => wish(value) }),
    );
    const labels = radios.map((radio) => element("label", {}, radio, options[radio.value]));
    const hint = element("p", { className: "hint" });
    const row = element("div", { className: "segments" }, ...labels);
    const legend = element("legend", {}, label);
    return {
      node: element("fieldset", { className: `control ${name}` }, legend, row, hint),
      show(now) {
        for (const radio of radios) radio.checked = radio.value === now.value;
        hint.textContent = now.hint ?? "";
      },
    };
  },

  menu(control, wish) {
    const options = Object.entries(control.options).map(([value, text]) => new Option(text, value));
    const select = element("select", { onchange: () => wish(select.value) }, ...options);
    return { node: labelled(control, select), show: (now) => (select.value = now.value) };
  },

  code({ label }, wish) {
    const input = element("textarea", { ariaLabel: label, spellcheck: false });
    const problem = element("p", { className: "hint problem", role: "status" });
    input.addEventListener("input", () => wish(input.value));
    return {
      node: element("div", { className: "control" }, input, problem),
      show(now) {
        if (input.value !== now.value) input.value = now.value;
        input.ariaInvalid = Boolean(now.problem);
        problem.textContent = now.problem;
      },
    };
  },

  prose(control, wish) {
    const input = element("textarea", { dir: "auto" });
    input.addEventListener("input", () => wish(input.value));
    return {
      node: labelled(control, input),
      show(now) {
        if (input.value !== now.value) input.value = now.value;
        input.placeholder = now.placeholder;
      },
    };
  },

  digits(control, wish) {
    // Fifteen digits are exact in JavaScript.
    const input = element("input", { inputMode: "numeric", maxLength: 15, autocomplete: "off" });
    input.placeholder = control.placeholder;
    input.addEventListener("input", () => wish(input.value.replace(/\D/g, "")));
    return { node: labelled(control, input), show: (now) => (input.value = now.value) };
  },
};
