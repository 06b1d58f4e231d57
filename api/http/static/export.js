// Downloads a conversation as a file: Markdown to read, or JSON with every version of each turn.

import { element } from "./dom.js";

const FORMATS = { md: asMarkdown, json: asJson };

export function download(conversation, title, extension) {
  const file = new Blob([FORMATS[extension](conversation, title)]);
  const href = URL.createObjectURL(file);
  const name =
    title
      .replace(/[^\p{L}\p{N}]+/gu, " ")
      .trim()
      .slice(0, 60) || "conversation";
  element("a", { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function asMarkdown({ turns }, title) {
  const quote = (text) => text.replace(/^/gm, "> ");
  const blocks = turns.flatMap(({ shown: { draft, model, reasoning, text, error } }) => [
    "## You",
    draft.prompt,
    ...(draft.images ?? []).map((url) => `![](${url})`),
    draft.message,
    `## ${model ?? "Model"}`,
    reasoning && quote(reasoning),
    text,
    error && `Error: ${error.message}`,
  ]);
  return `${[`# ${title}`, ...blocks].filter(Boolean).join("\n\n")}\n`;
}

function asJson({ mode, turns }, title) {
  const describe = ({ draft, model, made, reasoning, text, result, error }) => ({
    ...draft,
    model,
    time: new Date(made).toISOString(),
    reasoning: reasoning || undefined,
    reply: text,
    ...result,
    error: error?.message,
  });
  const described = turns.map(({ versions, shown }) => ({
    ...describe(shown),
    other_versions: versions.filter((each) => each !== shown).map(describe),
  }));
  return `${JSON.stringify({ title, mode, turns: described }, null, 2)}\n`;
}
