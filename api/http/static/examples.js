// Example prompts that suit the loaded model.

const PLAIN_INFILL = [
  { label: "A fact", message: "The capital of France is ___." },
  { label: "A sentence", message: "She opened the door and [mask 6], so she closed it again." },
  { label: "Code", message: "def is_even(n):\n    return [mask 5] == 0" },
];

const DEMO = {
  about: "This is a tiny bundled model. It knows a few tasks, like those below.",
  isSingleTurn: true, // it was trained only on single turns
  longest: 256, // on a canvas longer than it was trained on, it writes nonsense
  chat: [
    "Tell me a story about a fox.",
    "Count from 3 to 30.",
    "Sort: zero apple moon kite river",
    "Write JSON: Ada is 36 years old and lives in Oslo.",
    "Say hello in Japanese.",
  ],
  infill: [
    { label: "Missing numbers", prompt: "Count from 3 to 9.", message: "3, 4, [mask 3], 7, 8, 9" },
    {
      label: "A story's details",
      prompt: "Tell me a story about a crow.",
      message:
        "Once there was a [mask 2] named [mask 3] lived near the castle. One day the [mask 4] " +
        "market and found a [mask 1]. Juno took the violin back to the [mask 1], " +
        "and the clever crow was never bored again.",
    },
    {
      label: "JSON values",
      prompt: "Write JSON: Ada is 36 years old and lives in Oslo.",
      message: '{"name": "[mask 1]", "age": [mask 3], "city": "[mask 1]"}',
    },
  ],
};

const MOCK = {
  about: "This is the mock. It has no model, and echoes your message.",
  chat: ["Hello, mock!", "The quick brown fox jumps over the lazy dog."],
  infill: PLAIN_INFILL,
};

const INSTRUCT = {
  about: "",
  chat: [
    "Why is the sky blue? Answer in two sentences.",
    "Write a haiku about fog.",
    "What is 17 × 24? Think step by step.",
    "Write a Python function that reverses a string.",
  ],
  infill: PLAIN_INFILL,
};

const BASE = {
  about: "This model has no chat template, so it continues your text.",
  chat: ["Once upon a time,", "The three largest cities in Europe are", "def fibonacci(n):"],
  infill: PLAIN_INFILL,
};

export const isChatModel = (model) => model.chat_template || model.model === "mock";

export function examplesFor(model) {
  if (model.model === "mock") return MOCK;
  if (["demo", "demo-causal"].includes(model.model)) return DEMO;
  return isChatModel(model) ? INSTRUCT : BASE;
}
