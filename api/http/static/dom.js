export const byId = (id) => document.getElementById(id);

/** Creates an element. String children become text nodes, never markup. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Shows `text` in `node`, or hides the node if there is none. */
export function say(node, text) {
  node.textContent = text;
  node.hidden = !text;
}

/** CSS cannot read a slider's value, and needs it to colour the track. */
export function paintTrack(slider) {
  slider.style.setProperty("--filled", slider.value / (Number(slider.max) || 1));
}

/** Makes `nodes` the children. Those that stay are not moved, which would end a drag or a focus. */
export function arrange(parent, nodes) {
  for (const node of [...parent.children]) if (!nodes.includes(node)) node.remove();
  nodes.forEach((node, index) => {
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
}

/** Calls `act()` on Enter in a text box. Shift+Enter still starts a new line. */
export function onEnter(node, act) {
  node.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (!event.target.matches("textarea")) return;
    event.preventDefault();
    act();
  });
}
