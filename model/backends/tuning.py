"""Pick the fastest matmul kernel by timing each on this machine, at the model's size."""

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
_MARGIN = 1.15  # the speedup that a later candidate needs, so that noise seldom changes the choice


@torch.inference_mode()
def fastest(
    candidates: Sequence[Matmul],
    backend: TorchBackend,
    architecture: Architecture,
    format_: str,
    stored: torch.dtype,
    dtype: torch.dtype,
) -> Matmul:
    """Return the fastest candidate that runs and matches the reference matmul.

    Fall back to the reference if there is none.
    """
    reference = backend.reference_matmuls[format_]
    device = backend.device
    if list(candidates) == [reference]:
        return reference
    generator = torch.Generator().manual_seed(0)
    # A lone candidate is only checked, which a small matrix does as well, and much sooner.
    outputs = min(architecture.mlp_width, 2048 if len(candidates) > 1 else 128)
    inputs = architecture.width + -architecture.width % GROUP_SIZE  # rounded up to whole groups
    unquantized = torch.randn(outputs, inputs, generator=generator).to(stored)
    weight = backend.quantize(unquantized, format_)
    x = torch.randn(STEP_ROWS, inputs, generator=generator).to(device, backend.dtype)
    expected = reference.pack(weight)(x).float()
    # Grouped formats need more tolerance, since their reference does not quantize activations.
    tolerance = 3e-3 if dtype == torch.float32 and format_ not in ("int4", *GROUPED) else 3e-2

    usable = []
    for matmul in candidates:
        try:
            linear = matmul.pack(weight)
            error = ((linear(x) - expected).norm() / expected.norm()).item()
            if not error < tolerance:  # true for NaN too
                raise RuntimeError(f"its result is off by {error:.1%}")
            if backend.is_batch_invariant and not torch.equal(linear(x[-1:]), linear(x)[-1:]):
                raise RuntimeError("a row's result depends on the rows beside it")
            usable.append(matmul)
        except (AttributeError, RuntimeError, TypeError) as failure:
            log.debug("the %s matmul is unusable here: %s", matmul.name, failure)
    if len(usable) < 2:
        return usable[0] if usable else reference

    copies = max(1, min(4 * architecture.layers, _TRIAL_WEIGHTS // (outputs * inputs)))
    trials = {matmul: [matmul.pack(weight.clone()) for _ in range(copies)] for matmul in usable}
    return _pick_by_timing(trials, x)


def _pick_by_timing(trials: dict[Matmul, list[Linear]], x: Tensor) -> Matmul:
    """Time each kernel on a diffusion step's rows and on a causal step's single row."""
    seconds = dict.fromkeys(trials, float("inf"))
    for round_ in range(_ROUNDS):
        for matmul, linears in trials.items():
            if round_ > 1 and seconds[matmul] > 3 * min(seconds.values()):
                continue  # far behind already, and expensive to time again
            began = time.perf_counter()
            results = [linear(rows) for rows in (x, x[:1]) for linear in linears]
            results[-1][0, 0].item()  # synchronize, on a GPU
            seconds[matmul] = min(seconds[matmul], time.perf_counter() - began)
    log.debug("matrix kernels: %s", {matmul.name: best for matmul, best in seconds.items()})
    return next(matmul for matmul in trials if seconds[matmul] <= _MARGIN * min(seconds.values()))
