"""Paged attention in torch: gather each span's cached K/V, then overlay its fresh K/V."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model.batch import Batch, Extent


class _Keys(NamedTuple):
    """Where the keys of one span are, and which of them each of its queries sees."""

    rows: slice
    pages: Tensor | None  # None if every key is fresh
    fresh_positions: Tensor  # [rows]: the key index of each row's fresh K/V
    mask: Tensor | None  # [1, 1, rows * fold, keys]


def attention(qkv: Tensor, batch: Batch, cache: Tensor, window: int, scale: float | None) -> Tensor:
    kv_heads = len(cache) // 2
    size = qkv.shape[2]
    heads = qkv.shape[1] - 2 * kv_heads
    # Query heads that share K/V are folded into rows, because CUDA's masked kernel has no GQA.
    fold = heads // kv_heads if qkv.is_cuda else 1
    if (spans := batch.memo.get(("keys", window, fold))) is None:
        spans = [_keys_of(extent, batch, window, fold, qkv.dtype) for extent in batch.extents]
        batch.memo["keys", window, fold] = spans

    outputs = []
    for rows, pages, fresh_positions, mask in spans:
        kv = qkv[rows, heads:].transpose(0, 1)
        if pages is not None:
            kv = cache.index_select(1, pages).index_copy_(1, fresh_positions, kv)
        keys, values = kv.view(2, 1, kv_heads, -1, size).unbind()
        queries = qkv[rows, :heads].view(1, -1, heads // fold, fold, size).transpose(1, 2)
        output = F.scaled_dot_product_attention(
            queries.flatten(2, 3),
            keys,
            values,
            mask,
            scale=scale,
            enable_gqa=heads // fold != kv_heads,
        )
        outputs.append(output.unflatten(2, (-1, fold)).transpose(1, 2).reshape(-1, heads * size))
    return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs)


def _keys_of(extent: Extent, batch: Batch, window: int, fold: int, dtype: torch.dtype) -> _Keys:
    rows = slice(extent.row, extent.row + extent.rows)
    pages = None
    if extent.rows < extent.keys:
        pages = batch.tables[extent.table : extent.table + extent.keys]
    if not extent.is_masked and not window:
        return _Keys(rows, pages, batch.positions[rows], None)

    def by_query(column: Tensor) -> Tensor:
        return column[rows, None].expand(-1, fold).reshape(1, 1, -1, 1)

    positions = torch.arange(extent.keys, device=batch.tables.device)
    is_masked_out = positions >= by_query(batch.kv_end)
    if window:
        is_masked_out |= positions <= by_query(batch.block_start) - window
    mask = torch.zeros_like(is_masked_out, dtype=dtype).masked_fill_(is_masked_out, -torch.inf)
    return _Keys(rows, pages, batch.positions[rows], mask)
