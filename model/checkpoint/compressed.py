"""Read compressed-tensors and ModelOpt checkpoints, preserving their quantized values."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from model.checkpoint.stored import FLOAT_TYPES, Stored
from model.errors import LoadError
from model.families.architecture import Architecture, expert_matrices
from model.quant.groups import GROUP_SIZE, SUPER_BLOCK, pack_codes, split_pairs, super_blocks
from model.quant.weights import QuantizedWeight, Weight, unpack_int4

_INTEGERS = {4: "q4", 8: "q8"}
# The bit widths that we read in each compressed-tensors format.
_BITS = {
    "pack-quantized": (4, 8),
    "int-quantized": (4, 8),
    "float-quantized": (8,),
    "naive-quantized": (4, 8),
    "nvfp4-pack-quantized": (4,),
}
_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", None)  # None: only the cache is quantized
# What follows `weight` in the names of a quantized module's tensors.
_SUFFIXES = ("", *"_packed _scale _scale_2 _zero_point _global_scale _shape _g_idx".split())
# These tensors are for quantizing activations and the KV cache, and we do not use them.
_UNUSED = re.compile(r"\.(input|output|q|k|v)_(scale|zero_point|global_scale)$")


class Scheme(NamedTuple):
    """A validated `quantization_config`. Which tensors are quantized is read from the files."""

    rounds_activations: bool  # or the KV cache

    @property
    def notice(self) -> str:
        if not self.rounds_activations:
            return ""
        return "this checkpoint also rounds activations or the cache. Here they keep more bits"


def scheme_of(config: Any) -> Scheme:
    config = config if isinstance(config, dict) else {}
    if (method := config.get("quant_method")) == "modelopt":
        return modelopt_scheme(config)
    if method != "compressed-tensors":
        is_mlx = not method and {"bits", "group_size"} <= config.keys()
        hint = ", as in MLX" if is_mlx else ""
        _refuse(f"the quant_method {json.dumps(method)}{hint}")
    if config.get("transform_config"):
        _refuse("a transform_config")
    try:
        sparse = (config.get("sparsity_config") or {}).get("format", "dense")
        if sparse != "dense":
            _refuse(f"the sparse format {json.dumps(sparse)}")
        groups = list(config["config_groups"].values())
        if not (quantized := [group for group in groups if group.get("weights")]):
            _refuse("no usable config_groups")
        for group in quantized:
            name = group.get("format") or config.get("format")
            if (bits := group["weights"].get("num_bits", 8)) not in _BITS.get(name, ()):
                _refuse(f"the format {json.dumps(name)} with {bits} bits")
    except (AttributeError, LookupError, TypeError):
        _refuse("no usable config_groups")
    has_cache_scheme = bool(config.get("kv_cache_scheme"))
    return Scheme(has_cache_scheme or any(group.get("input_activations") for group in groups))


def modelopt_scheme(config: Any) -> Scheme:
    """`config` is a `quantization_config`, or the `quantization` of hf_quant_config.json."""
    if not isinstance(config, dict) or "quant_algo" not in config:
        _refuse("modelopt with no quant_algo")
    if (algorithm := config["quant_algo"]) not in _MODELOPT_ALGORITHMS:
        _refuse(f"modelopt's quant_algo {json.dumps(algorithm)}")
    has_cache_scheme = bool(config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo"))
    return Scheme(has_cache_scheme or algorithm == "NVFP4")


def _refuse(what: str) -> NoReturn:
    raise LoadError(
        f"the checkpoint's quantization config has {what}, which is not implemented. Choose a GGUF "
        "file, compressed-tensors in int4, int8, FP8 or NVFP4, ModelOpt's NVFP4, or the "
        "unquantized checkpoint"
    )


def decompress(found: Mapping[str, Stored], architecture: Architecture) -> dict[str, Stored]:
    """Replace each quantized module's tensors with a single `weight`. This reads no values."""
    tensors = {n: tensor for n, tensor in found.items() if not _UNUSED.search(n)}
    for weight, inputs in _inputs_by_matrix(architecture).items():
        if f"{weight}_scale" not in tensors:
            continue
        parts = {s: tensors.pop(weight + s) for s in _SUFFIXES if weight + s in tensors}
        if "_g_idx" in parts:
            _refuse(f"actorder by group, for {weight}")
        try:
            tensors[weight] = _QuantizedModule(parts, inputs).stored()
        except (KeyError, ValueError, ZeroDivisionError) as error:
            raise LoadError(
                f"the quantized tensors of {weight} in {parts['_scale'].file} do not fit together. "
                "Download the model again"
            ) from error
    return tensors


def _inputs_by_matrix(architecture: Architecture) -> dict[str, int]:
    return {
        matrix: shape[-1]
        for name, shape in architecture.tensors_with_aliases().items()
        for matrix in (name, *expert_matrices(name, shape))
    }


class _QuantizedModule:
    """`inputs` comes from the config, since a packed word may hold four codes or eight."""

    def __init__(self, parts: Mapping[str, Stored], inputs: int) -> None:
        self.parts = parts
        self.scales = parts["_scale"]
        self.codes = parts.get("_packed") or parts[""]
        self.outputs, columns = self.codes.shape
        if self.codes.format == "U8":
            self.inputs = 2 * columns
            self.bits = 4
        elif self.codes.format == "I32":
            self.inputs = inputs
            bits_by_columns = {-(-self.inputs // 8): 4, -(-self.inputs // 4): 8}
            self.bits = bits_by_columns[columns]
        else:
            self.inputs = columns
            self.bits = 8
        # A scale is for a whole tensor, a row, a group of inputs, or a block of rows and inputs.
        scale_rows, self.groups = self.scales.shape if len(self.scales.shape) == 2 else (1, 1)
        self.is_by_row = scale_rows == self.outputs
        if self.inputs % self.groups or self.outputs % scale_rows:
            raise ValueError
        if math.prod(self.scales.shape) != scale_rows * self.groups:
            raise ValueError
        self.group_size = self.inputs // self.groups
        self.rows_per_scale = self.outputs // scale_rows

    def stored(self) -> Stored:
        dequantized = Stored(self.codes.file, (self.outputs, self.inputs), "F32", self._floats)
        kind = self.codes.format
        if kind == "U8":
            overall = self.parts.get("_scale_2") or self.parts["_global_scale"]
            if self.group_size != 16 or self.inputs % GROUP_SIZE or math.prod(overall.shape) != 1:
                raise ValueError
            if self.scales.format != "F8_E4M3":
                raise ValueError
            return replace(dequantized, format="fp4", read=self._fp4)
        if kind == "F8_E4M3":
            by_row = replace(dequantized, format="fp8", read=self._fp8)
            return by_row if self.groups == 1 else dequantized.converted("q8", "FP8 in blocks")
        if kind not in ("I8", "I32") or self.scales.format not in FLOAT_TYPES:
            raise ValueError
        if self.group_size % GROUP_SIZE:
            return dequantized.converted("q8", f"groups of {self.group_size}")
        return replace(dequantized, format=self._integer_format(), read=self._integers)

    def _integer_format(self) -> str:
        """Return the variant that holds these scales in the fewest bytes."""
        base = _INTEGERS[self.bits]
        if (span := math.gcd(self.group_size, SUPER_BLOCK)) > GROUP_SIZE:
            return f"{base}_g{span}"
        return base if "_zero_point" in self.parts else f"{base}_0"

    def _by_row(self, tensor: Stored, first: int, stop: int) -> Tensor:
        """Return float32 [rows, groups]."""
        if self.is_by_row:
            return tensor.floats(first, stop).view(stop - first, -1)
        return tensor.floats().view(-1, self.groups)[
            torch.arange(first, stop) // self.rows_per_scale
        ]

    def _bytes(self, first: int, stop: int) -> Tensor:
        rows = self.codes.read(first, stop)
        assert isinstance(rows, Tensor)
        return rows.view(torch.uint8)

    def _codes(self, first: int, stop: int) -> Tensor:
        """Return uint8 [rows, inputs]. Signed integers are offset by half of their range."""
        rows = self._bytes(first, stop)
        if self.codes.format == "I8":
            return rows ^ 128
        return (unpack_int4(rows) if self.bits == 4 else rows)[:, : self.inputs]

    def _zeros(self, first: int, stop: int) -> Tensor:
        """Return the code that stands for zero, as [rows, groups]."""
        middle = 2 ** (self.bits - 1)
        zeros = self.parts.get("_zero_point")
        if not zeros:
            return torch.full((stop - first, self.groups), middle)
        if zeros.format != "I32":
            return self._by_row(zeros, first, stop) + middle
        words = zeros.whole()
        bits = torch.arange(first, stop) * self.bits  # zero points are packed along the output axis
        assert isinstance(words, Tensor)
        return (words[bits // 32] >> (bits[:, None] % 32)) & (2 * middle - 1)

    def _integers(self, first: int, stop: int) -> Weight:
        scales = self._by_row(self.scales, first, stop)
        pairs = torch.stack([scales, -scales * self._zeros(first, stop)], 2)
        fields = split_pairs(pairs.repeat_interleave(self.group_size // GROUP_SIZE, 1))
        codes = pack_codes(self._codes(first, stop), self.bits)
        return QuantizedWeight.of(self._integer_format(), (codes, *fields))

    def _fp4(self, first: int, stop: int) -> Weight:
        pairs = self._by_row(self.scales, first, stop).unflatten(1, (-1, 2)).half()
        factors = torch.ones(stop - first, super_blocks(self.inputs), 2)
        if multiplier := self.parts.get("_scale_2"):  # ModelOpt's
            factors *= multiplier.floats()
        else:
            factors /= self.parts["_global_scale"].floats()
        return QuantizedWeight.of("fp4", (pack_codes(self._codes(first, stop), 4), pairs, factors))

    def _fp8(self, first: int, stop: int) -> Weight:
        scales = self._by_row(self.scales, first, stop)[:, 0]
        return QuantizedWeight("fp8", self._bytes(first, stop), scales)

    def _floats(self, first: int, stop: int) -> Tensor:
        groups = stop - first, self.groups, self.group_size
        if self.codes.format == "F8_E4M3":
            levels = self.codes.floats(first, stop).view(groups)
        else:
            levels = self._codes(first, stop).reshape(groups) - self._zeros(first, stop)[..., None]
        return (levels * self._by_row(self.scales, first, stop)[..., None]).flatten(1)
