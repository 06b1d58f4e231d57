// The images of the message that is being written. They are chosen, pasted or dropped.

import { element, say } from "./dom.js";

const MAX_IMAGES = 16; // the server's limit
const MAX_PIXELS = 2_000_000; // more than the model reads. A photo is shrunk before it is stored

export const thumbnail = (src) => element("img", { src, alt: "Attached image" });

export class Attachments {
  /** Data URLs. */
  images = [];

  #form;
  #canSee = false;

  constructor(form) {
    this.#form = form;
    const { attach, files } = form.elements;
    attach.addEventListener("click", () => files.click());
    files.addEventListener("change", async () => {
      await this.#add([...files.files]);
      files.value = "";
    });
    form.addEventListener("paste", (event) => {
      // Office programs copy a picture of the text along with the text.
      if (!event.clipboardData.getData("text/plain")) this.#take(event, event.clipboardData);
    });
    const panel = form.closest(".panel");
    panel.addEventListener("dragover", (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
    panel.addEventListener("drop", (event) => this.#take(event, event.dataTransfer));
  }

  setModel({ vision }) {
    this.#canSee = Boolean(vision);
    this.#form.elements.attach.hidden = !vision;
  }

  clear() {
    this.images = [];
    this.#show("");
  }

  #take(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    this.#add([...files]);
  }

  async #add(files) {
    if (!this.#canSee) return this.#show("This model reads only text.");
    let problem = "";
    for (const file of files) {
      const image = await asDataUrl(file).catch(() => null);
      if (!image) problem = `${file.name} is not an image that this browser can read.`;
      else if (this.images.length < MAX_IMAGES) this.images = [...this.images, image];
      else problem = `A message can have ${MAX_IMAGES} images.`;
    }
    this.#show(problem);
  }

  #show(problem) {
    const buttons = this.images.map((src, index) => {
      const onclick = () => {
        this.images = this.images.toSpliced(index, 1);
        this.#show("");
        this.#form.elements.message.focus();
      };
      const label = `Remove image ${index + 1}`;
      return element(
        "button",
        { type: "button", ariaLabel: label, title: label, onclick },
        thumbnail(src),
      );
    });
    this.#form.querySelector(".images").replaceChildren(...buttons);
    say(this.#form.querySelector(".image-problem"), problem);
  }
}

async function asDataUrl(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
  context.drawImage(bitmap, 0, 0, width, height);
  return file.type === "image/jpeg" ? canvas.toDataURL(file.type, 0.95) : canvas.toDataURL();
}
