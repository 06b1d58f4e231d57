// The chat tab: turns a message, and the turns before it, into a request to /generate.

import { byId } from "./dom.js";
import { examplesFor, isChatModel } from "./examples.js";
import { Panel } from "./panel.js";

export function createChat(settings, onError) {
  const panel = new Panel(byId("chat"), { takeDraft, describe, onError });
  const { message, history } = panel.inputs;
  let model;

  function takeDraft() {
    const text = message.value;
    if (!text.trim()) return null;
    message.value = "";
    return text;
  }

  function describe(text) {
    const request = { ...asPrompt(text), ...settings.fields() };
    return { path: "generate", request, question: text };
  }

  function asPrompt(text) {
    if (!isChatModel(model)) return { prompt: text, raw: true };
    const answered = history.checked ? panel.turns.filter(({ reply }) => reply.text) : [];
    if (answered.length === 0) return { prompt: text };
    const earlier = answered.flatMap(({ question, reply }) => [
      { role: "user", content: question },
      { role: "assistant", content: reply.text },
    ]);
    return { messages: [...earlier, { role: "user", content: text }] };
  }

  function setModel(health) {
    model = health;
    const { about, chat, isSingleTurn } = examplesFor(model);
    history.checked = !isSingleTurn;
    history.parentElement.hidden = !isChatModel(model);
    message.placeholder = isChatModel(model) ? "Write a message" : "Write the start of a text";
    panel.introduce(about, chat.map((text) => ({ label: text, draft: text })));
  }

  return { panel, setModel, gapTokens: () => null, suits: () => true };
}
