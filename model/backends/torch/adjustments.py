"""Logits processing (guidance, soft cap, logit bias, penalties) and logprobs."""

from __future__ import annotations

from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor

from model.sampling import SUPPRESSED_LOGIT
from model.spans import MIN_LOGPROB, Adjustment, Prediction

_TOKEN = Prediction._fields.index("token")
_LOGPROB = Prediction._fields.index("logprob")


def guided(logits: Tensor, cfg_scale: float) -> Tensor:
    """Apply classifier-free guidance to conditional rows followed by unconditional rows."""
    conditional, unconditional = logits.float().chunk(2)
    return unconditional + (cfg_scale + 1) * (conditional - unconditional)


def capped(logits: Tensor, softcap: float) -> Tensor:
    """Return soft-capped float32 logits. With no cap, this may be the input tensor itself."""
    logits = logits.float()
    return (logits / softcap).tanh_().mul_(softcap) if softcap else logits


def adjust(logits: Tensor, adjustment: Adjustment, first: int) -> Tensor:
    """Apply logit bias, penalties and barred tokens to float32 [rows, vocabulary], in place.

    The rows are a span's wanted rows, starting at index `first`.
    """
    if adjustment.bias:
        biased, biases = zip(*adjustment.bias, strict=True)
        logits[:, list(biased)] += logits.new_tensor(biases)
    written = Counter(adjustment.written)
    in_prompt = set(adjustment.prompt)
    if ids := list(in_prompt.union(written, adjustment.draft)):
        counts = torch.tensor([written[id_] for id_ in ids]).repeat(len(logits), 1)
        for n, token in enumerate(adjustment.draft):  # a row also counts earlier draft tokens
            counts[max(0, n + 1 - first) :, ids.index(token)] += 1
        is_seen = (counts > 0) | torch.tensor([id_ in in_prompt for id_ in ids])
        counts = counts.to(logits.device)
        selected = logits[:, ids]
        penalized = torch.where(
            selected > 0, selected / adjustment.repetition, selected * adjustment.repetition
        )
        selected = torch.where(is_seen.to(logits.device), penalized, selected)
        selected = selected - adjustment.frequency * counts
        logits[:, ids] = selected - adjustment.presence * (counts > 0)
    if adjustment.suppressed_rows > first and adjustment.barred:
        logits[: adjustment.suppressed_rows - first, list(adjustment.barred)] = SUPPRESSED_LOGIT
    return logits


def with_logprobs(predictions: Tensor, logprobs: Tensor, count: int) -> Tensor:
    """Fill in each predicted token's logprob, and append the `count` top logprobs to each row."""
    tokens = predictions[:, _TOKEN, None].long()
    predictions[:, _LOGPROB] = logprobs.gather(1, tokens)[:, 0].clamp(min=MIN_LOGPROB)
    values, ids = logprobs.topk(min(count, logprobs.shape[1]))
    ids.masked_fill_(values == -torch.inf, -1)  # banned tokens
    pairs = torch.stack([ids.float(), values.clamp_(min=MIN_LOGPROB)], 2).flatten(1)
    return torch.cat([predictions, F.pad(pairs, (0, 2 * count - pairs.shape[1]), value=-1)], 1)
