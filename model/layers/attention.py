"""Self-attention over a packed batch. Rows of different spans never attend to each other."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from model.backends.base import Backend, Linear
from model.batch import Batch


@dataclass(frozen=True)
class Attention:
    backend: Backend
    qkv: Linear
    out: Linear
    cos_sin: Tensor  # [context, 2, rotated channels / 2]
    qkv_bias: Tensor | None = None
    qk_norms: Tensor | None = None  # [2 * head_size], for the queries and then the keys
    eps: float = 0.0
    query_growth: tuple[float, int] | None = None  # as in `Architecture`

    def __call__(
        self, x: Tensor, residual: Tensor, batch: Batch, cache: Tensor, only_wanted: bool = False
    ) -> Tensor:
        """Add the attention output to `residual`. Both it and `x` are [rows, width].

        With `only_wanted`, return only the wanted rows.
        """
        qkv = self.project(x, batch, cache)
        output = self.backend.attention(qkv, batch, cache, 0, only_wanted)
        if only_wanted:
            output = output.index_select(0, batch.wanted)
            residual = residual.index_select(0, batch.wanted)
        return self.out(output, residual)

    def project(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        """Return Q, K and V after RoPE, and write K/V to the cache for spans that set `keep`."""
        qkv = self.qkv(x)
        if self.qkv_bias is not None:
            qkv += self.qkv_bias
        qkv = qkv.view(x.shape[0], -1, cache.shape[2])
        self.backend.rope(qkv, self.cos_sin, self.qk_norms, self.eps, batch, cache)
        if self.query_growth:
            if "query gains" not in batch.memo:
                beta, length = self.query_growth
                gains = 1 + beta * (batch.positions // length).float().log1p()
                batch.memo["query gains"] = gains.to(qkv.dtype)[:, None, None]
            qkv[:, : -len(cache)].mul_(batch.memo["query gains"])
        return qkv
