// Saves settings and unsent messages. Each browser tab has its own copy, and a new tab starts from
// the most recently saved one. Conversations are in database.js.

import { byId, say } from "./dom.js";

export const PLACES = ["sessionStorage", "localStorage"];
export const keyOf = (name) => `unmask-1:${location.pathname}:${name}`;

const FULL = "The browser's storage is full, so a reload would lose";
const BLOCKED = "The browser does not let this page store anything, so a reload would lose";
const unsaved = new Set();

export const explainLoss = (error) => (error?.name === "QuotaExceededError" ? FULL : BLOCKED);

export function load(name, otherwise) {
  try {
    const kept = PLACES.map((place) => window[place].getItem(keyOf(name))).find(Boolean);
    return kept ? JSON.parse(kept) : otherwise;
  } catch {
    return otherwise; // storage is blocked, which `save` will report
  }
}

/** A `value` of undefined removes what was saved. */
export function save(name, value) {
  try {
    for (const place of PLACES) {
      if (value === undefined) window[place].removeItem(keyOf(name));
      else window[place].setItem(keyOf(name), JSON.stringify(value));
    }
    unsaved.delete(name);
    if (unsaved.size === 0) say(byId("unsaved-settings"), "");
  } catch (error) {
    unsaved.add(name);
    say(byId("unsaved-settings"), `${explainLoss(error)} your settings and unsent text.`);
  }
}
