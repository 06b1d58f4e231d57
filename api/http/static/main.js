// Puts the page together: the server's status, the settings and the two tabs.

import { createChat } from "./chat.js";
import { byId } from "./dom.js";
import { createInfill } from "./infill.js";
import { Settings } from "./settings.js";
import { watchStatus } from "./status.js";

const settings = new Settings();
const checkStatus = watchStatus(onStatus);
const tabs = {
  chat: createChat(settings, checkStatus),
  infill: createInfill(settings, checkStatus, adaptSettings),
};
let current = "chat";
let model = null;
let wasReady = false;

function onStatus(health, isReady) {
  if (health.status === "ok") {
    if (health.model !== model?.model) for (const tab of Object.values(tabs)) tab.setModel(health);
    model = health;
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
  current = chosen;
  for (const name of Object.keys(tabs)) {
    byId(name).hidden = name !== chosen;
    byId(`${name}-tab`).ariaSelected = name === chosen;
    byId(`${name}-tab`).tabIndex = name === chosen ? 0 : -1;
  }
  showSettings(false);
  adaptSettings();
}

/** Only a narrow page hides them. */
function showSettings(isOpen) {
  byId("settings-toggle").ariaExpanded = isOpen;
  document.body.classList.toggle("settings-open", isOpen);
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
document.addEventListener("keydown", ({ key, isComposing }) => {
  if (key !== "Escape" || isComposing) return;
  if (document.body.classList.contains("settings-open")) {
    showSettings(false);
    byId("settings-toggle").focus();
  } else {
    tabs[current].panel.stop();
  }
});
