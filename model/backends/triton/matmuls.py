"""The dense matmul for every weight format, with a fused gated activation or residual add."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.backends.base import Choices
from model.backends.triton import tied
from model.backends.triton.activations import allocate_rounded, round_groups, round_rows
from model.backends.triton.card import (
    TUNED_ROWS,
    Card,
    sum_splits,
    tuned_rows,
    wait_for_inputs,
)
from model.backends.triton.packing import Packed
from model.backends.triton.tile import ADD, GELU_GATE, SILU_GATE, STORE, accumulate, gated, store
from model.backends.triton.tiles import CUBLAS, MatmulTile, dense_tiles, transposed_tiles


@triton.jit(do_not_specialize=["rows", "epilogue"])
def _matmul(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tuple, y: tl.tensor, rounded: tl.tuple,
    partial_sums: tl.tensor, arrivals: tl.tensor, rows: tl.tensor, inputs: tl.tensor,
    half: tl.tensor, rest: tl.tensor, stride: tl.tensor, epilogue: tl.tensor, LAYOUT: tl.constexpr,
    BN: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr, RAGGED: tl.constexpr,
    STAGES: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is [row tiles, output tiles, split-K slices]."""
    wait_for_inputs()
    row = tl.program_id(0) * BM + tl.arange(0, BM)
    tile = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    steps = tl.cdiv(inputs, BK)
    first = split * steps // splits * BK
    stop = tl.minimum((split + 1) * steps // splits * BK, inputs)
    sums = accumulate(
        x, x_scales, tl.minimum(row, rows - 1), weight, tl.zeros([], tl.int32), tile, half + rest,
        inputs, first, stop, LAYOUT, BN, BK, RAGGED, STAGES, PTX,
    )  # fmt: skip
    sums, is_whole = sum_splits(sums, partial_sums, arrivals)
    if is_whole:
        store(sums, y, rounded, row, row < rows, stride, tile, half, rest, epilogue)


@triton.jit(do_not_specialize=["rows", "is_gelu"])
def _swiglu(
    gate_up: tl.tensor, y: tl.tensor, rows: tl.tensor, width: tl.tensor, is_gelu: tl.tensor
) -> None:
    wait_for_inputs()
    row = (tl.program_id(0) * 8 + tl.arange(0, 8)).to(tl.int64)[:, None]
    channel = (tl.program_id(1) * 256 + tl.arange(0, 256))[None, :]
    at = gate_up + row * 2 * width + channel
    inside = (row < rows) & (channel < width)
    gate = tl.load(at, inside, 0.0).to(tl.float32)
    up = tl.load(at + width, inside, 0.0).to(tl.float32)
    result = gated(gate, up, is_gelu != 0)
    tl.store(y + row * width + channel, result.to(y.dtype.element_ty), inside)


def swiglu(gate_up: Tensor, y: Tensor, gelu: bool, card: Card) -> Tensor:
    """Apply the gated activation in a separate kernel, for a matmul that cannot fuse it."""
    rows, width = y.shape
    grid = triton.cdiv(rows, 8), triton.cdiv(width, 256)
    card.launch(_swiglu, grid, gate_up, y, rows, width, int(gelu))
    return y


class Operand(NamedTuple):
    values: Tensor
    scales: Tensor | None  # if the values are int8


def operand(x: Tensor, weight: Packed, tile: MatmulTile, card: Card, pass_rows: int) -> Operand:
    """Return the activations for this tile, quantized to int8 if it needs that."""
    if weight.format == "int8":
        return Operand(*round_rows(x, card))
    if tile.rounds:
        return Operand(*round_groups(x, card, pass_rows))
    return Operand(x, None)


def constants(weight: Packed, tile: MatmulTile, uses_ptx: bool) -> tuple[object, ...]:
    """Return the constexpr arguments that end both `_matmul` and `_grouped_matmul`."""
    is_ragged = weight.inputs % tile.inputs > 0
    return weight.layout, tile.outputs, tile.rows, tile.inputs, is_ragged, tile.stages, uses_ptx


def tuning_key(weight: Packed, kind: str, rows: int, uses_ptx: bool) -> str:
    key = f"{weight.format} {kind}, {weight.outputs}x{weight.inputs}, {rows} rows"
    return key if uses_ptx else f"{key}, without PTX"


class TritonLinear:
    def __init__(self, weight: Packed, card: Card, uses_ptx: bool) -> None:
        self.weight = weight
        self.card = card
        self.uses_ptx = uses_ptx
        self._choices: dict[int, Choices] = {}

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is not None:
            return self._run(x, residual, ADD)
        return self._run(x, x.new_empty(len(x), self.weight.outputs), STORE)

    def into(self, x: Tensor, out: Tensor) -> Tensor:
        """Store the result in `out`, which may be a column slice of a wider tensor."""
        return self._run(x, out, STORE)

    def swiglu(self, x: Tensor, gelu: bool) -> Tensor:
        y = x.new_empty(len(x), self.weight.outputs // 2)
        return self._run(x, y, GELU_GATE if gelu else SILU_GATE)

    def rows(self, ids: Tensor) -> Tensor:
        if self.weight.format == "none":
            return self.weight.planes.codes.index_select(0, ids)
        return tied.look_up(self.weight, ids, self.card)

    def transposed(self, x: Tensor) -> Tensor:
        if self.weight.format == "none":
            return x @ self.weight.planes.codes
        key, candidates = self.transposed_choices(len(x))[0]
        tile = self.card.tile(key, candidates)
        return tied.transposed_matmul(self.weight, x, tile, self.card, self.uses_ptx)

    def transposed_choices(self, rows: int) -> Choices:
        if self.weight.format == "none":
            return []
        rows = tuned_rows(rows)
        key = tuning_key(self.weight, "transposed matmul", rows, self.uses_ptx)
        return [(key, transposed_tiles(self.weight, rows, self.card))]

    def choices(self, rows: int) -> Choices:
        rows = tuned_rows(rows)
        if rows not in self._choices:
            key = tuning_key(self.weight, "matmul", rows, self.uses_ptx)
            self._choices[rows] = [(key, dense_tiles(self.weight, rows, self.card))]
        return self._choices[rows]

    def _run(self, x: Tensor, y: Tensor, epilogue: int) -> Tensor:
        weight = self.weight
        card = self.card
        rows = len(x)
        key, candidates = self.choices(rows)[0]
        tile = card.tile(key, candidates)
        if tile == CUBLAS:
            return self._in_cublas(x, y, epilogue)
        row_tiles = triton.cdiv(rows, tile.rows)
        output_tiles = triton.cdiv(weight.outputs, tile.outputs)
        tiles = row_tiles * output_tiles
        splits = tile.splits if rows <= TUNED_ROWS[-1] else 1  # more rows fill the GPU anyway
        words = tiles * splits * tile.outputs * tile.rows if splits > 1 else 0
        half = triton.cdiv(weight.outputs, 2)
        x_values, x_scales = operand(x, weight, tile, card, rows)
        rounded = allocate_rounded(y, card, rows) if epilogue >= SILU_GATE else None
        card.launch(
            _matmul, [row_tiles, output_tiles, splits], x_values, x_scales, weight.planes, y,
            rounded, card.partial_sums(words), card.arrivals, rows, weight.inputs, half,
            weight.outputs - half, y.stride(0), epilogue, *constants(weight, tile, self.uses_ptx),
            **card.options(tile.warps, tile.stages),
        )  # fmt: skip
        return y

    def _in_cublas(self, x: Tensor, y: Tensor, epilogue: int) -> Tensor:
        transposed = self.weight.planes.codes.T
        if epilogue == ADD:
            return y.addmm_(x, transposed)
        if epilogue == STORE:
            return torch.mm(x, transposed, out=y)
        return swiglu(x @ transposed, y, epilogue == GELU_GATE, self.card)
