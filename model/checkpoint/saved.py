"""Read and write the format of `unmask quantize`, which docs/checkpoints.md describes.

Every released version of the format must stay loadable. tests/fixtures has a folder for each.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from model.checkpoint.stored import Stored
from model.errors import LoadError
from model.families.architecture import Shape, expert_matrices
from model.quant.groups import GROUP_SIZE
from model.quant.weights import QuantizedWeight, Weight

VERSION = 1
_FIELDS = ("_codes", "_scales", "_offsets")  # the tensor name suffix for each field of a matrix
_FP8_WEIGHTS = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}


def owns(scheme: Any) -> bool:
    return isinstance(scheme, dict) and scheme.get("quant_method") == "unmask"


def format_of(config: Mapping[str, Any]) -> str:
    """Return the format that a config's checkpoint was saved in, or "" if we did not save it."""
    metadata = config.get("unmask")
    if not isinstance(metadata, dict) or "quantization_config" not in config:
        return ""
    if metadata.get("version") != VERSION or metadata.get("quantize") not in (
        "int4",
        "int8",
        "fp8",
    ):
        raise LoadError(
            f"this model was saved in version {metadata.get('version')} of unmask's format, as "
            f"{metadata.get('quantize')}, and this release reads version {VERSION}. Upgrade unmask"
        )
    return metadata["quantize"]


def config_keys(format_: str, source: str, unquantized: list[str]) -> dict[str, Any]:
    """Return the keys to add to config.json.

    fp8 is saved as compressed-tensors. The int4 and int8 formats are specific to unmask.
    """
    scheme: dict[str, Any] = {"quant_method": "unmask"}
    if format_ == "fp8":
        scheme = {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _FP8_WEIGHTS}},
            "ignore": unquantized,
        }
    metadata = {"version": VERSION, "quantize": format_, "source": source}
    return {"quantization_config": scheme, "unmask": metadata}


def tensors_of(name: str, shape: Shape, weight: Weight) -> dict[str, Tensor]:
    """Return the tensors to write for one checkpoint tensor, whose rows are in `weight`."""
    if isinstance(weight, Tensor):
        return {name: weight.view(shape)}
    if weight.format != "fp8":
        fields = zip(_FIELDS, weight.fields, strict=False)
        return {name + suffix: field.view(*shape[:-1], -1) for suffix, field in fields}
    names = expert_matrices(name, shape) or [name]
    tensors = dict[str, Tensor]()
    chunks = (field.chunk(len(names)) for field in weight.fields)
    for matrix_name, codes, scales in zip(names, *chunks, strict=True):
        tensors |= {
            matrix_name: codes.view(torch.float8_e4m3fn),
            f"{matrix_name}_scale": scales[:, None],
        }
    return tensors


def read(found: Mapping[str, Stored]) -> dict[str, Stored]:
    """Replace each matrix's codes, scales and offsets with one quantized `Stored`."""
    tensors = dict(found)
    for name in [key.removesuffix("_codes") for key in found if key.endswith("_codes")]:
        fields = [tensors.pop(name + suffix) for suffix in _FIELDS if name + suffix in tensors]
        tensors[name] = _matrix(name, fields)
    return tensors


def _matrix(name: str, fields: list[Stored]) -> Stored:
    *rows, columns = fields[0].shape or (0,)
    is_int4 = fields[0].format == "U8"
    groups = (*rows, 2 * columns / GROUP_SIZE)
    expected = [("BF16", groups)] * 2 if is_int4 else [("F32", (*rows, 1))]
    is_known = fields[0].format in ("U8", "I8") and rows and all(rows)
    if not is_known or [(field.format, field.shape) for field in fields[1:]] != expected:
        raise LoadError(f"the tensor {name} in {fields[0].file} is damaged. Quantize it again")

    def read_rows(first: int, stop: int) -> Weight:
        parts = [field.read(first, stop) for field in fields]
        codes, scales, *offsets = (part for part in parts if isinstance(part, Tensor))
        return QuantizedWeight(format_, codes, scales if is_int4 else scales[:, 0], *offsets)

    format_ = "int4" if is_int4 else "int8"
    inputs = 2 * columns if is_int4 else columns
    shape = (*rows, inputs)
    return Stored(fields[0].file, shape, format_, read_rows)
