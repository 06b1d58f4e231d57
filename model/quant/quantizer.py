"""Quantize a floating-point matrix to one of the supported formats."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from model.quant.groups import GROUP_SIZE, round_to_groups
from model.quant.weights import QuantizedWeight, QuantizeRows, Weight, join_rows, quantize_rows

# Without VNNI, x86 accumulates products in 16 bits, and an activation is at most 255. So the
# weights in one accumulator may sum to at most 128. With this limit, any two weights fit, and four
# fit in nearly every row.
WEIGHT_LEVELS = 63
_MAX_WEIGHT_SUM = 128
# The clipping candidates for int4: how many steps the lowest and the highest level lie inside a
# group's range.
MARGINS = [(below, above) for below in (-0.2, 0.2, 0.6) for above in (-0.2, 0.2, 0.6)]


def rows_per_chunk(inputs: int, device: torch.device) -> int:
    """Return how many rows of a matrix to hold in floating point at a time."""
    return max(1, (2**20 if device.type == "cpu" else 2**24) // inputs)


def quantize_groups(rows: Tensor, importance: Tensor) -> tuple[Tensor, ...]:
    """Return int4 codes, scales and offsets. `importance` weights each input's rounding error."""
    groups = rows.unflatten(1, (-1, GROUP_SIZE))
    scales, lowest = _fit_groups(groups, importance.view(-1, GROUP_SIZE))
    offsets = (lowest + 8 * scales).bfloat16()
    scales = scales.bfloat16()
    codes = _nearest_levels(groups, offsets - 8 * scales.float(), scales).to(torch.uint8).flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales[..., 0], offsets[..., 0]


def _fit_groups(groups: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale and the lowest level that fit each group best.

    For each pair of `MARGINS`, quantize the group and fit a weighted least-squares line from its
    levels to its weights. The result is the slope and the intercept of the best line.
    """
    shares = importance / importance.sum(1, keepdim=True)
    low = groups.amin(2, keepdim=True)
    high = groups.amax(2, keepdim=True)
    mean = (groups * shares).sum(2, keepdim=True)
    step = ((high - low) / 15).clamp_(min=1e-30)
    centred = groups - mean
    best = [torch.zeros_like(step), step, low]
    for below, above in MARGINS:
        levels = _nearest_levels(groups, low + below * step, step * (1 - (below + above) / 15))
        weighted = levels * shares
        level = weighted.sum(2, keepdim=True)
        variance = (weighted * levels).sum(2, keepdim=True) - level**2
        covariance = (weighted * centred).sum(2, keepdim=True)
        slope = covariance / variance
        fit = slope * covariance, slope, mean - slope * level
        is_better = (fit[0] > best[0]) & (variance > 1e-3) & (slope > 0)
        best = [torch.where(is_better, *pair) for pair in zip(fit, best, strict=True)]
    return best[1], best[2]


def _nearest_levels(groups: Tensor, lowest: Tensor, step: Tensor) -> Tensor:
    return (groups - lowest).div_(step).clamp_(0, 15).round_()


def quantize(
    weight: Tensor,
    format_: str,
    device: torch.device,
    importance: Tensor | None = None,
    round_rows: QuantizeRows = quantize_rows,
    round_groups: Callable[[Tensor, Tensor], tuple[Tensor, ...]] = quantize_groups,
) -> Weight:
    """Quantize `weight` [outputs, inputs] to `format_` on `device`, a few rows at a time.

    `importance` [inputs] is the mean square of each activation, which int4 takes into account.
    """
    if format_ == "none":
        return weight.to(device)
    if importance is None:
        importance = torch.ones(weight.shape[1], device=device)
    rounders: dict[str, Callable[[Tensor], tuple[Tensor, ...]]] = {
        "int8": partial(_to_int8, round_rows=round_rows),
        "fp8": _to_fp8,
        "int4": lambda rows: round_groups(rows, importance),
    }
    count = rows_per_chunk(weight.shape[1], device)
    round_ = rounders.get(format_, partial(round_to_groups, format_=format_))
    pieces = (round_(rows.to(device).float()) for rows in weight.split(count))
    return join_rows((QuantizedWeight.of(format_, fields) for fields in pieces), len(weight))


def _to_int8(
    rows: Tensor, round_rows: QuantizeRows, levels: int = WEIGHT_LEVELS
) -> tuple[Tensor, ...]:
    codes, scales = round_rows(rows, levels)
    if (over := may_overflow(codes)).any():
        codes[over], scales[over] = _to_int8(rows[over], round_rows, levels - 4)
    return codes, scales


def may_overflow(codes: Tensor) -> Tensor:
    """Return whether each row could overflow the native kernel's 16-bit accumulators.

    Of every eight inputs, one accumulator sums inputs 0, 1, 4 and 5, and another sums the rest.
    """
    words = codes.view(torch.int64)  # eight codes at a time, since 8B weights pass through here
    signs = (words >> 7 & 0x0101010101010101) * 0xFF
    over = torch.zeros_like(words)
    positives = words & ~signs
    negatives = (~words & signs) + (signs & 0x0101010101010101)
    for magnitudes in (positives, negatives):
        pairs = magnitudes + (magnitudes >> 32)
        # Two 16-bit sums, biased so that a sum over the limit sets its ninth bit.
        over |= (pairs & 0x00FF00FF) + (pairs >> 8 & 0x00FF00FF) + (255 - _MAX_WEIGHT_SUM) * 0x10001
    return (over & 0x01000100).any(1)


def _to_fp8(rows: Tensor) -> tuple[Tensor, ...]:
    scales = rows.abs().amax(1).clamp_(min=1e-30) / torch.finfo(torch.float8_e4m3fn).max
    return (rows / scales[:, None]).to(torch.float8_e4m3fn).view(torch.uint8), scales
