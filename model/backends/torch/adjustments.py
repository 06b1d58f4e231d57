"""The changes that a request may make to logits, and the logprobs that it may ask for."""

from __future__ import annotations

from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor

from model.sampling import BARRED_LOGIT, LEAST_LOGPROB
from model.spans import Adjustment, Prediction

_TOKEN = Prediction._fields.index("token")
_LOGPROB = Prediction._fields.index("logprob")


def guided(both: Tensor, cfg_scale: float) -> Tensor:
    """Apply classifier-free guidance. `both` has the conditional rows, and then the others."""
    conditional, unconditional = both.float().chunk(2)
    return unconditional + (cfg_scale + 1) * (conditional - unconditional)


def capped(logits: Tensor, softcap: float) -> Tensor:
    """Return float32 logits, which may be the same tensor."""
    logits = logits.float()
    return (logits / softcap).tanh_().mul_(softcap) if softcap else logits


def adjust(logits: Tensor, how: Adjustment, first: int) -> Tensor:
    """Change float32 [rows, vocabulary] in place. They are a span's wanted rows from `first` on."""
    if how.bias:
        biased, biases = zip(*how.bias, strict=True)
        logits[:, list(biased)] += logits.new_tensor(biases)
    written = Counter(how.written)
    in_prompt = set(how.prompt)
    if ids := list(in_prompt.union(written, how.draft)):
        counts = torch.tensor([written[id_] for id_ in ids]).repeat(len(logits), 1)
        for n, token in enumerate(how.draft):  # a row also follows the draft's tokens before it
            counts[max(0, n + 1 - first) :, ids.index(token)] += 1
        is_seen = (counts > 0) | torch.tensor([id_ in in_prompt for id_ in ids])
        counts = counts.to(logits.device)
        own = logits[:, ids]
        repeated = torch.where(own > 0, own / how.repetition, own * how.repetition)
        own = torch.where(is_seen.to(logits.device), repeated, own)
        logits[:, ids] = own - how.frequency * counts - how.presence * (counts > 0)
    if how.barred_rows > first and how.barred:
        logits[: how.barred_rows - first, list(how.barred)] = BARRED_LOGIT
    return logits


def with_logprobs(predictions: Tensor, logprobs: Tensor, count: int) -> Tensor:
    """Give predictions [rows, fields] their own logprob, and append the `count` top logprobs."""
    tokens = predictions[:, _TOKEN, None].long()
    predictions[:, _LOGPROB] = logprobs.gather(1, tokens)[:, 0].clamp(min=LEAST_LOGPROB)
    values, ids = logprobs.topk(min(count, logprobs.shape[1]))
    ids.masked_fill_(values == -torch.inf, -1)  # which are banned
    pairs = torch.stack([ids.float(), values.clamp_(min=LEAST_LOGPROB)], 2).flatten(1)
    return torch.cat([predictions, F.pad(pairs, (0, 2 * count - pairs.shape[1]), value=-1)], 1)
