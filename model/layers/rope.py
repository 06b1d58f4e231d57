"""RoPE cos/sin tables. They are always computed from the config, never loaded."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from model.families.architecture import Rope


def cos_sin_table(rope: Rope, context: int) -> Tensor:
    """Return float32 [context, (cos, sin), rope.size / 2]."""
    return cos_sin(torch.arange(context), frequencies_of(rope)) * rope.scaling.get("gain", 1.0)


def cos_sin(positions: Tensor, frequencies: Tensor) -> Tensor:
    angles = positions.float()[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], 1)


def frequencies_of(rope: Rope) -> Tensor:
    frequencies = 1 / rope.theta ** (torch.arange(0, rope.size, 2).float() / rope.size)
    frequencies[int(rope.scaling.get("turning", rope.size)) :] = 0
    frequencies /= torch.tensor(rope.divisors or [1.0])
    factor = rope.scaling.get("factor", 1.0)
    return torch.lerp(frequencies, frequencies / factor, _scaling_ramp(rope, frequencies))


def _scaling_ramp(rope: Rope, frequencies: Tensor) -> Tensor:
    """Return how much of the scaling factor applies to each frequency, from 0 to 1.

    Llama 3 and YaRN scaling leave the highest frequencies unchanged.
    """
    if rope.kind not in ("llama3", "yarn"):
        return torch.ones_like(frequencies)
    scaling = rope.scaling
    rotations_per_frequency = rope.scaling["original_context"] / math.tau
    if rope.kind == "llama3":  # ramp over the number of rotations in the original context
        low = scaling["low_freq_factor"]
        high = scaling["high_freq_factor"]
        return ((high - rotations_per_frequency * frequencies) / (high - low)).clamp(0, 1)

    # YaRN ramps between the channels that make `beta_fast` and `beta_slow` rotations.
    def channel(rotations: float) -> float:
        return rope.size / 2 * math.log(rotations_per_frequency / rotations, rope.theta)

    first = max(0, math.floor(channel(scaling["beta_fast"])))
    last = min(rope.size - 1, math.ceil(channel(scaling["beta_slow"])))
    return ((torch.arange(len(frequencies)) - first) / max(last - first, 1e-3)).clamp(0, 1)
