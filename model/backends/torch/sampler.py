"""The reference sampler, in torch. It reads each span's settings on the host."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model.backends.torch.adjustments import adjust, capped, guided, with_logprobs
from model.batch import Batch
from model.noise import noise_key
from model.sampling import Chunk, Head, Part, Samples, fields_in_use
from model.spans import COLDEST, GREEDY, Sampling

_TINY = torch.finfo(torch.float32).tiny
_AT_ONCE = 2**22  # logits of a model that conditions itself, whose float32 copies are large


class Row(NamedTuple):
    """All that a draw needs to know of one row of logits."""

    sampling: Sampling
    position: int
    step: int
    target: int | None = None


def rows_of(part: Part) -> list[Row]:
    span = part.span
    positions = span.wanted[part.first : part.stop]
    targets: Sequence[int | None] = span.targets[part.first : part.stop]
    targets = targets or [None] * len(positions)
    pairs = zip(positions, targets, strict=True)
    return [Row(span.sampling, position, span.step, target) for position, target in pairs]


class Adjusted(NamedTuple):
    logits: Tensor
    softcap: float  # that is still to be applied
    logprobs: Tensor | None  # the model's own, before any change, if the span wants them


class TorchSampler:
    is_on_device = False

    def __init__(self, head: Head, device: torch.device) -> None:
        self.head = head
        self.banned = torch.tensor(head.banned, dtype=torch.long, device=device)
        self._generator = torch.Generator(device)

    def __call__(self, logits: Tensor, batch: Batch | None, chunk: Chunk) -> Samples:
        if chunk.to_unconditional:
            logits = guided(logits, chunk.parts[0].span.cfg_scale)
        tables = []
        for parts in _runs(chunk.parts):
            first = parts[0]
            own = (
                logits
                if len(parts) == len(chunk.parts)
                else logits[first.row : parts[-1].rows.stop]
            )
            adjusted = self.adjusted(own, first)
            rows = [row for part in parts for row in rows_of(part)]
            table = self.draw(adjusted.logits, rows, adjusted.softcap)
            if adjusted.logprobs is not None:
                table = with_logprobs(table, adjusted.logprobs, first.span.top_logprobs or 0)
            if self.head.conditions_itself and adjusted.logits is not own:
                own.copy_(adjusted.logits)
            tables.append(table)
        if len(tables) > 1:
            fields = fields_in_use(chunk.parts)
            tables = [torch.cat([F.pad(each, (0, fields - each.shape[1])) for each in tables])]
        return Samples(tables[0].T, logits if self.head.conditions_itself else None)

    def adjusted(self, logits: Tensor, part: Part) -> Adjusted:
        softcap = self.head.softcap
        logprobs = None
        if part.span.top_logprobs is not None:
            logprobs = (
                capped(logits, softcap).log_softmax(-1).index_fill_(1, self.banned, -math.inf)
            )
        if not (how := part.span.adjustment):
            return Adjusted(logits, softcap, logprobs)
        return Adjusted(adjust(capped(logits, softcap), how, part.first), 0.0, logprobs)

    def draw(self, logits: Tensor, rows: Sequence[Row], softcap: float) -> Tensor:
        """Consume logits, and return float32 [rows, sampled fields].

        For a model that conditions itself, the probabilities are left in their place.
        """
        tables = []
        # Neighbours that differ only in their seed, as most do, are sampled together.
        groups = [list(group) for _, group in groupby(rows, _kind)]
        for own, group in zip(logits.split(list(map(len, groups))), groups, strict=True):
            if self.head.conditions_itself:
                for piece in pieces_of(own):
                    tables.append(self.draw_and_soften(own[piece], group[piece], softcap))
            else:
                own = capped(own, softcap)
                tables.append(self.choose(own, self.scores(own, group), group))
        return torch.cat(tables)

    def draw_and_soften(self, logits: Tensor, rows: Sequence[Row], softcap: float) -> Tensor:
        """Predict the likeliest token beside the sample, and leave the probabilities."""
        sampling = rows[0].sampling
        z = scheduled(logits, softcap, sampling)
        logits.copy_(torch.threshold_(z.softmax(-1), 1e-20, 0))  # no slow subnormals
        greedy = GREEDY._replace(uncertainty=sampling.uncertainty)
        likeliest = [row._replace(sampling=greedy) for row in rows]
        table = self.choose(z.clone(), self.scores(z, likeliest), likeliest)
        table[:, -1] = self.choose(z, self.scores(z, rows), rows)[:, 0]
        return table

    def scores(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        """Return a new tensor whose argmax is the sample, if there is no filter."""
        scores = self._perturbed(logits, rows) if rows[0].sampling.temperature else logits.clone()
        return scores.index_fill_(1, self.banned, -math.inf)

    def choose(self, logits: Tensor, scores: Tensor, rows: Sequence[Row]) -> Tensor:
        """Consume both, and return the table of samples."""
        sampling = rows[0].sampling
        logprobs = _logprobs(logits, rows)
        floor = None
        if (sampling.temperature or sampling.tempered) and sampling.has_filter:
            floor = _floor(logits.index_fill(1, self.banned, -math.inf), sampling)
        if sampling.temperature and floor is not None:
            scores.masked_fill_(logits < floor, -math.inf)
        tokens = _argmax(scores)

        if sampling.tempered and floor is not None:
            logits.masked_fill_(logits < floor, -math.inf)
        logits.sub_(logits.gather(1, tokens))
        if sampling.tempered and sampling.temperature:
            logits.div_(max(sampling.temperature, COLDEST))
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


def pieces_of(logits: Tensor) -> list[slice]:
    count = max(1, _AT_ONCE // logits.shape[1])
    return [slice(first, first + count) for first in range(0, len(logits), count)]


def scheduled(logits: Tensor, softcap: float, sampling: Sampling) -> Tensor:
    """Return a new float32 tensor: the capped logits over the schedule's temperature."""
    if not softcap:
        return logits.float() / sampling.schedule_temperature
    return (logits.float() / softcap).tanh_().mul_(softcap / sampling.schedule_temperature)


def _runs(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """Join the neighbours that need nothing of their own, so that one call samples them."""

    def is_plain(part: Part) -> bool:
        span = part.span
        return not (span.adjustment or span.sampling.min_p) and span.top_logprobs is None

    for are_plain, run in groupby(parts, is_plain):
        if are_plain:
            yield list(run)
        else:
            yield from ([part] for part in run)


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
    scaled = (best - best[:, :1]) / max(sampling.temperature or 1, COLDEST)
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
