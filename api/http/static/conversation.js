// A conversation's turns, and how they are stored. Each fact is a record of its own, so two browser
// tabs never overwrite each other's work:
//
//   list/ID/summary           { mode, title, updated }
//   list/ID/name              the name that the user gave it
//   turns/ID/reply/REPLY/     one version of a turn: its question and its reply (see reply.js)
//   turns/ID/choice/TURN      the version that is shown

import * as database from "./database.js";
import { parseExactly } from "./json.js";
import { save } from "./storage.js";

const REPLAYABLE = 8; // how many recent replies keep their tokens and their request's history
const TITLE_LENGTH = 80;

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** Returns each conversation's `{ id, mode, title, updated }`, newest first. */
export async function listConversations() {
  const records = await database.read("list/");
  const summaries = [...records].flatMap(([key, text]) => {
    const [, id, kind] = key.split("/");
    if (kind !== "summary") return [];
    const summary = { id, ...JSON.parse(text) };
    const name = records.get(`list/${id}/name`);
    return name ? { ...summary, title: JSON.parse(name) } : summary;
  });
  return summaries.sort((a, b) => b.updated - a.updated);
}

export class Conversation {
  /** The `Reply` that this browser tab is writing. */
  running = null;

  #records = new Map(); // key → { text, value }

  constructor(mode, id = newId()) {
    this.mode = mode;
    this.id = id;
  }

  /** `{ id, versions, shown }`, oldest first. Each version is a reply's state. */
  get turns() {
    const order = (a, b) => a.place - b.place || a.version - b.version || a.made - b.made;
    const byTurn = new Map();
    for (const state of this.#replies.sort(order)) {
      byTurn.set(state.turn, [...(byTurn.get(state.turn) ?? []), state]);
    }
    return [...byTurn].map(([id, versions]) => {
      const chosen = this.#records.get(`${this.prefix}choice/${id}`)?.value;
      return {
        id,
        versions,
        shown: versions.find((each) => each.id === chosen) ?? versions.at(-1),
      };
    });
  }

  get prefix() {
    return `turns/${this.id}/`;
  }

  /** The name under which its unsent message is saved. */
  get draftName() {
    return this.#records.size ? `draft of ${this.id}` : `${this.mode}-draft`;
  }

  get #replies() {
    const records = [...this.#records].filter(([key]) => key.startsWith(`${this.prefix}reply/`));
    return records.map(([, { value }]) => value);
  }

  /** Reads what is stored. A record that has not changed keeps its object. */
  async load() {
    const stored = [...(await database.read(this.prefix))].map(([key, text]) => {
      const known = this.#records.get(key);
      const isCurrent = known && (known.text === text || known.value === this.running?.state);
      return [key, isCurrent ? known : { text, value: parseExactly(text) }];
    });
    this.#records = new Map(stored);
    return this;
  }

  /** Adds a version of `turn`, or else a new last turn, and returns its state. */
  add(fields, turn) {
    const latest = turn?.versions.at(-1);
    const state = {
      ...fields,
      id: newId(),
      turn: turn?.id ?? newId(),
      place: latest?.place ?? (this.turns.at(-1)?.shown.place ?? 0) + 1,
      version: (latest?.version ?? 0) + 1,
      made: Date.now(),
    };
    this.save(state);
    if (turn) this.choose(state);
    this.#abridgeOldReplies();
    return state;
  }

  /** Returns whether it was stored. The summary is too, in case another tab has deleted it. */
  async save(state) {
    const reply = this.#write(this.#keyOf(state), state);
    const { question, draft } = this.turns[0].shown;
    const words = (question ?? draft.message).trim().replace(/\s+/g, " ");
    const title = [...words].slice(0, TITLE_LENGTH).join("");
    const updated = Math.max(...this.#replies.map(({ made }) => made));
    const summary = JSON.stringify({ mode: this.mode, title, updated });
    const outcomes = await Promise.all([reply, database.write(`list/${this.id}/summary`, summary)]);
    return outcomes.every(Boolean);
  }

  choose(state) {
    this.#write(`${this.prefix}choice/${state.turn}`, state.id);
  }

  remove(state) {
    this.#records.delete(this.#keyOf(state));
    database.erase(this.#keyOf(state));
  }

  rename(name) {
    database.write(`list/${this.id}/name`, JSON.stringify(name));
  }

  async delete() {
    this.running?.discard();
    this.#records.clear();
    save(`draft of ${this.id}`, undefined);
    await Promise.all([database.erase(this.prefix), database.erase(`list/${this.id}/`)]);
  }

  #keyOf(state) {
    return `${this.prefix}reply/${state.id}/`;
  }

  #write(key, value) {
    const text = JSON.stringify(value);
    this.#records.set(key, { text, value });
    return database.write(key, text);
  }

  /** Tokens and chat history take most of a reply's size, and the history grows with each turn. */
  #abridgeOldReplies() {
    const newestFirst = this.#replies.reverse().sort((a, b) => b.made - a.made);
    for (const state of newestFirst.slice(REPLAYABLE).filter(({ isAbridged }) => !isAbridged)) {
      const request = { ...state.request, messages: null };
      const tokens = state.result ? null : state.tokens; // its text ends at the first mask
      this.#write(this.#keyOf(state), { ...state, request, tokens, isAbridged: true });
    }
  }
}
