"""RoPE, fused with the per-head norms and the write to the KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from model.backends.triton.card import Card, wait_for_inputs
from model.batch import Batch
from model.spans import SINK_PAGE

_VALUES_PER_PROGRAM = 2048
_SINK = tl.constexpr(SINK_PAGE)


@triton.jit(
    do_not_specialize=["count", "pages", "context"],
    do_not_specialize_on_alignment=["positions", "slot_mapping"],
)
def _rope(
    qkv: tl.tensor, cos_sin: tl.tensor, norms: tl.tensor, positions: tl.tensor,
    slot_mapping: tl.tensor, cache: tl.tensor, count: tl.tensor, pages: tl.tensor,
    context: tl.tensor, eps: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, EACH: tl.constexpr,
    NORMED: tl.constexpr,
) -> None:  # fmt: skip
    """Each program handles EACH heads. `count` is the number of heads over all rows."""
    wait_for_inputs()
    index = (tl.program_id(0) * EACH + tl.arange(0, EACH))[:, None]
    row = index // (HEADS + 2 * KV_HEADS)
    head = index % (HEADS + 2 * KV_HEADS)
    page = tl.load(slot_mapping + row, index < count, _SINK)
    position = tl.minimum(tl.load(positions + row, index < count, 0), context - 1)
    channel = tl.arange(0, BLOCK)[None, :]
    partner = (channel + HALF) % (2 * HALF)
    inside = (index < count) & (channel < SIZE)
    is_value = head >= HEADS + KV_HEADS
    rotates = inside & (channel < 2 * HALF) & ~is_value
    own = qkv + index.to(tl.int64) * SIZE
    x = tl.load(own + channel, inside, 0.0).to(tl.float32)
    other = tl.load(own + partner, rotates, 0.0).to(tl.float32)
    angle = cos_sin + position * 2 * HALF + channel % HALF
    cos = tl.load(angle, rotates, 1.0)
    sin = tl.load(angle + HALF, rotates, 0.0)
    if norms is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
        part = tl.where(is_value, 2, tl.where(head >= HEADS, 1, 0))
        gains = norms + part * SIZE
        gain = tl.load(gains + channel, inside & (part < NORMED), 0.0).to(tl.float32)
        x = tl.where(part < NORMED, x * factor * gain, x)
        other *= factor * tl.load(gains + partner, rotates, 0.0).to(tl.float32)
    result = (x * cos + tl.where(channel < HALF, -other, other) * sin).to(qkv.dtype.element_ty)
    tl.debug_barrier()  # another thread may still need this channel's old value
    tl.store(own + channel, result, inside if NORMED > 2 else inside & ~is_value)
    is_kept = inside & (head >= HEADS) & (page != _SINK)
    tl.store(cache + ((head - HEADS).to(tl.int64) * pages + page) * SIZE + channel, result, is_kept)


def rope(
    qkv: Tensor,
    cos_sin: Tensor,
    norms: Tensor | None,
    eps: float,
    batch: Batch,
    cache: Tensor,
    card: Card,
) -> None:
    rows, all_heads, size = qkv.shape
    cache_heads, pages, _ = cache.shape
    context, _, half = cos_sin.shape
    block = triton.next_power_of_2(size)
    count = rows * all_heads
    heads_per_program = max(1, _VALUES_PER_PROGRAM // block)
    heads = all_heads - cache_heads
    kv_heads = cache_heads // 2
    norm_count = 0 if norms is None else len(norms) // size
    card.launch(
        _rope, [triton.cdiv(count, heads_per_program)], qkv, cos_sin, norms, batch.positions,
        batch.slot_mapping, cache, count, pages, context, eps, heads, kv_heads, size, half, block,
        heads_per_program, norm_count, num_warps=4,
    )  # fmt: skip
