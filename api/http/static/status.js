// Polls the server's health, and shows the model's name, the loading notice and the API key form.

import { byId } from "./dom.js";
import * as server from "./server.js";

const POLL_MS = 1500;
const TITLES = {
  loading: "Loading the model",
  restarting: "Restarting the model",
  failed: "The model failed",
  stopped: "The server has stopped",
  unreachable: "The server cannot be reached",
};

/** Calls `onChange(health, isReady)` after each check. Returns a function that checks again. */
export function watchStatus(onChange) {
  let timer;
  let isLocked = null; // whether a key is needed; reset to null when that may have changed

  async function poll() {
    const health = await server.health();
    const isUp = health.status === "ok";
    if (!isUp) isLocked = null;
    else if (isLocked === null) showKeyForm((isLocked = await server.isLocked()));
    showHealth(health);
    onChange(health, isUp && !isLocked);
    clearTimeout(timer);
    if (!document.hidden) timer = setTimeout(poll, POLL_MS);
  }

  function check() {
    isLocked = null;
    poll();
  }

  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    server.setKey(byId("key").value.trim());
    check();
  });
  document.addEventListener("visibilitychange", () => document.hidden || check());
  check();
  return check;
}

function showHealth({ status, error, model, family, device, dtype }) {
  document.body.dataset.status = status;
  byId("model-name").textContent = byId("model").title = model ?? "No model";
  byId("model-facts").textContent =
    family && family !== "mock" ? [family, device, dtype].join(" · ") : "";
  byId("health").hidden = status === "ok";
  // Update only on a change, or a screen reader would repeat it at every poll.
  const texts = { "health-title": TITLES[status] ?? status, "health-detail": error ?? "" };
  for (const [id, text] of Object.entries(texts)) {
    if (byId(id).textContent !== text) byId(id).textContent = text;
  }
}

function showKeyForm(isLocked) {
  byId("key-form").hidden = !isLocked;
  if (!isLocked) return;
  byId("key-title").textContent = server.hasKey()
    ? "That API key was refused"
    : "This server needs an API key";
  byId("key").focus();
  byId("key").select();
}
