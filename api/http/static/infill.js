// The infill tab: turns a text with gaps into a request to /infill.

import { byId } from "./dom.js";
import { examplesFor } from "./examples.js";
import { Panel } from "./panel.js";

const GAP = /\[mask(?: +([1-9]\d{0,3}))?\]/i;
const NEW_GAP = "[mask 3]";

function partsOf(text) {
  // Splitting leaves each gap's number at an odd index.
  const pieces = text.split(GAP);
  const parts = pieces.map((piece, index) => (index % 2 ? { tokens: Number(piece ?? 1) } : piece));
  return parts.filter((part) => part !== "");
}

export function createInfill(settings, onError, onEdit) {
  const panel = new Panel(byId("infill"), { takeDraft, showDraft, describe, onError });
  const { message, prompt, gap } = panel.inputs;
  const suits = (model) => model.attention === "full";
  const gapTokens = () => partsOf(message.value).reduce((sum, part) => sum + (part.tokens ?? 0), 0);

  function edited() {
    const advice = `Mark a gap for the model to fill, like ${NEW_GAP}.`;
    message.setCustomValidity(gapTokens() ? "" : advice);
    onEdit();
  }

  // The form keeps its text, since the next try is usually a small change to it.
  function takeDraft() {
    return { prompt: prompt.value, text: message.value };
  }

  function showDraft(draft) {
    prompt.value = draft.prompt ?? "";
    message.value = draft.text;
    edited();
  }

  function describe(draft) {
    const question = draft.prompt?.trim() ? draft.prompt : undefined;
    const request = { prompt: question, parts: partsOf(draft.text), ...settings.fields() };
    return { path: "infill", request, question };
  }

  function setModel(model) {
    panel.form.hidden = !suits(model);
    const examples = examplesFor(model).infill.map((draft) => ({ label: draft.label, draft }));
    const refusal = `${model.model} cannot infill: its tokens do not see all of the text after them.`;
    panel.introduce(suits(model) ? "" : refusal, examples);
  }

  message.addEventListener("input", edited);
  gap.addEventListener("click", () => {
    message.setRangeText(NEW_GAP, message.selectionStart, message.selectionEnd, "end");
    message.focus();
    edited();
  });
  return { panel, setModel, gapTokens, suits };
}
