"""This is the matrix kernel for every format, with SwiGLU or the residual fused into it.

A tile holds outputs by rows, so that the weights, which are widened in registers, are the left
operand. Half of its outputs come from each half of the matrix, so a gate meets its up there.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from model.backends.triton.card import Card, arrives_last
from model.backends.triton.rows import gated, round_rows
from model.quant.groups import BITS
from model.quant.weights import QuantizedWeight, Weight, format_of

MOST_STEP_ROWS = 256  # beyond these a matmul is bound by arithmetic, and takes larger tiles
UNGATED, SILU, GELU = range(3)  # the kinds of gate
_GELU = tl.constexpr(GELU)


class Tile(NamedTuple):
    outputs: int
    rows: int
    inputs: int
    warps: int
    stages: int


STEP_TILES = {
    "none": Tile(64, 32, 64, 4, 4),
    "int8": Tile(64, 32, 128, 4, 4),
    "fp8": Tile(64, 32, 128, 4, 4),
    "int4": Tile(64, 32, 128, 4, 4),
    **dict.fromkeys(BITS, Tile(64, 32, 64, 4, 4)),
}
LARGE_TILES = {
    "int8": Tile(128, 128, 128, 8, 3),
    "fp8": Tile(128, 128, 64, 8, 3),
    "int4": Tile(128, 128, 64, 8, 3),
    **dict.fromkeys(BITS, Tile(128, 128, 64, 8, 3)),
}


class Packed(NamedTuple):
    """A weight is packed as the kernel reads it. Formats without groups stay as they are.

    int4's `codes` are [inputs / 64, outputs, 32], with input j of those 64 in byte j's low half and
    input j + 32 in its high half. Its `scales` are int32 [inputs / 32, outputs], each a bfloat16
    scale and offset. So a tile is contiguous, and each half of its bytes is one group.

    A grouped format's `codes` are [groups, outputs, 16], or 32 in q8. All its other words are in
    `scales`, int32 [words, outputs]: the factors, and then each group's pair and high bits.
    """

    format: str
    outputs: int
    inputs: int
    codes: Tensor
    scales: Tensor | None


def pack(weight: Weight, dtype: torch.dtype, card: Card) -> Packed:
    if format_of(weight) == "int8" and not card.has_tensor_cores:
        raise NotImplementedError("Triton cannot multiply int8 before sm_80")
    outputs, inputs = weight.shape
    if not isinstance(weight, QuantizedWeight):
        return Packed("none", outputs, inputs, weight.to(dtype), None)
    codes, scales = weight.codes, weight.scales
    if weight.offsets is not None:
        spare = -inputs % 64
        low, high = F.pad(codes, (0, spare // 2)).view(outputs, -1, 2, 16).transpose(0, 1).unbind(2)
        even, odd = low & 15 | high << 4, low >> 4 | high & 240
        codes = torch.stack([even, odd], 3).flatten(2).contiguous()
        pairs = torch.stack([scales, weight.offsets], 2).view(torch.int32)[..., 0]
        scales = F.pad(pairs, (0, spare // 32)).T.contiguous()
    elif weight.factors is not None:
        groups, size = codes.view(outputs, inputs // 32, -1), 32 if weight.format == "q8" else 16
        words = torch.cat([scales.view(torch.uint8), groups[..., size:]], 2).view(torch.int32)
        scales = torch.cat([weight.factors.view(torch.int32).flatten(1), words.flatten(1)], 1)
        codes, scales = groups[..., :size].transpose(0, 1).contiguous(), scales.T.contiguous()
    return Packed(format_of(weight), outputs, inputs, codes, scales)


@triton.jit
def tile_outputs(
    tile: tl.tensor, half: tl.tensor, outputs: tl.tensor, BN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Give a tile's outputs, and which of them exist."""
    lane = tl.arange(0, BN)
    within = tile * (BN // 2) + lane % (BN // 2)
    n = within + lane // (BN // 2) * half
    return n, (within < half) & (n < outputs)


@triton.jit
def add_group(
    sums: tl.tensor, x_rows: tl.tensor, m_live: tl.tensor, codes: tl.tensor, words: tl.tensor,
    n: tl.tensor, n_live: tl.tensor, height: tl.tensor, inputs: tl.tensor, group: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add the matmuls of one group in a grouped format, half of it at a time."""
    HIGH_WORDS: tl.constexpr = 2 if FORMAT == "q6" else 1 if FORMAT == "q5" else 0
    j, live = tl.arange(0, 16)[None, :], n_live & (0 * n + 32 * group < inputs)
    factors = words + group // 8 * 2 * height + n
    own = words + (2 * tl.cdiv(inputs, 256) + group * (1 + HIGH_WORDS)) * height + n
    pair = tl.load(own, live, 0)
    first = pair.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    second = (pair >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    first = (first * tl.load(factors, live, 0).to(tl.float32, bitcast=True))[:, None]
    second = (second * tl.load(factors + height, live, 0).to(tl.float32, bitcast=True))[:, None]
    at = codes + (group * height + n[:, None]) * (32 if FORMAT == "q8" else 16) + j
    both = tl.load(at, live[:, None], 0).to(tl.int32)
    for half in tl.static_range(2):
        if FORMAT == "q8":
            code = tl.load(at + 16, live[:, None], 0).to(tl.int32) if half else both
        else:
            code = both >> 4 * half & 15
        if FORMAT == "q5":
            high = tl.load(own + height, live, 0)[:, None]
            code |= (high >> (j % 4 * 8 + j // 4 + 4 * half) & 1) << 4
        if FORMAT == "q6":
            high = tl.load(own + (1 + half) * height, live, 0)[:, None]
            code |= (high >> (j % 4 * 8 + j // 4 * 2) & 3) << 4
        # These bits are the float 2 ** 23 + code, which needs no slow conversion.
        level = (code | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        if FORMAT == "fp4":  # as the float16 of 2 ** -14 of it
            bits = ((code & 7) << 9 | (code & 8) << 12).to(tl.uint16)
            w = bits.to(tl.float16, bitcast=True).to(tl.float32) * (
                16384 * (second if half else first)
            )
        elif FORMAT == "q6":
            w = (level - 32) * (second if half else first)
        else:
            w = level * first + second
        k = (32 * group + 16 * half + tl.arange(0, 16))[:, None]
        xs = tl.load(x_rows + k, m_live[None, :] & (k < inputs), 0.0)
        sums = tl.dot(w.to(xs.dtype), xs, sums, input_precision="ieee")
    return sums


@triton.jit
def accumulate(
    x: tl.tensor, m: tl.tensor, m_live: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    n: tl.tensor, n_live: tl.tensor, height: tl.tensor, inputs: tl.tensor, first: tl.tensor,
    stop: tl.tensor, FORMAT: tl.constexpr, BN: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Give [BN, BM]: rows `n` of a weight with `height` rows, times rows `m` of x, unscaled."""
    sums = tl.zeros([BN, BM], tl.int32 if FORMAT == "int8" else tl.float32)
    x_rows = x + m.to(tl.int64)[None, :] * inputs
    for start in range(first, stop, BK):
        if FORMAT == "int4":
            for part in tl.static_range(BK // 64):
                plane = (start // 64 + part) * height.to(tl.int64)
                at = codes + (plane + n[:, None]) * 32 + tl.arange(0, 32)[None, :]
                live = n_live & (0 * n + start + 64 * part < inputs)
                both = tl.load(at, live[:, None], 0).to(tl.int32)
                for half in tl.static_range(2):
                    pair = tl.load(scales + 2 * plane + half * height + n, live, 0)
                    scale = (pair << 16).to(tl.float32, bitcast=True)
                    offset = (pair & -65536).to(tl.float32, bitcast=True)
                    # These bits are the float 16 + code, which needs no slow conversion.
                    bits = (both << (19 - 4 * half)) & 0x780000 | 0x41800000
                    w = bits.to(tl.float32, bitcast=True) * scale[:, None]
                    w += (offset - 24 * scale)[:, None]
                    k = (start + 64 * part + 32 * half + tl.arange(0, 32))[:, None]
                    xs = tl.load(x_rows + k, m_live[None, :] & (k < inputs), 0.0)
                    sums = tl.dot(w.to(xs.dtype), xs, sums, input_precision="ieee")
        elif FORMAT != "none" and FORMAT != "int8" and FORMAT != "fp8":
            for part in tl.static_range(BK // 32):
                sums = add_group(
                    sums, x_rows, m_live, codes, scales, n, n_live, height.to(tl.int64), inputs,
                    start // 32 + part, FORMAT,
                )  # fmt: skip
        else:
            k = start + tl.arange(0, BK)
            at = codes + n.to(tl.int64)[:, None] * inputs + k[None, :]
            w = tl.load(at, n_live[:, None] & (k < inputs)[None, :], 0)
            xs = tl.load(x_rows + k[:, None], m_live[None, :] & (k < inputs)[:, None], 0)
            if FORMAT == "fp8":  # as the float16 of a 256th of it, since few cards have e4m3
                wide = w.to(tl.uint16)
                bits = ((wide & 127) << 7 | (wide & 128) << 8).to(tl.uint16)
                w = bits.to(tl.float16, bitcast=True).to(tl.float32).to(xs.dtype)
            sums = tl.dot(w, xs, sums, input_precision="ieee", out_dtype=sums.dtype)
    return sums


@triton.jit
def scaled(
    sums: tl.tensor, x_scales: tl.tensor, m: tl.tensor, m_live: tl.tensor, scales: tl.tensor,
    n: tl.tensor, n_live: tl.tensor, FORMAT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    result = sums.to(tl.float32)
    if FORMAT == "int8":
        result *= tl.load(scales + n, n_live, 0.0)[:, None]
        result *= tl.load(x_scales + m, m_live, 0.0)[None, :]
    if FORMAT == "fp8":
        result *= 256 * tl.load(scales + n, n_live, 0.0)[:, None]
    return result


@triton.jit
def write(
    result: tl.tensor, y: tl.tensor, m: tl.tensor, m_live: tl.tensor, tile: tl.tensor,
    half: tl.tensor, outputs: tl.tensor, gate_kind: tl.tensor, adds: tl.tensor, BN: tl.constexpr,
    BM: tl.constexpr,
) -> None:  # fmt: skip
    rows = m.to(tl.int64)[None, :]
    if gate_kind != 0:
        gate, up = tl.split(tl.permute(tl.reshape(result, [2, BN // 2, BM]), [1, 2, 0]))
        column = (tile * (BN // 2) + tl.arange(0, BN // 2))[:, None]
        values = gated(gate, up, gate_kind == _GELU).to(y.dtype.element_ty)
        tl.store(y + rows * half + column, values, m_live[None, :] & (column < half))
    else:
        n, n_live = tile_outputs(tile, half, outputs, BN)
        at, inside = y + rows * outputs + n[:, None], m_live[None, :] & n_live[:, None]
        if adds:
            result += tl.load(at, inside, 0.0).to(tl.float32)
        tl.store(at, result.to(y.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows", "gate_kind", "adds"])
def _matmul(
    x: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, scales: tl.tensor, y: tl.tensor,
    parts: tl.tensor, arrivals: tl.tensor, rows: tl.tensor, inputs: tl.tensor, outputs: tl.tensor,
    half: tl.tensor, gate_kind: tl.tensor, adds: tl.tensor, FORMAT: tl.constexpr, BN: tl.constexpr,
    BM: tl.constexpr, BK: tl.constexpr, MAY_SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    tile, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n, n_live = tile_outputs(tile, half, outputs, BN)
    each = tl.cdiv(inputs, BK * splits) * BK
    first, stop = split * each, tl.minimum(inputs, (split + 1) * each)
    sums = accumulate(
        x, m, m < rows, codes, scales, n, n_live, outputs, inputs, first, stop, FORMAT, BN, BM, BK
    )
    is_whole = splits == 1
    if MAY_SPLIT:
        if splits > 1:
            slot = tile * tl.num_programs(0) + tl.program_id(0)
            within = tl.arange(0, BN)[:, None] * BM + tl.arange(0, BM)[None, :]
            part = parts + slot * splits * BN * BM + within
            tl.store(part + split * BN * BM, sums.to(tl.int32, bitcast=True))
            is_whole = arrives_last(arrivals + slot, splits)
            if is_whole:
                sums = tl.zeros([BN, BM], sums.dtype)
                for other in range(splits):
                    words = tl.load(part + other * BN * BM, cache_modifier=".cg")
                    sums += words.to(sums.dtype, bitcast=True)
    if is_whole:
        result = scaled(sums, x_scales, m, m < rows, scales, n, n_live, FORMAT)
        write(result, y, m, m < rows, tile, half, outputs, gate_kind, adds, BN, BM)


class TritonLinear:
    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, card: Card) -> None:
        self.packed, self.card = pack(weight, dtype, card), card

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = x.new_empty(len(x), self.packed.outputs) if residual is None else residual
        return self._run(x, y, UNGATED, adds=residual is not None)

    def swiglu(self, x: Tensor, gelu: bool) -> Tensor:
        y = x.new_empty(len(x), self.packed.outputs // 2)
        return self._run(x, y, GELU if gelu else SILU, adds=False)

    def _run(self, x: Tensor, y: Tensor, gate_kind: int, adds: bool) -> Tensor:
        format_, outputs, inputs, codes, scales = self.packed
        rows, half, is_step = len(x), triton.cdiv(outputs, 2), len(x) <= MOST_STEP_ROWS
        is_small = is_step or not self.card.has_tensor_cores  # without which large tiles spill
        tile = (STEP_TILES if is_small else LARGE_TILES)[format_]
        grid = triton.cdiv(rows, tile.rows), triton.cdiv(half, tile.outputs // 2)
        # The splits ignore the rows, so that a step's sums have one order whatever its batch.
        splits = (
            min(self.card.splits(grid[1]), triton.cdiv(inputs, 4 * tile.inputs)) if is_step else 1
        )
        parts = self.card.parts(splits, grid[0] * grid[1] * tile.outputs * tile.rows)
        x, x_scales = round_rows(x) if format_ == "int8" else (x, None)
        _matmul[*grid, splits](
            x, x_scales, codes, scales, y, parts, self.card.arrivals, rows, inputs, outputs,
            half, gate_kind, int(adds), format_, *tile[:3], is_small,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return y


class CublasLinear:
    """Unquantized matmuls are left to cuBLAS, which can add the residual too."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.columns = weight.to(dtype).T

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return x @ self.columns if residual is None else residual.addmm_(x, self.columns)
