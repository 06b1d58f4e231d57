"""Attention in torch gathers each span's pages, and lays its fresh K/V over them."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model.batch import Batch


class _Group(NamedTuple):
    """A group is spans of one shape, which a single call attends for."""

    rows: slice
    spans: int
    pages: Tensor | None  # [spans * keys]; None if every key is fresh
    own: Tensor  # [rows]: where among those keys each row's fresh K/V go
    mask: Tensor | None  # [spans, 1, rows of a span * fold, keys]


def attention(qkv: Tensor, batch: Batch, cache: Tensor, window: int, scale: float | None) -> Tensor:
    kv_heads, size = len(cache) // 2, qkv.shape[2]
    heads = qkv.shape[1] - 2 * kv_heads
    # Heads that share K/V become more rows, because CUDA's masked kernel has no GQA.
    fold = heads // kv_heads if batch.padding or qkv.is_cuda else 1
    if (groups := batch.memo.get(("groups", window, fold))) is None:
        groups = batch.memo["groups", window, fold] = _groups(batch, window, fold, qkv.dtype)

    outputs = []
    for rows, spans, pages, own, mask in groups:
        queries, kv = qkv[rows, :heads], qkv[rows, heads:].transpose(0, 1)
        if pages is not None:
            kv = cache.index_select(1, pages).index_copy_(1, own, kv)
        keys, values = kv.view(2, kv_heads, spans, -1, size).transpose(1, 2).unbind()
        queries = queries.view(spans, -1, heads // fold, fold, size).transpose(1, 2).flatten(2, 3)
        output = F.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=heads // fold != kv_heads
        )
        outputs.append(output.unflatten(2, (-1, fold)).transpose(1, 2).reshape(-1, heads * size))
    return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs)


def _groups(batch: Batch, window: int, fold: int, dtype: torch.dtype) -> list[_Group]:
    device = batch.pages.device

    def mask(rows: slice, spans: int, keys: int) -> Tensor:
        def by_query(column: Tensor) -> Tensor:
            return column[rows, None].expand(-1, fold).reshape(spans, 1, -1, 1)

        positions = torch.arange(keys, device=device)
        hidden = positions >= by_query(batch.kv_end)
        if window:
            hidden |= positions <= by_query(batch.block_start) - window
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)

    if batch.padding:
        spans, _, keys = batch.padding
        tables = torch.arange(0, spans * keys, keys, device=device)
        own = (batch.positions.view(spans, -1) + tables[:, None]).flatten()
        every = batch.pages[batch.extents[0].table :][: spans * keys]
        return [_Group(slice(None), spans, every, own, mask(slice(None), spans, keys))]
    groups = []
    for span in batch.extents:
        rows = slice(span.row, span.row + span.rows)
        pages = batch.pages[span.table : span.table + span.keys] if span.rows < span.keys else None
        hidden = mask(rows, 1, span.keys) if span.is_masked or window else None
        groups.append(_Group(rows, 1, pages, batch.positions[rows], hidden))
    return groups
