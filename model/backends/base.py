"""This is all that the layers and the runner ask of a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from model.batch import Batch
from model.families.architecture import Experts
from model.quant.weights import Weight
from model.sampling import Chunk, Head, Samples

# Each key under which a tile is tuned, with the tiles to choose from.
Choices = Sequence[tuple[str, Sequence[Any]]]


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
    is_plain: bool = False  # the reference, which defines the format and is slow


class Sampler(Protocol):
    # Whether it reads its settings from the batch and leaves the logits as they are. Only then can
    # a graph hold it. Otherwise it reads the chunk's parts, and consumes the logits.
    is_on_device: bool

    def __call__(self, logits: Tensor, batch: Batch | None, chunk: Chunk) -> Samples:
        """Adjust and sample a chunk's logits [rows, vocabulary]. Constraints are ignored."""


class ExpertOutputs(NamedTuple):
    """The outputs of each row's experts, which the next operation may add up for itself."""

    outputs: Tensor  # [rows, active, width]
    weights: Tensor | None  # float32 [rows, active], or None if `outputs` is their one sum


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
    matmuls: dict[str, Matmul]  # the one in use for each base format
    is_batch_invariant: bool  # whether a row gives the same bits in any batch
    is_capturable: bool  # whether a graph can hold a pass, whose spans it then cannot know

    def candidates(self, format_: str) -> list[Matmul]:
        """Give its matmuls for weights in that format, the likeliest to win first."""

    def quantize(self, weight: Tensor, format_: str, importance: Tensor | None = None) -> Weight:
        """Do as `model.quant.quantizer.quantize`, for this back end's device."""

    def linear(self, weight: Weight) -> Linear:
        """Repack a weight [outputs, inputs]."""

    def matmul_into(self, linear: Linear, x: Tensor, out: Tensor) -> Tensor:
        """Store `linear(x)` in `out`, which may be some columns of a wider tensor."""

    def table(self, weight: Weight) -> Table:
        """Repack a weight so that its rows can still be read. Only the native one takes groups."""

    def stack(self, weight: Weight, count: int) -> Any:
        """Repack the weights of `count` experts, which are stacked by rows, for `experts`."""

    def as_input(self, x: Tensor) -> Tensor:
        """Return x as one of this back end's own kernels would hand it to a matmul."""

    def attention_choices(self, qkv: Tensor, cache: Tensor) -> Choices:
        """Return what there is to tune in attention at these shapes."""

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Give the RMS norm of x [rows, width], times `weight` [width]."""

    def add_and_norm(
        self, residual: Tensor, branch: Tensor, weights: Tensor, eps: float
    ) -> list[Tensor]:
        """Add the norm of `branch` to `residual` in place, and return several norms of the sum.

        `weights` [1 + norms, width] has that of the branch first.
        """

    def merge_branches(
        self,
        residual: Tensor,
        dense: Tensor,
        routed: ExpertOutputs,
        weights: Tensor,
        scalars: Tensor,
        kinds: Tensor,
        next_weight: Tensor,
        eps: float,
    ) -> Tensor:
        """End a layer that has a dense MLP beside its experts, and return the next one's input.

        In place, residual = (residual + norm(norm(dense) + norm(routed))) * scalars[kinds], where
        `weights` [3, width] are those of the dense, the routed and the outer norm. The result is
        the norm of that, with `next_weight`.
        """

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
        live: Tensor | None = None,
    ) -> Tensor:
        """Add the weighted outputs of each row's experts to `residual` [rows, width], in place.

        The router reads x, or else `routed`. Rows from `live` [1] on are padding.
        """

    def expert_outputs(
        self, x: Tensor, routing: Routing, gate_up: Any, down: Any, routed: Tensor, live: Tensor
    ) -> ExpertOutputs:
        """Do as `experts`, for `merge_branches`."""

    def sampler(self, head: Head, most_rows: int) -> Sampler:
        """Return a sampler for chunks of up to `most_rows`."""
