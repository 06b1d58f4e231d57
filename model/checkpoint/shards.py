"""Read a folder's JSON and safetensors files, with errors that name any damaged file."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from model.checkpoint.hub import Repo
from model.checkpoint.stored import Stored
from model.errors import LoadError
from model.families.architecture import Shape

FETCH_AGAIN = "Delete it and download it again (in a git clone, run `git lfs pull`)"
_MAX_MAPPED_BYTES = 2**26
_MAX_HEADER_BYTES = 10**8  # the safetensors package's own limit
# What DDP, torch.compile, PEFT, FSDP and activation checkpointing add to a tensor's name.
_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.|base_model\.model\.)+"
    r"|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise LoadError(f"cannot read {file}: {error.strerror}. Check the path") from error
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{file} is not valid JSON ({error}). {FETCH_AGAIN}") from error
    if not isinstance(content, dict):
        raise LoadError(f"{file} does not hold a JSON object. {FETCH_AGAIN}")
    return content


class Shards:
    """Reads safetensors files through mmap.

    Mapped pages count toward the process's memory, so the files are remapped after every
    `_MAX_MAPPED_BYTES` of reads. The tensors of a file that is still on the hub, in `repo`, can be
    listed, and read once it is downloaded.
    """

    def __init__(self, repo: Repo | None = None) -> None:
        self._repo = repo
        self._open: dict[Path, Any] = {}
        self._mapped = 0

    def tensors(self, file: Path) -> dict[str, Stored]:
        if self._repo and not file.exists():
            header = _remote_header(self._repo, file)
        else:
            header = _local_header(file)
        return {
            name: Stored(file, shape, dtype, partial(self._read, file, name))
            for name, (shape, dtype) in header.items()
        }

    def indexed(self, folder: Path, weight_map: Mapping[str, str]) -> dict[str, Stored]:
        """Return the tensors of all shards. If a shard holds a stale copy, the index decides."""
        found: dict[str, Stored] = {}
        for shard in sorted(set(weight_map.values())):
            in_shard = self.tensors(folder / shard).items()
            found |= {
                name: tensor for name, tensor in in_shard if weight_map.get(name, shard) == shard
            }
        return found

    def _read(self, file: Path, name: str, first: int, stop: int) -> Tensor:
        if file not in self._open:
            self._open[file] = safe_open(file, "pt")
        tensor = self._open[file].get_tensor(name)
        rows = (tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.flatten())[first:stop]
        self._mapped += rows.nbytes
        if self._mapped > _MAX_MAPPED_BYTES:
            self.close()
        return rows

    def close(self) -> None:
        self._open = {}
        self._mapped = 0


def _local_header(file: Path) -> dict[str, tuple[Shape, str]]:
    try:
        with safe_open(file, "numpy") as opened:
            views = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            return {n: (tuple(view.get_shape()), view.get_dtype()) for n, view in views.items()}
    except (SafetensorError, OSError) as error:
        raise LoadError(f"{file} is truncated or damaged ({error}). {FETCH_AGAIN}") from error


def _remote_header(repo: Repo, file: Path) -> dict[str, tuple[Shape, str]]:
    """The hub's client has a call for this, but it fetches whole files if ranges are ignored."""
    length = int.from_bytes(repo.read(file, 0, 8), "little")
    try:
        if length > _MAX_HEADER_BYTES:
            raise ValueError("its header is too large")
        entries = json.loads(repo.read(file, 8, length))
        return {
            name: (tuple(map(int, entry["shape"])), str(entry["dtype"]))
            for name, entry in entries.items()
            if name != "__metadata__"
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise LoadError(
            f"{repo.name_of(file)} in {repo.name} is damaged ({error}). Choose another model, or "
            "another --revision"
        ) from error
