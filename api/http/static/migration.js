// Moves conversations from storage format 1 into the database. That format held one list of turns
// for each mode, in localStorage and again in each browser tab's sessionStorage.

import { Conversation } from "./conversation.js";
import { parseExactly } from "./json.js";
import { keyOf, PLACES, save } from "./storage.js";

const INTERRUPTED = "the page was closed before the reply ended";

export async function migrate() {
  for (const mode of ["chat", "infill"]) {
    // The two places differ if another tab saved last. This tab's own comes last, and is opened.
    for (const place of [...PLACES].reverse()) {
      try {
        await move(mode, window[place]);
      } catch {
        // Storage is blocked, or holds something else. It is left as it is.
      }
    }
  }
}

async function move(mode, storage) {
  const text = storage.getItem(keyOf(`${mode}-turns`));
  if (!text) return;
  const states = parseExactly(text).map(upgrade);
  // The id comes from the content, so that equal copies become one conversation.
  const conversation = await new Conversation(mode, hash(text)).load();
  const outcomes = await Promise.all(states.map((state) => conversation.save(state)));
  if (states.length) {
    save(`${mode}-conversation`, conversation.id);
    const draft = storage.getItem(keyOf(`${mode}-draft`));
    if (draft) save(conversation.draftName, JSON.parse(draft));
  }
  if (!outcomes.every(Boolean)) return;
  storage.removeItem(keyOf(`${mode}-turns`));
  if (states.length) storage.removeItem(keyOf(`${mode}-draft`));
}

/** The stored Markdown trees are left behind, since their parser dropped characters. */
function upgrade(
  { draft, question, state: { path, request, result, error, isAbridged } },
  index,
  all,
) {
  const {
    text = "",
    reasoning,
    tokens,
    model,
    nfe,
    finish_reason,
    usage,
    timings,
    params,
  } = result ?? {};
  const isInterrupted = error?.message === INTERRUPTED;
  return {
    id: `old${index}`,
    turn: `old${index}`,
    place: index + 1,
    version: 1,
    made: Date.now() - (all.length - index),
    ...{ draft, question, path, request, model, text, reasoning, tokens, nfe, isAbridged },
    result: result && { finish_reason, usage, timings, params },
    error: isInterrupted ? undefined : error,
    ending: !result && (!error || isInterrupted) ? "stopped" : undefined,
  };
}

/** FNV-1a, in 64 bits. `crypto.subtle` is missing over plain HTTP from another machine. */
function hash(text) {
  const mix = (sum, byte) => BigInt.asUintN(64, (sum ^ BigInt(byte)) * 0x100000001b3n);
  return new TextEncoder().encode(text).reduce(mix, 0xcbf29ce484222325n).toString(36);
}
