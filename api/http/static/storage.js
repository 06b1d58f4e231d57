// Saves the user's input across reloads. Each browser tab has its own copy, and a new tab starts
// from the most recently saved one.

import { byId } from "./dom.js";

const PLACES = ["sessionStorage", "localStorage"];
const keyOf = (name) => `unmask-1:${location.pathname}:${name}`;

export function load(name, otherwise) {
  try {
    const kept = PLACES.map((place) => window[place].getItem(keyOf(name))).find(Boolean);
    return kept ? JSON.parse(kept) : otherwise;
  } catch {
    return otherwise; // storage is blocked, which `save` will report
  }
}

export function save(name, value) {
  try {
    for (const place of PLACES) window[place].setItem(keyOf(name), JSON.stringify(value));
  } catch {
    byId("unsaved").hidden = false;
  }
}
