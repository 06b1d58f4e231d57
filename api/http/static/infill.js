// The infill tab: turns a text with gaps into a request to /infill.

import { byId, say } from "./dom.js";
import { examplesFor } from "./examples.js";
import { Panel } from "./panel.js";

const GAP = /\[mask(?: +([1-9]\d{0,3}))?\]|_{3,}/i;
const NEW_GAP = "[mask]";
const UNSIZED = 16; // the maximum tokens in a gap with no explicit size

function partsOf(text) {
  // Splitting leaves each gap's number at an odd index.
  const gap = (size) => (size ? { tokens: Number(size) } : {});
  const parts = text.split(GAP).map((piece, index) => (index % 2 ? gap(piece) : piece));
  return parts.filter((part) => part !== "");
}

function tokensIn(text) {
  const gaps = partsOf(text).filter((part) => typeof part !== "string");
  return gaps.reduce((sum, gap) => sum + (gap.tokens ?? UNSIZED), 0);
}

export function createInfill(settings, { onEdit, ...handlers }) {
  const panel = new Panel(byId("infill"), {
    ...handlers,
    describe,
    onEdit: edited,
    keepsDraft: true,
  });
  const { message, gap } = panel.inputs;
  const suits = (model) => model.attention === "full";
  const gapTokens = () => tokensIn(message.value);

  function check() {
    message.setCustomValidity(
      gapTokens() ? "" : `Mark a gap for the model to fill: ___ or ${NEW_GAP}.`,
    );
  }

  function edited() {
    check();
    onEdit();
  }

  function describe({ prompt, message: text }) {
    const question = prompt?.trim() ? prompt : undefined;
    const request = { prompt: question, parts: partsOf(text), ...settings.fields(tokensIn(text)) };
    return { path: "infill", request, question };
  }

  function setModel(model) {
    panel.form.hidden = !suits(model);
    const examples = examplesFor(model).infill.map(({ label, ...draft }) => ({ label, draft }));
    const refusal = `${model.model} cannot infill: it cannot see the text after a gap.`;
    say(
      byId("no-infill"),
      suits(model) ? "" : `${refusal} Use Chat, or a model such as LLaDA or Dream.`,
    );
    panel.introduce("", examples);
  }

  gap.addEventListener("click", () => {
    message.setRangeText(NEW_GAP, message.selectionStart, message.selectionEnd, "end");
    message.focus();
    panel.edited();
  });
  check();
  return { panel, setModel, gapTokens, suits };
}
