"""A plan says how a checkpoint will run here, and counts its memory before any is downloaded."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from model.backends.layouts import packed_row_bytes
from model.backends.native.compiler import native_library
from model.errors import LoadError
from model.families.architecture import Architecture, Kind, Parameter
from model.quant.groups import GROUP_SIZE, GROUPED, base_format
from model.quant.weights import bytes_for_a_weight
from model.runtime import hardware
from model.runtime.graphs import ROWS
from model.runtime.runner import BYTES_FOR_A_HOST_LOGIT, HOST_LOGITS
from model.sizes import as_size
from model.spans import PREFILL, WINDOW_SHARE

LEAST_ROWS, MOST_ROWS = 1024, 4096  # that a GPU has room for in one pass
# What a GPU holds outside torch's tensors, or between them: cuBLAS's workspaces, kernels that
# load on first use, the graphs' own records, and the allocator's gaps.
GPU_RESERVE = 400_000_000
SMALL_MODEL = 20_000_000  # parameters below which a model is a toy, and 16 bits gain nothing
_MOST_LOGITS, _LEAN_LOGIT_ROWS = 2**28, 256  # that a GPU makes and samples at once
_CPU_HEADROOM = 1.05  # activations and the least cache, over the weights
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Plan:
    architecture: Architecture
    is_stored_in_16_bits: bool
    device: torch.device
    dtype: torch.dtype = torch.float32  # of unquantized weights, and of the K/V cache
    quantize: str = "none"
    kernels: str = "auto"
    eager: bool = False
    cache_tokens: int | None = None  # if the user has chosen
    # On a small GPU, the embedding stays in the host's memory and the graphs sample few rows.
    lean: bool = False
    stored: Mapping[str, str] = field(default_factory=dict)  # the tensors that come quantized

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
    def is_triton(self) -> bool:
        is_default = self.kernels == "auto" and self.device.type == "cuda" and not self.eager
        return self.kernels == "triton" or is_default

    @property
    def head_format(self) -> str:
        """int4 leaves the head in int8, because its errors would go straight into the logits."""
        return "int8" if self.quantize == "int4" else self.quantize

    def format_of(self, kind: Kind, tensor: str = "") -> str:
        """Give the format in which that tensor runs, or any that is stored as floats."""
        stored = self.stored.get(tensor)
        if kind in ("vector", "router"):
            return "none"
        if (
            kind == "transposed_embedding" and stored
        ):  # its groups would run across those of the table
            return "none" if self.architecture.vocab_size % GROUP_SIZE else "q8"
        usual = {
            "embedding": "none",
            "head": self.head_format,
            "transposed_embedding": self.head_format,
        }
        return stored or usual.get(kind, self.quantize)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Give all that is loaded, in order.

        The head needs the largest temporary copies, so it comes while memory is empty. The
        embedding needs none, so it comes last.
        """
        shape, parameters = self.architecture, self.architecture.parameters()
        if not (embedding := parameters.pop("embedding", None)):
            return parameters
        first = (
            {"transposed_embedding": embedding._replace(kind="transposed_embedding")}
            if shape.conditions_itself
            else {}
        )
        first |= {"head": embedding._replace(kind="head")} if shape.tied else {}
        return first | parameters | ({} if self.shares_embedding else {"embedding": embedding})

    @cached_property
    def sizes(self) -> Counter[tuple[Kind, str]]:
        """These are the numbers of weights of each kind in each format."""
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
        """A DFlash drafter cannot run without its target, and its errors change no reply."""
        return self.quantize == "int4" and not self.stored and not self.architecture.drafts

    @property
    def shares_embedding(self) -> bool:
        """A tied table is held once, if its rows can be read back from the head."""
        format_ = self.format_of("head", f"{self.architecture.names['embedding']}.weight")
        return self.architecture.tied and (
            format_ == "none" or (format_ in GROUPED and self.is_native)
        )

    @property
    def has_graphs(self) -> bool:
        return self.is_triton and self.device.type == "cuda" and not self.eager

    @property
    def logit_rows(self) -> int:
        """A sampler on the device takes this many rows at once."""
        most = max(_LEAN_LOGIT_ROWS, _MOST_LOGITS // self.architecture.vocab_size)
        return _LEAN_LOGIT_ROWS if self.lean else min(most, ROWS[-1])

    @cached_property
    def weight_bytes(self) -> int:
        """The weights take this much of the device's memory."""
        shape = self.architecture
        total = 4.0 * shape.context * shape.rope.size if shape.network == "decoder" else 0.0
        for kind, tensors in self.parameters.values():
            for name, size in tensors.items():
                inputs = size[0] if kind == "transposed_embedding" else size[-1]
                row_bytes = self._row_bytes(kind, self.format_of(kind, name), inputs)
                total += math.prod(size) // inputs * row_bytes
        return int(total)

    def _row_bytes(self, kind: Kind, format_: str, inputs: int) -> float:
        itemsize = self.dtype.itemsize
        if kind == "embedding" and self.lean:
            return 0
        if format_ != "none":
            if self.is_triton and kind != "embedding":
                return packed_row_bytes(format_, inputs, itemsize)
            return inputs * bytes_for_a_weight(format_, inputs)
        if kind in ("vector", "router"):
            return 4 * inputs
        if self.is_native or kind == "embedding":
            itemsize = min(2 if self.is_stored_in_16_bits else 4, itemsize)
        return itemsize * inputs

    @property
    def step_bytes(self) -> int:
        """A step reads all the weights but an embedding of its own, if it uses every expert."""
        return replace(self, lean=True).weight_bytes

    @property
    def token_bytes(self) -> int:
        """Each token of the cache takes this much, beside `window_bytes` for them all."""
        shape = self.architecture
        windowed = shape.cache_values(windowed=True) // WINDOW_SHARE
        soft = 2 * shape.width * shape.conditions_itself
        return (shape.cache_values(windowed=False) + windowed + soft) * self.dtype.itemsize

    @property
    def window_bytes(self) -> int:
        """The layers that have a window take this much to serve one long request."""
        shape = self.architecture
        return (shape.window + PREFILL) * shape.cache_values(windowed=True) * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        """This bounds a pass's memory for each row. int8's sums are kept in 32 bits."""
        itemsize = self.activation_dtype.itemsize + (4 if self.quantize == "int8" else 1)
        return self.architecture.activations_per_token * itemsize

    @property
    def most_rows(self) -> int:
        """A diffusion request may run its whole canvas in one pass, but never one with a window."""
        return LEAST_ROWS if self.architecture.window else MOST_ROWS

    @property
    def long_request(self) -> int:
        """A GPU caches this many tokens before it spares any memory. A window makes them cheap."""
        return MOST_ROWS * (WINDOW_SHARE if self.architecture.window else 1)

    @property
    def logit_bytes(self) -> int:
        """All passes share one buffer for their logits."""
        if not self.is_triton:
            return 0
        return self.logit_rows * self.architecture.vocab_size * self.dtype.itemsize

    @property
    def probability_bytes(self) -> int:
        """A model that conditions itself makes these beside its logits, and may round them."""
        return int(1.7 * self.logit_bytes) if self.architecture.conditions_itself else 0

    @property
    def graph_bytes(self) -> int:
        """The graphs keep the memory of their largest pass."""
        return ROWS[-1] * self.row_bytes + self.probability_bytes if self.has_graphs else 0

    @property
    def needed_bytes(self) -> int:
        """This is the least memory in which the plan can serve."""
        if self.device.type != "cuda":
            cache = (self.cache_tokens or 0) * self.token_bytes + self.window_bytes
            return int(_CPU_HEADROOM * self.weight_bytes + cache)
        tokens = self.cache_tokens or LEAST_ROWS
        rows = min(max(tokens, LEAST_ROWS), self.most_rows)
        # A constraint is sampled by torch, on any back end.
        sampling = max(self.probability_bytes, HOST_LOGITS * BYTES_FOR_A_HOST_LOGIT)
        one_pass = rows * self.row_bytes + self.logit_bytes + sampling
        fixed = self.weight_bytes + GPU_RESERVE + self.graph_bytes + self.window_bytes
        return fixed + one_pass + tokens * self.token_bytes


def make_plan(source: str, wanted: Plan, dtype: str = "auto", taken: float = 0) -> Plan:
    """Give the fastest form of `wanted` that fits beside `taken` bytes of another model.

    If none does, the error gives a command that would.
    """
    _check_options(source, wanted)

    def fitting(plan: Plan, dtype: str) -> Plan | None:
        free = hardware.free_bytes(plan.device) - taken
        return next((each for each in _forms(plan, dtype, free) if each.needed_bytes <= free), None)

    if plan := fitting(wanted, dtype):
        return plan
    plain = replace(wanted, cache_tokens=None, kernels="auto")
    ways_out = (
        f"--model {source} --device {device}" + f" --quantize {how}" * (how != "none")
        for device in (wanted.device, _CPU)
        for how in dict.fromkeys([wanted.quantize, *["none", "int8", "int4"] * (not wanted.stored)])
        if fitting(replace(plain, device=device, quantize=how), "auto")
    )
    least = _forms(wanted, dtype, free=0)[-1]
    how = least.formats("matrix", "experts")[0].replace("none", least.dtype_name)
    how += f" with --cache-tokens {least.cache_tokens}" * bool(least.cache_tokens)
    raise LoadError(
        f"not enough memory: {source} needs {as_size(least.needed_bytes + taken)} in {how}, "
        f"but {least.device} has {as_size(hardware.free_bytes(least.device))} free. "
        f"Free some, or run: unmask serve {next(ways_out, '--model demo')}"
    )


def _check_options(source: str, plan: Plan) -> None:
    shape = plan.architecture
    widths = [shape.width, shape.heads * shape.head_size, *shape.mlp_widths]
    widths += [shape.vocab_size] * shape.conditions_itself  # its probabilities are inputs too
    if plan.quantize != "none" and any(width % GROUP_SIZE for width in widths):
        raise LoadError(
            f"--quantize needs layers whose widths divide by {GROUP_SIZE}, and {source} has "
            f"{widths}. Leave it out"
        )
    if plan.kernels == "native" and plan.device.type != "cpu":
        raise LoadError("--kernels native runs on the CPU. Add --device cpu, or leave it out")
    is_interpreted = plan.device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if plan.kernels == "triton" and plan.device.type != "cuda" and not is_interpreted:
        raise LoadError(
            "--kernels triton needs a CUDA GPU, or TRITON_INTERPRET=1 on the CPU. Leave it out"
        )


def _forms(plan: Plan, dtype: str, free: float) -> list[Plan]:
    """Give the plans that these options allow, the fastest first."""
    dtypes = _dtypes(plan) if dtype == "auto" else [getattr(torch, dtype)]
    forms = [replace(plan, dtype=each) for each in dtypes]
    if plan.device.type != "cuda":
        return forms
    # A GPU that cannot cache one long request gains more from the room than from the speed.
    roomy = replace(forms[0], cache_tokens=plan.cache_tokens or forms[0].long_request)
    return forms if roomy.needed_bytes <= free else [replace(forms[0], lean=True)]


def _dtypes(plan: Plan) -> list[torch.dtype]:
    is_small = plan.architecture.sizes.total() < SMALL_MODEL
    fast_bfloat16 = hardware.has_fast_bfloat16(plan.device)
    if plan.device.type != "cpu" and not is_small:
        return [torch.bfloat16 if fast_bfloat16 else torch.float16]
    if is_small or plan.quantize != "none" or plan.stored or plan.kernels == "triton":
        return [torch.float32]
    return [torch.bfloat16] if fast_bfloat16 else [torch.float32, torch.bfloat16]
