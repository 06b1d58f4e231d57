"""The native sampler gives the predictions of torch's, with the same noise."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import CDLL

import numpy as np
import torch
from torch import Tensor

from model.backends.base import Row
from model.backends.native.matmuls import check_memory, empty
from model.backends.torch.sampler import TorchSampler
from model.batch import UNCERTAINTIES
from model.noise import noise_key
from model.spans import SAMPLED_FIELDS, Guide, Sampling


class NativeSampler:
    def __init__(self, library: CDLL, banned: Sequence[int], softcap: float = 0.0) -> None:
        self._library, self._banned = library, torch.tensor(banned, dtype=torch.long)
        self._in_torch, self._softcap = TorchSampler(banned, torch.device("cpu"), softcap), softcap

    def __call__(self, logits: Tensor, rows: Sequence[Row], guide: Guide | None = None) -> Tensor:
        if guide or rows[0].sampling.min_p:  # and then all the rows are of one span
            return self._in_torch(logits, rows, guide)
        settings = torch.from_numpy(np.array([_settings(*row) for row in rows], np.float64))
        predictions = empty(len(rows), SAMPLED_FIELDS)
        status = self._library.sample(
            logits.data_ptr(), settings.data_ptr(), self._banned.data_ptr(),
            predictions.data_ptr(), *logits.shape, len(self._banned), self._softcap,
        )  # fmt: skip
        check_memory(status)
        return predictions


def _settings(sampling: Sampling, position: int, step: int, target: int | None) -> list[float]:
    """Give the fields of `Row` in sampler.c."""
    temperature, top_p, top_k, seed, tempered, uncertainty, schedule_temperature, _ = sampling
    # torch's generator takes the low 32 bits of a seed.
    key = noise_key(b"token", seed, position, step) % 2**32 if temperature else 0
    measure = UNCERTAINTIES.index(uncertainty)
    return [
        temperature,
        top_p,
        top_k,
        key,
        tempered,
        measure,
        -1 if target is None else target,
        schedule_temperature,
    ]
