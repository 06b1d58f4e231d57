// The list of conversations, and the dialogs that rename, export and delete one.

import { listConversations } from "./conversation.js";
import * as database from "./database.js";
import { byId, element, say } from "./dom.js";
import { download } from "./export.js";

const DAY_MS = 24 * 60 * 60 * 1000;

export class Library {
  #panels;
  #onOpen;
  #summaries = [];
  #openId = null;
  #drawn = null;
  #managed = null; // the summary that the dialogs are about

  /** `panels` has each mode's `Panel`. `onOpen(summary)` is called when the user picks one. */
  constructor(panels, onOpen) {
    this.#panels = panels;
    this.#onOpen = onOpen;
    database.watch((key) => key.startsWith("list/") && this.#load());
    document.addEventListener("visibilitychange", () => this.#load());
    byId("search").addEventListener("input", () => this.#draw());

    const onSubmit = (id, act) =>
      byId(id).addEventListener("submit", async ({ submitter }) => {
        const { mode, id, title } = this.#managed;
        act(submitter.value, await panels[mode].find(id), title);
      });
    onSubmit("manage", (action, conversation, title) => {
      if (action === "rename") conversation.rename(byId("name").value.trim());
      else if (action === "delete") byId("confirm").showModal();
      else if (action !== "cancel") download(conversation, title, action);
    });
    onSubmit("confirm", (action, conversation) => {
      if (action === "delete") this.#panels[conversation.mode].delete(conversation);
    });
    this.#load();
  }

  /** Marks the conversation that is on screen. */
  mark(id) {
    this.#openId = id;
    this.#draw();
  }

  async #load() {
    this.#summaries = await listConversations();
    this.#draw();
  }

  #draw() {
    const wanted = byId("search").value.trim().toLowerCase();
    const rows = this.#summaries
      .filter(({ title }) => title.toLowerCase().includes(wanted))
      .map(({ updated, ...summary }) => ({ ...summary, period: periodOf(updated) }));
    say(
      byId("no-conversations"),
      rows.length ? "" : wanted ? "No name matches." : "No conversations yet.",
    );
    // A reply saves its conversation often. Drawing again would drop the focus, or a click.
    if (JSON.stringify(rows) !== this.#drawn) {
      this.#drawn = JSON.stringify(rows);
      const nodes = rows.flatMap((row, index) => {
        const isFirst = row.period !== rows[index - 1]?.period;
        return isFirst ? [element("h3", {}, row.period), this.#row(row)] : this.#row(row);
      });
      byId("conversations").replaceChildren(...nodes);
    }
    for (const button of byId("conversations").querySelectorAll(".open")) {
      button.ariaCurrent = button.value === this.#openId;
    }
  }

  #row(summary) {
    const { id, title, mode } = summary;
    const open = element("button", { className: "open", value: id, title, dir: "auto" }, title);
    open.addEventListener("click", () => this.#onOpen(summary));
    const more = element("button", { className: "more", ariaLabel: `Options for ${title}` }, "⋯");
    more.addEventListener("click", () => {
      this.#managed = summary;
      byId("name").value = byId("doomed").textContent = title;
      byId("manage").showModal();
      byId("name").select();
    });
    const tag = mode === "infill" ? [element("span", { className: "tag" }, "infill")] : [];
    return element("div", { className: "entry" }, open, ...tag, more);
  }
}

function periodOf(time) {
  const midnight = (moment) => new Date(moment).setHours(0, 0, 0, 0);
  const days = Math.round((midnight(Date.now()) - midnight(time)) / DAY_MS);
  if (days < 1) return "Today";
  if (days < 2) return "Yesterday";
  if (days < 8) return "Previous 7 days";
  return new Date(time).toLocaleDateString("en", { month: "long", year: "numeric" });
}
