"""A plan says how a checkpoint will run: on which device, with which kernels and formats."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from model.backends.native.compiler import native_library
from model.families.architecture import Architecture, Kind, Parameter
from model.quant.groups import GROUP_SIZE, GROUPED, base_format
from model.runtime.graphs import ROWS

# These limit how many logits a GPU computes and samples at once.
_MAX_LOGITS = 2**28
_LEAN_LOGIT_ROWS = 256


class TowerSize(NamedTuple):
    weights: int
    scratch_bytes: int  # for reading one image


@dataclass(frozen=True)
class Plan:
    architecture: Architecture
    is_stored_in_16_bits: bool
    device: torch.device
    dtype: torch.dtype = torch.float32  # for unquantized weights and the KV cache
    quantize: str = "none"
    kernels: str = "auto"
    eager: bool = False
    cache_tokens: int | None = None  # from --cache-tokens, if given
    # Low-memory mode for a small GPU: the embedding stays on the host, and graphs sample fewer
    # rows.
    lean: bool = False
    graph_rows: int = ROWS[-1]  # of the largest CUDA graph. A larger pass runs without one
    offload: str = "auto"  # from --offload
    offloaded_experts: int = 0  # how many of each layer's experts stay in the host's memory
    images: str = "auto"  # from --images
    tower: TowerSize | None = None  # None if the vision tower is absent, or left out
    # The format of each pre-quantized tensor, by name.
    stored: Mapping[str, str] = field(default_factory=dict)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def is_native(self) -> bool:
        wanted = self.kernels == "native" or (self.kernels == "auto" and not self.eager)
        return wanted and self.device.type == "cpu" and native_library() is not None

    @property
    def activation_dtype(self) -> torch.dtype:
        return torch.float32 if self.is_native else self.dtype

    @property
    def tower_dtype(self) -> torch.dtype:
        """The tower was trained in bfloat16, and its activations could overflow float16."""
        return torch.float32 if self.dtype == torch.float16 else self.dtype

    @property
    def is_triton(self) -> bool:
        is_default = self.kernels == "auto" and self.device.type == "cuda" and not self.eager
        return self.kernels == "triton" or is_default

    @property
    def head_format(self) -> str:
        """The format of a head that is stored as floats."""
        arch = self.architecture
        if self.quantize != "none" and arch.tied and self.is_triton:
            return "q8_0"  # unlike int8, its rows can be read, so it is the embedding too
        # A head's errors go straight into the logits, so int4 leaves it in int8.
        return "int8" if self.quantize == "int4" else self.quantize

    def format_of(self, kind: Kind, tensor: str = "") -> str:
        """Return the format in which `tensor` runs. With no name, assume it is stored as floats."""
        stored = self.stored.get(tensor)
        if kind in ("vector", "router"):
            return "none"
        if kind == "transposed_embedding" and stored:
            # The stored groups run along the other axis, so the transpose cannot reuse them.
            return "none" if self.architecture.vocab_size % GROUP_SIZE else "q8"
        defaults = {
            "embedding": "none",
            "head": self.head_format,
            "transposed_embedding": self.head_format,
        }
        return stored or defaults.get(kind, self.quantize)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Return the parameters to load, in loading order.

        The head needs the largest temporary copies, so it loads first, while memory is empty. The
        embedding needs none, so it loads last.
        """
        arch = self.architecture
        parameters = self.architecture.parameters()
        if not (embedding := parameters.pop("embedding", None)):
            return parameters
        ordered: dict[str, Parameter] = {}
        if arch.is_self_conditioning and not self.transposes_head:
            ordered["transposed_embedding"] = embedding._replace(kind="transposed_embedding")
        if arch.tied:
            ordered["head"] = embedding._replace(kind="head")
        ordered |= parameters
        if not self.shares_embedding:
            ordered["embedding"] = embedding
        return ordered

    @cached_property
    def sizes(self) -> Counter[tuple[Kind, str]]:
        """The number of weights for each kind and format."""
        sizes: Counter[tuple[Kind, str]] = Counter()
        for kind, tensors in self.parameters.values():
            for name, shape in tensors.items():
                sizes[kind, self.format_of(kind, name)] += math.prod(shape)
        return sizes

    def formats(self, *kinds: Kind) -> list[str]:
        """Return the base formats of these kinds, or of all matmuls. The most used comes first."""
        chosen = kinds or ("head", "transposed_embedding", "matrix", "experts")
        formats = (format_ for (kind, format_), _ in self.sizes.most_common() if kind in chosen)
        return list(dict.fromkeys(map(base_format, formats)))

    @property
    def is_calibrated(self) -> bool:
        """Whether to calibrate the weights for int4.

        A DFlash drafter is skipped: it cannot run without its target, and its errors change no
        reply.
        """
        return self.quantize == "int4" and not self.stored and not self.architecture.drafts

    @property
    def shares_embedding(self) -> bool:
        """Whether a tied embedding reuses the head's weights, whose rows must then be readable."""
        format_ = self.format_of("head", f"{self.architecture.names['embedding']}.weight")
        return self.architecture.tied and (format_ == "none" or format_ in GROUPED)

    @property
    def transposes_head(self) -> bool:
        """Whether self-conditioning multiplies by the head, and so needs no copy of the table.

        The CPU's kernels keep a transposed copy, since they would take several times as long.
        """
        is_needed = self.architecture.is_self_conditioning
        return is_needed and self.shares_embedding and not self.is_native

    @property
    def has_graphs(self) -> bool:
        return self.is_triton and self.device.type == "cuda" and not self.eager

    @property
    def logit_rows(self) -> int:
        """The most rows that an on-device sampler handles at once."""
        max_rows = max(_LEAN_LOGIT_ROWS, _MAX_LOGITS // self.architecture.vocab_size)
        return _LEAN_LOGIT_ROWS if self.lean else min(max_rows, self.graph_rows)
