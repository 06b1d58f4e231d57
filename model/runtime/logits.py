"""These are the changes that a request may make to logits, and the logprobs that it may ask for.

They come between the head and the sampler, so every back end has them.
"""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor

from model.spans import Adjustment

_BARRED = -1e4  # finite, so that a schema which allows nothing else still has a token to take
LEAST_LOGPROB = -9999.0  # as OpenAI has it, since JSON has no infinity


def adjust(logits: Tensor, how: Adjustment, first: int) -> Tensor:
    """Change float32 [rows, vocabulary] in place. They are a span's wanted rows from `first` on."""
    if how.bias:
        ids, biases = zip(*how.bias, strict=True)
        logits[:, list(ids)] += logits.new_tensor(biases)
    written, in_prompt = Counter(how.written), set(how.prompt)
    if ids_ := list(in_prompt.union(written, how.draft)):
        counts = torch.tensor([written[id_] for id_ in ids_]).repeat(len(logits), 1)
        for n, token in enumerate(how.draft):  # a row also follows the draft's tokens before it
            counts[max(0, n + 1 - first) :, ids_.index(token)] += 1
        is_seen = (counts > 0) | torch.tensor([id_ in in_prompt for id_ in ids_])
        counts, is_seen, own = counts.to(logits.device), is_seen.to(logits.device), logits[:, ids_]
        own = torch.where(
            is_seen, torch.where(own > 0, own / how.repetition, own * how.repetition), own
        )
        logits[:, ids_] = own - how.frequency * counts - how.presence * (counts > 0)
    if how.barred_rows > first and how.barred:
        logits[: how.barred_rows - first, list(how.barred)] = _BARRED
    return logits


def ranked(logprobs: Tensor, tokens: Tensor, count: int) -> list[dict[str, object]]:
    """Give each row's `logprob` and `rivals`, as `Prediction` has them."""
    logprobs = logprobs.clamp_(min=LEAST_LOGPROB)
    own = logprobs.gather(1, tokens.long()[:, None])[:, 0].tolist()
    values, ids = (each.tolist() for each in logprobs.topk(min(count, logprobs.shape[1])))
    rivals = (tuple(zip(*row, strict=True)) for row in zip(ids, values, strict=True))
    return [{"logprob": a, "top_logprobs": b} for a, b in zip(own, rivals, strict=True)]
