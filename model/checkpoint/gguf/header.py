"""Read the metadata and the tensor table of a GGUF file, which may be split into parts."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import gguf
import numpy as np

from model.checkpoint.choice import parts_of
from model.checkpoint.gguf.blocks import GgufTensor
from model.checkpoint.shards import FETCH_AGAIN
from model.errors import LoadError

_ARRAY = gguf.GGUFValueType.ARRAY
_STRING = gguf.GGUFValueType.STRING
_MAX_ENTRIES = 2**16  # metadata keys, or tensors
_MAX_ARRAY_ITEMS = 2**22
_MAX_HEADER_BYTES = 2**28


@dataclass(frozen=True)
class Keys:
    file: Path
    values: dict[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def refuse(self, what: str, advice: str = "Use the model's safetensors checkpoint") -> NoReturn:
        raise LoadError(f"{self.file} {what}. {advice}")


class _Reader(gguf.GGUFReader):
    """A GGUFReader with bounds checks and faster array parsing.

    The base class trusts every size in the header, and is slow to read a vocabulary.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(int(offset) + int(count) * np.dtype(dtype).itemsize <= len(self.data))
        return super()._get(offset, dtype, count, override_order)

    def _get_str(self, offset: int) -> Any:
        size, text = super()._get_str(offset)
        self._require(offset + len(text) <= _MAX_HEADER_BYTES)
        return size, text

    def _build_fields(self, offs: int, count: int) -> int:
        tensors = self.fields["GGUF.tensor_count"].contents()
        self._require(max(count, tensors) <= _MAX_ENTRIES)
        if self.byte_order != "I":
            raise ValueError("it is for machines of the other byte order")
        return super()._build_fields(offs, count)

    def _get_tensor_info_field(self, orig_offs: int) -> Any:
        field = super()._get_tensor_info_field(orig_offs)
        sizes = field.parts[3]
        self._require(1 <= len(sizes) <= 4 and 0 < min(sizes) <= max(sizes) < 2**31)
        return field

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != _ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        memory = self.data.data
        offset = orig_offs + 12
        kind, count = struct.unpack_from("<IQ", memory, orig_offs)
        self._require(count <= _MAX_ARRAY_ITEMS)
        if kind != _STRING:
            items = self._get(offset, self.gguf_scalar_to_np[kind], count)
            return 12 + items.nbytes, [items], [0], [_ARRAY, gguf.GGUFValueType(kind)]
        texts = []
        for _ in range(count):
            (size,) = struct.unpack_from("<Q", memory, offset)
            start = offset + 8
            offset = start + size
            texts.append(memory[start:offset])
            self._require(offset <= min(len(memory), _MAX_HEADER_BYTES))
        return offset - orig_offs, texts, range(count), [_ARRAY, _STRING]

    @staticmethod
    def _require(is_valid: bool) -> None:
        if not is_valid:
            raise ValueError("its header claims more than it can hold")


def read_parts(file: Path) -> tuple[Keys, dict[str, GgufTensor]]:
    """Return the metadata, which only the first part holds, and the tensors of all parts."""
    parts = [_read(file.with_name(name)) for name in parts_of(file.name)]
    keys = parts[0][0]
    tensors = {name: tensor for _, part_tensors in parts for name, tensor in part_tensors.items()}
    if (count := keys.get("split.count") or 1) != len(parts):
        keys.refuse(f"is one of {count} parts", "Keep their names, like m-00001-of-00002.gguf")
    return keys, tensors


def _read(file: Path) -> tuple[Keys, dict[str, GgufTensor]]:
    try:
        reader = _Reader(file)
        values = {name: field.contents() for name, field in reader.fields.items()}
    except OSError as error:
        raise LoadError(f"cannot read {file}: {error.strerror}. Check the path") from error
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise LoadError(
                f"{file} has a type of tensor that is not known ({error}). Choose another file, "
                "or upgrade the gguf package"
            ) from error
        raise LoadError(f"{file} is truncated or damaged ({error}). {FETCH_AGAIN}") from error
    # Convert each float32 to its shortest decimal form, which recovers the original config's value.
    floats = {n: float(str(np.float32(v))) for n, v in values.items() if isinstance(v, float)}
    tensors = {
        tensor.name: GgufTensor(
            file, tuple(tensor.shape[::-1].tolist()), tensor.tensor_type, tensor.data_offset
        )
        for tensor in reader.tensors
    }
    return Keys(file, values | floats), tensors
