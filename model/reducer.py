"""From logits to one prediction for each row, without leaving the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from model.noise import noise_key
from model.spans import Sampling

_TINY = torch.finfo(torch.float32).tiny


class Row(NamedTuple):
    sampling: Sampling
    position: int
    step: int


class Reducer:
    """`banned` ids are never candidates, but they do count in every probability."""

    def __init__(self, banned: Sequence[int], device: torch.device) -> None:
        self._banned = torch.tensor(banned, dtype=torch.long, device=device)
        self._generator = torch.Generator(device)

    def __call__(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        """[rows, fields of Prediction] in float32, which holds ids exactly. Consumes `logits`."""
        logits = logits.float()
        if any(row.sampling.with_entropy for row in rows):
            entropies = torch.special.entr(logits.softmax(-1)).sum(-1, keepdim=True)
        else:
            entropies = logits.new_zeros(len(rows), 1)

        banned_logits = logits.index_select(1, self._banned)
        tokens = self._choose(logits.index_fill_(1, self._banned, -math.inf), rows)
        logits.index_copy_(1, self._banned, banned_logits)

        weights = logits.sub_(logits.gather(1, tokens)).exp_()
        doubts = weights.scatter_(1, tokens, 0.0).sum(-1, keepdim=True)
        return torch.cat([tokens, doubts, entropies], 1)

    def _choose(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        if not any(row.sampling.temperature for row in rows):
            return _argmax(logits)
        groups = [list(group) for _, group in groupby(rows, lambda row: row.sampling)]
        parts = zip(logits.split([len(group) for group in groups]), groups, strict=True)
        return torch.cat([self._sample(part, group) for part, group in parts])

    def _sample(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        """Gumbel-max. Unlike a draw from the cumulative sum, rounding almost never changes it."""
        sampling = rows[0].sampling
        if not sampling.temperature:
            return _argmax(logits)
        noise = torch.empty_like(logits)
        for draws, row in zip(noise, rows, strict=True):
            self._generator.manual_seed(noise_key(b"token", sampling.seed, row.position, row.step))
            draws.uniform_(generator=self._generator)
        noise.clamp_(_TINY, 1 - 2**-24).log_().neg_().log_()
        # Scaling the noise, not the logits, cannot overflow at a tiny temperature.
        return _argmax(torch.sub(_filter(logits, sampling), noise, alpha=sampling.temperature))


def _argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # NumPy's is vectorized, and torch's is not
        return torch.from_numpy(logits.numpy().argmax(-1, keepdims=True))
    return logits.argmax(-1, keepdim=True)


def _filter(logits: Tensor, sampling: Sampling) -> Tensor:
    """Keep the `top_k` best, then the fewest of those whose tempered mass reaches `top_p`."""
    count = min(sampling.top_k or logits.shape[1], logits.shape[1])
    if count == logits.shape[1] and sampling.top_p == 1:
        return logits
    best = _descending(logits, count)
    floor = best[:, -1:]
    if sampling.top_p < 1:
        mass = ((best - best[:, :1]) / max(sampling.temperature, _TINY)).softmax(-1).cumsum(-1)
        last = (mass < sampling.top_p).sum(-1, keepdim=True).clamp_(max=count - 1)
        floor = best.gather(1, last)
    return logits.masked_fill(logits < floor, -math.inf)


def _descending(logits: Tensor, count: int) -> Tensor:
    if logits.is_cpu:  # as for argmax
        negated = logits.neg()
        negated.numpy().sort()
        return negated[:, :count].neg_()
    return logits.topk(count).values
