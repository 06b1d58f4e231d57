"""Run MoE experts as two grouped matmuls, over the (row, expert) pairs from `routing.py`."""

import triton
import triton.language as tl
from torch import Tensor

from model.backends.base import Choices, ExpertOutputs
from model.backends.triton.activations import allocate_rounded
from model.backends.triton.card import Card, tuned_rows, wait_for_inputs
from model.backends.triton.matmuls import constants, operand, tuning_key
from model.backends.triton.offload import SplitExperts
from model.backends.triton.packing import Packed, Planes
from model.backends.triton.routing import Routes
from model.backends.triton.tile import STORE, accumulate, store
from model.backends.triton.tiles import expert_tiles


@triton.jit(do_not_specialize=["first_slot", "rows", "pairs_in_a_row", "epilogue"])
def _grouped_matmul(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tuple, y: tl.tensor, rounded: tl.tuple,
    lists: tl.tensor, counts: tl.tensor, experts: tl.tensor, first_slot: tl.tensor,
    rows: tl.tensor, pairs_in_a_row: tl.tensor, inputs: tl.tensor, half: tl.tensor,
    rest: tl.tensor, stride: tl.tensor, epilogue: tl.tensor,
    LAYOUT: tl.constexpr, BN: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr,
    RAGGED: tl.constexpr, STAGES: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is [output tiles, matrices]. Each program loops over all of its expert's pairs.

    It takes BM pairs at a time, and uses the smallest tile that fits for the remainder. If some
    experts are offloaded, `experts` names the one in each slot, and `weight` begins at
    `first_slot`.
    """
    wait_for_inputs()
    tile = tl.program_id(0)
    matrix = tl.program_id(1)
    expert = matrix if experts is None else tl.load(experts + first_slot + matrix)
    count = tl.load(counts + expert)
    done = 0
    for halvings in tl.static_range(3):
        if BM >> halvings >= 16:
            too_few = BM >> halvings + 1 if BM >> halvings > 16 and halvings < 2 else 0
            while count - done > too_few:
                place = done + tl.arange(0, BM >> halvings)
                pair = tl.load(lists + expert * rows + tl.minimum(place, count - 1))
                sums = accumulate(
                    x, x_scales, pair // pairs_in_a_row, weight, matrix, tile, half + rest, inputs,
                    0, inputs, LAYOUT, BN, BK, RAGGED, STAGES, PTX,
                )  # fmt: skip
                store(sums, y, rounded, pair, place < count, stride, tile, half, rest, epilogue)
                done += BM >> halvings


class TritonStack:
    """The same projection of all of a layer's experts, stacked for a grouped matmul."""

    def __init__(
        self, weight: Packed, card: Card, uses_ptx: bool, count: int, offloaded: int
    ) -> None:
        self.split = SplitExperts(weight.planes, count, offloaded, card) if offloaded else None
        self.weight = weight._replace(planes=self.split.resident) if self.split else weight
        self.card = card
        self.uses_ptx = uses_ptx

    def __call__(self, x: Tensor, routes: Routes, epilogue: int) -> Tensor:
        """Return one output row per (row, expert) pair. x has one row per token or per pair."""
        weight = self.weight
        card = self.card
        rows, active = routes.weights.shape
        expert_count = len(routes.counts)
        key, candidates = self.choices(rows, active / expert_count)[0]
        tile = card.tile(key, candidates)
        half = triton.cdiv(weight.outputs, 2)
        y = x.new_empty(rows * active, weight.outputs if epilogue == STORE else half)
        x_values, x_scales = operand(x, weight, tile, card, rows)
        rounded = None if epilogue == STORE else allocate_rounded(y, card, rows)
        pairs_in_a_row = len(y) // len(x)
        split = self.split

        def launch(planes: Planes, slots: range) -> None:
            card.launch(
                _grouped_matmul, [triton.cdiv(weight.outputs, tile.outputs), len(slots)], x_values,
                x_scales, planes, y, rounded, routes.lists, routes.counts,
                split.experts if split else None, slots.start, rows, pairs_in_a_row, weight.inputs,
                half, weight.outputs - half, y.stride(0), epilogue,
                *constants(weight, tile, self.uses_ptx), **card.options(tile.warps, tile.stages),
            )  # fmt: skip

        if resident_count := split.resident_count if split else expert_count:
            launch(weight.planes, range(resident_count))
        for planes, slots in split.fetch(routes.counts) if split else ():
            launch(planes, slots)
        return y

    def choices(self, rows: int, share: float) -> Choices:
        """`share` is the fraction of a pass's rows that an expert gets on average."""
        rows = tuned_rows(rows)
        key = tuning_key(self.weight, f"experts at {share:.3f}", rows, self.uses_ptx)
        return [(key, expert_tiles(self.weight, rows, share, self.card))]


@triton.jit
def weighted_sum(
    outputs: tl.tensor, weights: tl.tensor, row: tl.tensor, channel: tl.tensor, is_row: tl.tensor,
    WIDTH: tl.constexpr, ACTIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    sums = tl.zeros([row.shape[0], channel.shape[1]], tl.float32)
    for rank in tl.static_range(ACTIVE):
        pair = row * ACTIVE + rank
        output = tl.load(outputs + pair * WIDTH + channel, is_row & (channel < WIDTH), 0.0)
        sums += output.to(tl.float32) * (
            1.0 if weights is None else tl.load(weights + pair, is_row, 0.0)
        )
    return sums


@triton.jit(do_not_specialize=["rows"])
def _add_weighted(
    outputs: tl.tensor, weights: tl.tensor, residual: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, ACTIVE: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs()
    row = (tl.program_id(0) * 8 + tl.arange(0, 8)).to(tl.int64)[:, None]
    channel = (tl.program_id(1) * 128 + tl.arange(0, 128))[None, :]
    sums = weighted_sum(outputs, weights, row, channel, row < rows, WIDTH, ACTIVE)
    at = residual + row * WIDTH + channel
    inside = (row < rows) & (channel < WIDTH)
    sums += tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(at, sums.to(residual.dtype.element_ty), inside)


def add_weighted(routed: ExpertOutputs, residual: Tensor, card: Card) -> Tensor:
    rows, active, width = routed.outputs.shape
    grid = triton.cdiv(rows, 8), triton.cdiv(width, 128)
    card.launch(_add_weighted, grid, routed.outputs, routed.weights, residual, rows, width, active)
    return residual
