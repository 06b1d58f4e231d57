// A table of JSON texts in IndexedDB, which all browser tabs share. A write that fails stays in
// memory, where reads still find it, and is tried again.

import { byId, say } from "./dom.js";
import { explainLoss } from "./storage.js";

const NAME = `unmask-2:${location.pathname}`;
const TABLE = "records";

const unwritten = new Map();
const failed = new Set();
const listeners = [];
const otherTabs = new BroadcastChannel(NAME);
let connection = await connect().catch(() => null);

const keysUnder = (prefix) => IDBKeyRange.bound(prefix, `${prefix}\uffff`);

async function connect() {
  const request = indexedDB.open(NAME);
  request.onupgradeneeded = () => request.result.createObjectStore(TABLE);
  await new Promise((resolve, reject) => {
    request.onsuccess = resolve;
    request.onerror = reject;
  });
  // The browser closes the database when the user clears the site's data.
  request.result.onclose = async () => (connection = await connect().catch(() => null));
  return request.result;
}

function transact(mode, work) {
  return new Promise((resolve, reject) => {
    const transaction = connection.transaction(TABLE, mode);
    const result = work(transaction.objectStore(TABLE));
    transaction.oncomplete = () => resolve(result);
    transaction.onabort = () => reject(transaction.error);
    transaction.commit(); // at once, so that it completes even if the page is closing
  });
}

/** Calls `listener(key, isFromAnotherTab)` after a write, or with the prefix of an erasure. */
export function watch(listener) {
  listeners.push(listener);
}

/** Returns a Map of the texts whose keys begin with `prefix`. */
export async function read(prefix) {
  const range = keysUnder(prefix);
  const readAll = (table) => [table.getAllKeys(range), table.getAll(range)];
  const [keys, texts] = await transact("readonly", readAll).catch(() => []);
  const stored = keys?.result.map((key, index) => [key, texts.result[index]]) ?? [];
  return new Map([...stored, ...[...unwritten].filter(([key]) => key.startsWith(prefix))]);
}

/** Returns whether the text was stored. */
export async function write(key, text) {
  unwritten.set(key, text);
  for (const listener of listeners) listener(key, false);
  const isStored = await put(key);
  if (isStored) retry();
  return isStored;
}

export async function erase(prefix) {
  for (const key of unwritten.keys()) if (key.startsWith(prefix)) settle(key);
  await transact("readwrite", (table) => table.delete(keysUnder(prefix))).catch(warn);
  for (const listener of listeners) listener(prefix, false);
  otherTabs.postMessage(prefix);
  retry();
}

async function put(key) {
  const text = unwritten.get(key);
  try {
    await transact("readwrite", (table) => table.put(text, key));
  } catch (error) {
    if (unwritten.has(key)) {
      failed.add(key);
      warn(error);
    }
    return false;
  }
  if (unwritten.get(key) === text) settle(key);
  otherTabs.postMessage(key);
  return true;
}

function retry() {
  for (const key of failed) put(key);
}

function settle(key) {
  unwritten.delete(key);
  failed.delete(key);
  if (failed.size === 0) say(byId("unsaved"), "");
}

function warn(error) {
  const advice = error?.name === "QuotaExceededError" ? ", or delete old conversations" : "";
  say(byId("unsaved"), `${explainLoss(error)} the newest turns. Export them${advice}.`);
}

otherTabs.addEventListener("message", ({ data: key }) => {
  for (const listener of listeners) listener(key, true);
});
document.addEventListener("visibilitychange", retry);
addEventListener("beforeunload", (event) => failed.size > 0 && event.preventDefault());
