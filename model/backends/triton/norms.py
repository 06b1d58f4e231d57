"""RMS norm, alone and fused with the residual adds around it. A program handles whole rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.backends.base import ExpertOutputs
from model.backends.triton.activations import Rounded, allocate_rounded, store_groups
from model.backends.triton.card import Card, wait_for_inputs
from model.backends.triton.experts import weighted_sum

_VALUES_PER_PROGRAM = 4096  # unless a single row has more


@triton.jit
def _rows(ROWS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)


@triton.jit
def _load(
    x: tl.tensor, row: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    channel = tl.arange(0, BLOCK)[None, :]
    inside = is_row[:, None] & (channel < WIDTH)
    return tl.load(x + row[:, None] * WIDTH + channel, inside, 0.0).to(tl.float32)


@triton.jit
def _store(
    y: tl.tensor, rounded: tl.tuple, values: tl.tensor, row: tl.tensor, is_row: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, values.shape[1])[None, :]
    inside = is_row[:, None] & (channel < WIDTH)
    tl.store(y + row[:, None] * WIDTH + channel, values.to(y.dtype.element_ty), inside)
    if rounded is not None:
        store_groups(rounded, values, row * WIDTH, is_row, WIDTH)


@triton.jit
def _unit(values: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return values * tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]


@triton.jit
def _gains(weight: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, BLOCK)[None, :]
    return tl.load(weight + channel, channel < WIDTH, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def _norm(
    x: tl.tensor, weight: tl.tensor, y: tl.tensor, rounded: tl.tuple, eps: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    gains = _gains(weight, WIDTH, BLOCK)
    row = _rows(ROWS)
    values = _unit(_load(x, row, row < rows, WIDTH, BLOCK), eps, WIDTH)
    _store(y, rounded, values * gains, row, row < rows, WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _add_and_norm(
    residual: tl.tensor, branch: tl.tensor, weights: tl.tensor, y: tl.tensor, rounded: tl.tuple,
    eps: tl.tensor, COUNT: tl.constexpr, rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    row = _rows(ROWS)
    is_row = row < rows
    x = _load(residual, row, is_row, WIDTH, BLOCK)
    x += _unit(_load(branch, row, is_row, WIDTH, BLOCK), eps, WIDTH) * _gains(weights, WIDTH, BLOCK)
    _store(residual, None, x, row, is_row, WIDTH)
    unit = _unit(x, eps, WIDTH)
    for number in tl.static_range(COUNT):
        gains = _gains(weights + (1 + number) * WIDTH, WIDTH, BLOCK)
        _store(y, rounded, unit * gains, number * rows + row, is_row, WIDTH)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["kinds"])
def _merge_branches(
    residual: tl.tensor, dense: tl.tensor, outputs: tl.tensor, expert_weights: tl.tensor,
    weights: tl.tensor, scalars: tl.tensor, kinds: tl.tensor, next_weight: tl.tensor, y: tl.tensor,
    rounded: tl.tuple, eps: tl.tensor, ACTIVE: tl.constexpr, rows: tl.tensor, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    row = _rows(ROWS)
    is_row = row < rows
    x = _load(residual, row, is_row, WIDTH, BLOCK)
    scalar = tl.load(scalars + tl.load(kinds + row, is_row, 0)).to(tl.float32)
    channel = tl.arange(0, BLOCK)[None, :]
    routed = weighted_sum(
        outputs, expert_weights, row[:, None], channel, is_row[:, None], WIDTH, ACTIVE
    )
    fed = _unit(_load(dense, row, is_row, WIDTH, BLOCK), eps, WIDTH) * _gains(weights, WIDTH, BLOCK)
    fed += _unit(routed, eps, WIDTH) * _gains(weights + WIDTH, WIDTH, BLOCK)
    x += _unit(fed, eps, WIDTH) * _gains(weights + 2 * WIDTH, WIDTH, BLOCK)
    x *= scalar[:, None]
    _store(residual, None, x, row, is_row, WIDTH)
    normed = _unit(x, eps, WIDTH) * _gains(next_weight, WIDTH, BLOCK)
    _store(y, rounded, normed, row, is_row, WIDTH)


def _launch(kernel: Any, x: Tensor, card: Card, *arguments: Any) -> None:
    """Launch a norm kernel, with x as its first argument and the shape and tile size last."""
    rows, width = x.shape
    block = max(32, triton.next_power_of_2(width))
    rows_per_program = max(1, _VALUES_PER_PROGRAM // block)
    grid = [triton.cdiv(rows, rows_per_program)]
    card.launch(kernel, grid, x, *arguments, rows, width, block, rows_per_program, num_warps=8)


def norm(x: Tensor, weight: Tensor, eps: float, card: Card) -> Tensor:
    y = torch.empty_like(x)
    _launch(_norm, x, card, weight, y, allocate_rounded(y, card, len(x)), eps)
    return y


def add_and_norm(
    residual: Tensor, branch: Tensor, weights: Tensor, eps: float, card: Card
) -> list[Tensor]:
    rows, width = residual.shape
    count = len(weights) - 1
    y = residual.new_empty(count * rows, width)
    rounded = allocate_rounded(y, card, rows)
    _launch(_add_and_norm, residual, card, branch, weights, y, rounded, eps, count)
    results = list(y.split(rows))
    if rounded:
        pieces = zip(results, rounded.codes.split(rows), rounded.scales.split(rows), strict=True)
        for result, codes, scales in pieces:
            result.rounded = Rounded(codes, scales)
    return results


def merge_branches(
    residual: Tensor,
    dense: Tensor,
    routed: ExpertOutputs,
    weights: Tensor,
    scalars: Tensor,
    kinds: Tensor,
    next_weight: Tensor,
    eps: float,
    card: Card,
) -> Tensor:
    y = torch.empty_like(residual)
    rounded = allocate_rounded(y, card, len(y))
    active = routed.outputs.shape[1]
    _launch(
        _merge_branches, residual, card, dense, routed.outputs, routed.weights, weights, scalars,
        kinds, next_weight, y, rounded, eps, active,
    )  # fmt: skip
    return y
