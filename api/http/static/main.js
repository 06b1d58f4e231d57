// Puts the page together: the server's status, the conversations, the settings and the two modes.

import { createChat } from "./chat.js";
import { byId } from "./dom.js";
import { createInfill } from "./infill.js";
import { Library } from "./library.js";
import { migrate } from "./migration.js";
import { Settings } from "./settings.js";
import { watchStatus } from "./status.js";
import { load, save } from "./storage.js";

const DRAWERS = ["library", "settings"];

let current = "chat";
let chosenEarly = null; // a tab that was selected before the model was known
let model = null;
let wasReady = false;

await migrate();
const settings = new Settings(() => showDrawer("settings"));
const handlers = { onError: () => checkStatus(), onOpen: markOpen };
const tabs = {
  chat: createChat(settings, handlers),
  infill: createInfill(settings, { ...handlers, onEdit: adaptSettings }),
};
const panels = { chat: tabs.chat.panel, infill: tabs.infill.panel };
const library = new Library(panels, ({ mode, id }) => open(mode, id));
await Promise.all(Object.values(panels).map((panel) => panel.resume()));
const checkStatus = watchStatus(onStatus);

function onStatus(health, isOnline) {
  if (health && JSON.stringify(health) !== JSON.stringify(model)) {
    // A masked LM, which has no cache, was trained to fill gaps and never to chat.
    const usual = !health.cache_tokens ? "infill" : model ? current : "chat";
    // A change of model in the middle of a conversation stays in it, if the model can.
    const stays = model && usual === current && tabs[current].suits(health);
    if (health.model !== model?.model && !stays)
      show(load(`tab of ${health.model}`, chosenEarly ?? usual));
    model = health;
    for (const tab of Object.values(tabs)) tab.setModel(model);
    adaptSettings();
  }
  const isReady = Boolean(health) && isOnline;
  for (const tab of Object.values(tabs))
    tab.panel.setServer(isReady && tab.suits(model) ? model : null, isOnline);
  if (isReady && !wasReady && document.activeElement.matches("body, #key-form *")) focusMessage();
  wasReady = isReady;
}

/** On a phone, the focus would bring up the keyboard over the examples. */
function focusMessage() {
  if (matchMedia("(pointer: fine)").matches) panels[current].inputs.message.focus();
}

function adaptSettings() {
  settings.adapt(model, tabs[current].gapTokens());
}

function markOpen() {
  library.mark(panels[current].conversation.id);
}

/** Shows a conversation, or with no `id` a new one. */
async function open(mode, id) {
  await panels[mode].open(id);
  select(mode);
  focusMessage();
}

function select(chosen) {
  if (model) save(`tab of ${model.model}`, chosen);
  else chosenEarly = chosen;
  show(chosen);
  showDrawer("");
  adaptSettings();
}

function show(chosen) {
  current = chosen;
  for (const name of Object.keys(tabs)) {
    byId(name).hidden = name !== chosen;
    byId(`${name}-tab`).ariaSelected = name === chosen;
    byId(`${name}-tab`).tabIndex = name === chosen ? 0 : -1;
  }
  markOpen();
}

/** Opens one of the side panels, or with "" closes them. They are hidden only in narrow layouts. */
function showDrawer(chosen) {
  document.body.dataset.drawer = chosen;
  for (const name of DRAWERS) byId(`${name}-toggle`).ariaExpanded = name === chosen;
}

function closeDrawer() {
  byId(`${document.body.dataset.drawer}-toggle`)?.focus();
  showDrawer("");
}

for (const [name, other] of [
  ["chat", "infill"],
  ["infill", "chat"],
]) {
  byId(`${name}-tab`).addEventListener("click", () => select(name));
  byId(`${name}-tab`).addEventListener("keydown", ({ key }) => {
    if (key !== "ArrowLeft" && key !== "ArrowRight") return;
    select(other);
    byId(`${other}-tab`).focus();
  });
}
for (const name of DRAWERS) {
  byId(`${name}-toggle`).addEventListener("click", () =>
    showDrawer(document.body.dataset.drawer === name ? "" : name),
  );
}
byId("new").addEventListener("click", () => open(current));
byId("close-settings").addEventListener("click", closeDrawer);
document.querySelector("main").addEventListener("pointerdown", () => showDrawer(""));
document.addEventListener("keydown", ({ key, isComposing }) => {
  if (key !== "Escape" || isComposing || document.querySelector("dialog[open]")) return;
  if (byId(`${document.body.dataset.drawer}-toggle`)?.offsetParent) closeDrawer();
  else panels[current].stop();
});
