"""Sample the rows of a span that is under a constraint, in torch, on any device."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from model.backends.torch.adjustments import capped, with_logprobs
from model.backends.torch.sampler import TorchSampler, pieces_of, rows_of, scheduled
from model.sampling import Part, Samples


class ConstrainedRows:
    """A constraint first reads `best_scores`, and then says which classes `sample` may take.

    For a model that conditions itself the scores have no noise, so the constraint chooses its path
    by the logits alone, and each sample then keeps to that path.
    """

    def __init__(
        self, sampler: TorchSampler, logits: Tensor, part: Part, classes: np.ndarray
    ) -> None:
        """`logits` are the part's own, and are consumed. `classes` has the class of each token."""
        self._sampler = sampler
        self._span = part.span
        self._rows = rows_of(part)
        self._classes = torch.from_numpy(classes).to(logits.device)
        self._dtype = logits.dtype
        self._logits, self._softcap, self._logprobs = sampler.adjusted(logits, part)
        if not sampler.head.conditions_itself:
            self._logits = capped(self._logits, self._softcap)
            self._scores = sampler.scores(self._logits, self._rows)

    def best_scores(self, class_count: int) -> np.ndarray:
        """Return [rows, classes]: each row's best score in each class."""

        def best(scores: Tensor) -> Tensor:
            by_class = scores.new_full((len(scores), class_count), -math.inf)
            return by_class.scatter_reduce_(1, self._classes.expand_as(scores), scores, "amax")

        if not self._sampler.head.conditions_itself:
            return best(self._scores).cpu().numpy()
        pieces = (self._logits[piece] for piece in pieces_of(self._logits))
        bests = [best(scheduled(each, self._softcap, self._span.sampling)) for each in pieces]
        return torch.cat(bests).cpu().numpy()

    def sample(self, allowed: np.ndarray) -> Samples:
        """`allowed` is [rows, classes]."""
        sampler = self._sampler
        logits = self._logits
        by_class = np.where(allowed, np.float32(0), np.float32(-math.inf))
        on_device = torch.from_numpy(by_class).to(logits.device)

        def barred(rows: slice) -> Tensor:
            return on_device[rows].gather(1, self._classes.expand_as(logits[rows]))

        probabilities = None
        if sampler.head.conditions_itself:
            tables = [
                sampler.draw_and_soften(logits[rows], self._rows[rows], self._softcap, barred(rows))
                for rows in pieces_of(logits)
            ]
            table = torch.cat(tables)
            probabilities = logits.to(self._dtype)
        else:
            table = sampler.choose(logits, self._scores, self._rows, barred(slice(None)))
        if self._logprobs is not None:
            table = with_logprobs(table, self._logprobs, self._span.top_logprobs or 0)
        return Samples(table.T, probabilities)
