// The settings that a model supports, and their valid values. Mirrors engine/params/resolution.py.

import { examplesFor, isChatModel } from "./examples.js";
import { parseExactly } from "./json.js";

const LONGEST = 2048;
const NO_LIMIT = 2 ** 31; // the last stop of Max tokens, which is sent as `open_ended`
const RULES = {
  steps: ["Steps", "An equal share of the block in each step."],
  threshold: ["Threshold", "Every token that is at least this sure."],
  factor: ["Factor", "More tokens at once, the surer they all are."],
  entropy_bound: ["Entropy", "As many tokens as fit a budget of doubt."],
};
const ORDERS = {
  low_confidence: "Most confident first",
  entropy: "Lowest entropy first",
  margin: "Widest margin first",
  random: "Random",
};
const ORDERS_OF_RULE = {
  steps: Object.keys(ORDERS),
  threshold: ["low_confidence", "random"],
  factor: ["low_confidence", "random"],
  entropy_bound: ["low_confidence", "entropy"],
};
const CACHES = { dual: "Dual", prefix: "Prefix", none: "None" };
const FORMATS = { text: "Any text", json_schema: "JSON Schema", regex: "Regex" };
const THINKING = { usual: "Default", on: "On", off: "Off" };
const SAMPLES = {
  json_schema: `{
  "type": "object",
  "properties": {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "city": {"type": "string"}
  },
  "required": ["name", "age"]
}`,
  regex: String.raw`\d+(, \d+)*`,
};

const multiples = (unit, most) =>
  Array.from({ length: Math.max(1, Math.floor(most / unit)) }, (_, index) => unit * (index + 1));
const hundredths = (unit, most) => multiples(unit, most).map((value) => value / 100);
const nearest = (values, wanted) =>
  values.reduce((best, each) => (Math.abs(each - wanted) < Math.abs(best - wanted) ? each : best));
const pick = (labels, names) => Object.fromEntries(names.map((name) => [name, labels[name]]));

const LIMITS = {
  threshold: ["Threshold", hundredths(1, 100), 0.9],
  factor: ["Factor", hundredths(10, 400), 1],
  entropy_bound: ["Entropy bound", [0, ...hundredths(5, 400)], 0.5],
};

// Settings that only some models have: [label, values, the value that turns it off].
const EXTRAS = {
  editing_threshold: ["Editing threshold (1 is off)", [0, ...hundredths(5, 100)], 1],
  max_denoising_steps: ["Most steps for a canvas", multiples(4, 128)],
  cfg_scale: ["Guidance", [0, ...hundredths(25, 400)], 0],
};

/**
 * Returns the controls to show and the resulting request fields. `wishes` holds the user's
 * choices, which snap to the nearest valid values. `gapTokens` is null except in an infill.
 */
export function resolve(model, wishes, gapTokens) {
  const { defaults } = model;
  const controls = [];
  const fields = {};

  function slider(name, label, values, usual = defaults[name]) {
    const stops = [...new Set([...values, usual])].sort((a, b) => a - b);
    return exactSlider(name, label, stops, wishes[name] ?? usual);
  }
  function exactSlider(name, label, values, wanted, more = {}) {
    const value = (fields[name] = nearest(values, wanted));
    controls.push({ kind: "slider", name, label, values, value, ...more });
    return value;
  }
  function choice(kind, name, label, options, usual = defaults[name]) {
    const value = [wishes[name], usual, ...Object.keys(options)].find((each) => each in options);
    const control = { kind, name, label, options, value };
    controls.push(control);
    return control;
  }

  const has = (name) => name in defaults; // it lists only the fields that the model uses
  const isInfill = gapTokens !== null;
  // Half of the context is left for the prompt.
  const room = Math.min(model.context_length, model.cache_tokens || Infinity) / 2;
  const blockLengths = [4, 8, 16, 32, 64, 128].filter((length) => length <= room);
  const block = has("block_length") ? slider("block_length", "Block length", blockLengths) : 16;
  const usualLength = defaults.max_tokens ?? 128;
  let length = Math.max(1, gapTokens);
  if (!isInfill) {
    const { longest } = examplesFor(model);
    const lengths = multiples(block, Math.min(room, longest ?? Math.max(LONGEST, usualLength)));
    // A model with no chat template may never stop.
    const wanted = wishes.max_tokens ?? (isChatModel(model) ? NO_LIMIT : usualLength);
    const names = { [NO_LIMIT]: "Until it stops" };
    length = exactSlider("max_tokens", "Max tokens", [...lengths, NO_LIMIT], wanted, { names });
    if (length === NO_LIMIT) {
      delete fields.max_tokens;
      fields.open_ended = true;
      if (longest && has("suffix_window")) fields.suffix_window = longest - block;
    }
  }
  controls.reverse();

  let isGreedyByDefault = false;
  if (has("steps")) {
    const usualRule = Object.keys(RULES).findLast((name) => defaults[name] != null) ?? "steps";
    const names = Object.fromEntries(Object.entries(RULES).map(([name, [text]]) => [name, text]));
    const ruleControl = choice("segments", "rule", "Tokens to commit", names, usualRule);
    const rule = ruleControl.value;
    ruleControl.hint = RULES[rule][1];
    if (rule === "steps") {
      // The choice is stored as steps per token, so that it survives a change of length.
      const share = wishes.steps ?? (defaults.steps ?? usualLength) / usualLength;
      if (fields.open_ended) {
        const each = exactSlider("steps", "Steps per block", multiples(1, block), share * block, {
          per: block,
        });
        // With no max_tokens, the server spreads `steps` over its default length.
        fields.steps = Math.ceil((each * usualLength) / block);
      } else {
        const counts = multiples(isInfill ? 1 : length / block, length);
        exactSlider("steps", "Steps", counts, share * length, { per: length });
      }
    } else {
      const [label, values, usual] = LIMITS[rule];
      slider(rule, label, values, defaults[rule] ?? usual);
    }

    const orders = pick(ORDERS, ORDERS_OF_RULE[rule]);
    fields.remasking = choice("menu", "remasking", "Order", orders).value;
    if (has("cache")) {
      const caches = pick(CACHES, model.cache_tokens ? Object.keys(CACHES) : ["none"]);
      fields.cache = choice("segments", "cache", "Cache", caches).value;
    }
    // Dream's low default temperature suits its own remasking order. With a threshold rule it
    // would let every token pass, so default to greedy.
    isGreedyByDefault = rule !== "steps" && !ORDERS_OF_RULE.threshold.includes(defaults.remasking);
  } else if (has("entropy_bound")) {
    slider("entropy_bound", ...LIMITS.entropy_bound.slice(0, 2));
  }
  for (const [name, [label, values, off]] of Object.entries(EXTRAS)) {
    // Omit a setting that is off, unless the server's default would then turn it on.
    if (has(name) && slider(name, label, values, defaults[name] ?? off) === off) {
      if (defaults[name] === null) delete fields[name];
    }
  }

  const heat = isGreedyByDefault ? 0 : defaults.temperature;
  const isSampled = slider("temperature", "Temperature", [0, ...hundredths(5, 200)], heat) > 0;
  if (isSampled) {
    slider("top_p", "Top p", hundredths(1, 100));
    slider("top_k", "Top k (0 is all)", [0, 1, 2, 5, 10, 20, 50, 100, 200]);
  }
  if (isSampled || fields.remasking === "random") {
    const value = wishes.seed ?? "";
    controls.push({ kind: "digits", name: "seed", label: "Seed", value, placeholder: "random" });
    if (value) fields.seed = Number(value);
  }

  const format = isInfill ? "text" : choice("segments", "format", "Format", FORMATS, "text").value;
  if (format !== "text") {
    const value = wishes[format] ?? SAMPLES[format];
    const { field, problem } = readFormat(format, value);
    controls.push({ kind: "code", name: format, label: FORMATS[format], value, problem });
    fields[format] = field;
    if (format === "json_schema" && isChatModel(model)) fields.show_schema = true;
  }
  if (!isInfill && isChatModel(model)) {
    const thinking =
      model.reasoning && choice("segments", "thinking", "Reasoning", THINKING, "usual").value;
    if (thinking && thinking !== "usual")
      fields.chat_template_kwargs = { enable_thinking: thinking === "on" };
    fields.system = wishes.system?.trim();
    const placeholder = examplesFor(model).isSingleTurn
      ? "This model was trained without one"
      : "None";
    controls.push({
      kind: "prose",
      name: "system",
      label: "System message",
      value: wishes.system ?? "",
      placeholder,
    });
  }
  return { controls, fields };
}

function readFormat(format, text) {
  if (format === "regex") return { field: text, problem: text ? "" : "Write a pattern." };
  try {
    const field = parseExactly(text);
    return { field, problem: field?.constructor === Object ? "" : "A schema is a JSON object." };
  } catch (error) {
    return { problem: `This is not JSON: ${error.message}` };
  }
}
