"""Picks the matrix kernel by trying each one on this machine, at this model's size."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from model.architecture import Architecture
from model.kernels.onednn import STEP_ROWS
from model.kernels.plain import Linear

log = logging.getLogger("unmask.model")

MakeLinear = Callable[[Tensor], Linear]

_TRIAL_WEIGHTS = 24_000_000  # more than the CPU's caches hold, as in a real pass
_ROUNDS = 5
_MARGIN = 1.15  # what a later kernel must win by, so that noise seldom changes the choice


@torch.inference_mode()
def fastest(
    candidates: Sequence[MakeLinear],
    architecture: Architecture,
    stored: torch.dtype,
    dtype: torch.dtype,
    device: torch.device,
) -> MakeLinear:
    """The last candidate is the plain one. Any other that fails or disagrees with it is out."""
    if len(candidates) == 1:
        return candidates[0]
    generator = torch.Generator().manual_seed(0)
    shape = (min(architecture.mlp_width, 2048), architecture.width)
    weight = torch.randn(shape, generator=generator).to(device, stored)
    x = torch.randn(STEP_ROWS, architecture.width, generator=generator).to(device, dtype)
    copies = max(1, min(4 * architecture.layers, _TRIAL_WEIGHTS // weight.numel()))
    expected = candidates[-1](weight)(x).float()

    trials: dict[MakeLinear, list[Linear]] = {}
    for make in candidates:
        try:
            error = (make(weight)(x) - expected).norm() / expected.norm()
            if not error < (3e-3 if dtype == torch.float32 else 3e-2):
                raise RuntimeError(f"its result is off by {error:.1%}")
            trials[make] = [make(weight.clone()) for _ in range(copies)]
        except (AttributeError, RuntimeError, TypeError) as problem:
            log.debug("a matrix kernel is unusable here: %s", problem)

    seconds = dict.fromkeys(trials, float("inf"))
    for round_ in range(_ROUNDS):
        for make, linears in trials.items():
            if round_ > 1 and seconds[make] > 3 * min(seconds.values()):
                continue  # it has lost, and is the slowest to time
            began = time.perf_counter()
            [linear(x) for linear in linears][-1][0, 0].item()  # .item() waits for a GPU
            seconds[make] = min(seconds[make], time.perf_counter() - began)
    log.debug("matrix kernels: %s", {trials[make][0].name: s for make, s in seconds.items()})
    return next(make for make in trials if seconds[make] <= _MARGIN * min(seconds.values()))
