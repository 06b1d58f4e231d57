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
