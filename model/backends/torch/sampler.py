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
from model.spans import GREEDY, MIN_TEMPERATURE, Sampling

_TINY = torch.finfo(torch.float32).tiny
# Self-conditioning makes large float32 copies of the logits, so it works on this many at a time.
_MAX_SLICE_LOGITS = 2**22


class RowSampling(NamedTuple):
    """The sampling parameters for one row of logits."""

    sampling: Sampling
    position: int
    step: int
    target: int | None = None


def rows_of(part: Part) -> list[RowSampling]:
    span = part.span
    positions = span.wanted[part.first : part.stop]
    targets: Sequence[int | None] = span.targets[part.first : part.stop]
    targets = targets or [None] * len(positions)
    pairs = zip(positions, targets, strict=True)
    return [RowSampling(span.sampling, position, span.step, target) for position, target in pairs]


class Adjusted(NamedTuple):
    logits: Tensor
    softcap: float  # the cap that is still to be applied, or 0
    logprobs: Tensor | None  # raw logprobs, before bias and penalties, if the span wants them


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
        for parts in _batchable_runs(chunk.parts):
            first = parts[0]
            run_logits = logits
            if len(parts) != len(chunk.parts):
                run_logits = logits[first.row : parts[-1].rows.stop]
            adjusted = self.adjusted(run_logits, first)
            rows = [row for part in parts for row in rows_of(part)]
            table = self.draw(adjusted.logits, rows, adjusted.softcap)
            if adjusted.logprobs is not None:
                table = with_logprobs(table, adjusted.logprobs, first.span.top_logprobs or 0)
            if self.head.is_self_conditioning and adjusted.logits is not run_logits:
                run_logits.copy_(adjusted.logits)
            tables.append(table)
        if len(tables) > 1:
            fields = fields_in_use(chunk.parts)
            padded = [F.pad(table, (0, fields - table.shape[1])) for table in tables]
            tables = [torch.cat(padded)]
        return Samples(tables[0].T, logits if self.head.is_self_conditioning else None)

    def adjusted(self, logits: Tensor, part: Part) -> Adjusted:
        softcap = self.head.softcap
        logprobs = None
        if part.span.top_logprobs is not None:
            logprobs = capped(logits, softcap).log_softmax(-1)
            logprobs.index_fill_(1, self.banned, -math.inf)
        adjustment = part.span.adjustment
        if not adjustment:
            return Adjusted(logits, softcap, logprobs)
        return Adjusted(adjust(capped(logits, softcap), adjustment, part.first), 0.0, logprobs)

    def draw(self, logits: Tensor, rows: Sequence[RowSampling], softcap: float) -> Tensor:
        """Sample each row and return float32 [rows, sampled fields]. This may overwrite `logits`.

        For a self-conditioning model, `logits` holds the probabilities afterwards.
        """
        tables = []
        # Adjacent rows are sampled together if their settings differ only in the seed, as most do.
        groups = [list(group) for _, group in groupby(rows, _batching_key)]
        for group_logits, group in zip(logits.split(list(map(len, groups))), groups, strict=True):
            if self.head.is_self_conditioning:
                for row_slice in _row_slices(group_logits):
                    tables.append(
                        self._draw_self_conditioned(
                            group_logits[row_slice], group[row_slice], softcap
                        )
                    )
            else:
                group_logits = capped(group_logits, softcap)
                tables.append(self.choose(group_logits, self.scores(group_logits, group), group))
        return torch.cat(tables)

    def _draw_self_conditioned(
        self, logits: Tensor, rows: Sequence[RowSampling], softcap: float
    ) -> Tensor:
        """Predict both the argmax and a sample, and overwrite `logits` with probabilities."""
        sampling = rows[0].sampling
        z = _apply_schedule(logits, softcap, sampling)
        logits.copy_(torch.threshold_(z.softmax(-1), 1e-20, 0))  # avoid slow subnormals
        greedy = GREEDY._replace(uncertainty=sampling.uncertainty)
        greedy_rows = [row._replace(sampling=greedy) for row in rows]
        table = self.choose(z.clone(), self.scores(z, greedy_rows), greedy_rows)
        table[:, -1] = self.choose(z, self.scores(z, rows), rows)[:, 0]
        return table

    def scores(self, logits: Tensor, rows: Sequence[RowSampling]) -> Tensor:
        """Return a new tensor whose argmax is the sample, if there is no filter."""
        scores = (
            self._add_gumbel_noise(logits, rows) if rows[0].sampling.temperature else logits.clone()
        )
        return scores.index_fill_(1, self.banned, -math.inf)

    def choose(self, logits: Tensor, scores: Tensor, rows: Sequence[RowSampling]) -> Tensor:
        """Filter, pick the tokens and return the table of samples. This overwrites both tensors."""
        sampling = rows[0].sampling
        logprobs = _logprobs(logits, rows)
        threshold = None
        if (sampling.temperature or sampling.tempered) and sampling.has_filter:
            threshold = _filter_threshold(logits.index_fill(1, self.banned, -math.inf), sampling)
        if sampling.temperature and threshold is not None:
            scores.masked_fill_(logits < threshold, -math.inf)
        tokens = _argmax(scores)

        if sampling.tempered and threshold is not None:
            logits.masked_fill_(logits < threshold, -math.inf)
        logits.sub_(logits.gather(1, tokens))
        if sampling.tempered and sampling.temperature:
            logits.div_(max(sampling.temperature, MIN_TEMPERATURE))
        uncertainty = _uncertainty(logits, sampling.uncertainty)
        odds_against = logits.exp_().scatter_(1, tokens, 0.0).sum(-1, keepdim=True)
        return torch.cat([tokens, odds_against, uncertainty, logprobs, tokens], 1)

    def _add_gumbel_noise(self, logits: Tensor, rows: Sequence[RowSampling]) -> Tensor:
        """Add Gumbel noise. Gumbel-max is less sensitive to rounding than inverse CDF sampling."""
        noise = torch.empty_like(logits)
        for draws, (sampling, position, step, _) in zip(noise, rows, strict=True):
            self._generator.manual_seed(noise_key(b"token", sampling.seed, position, step))
            draws.uniform_(generator=self._generator)
        noise.clamp_(_TINY, 1 - 2**-24).log_().neg_().log_()
        # Scaling the noise, not the logits, cannot overflow at a tiny temperature.
        return torch.sub(logits, noise, alpha=rows[0].sampling.temperature, out=noise)


def _row_slices(logits: Tensor) -> list[slice]:
    count = max(1, _MAX_SLICE_LOGITS // logits.shape[1])
    return [slice(first, first + count) for first in range(0, len(logits), count)]


def _apply_schedule(logits: Tensor, softcap: float, sampling: Sampling) -> Tensor:
    """Return a new float32 tensor: the soft-capped logits divided by `schedule_temperature`."""
    if not softcap:
        return logits.float() / sampling.schedule_temperature
    return (logits.float() / softcap).tanh_().mul_(softcap / sampling.schedule_temperature)


def _batchable_runs(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """Group adjacent parts that one call can sample.

    A part with an adjustment, `min_p` or logprobs is a group of its own.
    """

    def is_plain(part: Part) -> bool:
        span = part.span
        return not (span.adjustment or span.sampling.min_p) and span.top_logprobs is None

    for are_plain, run in groupby(parts, is_plain):
        if are_plain:
            yield list(run)
        else:
            yield from ([part] for part in run)


def _batching_key(row: RowSampling) -> tuple[object, ...]:
    return row.sampling._replace(seed=0), row.target is None


def _logprobs(logits: Tensor, rows: Sequence[RowSampling]) -> Tensor:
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


def _filter_threshold(logits: Tensor, sampling: Sampling) -> Tensor | None:
    """Return the smallest logit that passes `top_k`, `top_p` and `min_p`, or None if all do."""
    threshold = _top_k_top_p_threshold(logits, sampling)
    if not sampling.min_p:
        return threshold
    log_ratio = (sampling.temperature or 1) * math.log(sampling.min_p)
    min_p_threshold = logits.amax(-1, keepdim=True) + log_ratio
    return min_p_threshold if threshold is None else min_p_threshold.maximum(threshold)


def _top_k_top_p_threshold(logits: Tensor, sampling: Sampling) -> Tensor | None:
    """Return the smallest logit that is left after applying `top_k` and then `top_p`."""
    count = min(sampling.top_k or logits.shape[1], logits.shape[1])
    if count == logits.shape[1] and sampling.top_p == 1:
        return None
    best = _descending(logits, count)
    if sampling.top_p == 1:
        return best[:, -1:]
    scaled = (best - best[:, :1]) / max(sampling.temperature or 1, MIN_TEMPERATURE)
    last = (scaled.softmax(-1).cumsum(-1) < sampling.top_p).sum(-1, keepdim=True)
    return best.gather(1, last.clamp_(max=count - 1))


def _argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # NumPy's argmax is vectorized, and torch's is not
        return torch.from_numpy(logits.numpy().argmax(-1, keepdims=True))
    return logits.argmax(-1, keepdim=True)


def _descending(logits: Tensor, count: int) -> Tensor:
    if logits.is_cpu:  # NumPy's sort is vectorized too
        negated = logits.neg()
        negated.numpy().sort()
        return negated[:, :count].neg_()
    return logits.topk(count).values
