// Fits a long conversation into the model's context, by leaving out its oldest turns.

import * as server from "./server.js";

const REPLY_TOKENS = 1024; // the room that is kept for a reply with no limit
const TEMPLATE_TOKENS = 256; // more than a chat template adds to one message

/** Returns the `messages` to send, and how many turns are `omitted` from them. */
export async function fit(request, model, signal) {
  const { messages, cache, cfg_scale, json_schema } = request;
  const cached = cache === "none" ? Infinity : model.cache_tokens / (cfg_scale ? 2 : 1);
  const context = Math.min(model.context_length, cached || Infinity);
  const schema = json_schema ? JSON.stringify(json_schema).length : 0;
  const room = context - schema - (request.max_tokens ?? Math.min(REPLY_TOKENS, context / 4));

  const first = messages.findIndex(({ role }) => role === "user");
  const without = (turns) =>
    messages.filter((_, index) => index < first || index >= first + 2 * turns);
  async function fits(turns) {
    const kept = without(turns);
    // A token has at least one byte, so a short conversation needs no counting.
    const contents = kept.map(({ content }) => JSON.stringify(content));
    const most = new Blob(contents).size + TEMPLATE_TOKENS * kept.length;
    return most <= room || (await server.countTokens(request.model, kept, signal)) <= room;
  }

  let fewest = 0;
  let most = messages.filter(({ role }) => role === "user").length - 1;
  if (most === 0 || (await fits(0))) return { messages, omitted: 0 };
  while (fewest + 1 < most) {
    const middle = Math.floor((fewest + most) / 2);
    if (await fits(middle)) most = middle;
    else fewest = middle;
  }
  return { messages: without(most), omitted: most };
}
