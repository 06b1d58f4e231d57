"""Tuning tries each matrix kernel on this machine, at this model's size."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from model.backends.base import Linear, Matmul
from model.backends.torch.backend import TorchBackend
from model.batch import STEP_ROWS
from model.families.architecture import Architecture
from model.quant.groups import GROUP_SIZE, GROUPED

log = logging.getLogger("unmask.model")

_TRIAL_WEIGHTS = 24_000_000  # more than the CPU's caches hold, as in a real pass
_ROUNDS = 5
_MARGIN = 1.15  # what a later kernel must win by, so that noise seldom changes the choice


@torch.inference_mode()
def fastest(
    candidates: Sequence[Matmul],
    backend: TorchBackend,
    architecture: Architecture,
    format_: str,
    stored: torch.dtype,
    dtype: torch.dtype,
) -> Matmul:
    """A candidate is out if it fails or disagrees with the plain matmul, the last resort."""
    plain, device = backend.plain_matmuls[format_], backend.device
    if list(candidates) == [plain]:
        return plain
    generator = torch.Generator().manual_seed(0)
    shape = min(architecture.mlp_width, 2048), architecture.width + -architecture.width % GROUP_SIZE
    weight = backend.quantize(torch.randn(shape, generator=generator).to(stored), format_)
    x = torch.randn(STEP_ROWS, shape[1], generator=generator).to(device, backend.dtype)
    expected = plain.pack(weight)(x).float()
    # With groups, the plain matmul does not round the activations.
    tolerance = 3e-3 if dtype == torch.float32 and format_ not in ("int4", *GROUPED) else 3e-2

    usable = []
    for matmul in candidates:
        try:
            linear = matmul.pack(weight)
            if not (error := ((linear(x) - expected).norm() / expected.norm()).item()) < tolerance:
                raise RuntimeError(f"its result is off by {error:.1%}")
            if backend.is_batch_invariant and not torch.equal(linear(x[-1:]), linear(x)[-1:]):
                raise RuntimeError("a row's result depends on the rows beside it")
            usable.append(matmul)
        except (AttributeError, RuntimeError, TypeError) as problem:
            log.debug("the %s matmul is unusable here: %s", matmul.name, problem)
    if len(usable) < 2:
        return usable[0] if usable else plain

    copies = max(1, min(4 * architecture.layers, _TRIAL_WEIGHTS // (shape[0] * shape[1])))
    return _race({each: [each.pack(weight.clone()) for _ in range(copies)] for each in usable}, x)


def _race(trials: dict[Matmul, list[Linear]], x: Tensor) -> Matmul:
    """Time a diffusion step's rows, and the one row of a causal step."""
    seconds = dict.fromkeys(trials, float("inf"))
    for round_ in range(_ROUNDS):
        for matmul, linears in trials.items():
            if round_ > 1 and seconds[matmul] > 3 * min(seconds.values()):
                continue  # it has lost, and is the slowest to time
            began = time.perf_counter()
            matmuls = [linear(rows) for rows in (x, x[:1]) for linear in linears]
            matmuls[-1][0, 0].item()  # which waits for a GPU
            seconds[matmul] = min(seconds[matmul], time.perf_counter() - began)
    log.debug("matrix kernels: %s", {matmul.name: each for matmul, each in seconds.items()})
    return next(matmul for matmul in trials if seconds[matmul] <= _MARGIN * min(seconds.values()))
