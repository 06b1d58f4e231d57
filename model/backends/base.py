"""The interface through which the layers and the runner use a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from model.batch import Batch
from model.families.architecture import Experts
from model.quant.weights import Weight
from model.sampling import Chunk, Head, Samples

# What there is to autotune: pairs of a tuning key and its candidate tiles.
Choices = Sequence[tuple[str, Sequence[Any]]]


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return x Wᵀ for x [rows, inputs], or add it to `residual` [rows, outputs] in place."""


class EmbeddingTable(Linear, Protocol):
    def rows(self, ids: Tensor) -> Tensor:
        """Look up rows of W, as [ids, inputs], so that a tied LM head can be the embedding."""


class Matmul(NamedTuple):
    """A matmul kernel. `pack` converts a weight to the layout that the kernel reads."""

    name: str
    pack: Callable[[Any], Linear]
    is_reference: bool = False  # True for the slow reference kernel, which defines the format


class Sampler(Protocol):
    # True if the sampler reads its settings from the batch and does not modify the logits, which
    # CUDA graph capture requires. Otherwise it reads `chunk.parts`, and may overwrite the logits.
    is_on_device: bool

    def __call__(self, logits: Tensor, batch: Batch | None, chunk: Chunk) -> Samples:
        """Adjust and sample a chunk's logits [rows, vocabulary]."""


class ExpertOutputs(NamedTuple):
    """The outputs of each row's experts, left unsummed so that the next kernel can fuse the sum."""

    outputs: Tensor  # [rows, active, width]
    weights: Tensor | None  # float32 [rows, active], or None if `outputs` is already summed


class Routing(NamedTuple):
    shape: Experts
    router: Tensor  # float32 [experts, width]
    bias: Tensor | None = None  # float32 [experts]
    gains: Tensor | None = None  # float32 [experts], a multiplier for each routing weight
    gelu: bool = False  # as for `Backend.swiglu`


class Backend(Protocol):
    """The operations of a forward pass.

    All tensors are contiguous and on the back end's device. `qkv` is always [rows, heads + 2 *
    kv_heads, head_size], and `cache` is one layer of the `KVCache`.
    """

    name: str
    matmuls: dict[str, Matmul]  # the kernel in use for each base format
    is_batch_invariant: bool  # whether a row gives the same bits in any batch
    # Whether a pass can be captured in a CUDA graph. If so, it must not read spans on the host.
    is_capturable: bool

    def candidates(self, format_: str) -> list[Matmul]:
        """Return the matmul kernels for a weight format, with the probable fastest first."""

    def quantize(self, weight: Tensor, format_: str, importance: Tensor | None = None) -> Weight:
        """Quantize like `model.quant.quantizer.quantize`, for this back end's device."""

    def linear(self, weight: Weight) -> Linear:
        """Repack a weight [outputs, inputs]."""

    def matmul_into(self, linear: Linear, x: Tensor, out: Tensor) -> Tensor:
        """Store `linear(x)` in `out`, which may be a column slice of a wider tensor."""

    def table(self, weight: Weight) -> EmbeddingTable:
        """Repack an unquantized or grouped weight for both embedding lookups and matmuls.

        Except in the native back end, the result also has `transposed(x)`, which returns x W.
        """

    def stack(self, weight: Weight, count: int, offloaded: int = 0) -> Any:
        """Repack the weights of `count` experts, which are stacked by rows, for `experts`.

        `offloaded` of them stay in the host's memory.
        """

    def as_input(self, x: Tensor) -> Tensor:
        """Prepare x as a matmul input, as if one of this back end's kernels had produced it."""

    def attention_choices(self, qkv: Tensor, cache: Tensor) -> Choices:
        """Return the tuning keys and candidate tiles for attention at these shapes."""

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Return the RMS norm of x [rows, width], times `weight` [width]."""

    def add_and_norm(
        self, residual: Tensor, branch: Tensor, weights: Tensor, eps: float
    ) -> list[Tensor]:
        """Add the norm of `branch` to `residual` in place, and return several norms of the sum.

        `weights` is [1 + norms, width]: the branch's norm weight, then one for each result.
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
        """Finish a layer that has both a dense MLP and experts, and return the next layer's input.

        In place, residual = (residual + norm(norm(dense) + norm(routed))) * scalars[kinds].
        `weights` [3, width] holds the weights of the dense, the routed and the outer norm. The
        result is the new residual, normalized with `next_weight`.
        """

    def swiglu(self, x: Tensor, gate_up: Linear, gelu: bool = False) -> Tensor:
        """Return silu(gate) * up, from the halves of `gate_up(x)`. `gelu` selects tanh GELU."""

    def rope(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        norms: Tensor | None,
        eps: float,
        batch: Batch,
        cache: Tensor,
    ) -> None:
        """Apply QK norm and RoPE in place, and write K/V to the cache for spans that keep them.

        `cos_sin` is float32 [positions, 2, rotated channels / 2]. `norms` is [2 * head_size]: the
        query weights, then the key weights. If it has a third part, the values are normalized too.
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
        """Return the attention output [rows, heads * head_size].

        With a `window`, a row sees only `window - 1` positions before its block. With
        `only_wanted`, the output is undefined for rows whose logits are not wanted. `scale`
        defaults to 1 / sqrt(head_size).
        """

    def experts(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: Any,
        down: Any,
        residual: Tensor,
        router_input: Tensor | None = None,
        live: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Add the weighted outputs of each row's experts to `residual` [rows, width], in place.

        The router reads `router_input` if given, and otherwise x. `live` [1] counts the real rows,
        and the rest are padding. A router that selects experts per block needs `positions` [rows]:
        a block begins at each multiple of the block size.
        """

    def expert_outputs(
        self,
        x: Tensor,
        routing: Routing,
        gate_up: Any,
        down: Any,
        router_input: Tensor,
        live: Tensor,
    ) -> ExpertOutputs:
        """Run the experts like `experts`, but return their outputs for `merge_branches`."""

    def sampler(self, head: Head, max_rows: int) -> Sampler:
        """Return a sampler for chunks of up to `max_rows`."""
