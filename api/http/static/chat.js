// The chat tab: turns a message, and the turns before it, into a request to /generate.

import { Attachments } from "./attachments.js";
import { byId } from "./dom.js";
import { examplesFor, isChatModel } from "./examples.js";
import { Panel } from "./panel.js";
import { load, save } from "./storage.js";

function contentOf(text, images) {
  if (!images) return text;
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return [...parts, { type: "text", text }];
}

export function createChat(settings, handlers) {
  const attachments = new Attachments(byId("chat").querySelector("form"));
  const panel = new Panel(byId("chat"), { ...handlers, describe, attachments });
  const { message, history } = panel.inputs;
  let model;

  function describe(draft, earlier, continued) {
    if (!settings.check()) return null;
    const { system, ...fields } = settings.fields(null);
    const asked = { path: "generate", question: draft.message };
    if (!continued)
      return { ...asked, request: { ...asPrompt(draft, system, earlier), ...fields } };

    // A format binds a reply from its first token, so it cannot apply to the rest of one.
    const { json_schema, show_schema, regex, ...unbound } = fields;
    // Chat templates trim a message, which may split a token such as ", ". So go back to the word.
    const given = isChatModel(model)
      ? continued.text.replace(/[\s\p{P}]*\s$/u, "")
      : continued.text;
    const request = { ...asPrompt(draft, system, earlier, given), ...unbound };
    return { ...asked, request, given, text: given, reasoning: continued.reasoning };
  }

  function asPrompt(draft, system, earlier, given = "") {
    if (!isChatModel(model) && !draft.images) return { prompt: draft.message + given, raw: true };
    const answered = history.checked ? earlier.filter(({ text }) => text) : [];
    const messages = answered.flatMap((turn) => [
      { role: "user", content: contentOf(turn.question, turn.draft.images) },
      { role: "assistant", content: turn.text },
    ]);
    if (system) messages.unshift({ role: "system", content: system });
    messages.push({ role: "user", content: contentOf(draft.message, draft.images) });
    if (given)
      return {
        messages: [...messages, { role: "assistant", content: given }],
        continue_final_message: true,
      };
    return messages.length > 1 || draft.images ? { messages } : { prompt: draft.message };
  }

  function setModel(health) {
    model = health;
    attachments.setModel(model);
    const { about, chat, isSingleTurn } = examplesFor(model);
    history.checked = load(`history of ${model.model}`, !isSingleTurn);
    history.parentElement.hidden = !isChatModel(model);
    message.placeholder = isChatModel(model) ? "Write a message" : "Write the start of a text";
    panel.introduce(
      about,
      chat.map((text) => ({ label: text, draft: { message: text } })),
    );
  }

  history.addEventListener(
    "change",
    () => model && save(`history of ${model.model}`, history.checked),
  );
  return { panel, setModel, gapTokens: () => null, suits: () => true };
}
