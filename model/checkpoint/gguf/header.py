"""Read the metadata and the tensor table of a GGUF file, which may be split into parts."""

from __future__ import annotations

import math
import struct
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NoReturn

import gguf
import numpy as np

from model.checkpoint.choice import parts_of
from model.checkpoint.gguf.blocks import GgufTensor
from model.checkpoint.hub import Repo
from model.checkpoint.shards import FETCH_AGAIN
from model.errors import LoadError

_ARRAY = gguf.GGUFValueType.ARRAY
_STRING = gguf.GGUFValueType.STRING
_MAX_ENTRIES = 2**16  # metadata keys, or tensors
_MAX_ARRAY_ITEMS = 2**22
_MAX_HEADER_BYTES = 2**28
_FIRST_REQUEST_BYTES = 2**16  # a later part's whole header, or the start of a vocabulary


@dataclass(frozen=True)
class Keys:
    file: Path
    values: dict[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def refuse(self, what: str, advice: str = "Use the model's safetensors checkpoint") -> NoReturn:
        raise LoadError(f"{self.file} {what}. {advice}")


class _EndsEarly(ValueError):
    def __init__(self) -> None:
        super().__init__("its header claims more than it can hold")


class _Reader(gguf.GGUFReader):
    """A GGUFReader with bounds checks and faster array parsing, which reads only the header.

    The base class trusts every size in the header, and is slow to read a vocabulary.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require_bytes(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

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
        self._require_bytes(offset)
        kind, count = struct.unpack_from("<IQ", memory, orig_offs)
        self._require(count <= _MAX_ARRAY_ITEMS)
        if kind != _STRING:
            items = self._get(offset, self.gguf_scalar_to_np[kind], count)
            return 12 + items.nbytes, [items], [0], [_ARRAY, gguf.GGUFValueType(kind)]
        texts = []
        readable = min(self.data.size, _MAX_HEADER_BYTES)
        for _ in range(count):
            start = offset + 8
            if start > readable:
                self._require_bytes(start)
            offset = start + struct.unpack_from("<Q", memory, offset)[0]
            texts.append(memory[start:offset])
        self._require_bytes(offset)
        return offset - orig_offs, texts, range(count), [_ARRAY, _STRING]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """Keep the table as it is. The base class would map the data, which may not be here."""
        self.table = fields

    def tensors_in(self, file: Path, size: int) -> dict[str, GgufTensor]:
        tensors = {}
        for field in self.table:
            shape, kind, offset = field.parts[3:]
            tensors[field.name] = tensor = GgufTensor(
                file,
                tuple(shape[::-1].tolist()),
                gguf.GGMLQuantizationType(kind[0]),
                int(self.data_offset) + int(offset[0]),
            )
            self._require(tensor.offset + _bytes_of(tensor) <= size)
        if len(tensors) < len(self.table):
            raise ValueError("two of its tensors have one name")
        return tensors

    def _require_bytes(self, count: int) -> None:
        self._require(count <= _MAX_HEADER_BYTES)
        if count > self.data.size:
            raise _EndsEarly

    @staticmethod
    def _require(is_valid: bool) -> None:
        if not is_valid:
            raise ValueError("its header claims more than it can hold")


def _bytes_of(tensor: GgufTensor) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor.kind))


def read_parts(file: Path, repo: Repo | None = None) -> tuple[Keys, dict[str, GgufTensor]]:
    """Return the metadata, which only the first part holds, and the tensors of all parts.

    Of a part that is still on the hub, only the header is fetched.
    """
    parts = [_read(file.with_name(name), repo) for name in parts_of(file.name)]
    keys = parts[0][0]
    tensors = {name: tensor for _, part_tensors in parts for name, tensor in part_tensors.items()}
    if (count := keys.get("split.count") or 1) != len(parts):
        keys.refuse(f"is one of {count} parts", "Keep their names, like m-00001-of-00002.gguf")
    return keys, tensors


def values_of(tensor: GgufTensor, repo: Repo | None) -> list[float]:
    """Return the values of a small vector, even if its file is still on the hub."""
    if not repo or tensor.file.exists():
        return tensor.stored().floats().tolist()
    with NamedTemporaryFile(buffering=0) as copy:
        copy.write(repo.read(tensor.file, tensor.offset, _bytes_of(tensor)))
        return values_of(replace(tensor, file=Path(copy.name), offset=0), None)


def _read(file: Path, repo: Repo | None) -> tuple[Keys, dict[str, GgufTensor]]:
    try:
        if repo and not file.exists() and (size := repo.files.get(repo.name_of(file))):
            reader = _remote_reader(repo, file)
        else:
            size = file.stat().st_size
            reader = _Reader(file)
        tensors = reader.tensors_in(file, size)
        values = {name: field.contents() for name, field in reader.fields.items()}
    except OSError as error:
        raise LoadError(f"cannot read {file}: {error.strerror}. Check the path") from error
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise LoadError(
                f"{file} has a type of tensor that is not known ({error}). Choose another file, "
                "or upgrade the gguf package"
            ) from error
        advice = FETCH_AGAIN if file.exists() else "Choose another file"
        raise LoadError(f"{file} is truncated or damaged ({error}). {advice}") from error
    # Convert each float32 to its shortest decimal form, which recovers the original config's value.
    floats = {n: float(str(np.float32(v))) for n, v in values.items() if isinstance(v, float)}
    return Keys(file, values | floats), tensors


def _remote_reader(repo: Repo, file: Path) -> _Reader:
    """A header does not say how long it is, so fetch ever more of the file until it parses."""
    with NamedTemporaryFile() as start:
        while more := repo.read(file, start.tell(), max(_FIRST_REQUEST_BYTES, 3 * start.tell())):
            start.write(more)
            start.flush()
            with suppress(_EndsEarly):
                return _Reader(start.name)
    raise _EndsEarly
