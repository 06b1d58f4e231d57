"""The sampler turns logits into one prediction for each row, without leaving the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model.backends.base import Row
from model.noise import noise_key
from model.spans import GREEDY, Guide, Sampling

_TINY = torch.finfo(torch.float32).tiny
_COLDEST = 1e-6  # to divide by, so that nothing overflows
_CAPPED_AT_ONCE = 2**22  # logits, since a guide needs a whole canvas of them in one call


class TorchSampler:
    def __init__(self, banned: Sequence[int], device: torch.device, softcap: float = 0.0) -> None:
        self._banned = torch.tensor(banned, dtype=torch.long, device=device)
        self._generator, self._softcap = torch.Generator(device), softcap

    def __call__(self, logits: Tensor, rows: Sequence[Row], guide: Guide | None = None) -> Tensor:
        sample = self._sample_capped if self._softcap else self._sample
        logits = logits if self._softcap else logits.float()
        if guide:
            return sample(logits, rows, guide)
        # Neighbours that differ only in their seed, as most do, are sampled together.
        groups = [list(group) for _, group in groupby(rows, _kind)]
        parts = logits.split([len(group) for group in groups])
        return torch.cat([sample(*each) for each in zip(parts, groups, strict=True)])

    def _sample_capped(
        self, logits: Tensor, rows: Sequence[Row], guide: Guide | None = None
    ) -> Tensor:
        """A guide chooses its path by the logits alone, and each sample then keeps to that path."""
        sampling, count = rows[0].sampling, max(1, _CAPPED_AT_ONCE // logits.shape[1])
        pieces = [slice(first, first + count) for first in range(0, len(rows), count)]

        def capped(piece: slice) -> Tensor:
            if self._softcap == math.inf:  # they have been capped, and then adjusted
                return logits[piece] / sampling.schedule_temperature
            return (
                (logits[piece].float() / self._softcap)
                .tanh_()
                .mul_(self._softcap / sampling.schedule_temperature)
            )

        def best_scores(classes: int) -> np.ndarray:
            assert guide
            return np.concatenate([_best_scores(capped(each), guide, classes) for each in pieces])

        allowed, results = guide.allowed(best_scores) if guide else None, []
        greedy = GREEDY._replace(uncertainty=sampling.uncertainty)
        for piece in pieces:
            z, path = capped(piece), None
            if guide and allowed is not None:
                path = _Path(guide.classes, allowed[piece])
            logits[piece] = torch.threshold_(z.softmax(-1), 1e-20, 0)  # no slow subnormals
            likeliest = [row._replace(sampling=greedy) for row in rows[piece]]
            results.append(self._sample(z.clone(), likeliest, path))
            results[-1][:, -1] = self._sample(z, rows[piece], path)[:, 0]
        return torch.cat(results)

    def _sample(self, logits: Tensor, rows: Sequence[Row], guide: Guide | None = None) -> Tensor:
        sampling = rows[0].sampling
        logprobs = _logprobs(logits, rows)
        banned_logits = logits.index_select(1, self._banned)
        logits.index_fill_(1, self._banned, -math.inf)
        scores = self._perturbed(logits, rows) if sampling.temperature else logits
        candidates = logits
        if guide:
            barred = _barred(scores, guide)
            scores = scores + barred
            candidates = barred.add_(logits) if sampling.temperature else scores
        floor = _floor(candidates, sampling) if sampling.temperature or sampling.tempered else None
        if sampling.temperature and floor is not None:
            scores.masked_fill_(logits < floor, -math.inf)
        tokens = _argmax(scores)
        logits.index_copy_(1, self._banned, banned_logits)

        if sampling.tempered and floor is not None:
            logits.masked_fill_(logits < floor, -math.inf)
        logits.sub_(logits.gather(1, tokens))
        if sampling.tempered and sampling.temperature:
            logits.div_(max(sampling.temperature, _COLDEST))
        uncertainty = _uncertainty(logits, sampling.uncertainty)
        odds_against = logits.exp_().scatter_(1, tokens, 0.0).sum(-1, keepdim=True)
        return torch.cat([tokens, odds_against, uncertainty, logprobs, tokens], 1)

    def _perturbed(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        """Add Gumbel noise. Rounding changes its argmax less than a draw by cumulative sum."""
        noise = torch.empty_like(logits)
        for draws, (sampling, position, step, _) in zip(noise, rows, strict=True):
            self._generator.manual_seed(noise_key(b"token", sampling.seed, position, step))
            draws.uniform_(generator=self._generator)
        noise.clamp_(_TINY, 1 - 2**-24).log_().neg_().log_()
        # Scaling the noise, not the logits, cannot overflow at a tiny temperature.
        return torch.sub(logits, noise, alpha=rows[0].sampling.temperature, out=noise)


class _Path(NamedTuple):
    """This is a guide that has already chosen."""

    classes: np.ndarray
    rows: np.ndarray

    def allowed(self, best_scores: Callable[[int], np.ndarray]) -> np.ndarray:
        return self.rows


def _classes(scores: Tensor, guide: Guide) -> Tensor:
    return torch.from_numpy(guide.classes).to(scores.device).expand_as(scores)


def _best_scores(scores: Tensor, guide: Guide, classes: int) -> np.ndarray:
    best = scores.new_full((len(scores), classes), -math.inf)
    return best.scatter_reduce_(1, _classes(scores, guide), scores, "amax").cpu().numpy()


def _barred(scores: Tensor, guide: Guide) -> Tensor:
    """Give 0 for each token that the guide allows in that row, and minus infinity for the rest."""
    allowed = guide.allowed(lambda classes: _best_scores(scores, guide, classes))
    by_class = np.where(allowed, np.float32(0), np.float32(-math.inf))
    return torch.from_numpy(by_class).to(scores.device).gather(1, _classes(scores, guide))


def _kind(row: Row) -> tuple[object, ...]:
    return row.sampling._replace(seed=0), row.target is None


def _logprobs(logits: Tensor, rows: Sequence[Row]) -> Tensor:
    if rows[0].target is None:
        return logits.new_zeros(len(logits), 1)
    targets = torch.tensor([[row.target] for row in rows], device=logits.device)
    return logits.log_softmax(-1).gather(1, targets)


def _uncertainty(logits: Tensor, kind: str | None) -> Tensor:
    if kind is None:
        return logits.new_zeros(len(logits), 1)
    probabilities = logits.softmax(-1)
    if kind == "entropy":
        return torch.special.entr(probabilities).sum(-1, keepdim=True)
    return probabilities.topk(2).values.diff()  # the margin, negated


def _floor(logits: Tensor, sampling: Sampling) -> Tensor | None:
    """Give the least logit that passes all the filters."""
    floor = _least_of_the_top(logits, sampling)
    if not sampling.min_p:
        return floor
    least = logits.amax(-1, keepdim=True) + (sampling.temperature or 1) * math.log(sampling.min_p)
    return least if floor is None else least.maximum(floor)


def _least_of_the_top(logits: Tensor, sampling: Sampling) -> Tensor | None:
    """Give the least logit among the `top_k` best, and the fewest of those with mass `top_p`."""
    count = min(sampling.top_k or logits.shape[1], logits.shape[1])
    if count == logits.shape[1] and sampling.top_p == 1:
        return None
    best = _descending(logits, count)
    if sampling.top_p == 1:
        return best[:, -1:]
    scaled = (best - best[:, :1]) / max(sampling.temperature or 1, _COLDEST)
    last = (scaled.softmax(-1).cumsum(-1) < sampling.top_p).sum(-1, keepdim=True)
    return best.gather(1, last.clamp_(max=count - 1))


def _argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # NumPy's is vectorized, and torch's is not
        return torch.from_numpy(logits.numpy().argmax(-1, keepdims=True))
    return logits.argmax(-1, keepdim=True)


def _descending(logits: Tensor, count: int) -> Tensor:
    if logits.is_cpu:  # as for argmax
        negated = logits.neg()
        negated.numpy().sort()
        return negated[:, :count].neg_()
    return logits.topk(count).values
