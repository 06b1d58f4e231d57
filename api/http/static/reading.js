// A reply's text view: rendered Markdown, and copy buttons.

import { byId, element } from "./dom.js";

const TAGS = /^(p|h[1-6]|[uo]l|li|blockquote|hr|em|strong|s|code|table|thead|tbody|t[rhd])$/;
const COPIED_MS = 1500;

/** Builds DOM nodes from a Markdown tree, using only allowlisted tags and attributes. */
export function build(tree) {
  if (typeof tree === "string") return tree;
  const { tag, children, language, href, value } = tree;
  if (tag === "pre") return codeBlock(children.join(""), language);
  const inside = children.map(build);
  if (tag === "a" && /^(https?:\/\/|mailto:)/i.test(href)) {
    return element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, ...inside);
  }
  const node = element(
    TAGS.test(tag) ? tag : "span",
    value === undefined ? {} : { value },
    ...inside,
  );
  return tag === "table" ? element("div", { className: "wide", tabIndex: 0 }, node) : node;
}

export function codeBlock(code, language) {
  const button = element("button", { className: "button quiet" }, "Copy code");
  copies(button, () => code);
  const caption = element("figcaption", {}, element("span", {}, language), button);
  return element("figure", { dir: "ltr" }, caption, element("pre", { tabIndex: 0 }, code));
}

export function copies(button, textOf) {
  const label = button.textContent;
  button.addEventListener("click", async () => {
    const text = textOf();
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      // The Clipboard API is missing over plain HTTP from another machine, so use execCommand.
      const put = (event) => {
        event.clipboardData.setData("text/plain", text);
        event.preventDefault();
      };
      document.addEventListener("copy", put, { once: true });
      if (!document.execCommand("copy")) return document.removeEventListener("copy", put);
    }
    byId("announcer").textContent = button.textContent = "Copied";
    setTimeout(() => (button.textContent = label), COPIED_MS);
  });
}
