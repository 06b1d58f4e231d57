// Polls the server's health, and shows the choice of model, the notices and the API key form.

import { byId } from "./dom.js";
import * as server from "./server.js";
import { load, save } from "./storage.js";

const POLL_MS = 1500;
const TITLES = {
  unloaded: "This model is not loaded",
  loading: "Loading the model",
  restarting: "Restarting the model",
  failed: "The model failed",
  stopped: "The server has stopped",
  unreachable: "The server cannot be reached",
};

/**
 * Calls `onChange(model, isOnline)` after each check. `model` is the chosen model's health, or null
 * if it cannot take a request. Returns a function that checks again.
 */
export function watchStatus(onChange) {
  let timer;
  let isLocked = null; // whether a key is needed; reset to null when that may have changed
  let report = null;
  let chosen = load("model");
  let refusal = ""; // why the last load failed

  // A model that the server no longer has gives way to the default.
  const current = () =>
    report.models?.find(({ model }) => model === chosen) ?? report.models?.[0] ?? report;

  async function poll() {
    report = await server.health();
    if (report.status !== "ok" && !report.models) isLocked = null;
    else if (isLocked === null) showKeyForm((isLocked = await server.isLocked()));
    show();
    clearTimeout(timer);
    if (!document.hidden) timer = setTimeout(poll, POLL_MS);
  }

  function show() {
    const { state, detail, requests, unloads_in, ...model } = current();
    let { status, error } = model;
    if (state === "queued" || state === "loading") {
      status = "loading";
      error = detail;
    } else if (status === "ok" && !model.defaults) {
      status = "unloaded"; // and it never was loaded, so its settings are not known
      error = refusal;
    }
    showModels(report.models ?? [], model);
    showNotice(status, error);
    byId("load").hidden = !report.models || isLocked || !["unloaded", "failed"].includes(status);
    onChange(model.status === "ok" && model.defaults ? model : null, isLocked === false);
  }

  function check() {
    isLocked = null;
    poll();
  }

  async function loadModel() {
    const loading = server.load(current().model).then(
      () => "",
      ({ message }) => message,
    );
    poll();
    refusal = await loading;
    poll();
  }

  byId("model-choice").addEventListener("change", ({ target }) => {
    chosen = target.value;
    refusal = "";
    save("model", chosen);
    show();
    if (report.models && !current().defaults && !isLocked) loadModel();
  });
  byId("load").addEventListener("click", loadModel);
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    server.setKey(byId("key").value.trim());
    check();
  });
  document.addEventListener("visibilitychange", () => document.hidden || check());
  check();
  return check;
}

function showModels(models, { model, family, device, dtype }) {
  const menu = byId("model-choice");
  const names = models.map((each) => each.model);
  // Update only on a change, or a poll would close the open menu.
  if (JSON.stringify(names) !== JSON.stringify([...menu.options].map(({ value }) => value))) {
    menu.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  if (menu.value !== model) menu.value = model;
  menu.hidden = names.length === 0;
  byId("model-name").hidden = names.length > 0;
  byId("model-name").textContent = byId("model").title = model ?? "No model";
  byId("model-facts").textContent =
    family && family !== "mock" ? [family, device, dtype].join(" · ") : "";
}

function showNotice(status, error) {
  document.body.dataset.status = status;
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
