// Animates a reply's denoising steps: live, slowed down enough to follow, and as a replay.

import { Canvas, percent } from "./canvas.js";
import { paintTrack } from "./dom.js";

const WHOLE_MS = 3000; // about how long a reply takes to play
const SLOWEST_MS = 380;
const FASTEST_MS = 30;
const LAG_MS = 400; // how far playback may lag behind a reply that is still arriving

export class Player {
  #versions = []; // each position's tokens, oldest first, since some models revise tokens
  #stops = [0]; // the steps that change the text; others commit only end tokens
  #step = 0;
  #timer = null;
  #isLive = true;
  #isPlaying = true;
  #isPaced = !matchMedia("(prefers-reduced-motion: reduce)").matches;
  #pointed = null;
  #onEnd;

  /** `onEnd()` is called when the first playback ends, unless the user has taken control. */
  constructor(card, onEnd) {
    this.#onEnd = onEnd;
    this.bar = card.querySelector(".player");
    this.button = card.querySelector(".play");
    this.slider = card.querySelector("input");
    this.position = card.querySelector(".position");
    this.detail = card.querySelector(".detail");
    this.canvas = new Canvas(card.querySelector(".canvas"), (token) => {
      this.#pointed = token;
      this.#draw();
    });
    this.button.addEventListener("click", () =>
      this.#isPlaying ? this.#go(this.#step) : this.#play(),
    );
    this.slider.addEventListener("input", () => this.#go(Number(this.slider.value)));
    card.querySelector(".previous").addEventListener("click", () => {
      this.#go(this.#stops.findLast((step) => step < this.#step) ?? 0);
    });
    card
      .querySelector(".next")
      .addEventListener("click", () => this.#go(this.#ahead[0] ?? this.#last));
  }

  get hasTokens() {
    return this.#versions.length > 0;
  }

  get #last() {
    return this.#stops.at(-1);
  }

  get #ahead() {
    return this.#stops.filter((step) => step > this.#step);
  }

  /** Each position's token as it stood after the current step, or else its first version. */
  get #shown() {
    return this.#versions.map((all) => all.findLast(({ step }) => step <= this.#step) ?? all[0]);
  }

  /** Replaces the tokens from position `first` on. */
  update(tokens, first = 0) {
    const changed = tokens.map((token, index) => {
      const known = this.#versions[first + index] ?? [];
      const earlier = known.filter((old) => old.step !== null && old.step < token.step);
      return [...earlier, { ...token, replaces: earlier.at(-1)?.text }];
    });
    this.#versions = [...this.#versions.slice(0, first), ...changed];
    const changes = this.#versions.flat().filter((token) => token.text || token.replaces);
    const steps = changes.map((token) => token.step);
    this.#stops = [...new Set([0, ...steps])].sort((a, b) => a - b);
    const skips = this.#isPlaying && !this.#isPaced;
    this.#step = skips ? this.#last : Math.min(this.#step, this.#last);
    this.#schedule();
  }

  /** No more tokens will come. With `atOnce`, the remaining playback is skipped. */
  end(atOnce) {
    this.#isLive = false;
    if (atOnce && this.#isPlaying) this.#step = this.#last;
    this.#schedule();
  }

  finish() {
    this.#go(this.#last);
  }

  #go(step) {
    this.#step = step;
    this.#onEnd = this.#pointed = null;
    this.#pause();
  }

  #play() {
    this.#pointed = null;
    if (this.#step === this.#last && !this.#isLive) this.#step = 0;
    this.#isPlaying = this.#isPaced = true;
    this.#schedule();
  }

  #pause() {
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#isPlaying = false;
    this.#draw();
  }

  #schedule() {
    if (this.#step === this.#last && !this.#isLive) {
      this.#onEnd?.();
      this.#onEnd = null;
      return this.#pause();
    }
    if (this.#isPlaying && this.#step < this.#last && this.#timer === null) {
      const even = this.#isLive ? LAG_MS / this.#ahead.length : WHOLE_MS / this.#stops.length;
      const ms = Math.min(SLOWEST_MS, even);
      const stride = Math.ceil(FASTEST_MS / ms);
      this.#timer = setTimeout(() => {
        this.#step = this.#ahead[stride - 1] ?? this.#last;
        this.#timer = null;
        this.#schedule();
      }, ms * stride);
    }
    this.#draw();
  }

  #draw() {
    this.canvas.draw(this.#shown, this.#step);
    this.bar.hidden = this.#last === 0 && !(this.#isLive && this.#versions.length);
    this.bar.classList.toggle("playing", this.#isPlaying);
    const isAtEnd = this.#step === this.#last;
    this.button.ariaLabel = this.#isPlaying ? "Pause" : isAtEnd ? "Replay" : "Play";
    this.slider.max = this.#last;
    this.slider.value = this.#step;
    paintTrack(this.slider);
    this.position.textContent = `Step ${this.#step} of ${this.#last}`;
    this.slider.ariaValueText = `${this.position.textContent}. ${this.#describeStep()}`;
    this.detail.textContent = this.#pointed?.step ? describe(this.#pointed) : this.#describeStep();
  }

  #describeStep() {
    if (this.#step === 0) return "Nothing is committed yet";
    const fresh = this.#shown.filter((token) => token.step === this.#step && token.text);
    if (fresh.length === 0) return "This step adds no text";
    const least = percent(Math.min(...fresh.map((token) => token.confidence)));
    if (fresh.length === 1) return `This step: ${JSON.stringify(fresh[0].text)}, ${least} sure`;
    return `This step: ${fresh.length} tokens, at least ${least} sure`;
  }
}

const describe = ({ text, confidence, step, replaces }) =>
  `${JSON.stringify(text)}: ${percent(confidence)} sure, in step ${step}` +
  (replaces ? `, in place of ${JSON.stringify(replaces)}` : "");
