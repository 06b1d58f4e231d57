"""Estimate the memory that a plan needs, before any of its weights are downloaded."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from model.backends.layouts import native_row_bytes, packed_row_bytes, staged_experts
from model.families.architecture import Kind
from model.quant.weights import plain_row_bytes
from model.runtime.plan import Plan
from model.runtime.runner import BYTES_PER_HOST_LOGIT, MAX_HOST_LOGITS
from model.spans import PAGES_PER_WINDOW_PAGE, PREFILL_CHUNK

# The bounds on the rows per pass that a GPU reserves memory for.
MIN_ROWS = 1024
MAX_ROWS = 4096
# GPU memory outside torch's tensors: cuBLAS workspaces, lazily loaded kernels, CUDA graph metadata
# and allocator fragmentation.
GPU_RESERVE = 400_000_000
_CPU_HEADROOM = 1.05  # a factor on the weights, to cover activations and a minimal cache


@dataclass(frozen=True)
class Footprint:
    plan: Plan

    @cached_property
    def _bytes_by_parameter(self) -> list[tuple[Kind, int]]:
        sizes = []
        for kind, tensors in self.plan.parameters.values():
            total = 0
            for name, shape in tensors.items():
                inputs = shape[0] if kind == "transposed_embedding" else shape[-1]
                row_bytes = self._row_bytes(kind, self.plan.format_of(kind, name), inputs)
                total += math.prod(shape) // inputs * row_bytes
            sizes.append((kind, total))
        return sizes

    @cached_property
    def _expert_bytes(self) -> list[int]:
        """The size of one expert in each stack."""
        experts = self.plan.architecture.experts
        stacks = (size for kind, size in self._bytes_by_parameter if kind == "experts")
        return [size // experts.count for size in stacks] if experts else []

    @property
    def offloaded_bytes(self) -> int:
        """The size of the experts that stay in the host's memory."""
        return self.plan.offloaded_experts * sum(self._expert_bytes)

    @property
    def staging_bytes(self) -> int:
        """The GPU buffer that offloaded experts are copied to."""
        offloaded = self.plan.offloaded_experts
        return max(
            (size * staged_experts(size, offloaded) for size in self._expert_bytes), default=0
        )

    @property
    def _embedding_bytes(self) -> int:
        return sum(size for kind, size in self._bytes_by_parameter if kind == "embedding")

    @property
    def host_bytes(self) -> int:
        """The host memory that the weights of a model on a GPU take."""
        return self.offloaded_bytes + (self._embedding_bytes if self.plan.lean else 0)

    @property
    def weight_bytes(self) -> int:
        """The device memory that the weights take."""
        rope_bytes = 4 * self.plan.architecture.rope_table_size
        parameter_bytes = sum(size for _, size in self._bytes_by_parameter)
        return rope_bytes + parameter_bytes + self.tower_bytes - self.host_bytes

    @property
    def tower_bytes(self) -> int:
        tower = self.plan.tower
        return tower.weights * self.plan.tower_dtype.itemsize if tower else 0

    @property
    def image_bytes(self) -> int:
        """The memory for reading one image. It is freed before the rest of the pass runs."""
        return self.plan.tower.scratch_bytes if self.plan.tower else 0

    def _row_bytes(self, kind: Kind, format_: str, inputs: int) -> int:
        itemsize = self.plan.dtype.itemsize
        if format_ != "none":
            if self.plan.is_triton and kind != "embedding":
                return packed_row_bytes(format_, inputs, itemsize)
            if self.plan.is_native and kind != "embedding":
                return native_row_bytes(format_, inputs)
            return plain_row_bytes(format_, inputs)
        if kind in ("vector", "router"):
            return 4 * inputs
        if self.plan.is_native or kind == "embedding":
            itemsize = min(2 if self.plan.is_stored_in_16_bits else 4, itemsize)
        return itemsize * inputs

    @property
    def step_bytes(self) -> int:
        """The weight bytes that a step reads if it uses every expert.

        This excludes a separate embedding table, and the vision tower.
        """
        return self.weight_bytes + self.host_bytes - self._embedding_bytes - self.tower_bytes

    @property
    def token_bytes(self) -> int:
        """The cache bytes per token, on top of the fixed `window_bytes`."""
        arch = self.plan.architecture
        windowed = arch.cache_values(windowed=True) // PAGES_PER_WINDOW_PAGE
        step_state = 2 * arch.step_state_width
        values = arch.cache_values(windowed=False) + windowed + step_state
        return values * self.plan.dtype.itemsize

    @property
    def window_bytes(self) -> int:
        """The cache bytes that sliding-window layers need to serve one long request."""
        arch = self.plan.architecture
        tokens = arch.window + PREFILL_CHUNK
        return tokens * arch.cache_values(windowed=True) * self.plan.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        """An upper bound on activation bytes per row. int8 matmuls accumulate in 32 bits."""
        itemsize = self.plan.activation_dtype.itemsize + (4 if self.plan.quantize == "int8" else 1)
        return self.plan.architecture.activations_per_token * itemsize

    @property
    def max_rows(self) -> int:
        """The most rows in one pass.

        A diffusion request may run its whole canvas at once, except on a sliding-window model.
        """
        return MIN_ROWS if self.plan.architecture.window else MAX_ROWS

    @property
    def long_request_tokens(self) -> int:
        """The cache size that a GPU reserves before it leaves any memory free.

        Sliding-window models get more tokens, since each takes less memory.
        """
        return MAX_ROWS * (PAGES_PER_WINDOW_PAGE if self.plan.architecture.window else 1)

    @property
    def useful_tokens(self) -> int:
        """The cache size that is worth smaller graphs, or offloaded experts."""
        return self.long_request_tokens // 2 + (MIN_ROWS if self.plan.architecture.window else 0)

    @property
    def logit_bytes(self) -> int:
        """The size of the logits buffer that all passes share."""
        if not self.plan.is_triton:
            return 0
        return self.plan.logit_rows * self.plan.architecture.vocab_size * self.plan.dtype.itemsize

    @property
    def probability_bytes(self) -> int:
        """The size of a self-conditioning model's probabilities, with any quantized copy."""
        return int(1.7 * self.logit_bytes) if self.plan.architecture.is_self_conditioning else 0

    @property
    def graph_bytes(self) -> int:
        """The memory that CUDA graphs retain, which is that of their largest pass."""
        if not self.plan.has_graphs:
            return 0
        return self.plan.graph_rows * self.row_bytes + self.probability_bytes

    @property
    def needed_bytes(self) -> int:
        """The minimum memory with which the plan can serve."""
        if self.plan.device.type != "cuda":
            cache = (self.plan.cache_tokens or 0) * self.token_bytes + self.window_bytes
            return int(_CPU_HEADROOM * self.weight_bytes + cache)
        tokens = self.plan.cache_tokens or MIN_ROWS
        rows = min(max(tokens, MIN_ROWS), self.max_rows)
        # torch's sampler takes over if Triton's fails its trial.
        sampling = max(self.probability_bytes, MAX_HOST_LOGITS * BYTES_PER_HOST_LOGIT)
        # A pass frees its activations before it samples.
        one_pass = max(MIN_ROWS * self.row_bytes, sampling, self.image_bytes) + self.logit_bytes
        one_pass += (rows - MIN_ROWS) * self.row_bytes
        weights = self.weight_bytes + self.staging_bytes
        fixed = weights + GPU_RESERVE + self.graph_bytes + self.window_bytes
        return fixed + one_pass + tokens * self.token_bytes
