"""The native sampler, which matches the torch sampler's predictions and random numbers."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import CDLL

import numpy as np
import torch
from torch import Tensor

from model.backends.native.matmuls import check_memory, empty
from model.backends.torch.sampler import RowSampling, TorchSampler
from model.noise import noise_key
from model.sampling import SAMPLED_FIELDS, Head
from model.settings import UNCERTAINTIES
from model.spans import Sampling


class NativeSampler(TorchSampler):
    def __init__(self, library: CDLL, head: Head) -> None:
        super().__init__(head, torch.device("cpu"))
        self._library = library

    def draw(self, logits: Tensor, rows: Sequence[RowSampling], softcap: float) -> Tensor:
        # The C kernel has no min_p. A span that uses it is sampled alone, so check only row 0.
        if rows[0].sampling.min_p:
            return super().draw(logits, rows, softcap)
        settings = torch.from_numpy(np.array([_settings(*row) for row in rows], np.float64))
        predictions = empty(len(rows), SAMPLED_FIELDS)
        row_count, vocab_size = logits.shape
        status = self._library.sample(
            logits.data_ptr(), settings.data_ptr(), self.banned.data_ptr(), predictions.data_ptr(),
            row_count, vocab_size, len(self.banned), self.head.is_self_conditioning, softcap,
        )  # fmt: skip
        check_memory(status)
        return predictions


def _settings(sampling: Sampling, position: int, step: int, target: int | None) -> list[float]:
    """Return the fields of the `Row` struct in sampler.c."""
    temperature, top_p, top_k, seed, tempered, uncertainty, schedule_temperature, _ = sampling
    # torch's generator takes the low 32 bits of a seed.
    key = noise_key(b"token", seed, position, step) % 2**32 if temperature else 0
    uncertainty_index = UNCERTAINTIES.index(uncertainty)
    return [
        temperature,
        top_p,
        top_k,
        key,
        tempered,
        uncertainty_index,
        -1 if target is None else target,
        schedule_temperature,
    ]
