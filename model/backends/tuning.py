"""Tuning tries each matrix kernel on this machine, at this model's size."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence

import torch

from model.backends.base import Linear, Product
from model.batch import STEP_ROWS
from model.families.architecture import Architecture
from model.quant.quantizer import quantize

log = logging.getLogger("unmask.model")

_TRIAL_WEIGHTS = 24_000_000  # more than the CPU's caches hold, as in a real pass
_ROUNDS = 5
_MARGIN = 1.15  # what a later kernel must win by, so that noise seldom changes the choice


@torch.inference_mode()
def fastest(
    candidates: Sequence[Product],
    architecture: Architecture,
    format_: str,
    stored: torch.dtype,
    dtype: torch.dtype,
    device: torch.device,
) -> Product:
    """The last candidate is the plain one. Any other that fails or disagrees with it is out."""
    if len(candidates) == 1:
        return candidates[0]
    generator = torch.Generator().manual_seed(0)
    shape = (min(architecture.mlp_width, 2048), architecture.width)
    weight = quantize(torch.randn(shape, generator=generator).to(stored), format_, device)
    x = torch.randn(STEP_ROWS, architecture.width, generator=generator).to(device, dtype)
    copies = max(1, min(4 * architecture.layers, _TRIAL_WEIGHTS // (shape[0] * shape[1])))
    expected = candidates[-1].pack(weight)(x).float()

    trials: dict[Product, list[Linear]] = {}
    for product in candidates:
        try:
            error = ((product.pack(weight)(x) - expected).norm() / expected.norm()).item()
            if not error < (3e-3 if dtype == torch.float32 else 3e-2):
                raise RuntimeError(f"its result is off by {error:.1%}")
            trials[product] = [product.pack(weight.clone()) for _ in range(copies)]
        except (AttributeError, RuntimeError, TypeError) as problem:
            log.debug("the %s product is unusable here: %s", product.name, problem)

    seconds = dict.fromkeys(trials, float("inf"))
    for round_ in range(_ROUNDS):
        for product, linears in trials.items():
            if round_ > 1 and seconds[product] > 3 * min(seconds.values()):
                continue  # it has lost, and is the slowest to time
            began = time.perf_counter()
            [linear(x) for linear in linears][-1][0, 0].item()  # .item() waits for a GPU
            seconds[product] = min(seconds[product], time.perf_counter() - began)
    log.debug("matrix kernels: %s", {product.name: each for product, each in seconds.items()})
    return next(
        product for product in trials if seconds[product] <= _MARGIN * min(seconds.values())
    )
