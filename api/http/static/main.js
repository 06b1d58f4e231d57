// Puts the page together: the server's status, the settings and the two tabs.

import { createChat } from "./chat.js";
import { byId } from "./dom.js";
import { createInfill } from "./infill.js";
import { Settings } from "./settings.js";
import { watchStatus } from "./status.js";
import { load, save } from "./storage.js";

const settings = new Settings(() => showSettings(true));
const checkStatus = watchStatus(onStatus);
const tabs = {
  chat: createChat(settings, checkStatus),
  infill: createInfill(settings, checkStatus, adaptSettings),
};
let current = "chat";
let chosenEarly = null; // a tab that was selected before the model was known
let model = null;
let wasReady = false;

function onStatus(health, isReady) {
  if (health.status === "ok" && JSON.stringify(health) !== JSON.stringify(model)) {
    const isAnother = health.model !== model?.model;
    model = health;
    for (const tab of Object.values(tabs)) tab.setModel(model);
    // A masked LM, which has no cache, was trained to fill gaps and never to chat.
    if (isAnother) show(load(`tab of ${model.model}`, chosenEarly ?? (model.cache_tokens ? "chat" : "infill")));
    adaptSettings();
  }
  for (const tab of Object.values(tabs)) tab.panel.setReady(isReady && tab.suits(model));
  // On a phone, the focus would bring up the keyboard over the examples.
  const hasKeys = matchMedia("(pointer: fine)").matches;
  if (isReady && !wasReady && hasKeys && document.activeElement.matches("body, #key-form *")) {
    tabs[current].panel.inputs.message.focus();
  }
  wasReady = isReady;
}

function adaptSettings() {
  settings.adapt(model, tabs[current].gapTokens());
}

function select(chosen) {
  if (model) save(`tab of ${model.model}`, chosen);
  else chosenEarly = chosen;
  show(chosen);
  showSettings(false);
  adaptSettings();
}

function show(chosen) {
  current = chosen;
  for (const name of Object.keys(tabs)) {
    byId(name).hidden = name !== chosen;
    byId(`${name}-tab`).ariaSelected = name === chosen;
    byId(`${name}-tab`).tabIndex = name === chosen ? 0 : -1;
  }
}

/** Opens or closes the settings, which are hidden only in the narrow layout. */
function showSettings(isOpen) {
  byId("settings-toggle").ariaExpanded = isOpen;
  document.body.classList.toggle("settings-open", isOpen);
}

function closeSettings() {
  showSettings(false);
  byId("settings-toggle").focus();
}

for (const [name, other] of [["chat", "infill"], ["infill", "chat"]]) {
  byId(`${name}-tab`).addEventListener("click", () => select(name));
  byId(`${name}-tab`).addEventListener("keydown", ({ key }) => {
    if (key !== "ArrowLeft" && key !== "ArrowRight") return;
    select(other);
    byId(`${other}-tab`).focus();
  });
}
byId("settings-toggle").addEventListener("click", () => {
  showSettings(!document.body.classList.contains("settings-open"));
});
byId("close-settings").addEventListener("click", closeSettings);
document.addEventListener("keydown", ({ key, isComposing }) => {
  if (key !== "Escape" || isComposing) return;
  if (byId("close-settings").offsetParent) closeSettings();
  else tabs[current].panel.stop();
});
