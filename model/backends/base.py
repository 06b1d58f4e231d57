"""This is all that the layers and the runner ask of a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from model.batch import Batch
from model.families.architecture import Experts
from model.quant.weights import Weight
from model.spans import Guide, Sampling


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Give x Wᵀ for x [rows, inputs], or add it to `residual` [rows, outputs] in place."""


class Table(Linear, Protocol):
    def rows(self, ids: Tensor) -> Tensor:
        """Give those rows of W, as [ids, inputs], so that a tied head is the embedding too."""


class Matmul(NamedTuple):
    """A matmul is one matrix kernel. `pack` lays a weight out as that kernel reads it."""

    name: str
    pack: Callable[[Any], Linear]


class Row(NamedTuple):
    """A sampler needs this much to know of each row of logits."""

    sampling: Sampling
    position: int
    step: int
    target: int | None = None


class Sampler(Protocol):
    def __call__(self, logits: Tensor, rows: Sequence[Row], guide: Guide | None = None) -> Tensor:
        """Consume logits [rows, vocabulary], and give float32 [rows, fields of Prediction]."""


class BatchSampler(Protocol):
    def __call__(self, logits: Tensor, batch: Batch, first: int, out: Tensor) -> None:
        """Sample the batch's wanted rows from `first` on, into those rows of `out`."""


class Routing(NamedTuple):
    shape: Experts
    router: Tensor  # float32 [experts, width]
    bias: Tensor | None = None  # float32 [experts]
    gains: Tensor | None = None  # float32 [experts], which multiply their weights
    gelu: bool = False  # as for `Backend.swiglu`


class Backend(Protocol):
    """All tensors are contiguous, and on the back end's device. `qkv` is always
    [rows, heads + 2 * kv_heads, head_size], and `cache` is one layer of the `KVCache`.
    """

    name: str
    matmuls: dict[str, Matmul]  # the one in use for each format
    reads_pages_in_place: bool  # so that one graph serves page tables of any length
    is_batch_invariant: bool  # whether a row gives the same bits in any batch
    can_capture_experts: bool  # whether routing never waits for the host

    def candidates(self, format_: str) -> list[Matmul]:
        """Give its matmuls for weights in that format, the likeliest to win first."""

    def quantize(self, weight: Tensor, format_: str, importance: Tensor | None = None) -> Weight:
        """Do as `model.quant.quantizer.quantize`, for this back end's device."""

    def linear(self, weight: Weight) -> Linear:
        """Repack a weight [outputs, inputs]."""

    def table(self, weight: Weight) -> Table:
        """Repack a weight so that its rows can still be read. Only the native one takes groups."""

    def stack(self, weight: Weight, count: int) -> Any:
        """Repack the weights of `count` experts, which are stacked by rows, for `experts`."""

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Give the RMS norm of x [rows, width], times `weight` [width]."""

    def swiglu(self, x: Tensor, gate_up: Linear, gelu: bool = False) -> Tensor:
        """Give silu(gate) * up, or the like with tanh GELU, from the halves of `gate_up(x)`."""

    def rope(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        norms: Tensor | None,
        eps: float,
        batch: Batch,
        cache: Tensor,
    ) -> None:
        """Norm and rotate the queries and keys in place, and store the K/V that are kept.

        `cos_sin` is float32 [positions, 2, rotated channels / 2]. `norms` is [2 * head_size], for
        the queries and then the keys, or has a third part with which the values are normed too.
        """

    def attention(
        self,
        qkv: Tensor,
        batch: Batch,
        cache: Tensor,
        window: int = 0,
        only_wanted: bool = False,
        scale: float | None = None,
    ) -> Tensor:
        """Give the attention output [rows, heads * head_size].

        With a `window`, a row sees only `window - 1` positions before its block. With
        `only_wanted`, the other rows of the result may hold anything. With no `scale`, the scores
        are divided by the root of the head's size.
        """

    def experts(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: Any,
        down: Any,
        residual: Tensor,
        routed: Tensor | None = None,
    ) -> Tensor:
        """Add the weighted outputs of each row's experts to `residual` [rows, width], in place.

        The router reads x, or else `routed`.
        """

    def sampler(self, banned: Sequence[int], softcap: float = 0.0) -> Sampler:
        """Give a sampler for which `banned` ids are no candidates, but count in probabilities.

        With a `softcap` it serves a model that conditions itself. The logits are first capped, and
        divided by the row's `schedule_temperature`. A prediction has the likeliest token beside the sample, and
        the logits are left as probabilities.
        """

    def batch_sampler(
        self, banned: Sequence[int], vocab_size: int, softcap: float = 0.0
    ) -> BatchSampler | None:
        """Give the like of `sampler` that a graph can hold, if there is one. It takes no guide."""
