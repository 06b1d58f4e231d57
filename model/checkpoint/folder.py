"""A model folder: a config, a tokenizer, and safetensors files that may still be on the hub."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from model.checkpoint import compressed, saved
from model.checkpoint.hub import Repo
from model.checkpoint.shards import FETCH_AGAIN, Shards, read_json, unwrapped
from model.checkpoint.stored import Stored
from model.errors import LoadError
from model.families.architecture import Architecture

_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_MODELOPT = "hf_quant_config.json"  # older releases of ModelOpt write their scheme only here


def has_file(folder: Path, repo: Repo | None, name: str) -> bool:
    return (folder / name).exists() or bool(repo and name in repo.files)


def has_weights(folder: Path, repo: Repo | None) -> bool:
    return any(has_file(folder, repo, name) for name in (_SINGLE_FILE, _INDEX))


def weight_map(folder: Path, repo: Repo | None) -> dict[str, str]:
    """Map tensors to their files. As in transformers, a single file wins over an index."""
    is_single = has_file(folder, repo, _SINGLE_FILE) or not has_file(folder, repo, _INDEX)
    default_name = _SINGLE_FILE if is_single else _INDEX
    name = str(read_json(folder / "config.json").get("transformers_weights") or default_name)
    shards = {"": name}
    if name.endswith(".index.json") and Path(name).name == name:
        shards = read_json(folder / name).get("weight_map", {})
    if not isinstance(shards, dict) or any(Path(str(f)).name != f for f in shards.values()):
        raise LoadError(f"{folder / name} has no usable weight_map. {FETCH_AGAIN}")
    return shards


class Folder:
    def __init__(self, path: Path, repo: Repo | None = None) -> None:
        self.path = path
        self._repo = repo
        self._shards = Shards(repo)
        self.tokenizer: Path | Mapping[str, Any] = path
        self.config = read_json(path / "config.json")
        generation_file = path / "generation_config.json"
        self.generation = read_json(generation_file) if generation_file.exists() else {}
        self.saved_format = saved.format_of(self.config)
        self.scheme = self._scheme()
        self.notice = self.scheme.notice if self.scheme else ""
        self._weight_map = weight_map(path, repo)
        self._files = sorted(set(self._weight_map.values()))

    def _scheme(self) -> compressed.Scheme | None:
        scheme = self.config.get("quantization_config") or self.config.get("compression_config")
        has_method = isinstance(scheme, dict) and "quant_method" in scheme
        if not has_method and (self.path / _MODELOPT).exists():
            return compressed.modelopt_scheme(read_json(self.path / _MODELOPT).get("quantization"))
        return compressed.scheme_of(scheme) if scheme and not saved.owns(scheme) else None

    @property
    def paths(self) -> list[Path]:
        return [self.path / name for name in ("config.json", *self._files)]

    @property
    def absent(self) -> list[str]:
        return [name for name in self._files if not (self.path / name).exists()]

    def download(self, report: Callable[[str], None]) -> None:
        if self._repo:
            self._require_files()
            self._repo.download_weights(self.paths, report)

    def _require_files(self) -> None:
        for name in self._files:
            if not has_file(self.path, self._repo, name):
                raise LoadError(
                    f"{self.path} has no {name}. Download it; weights in other formats than "
                    "safetensors and GGUF are not read, because loading a pickle can run code"
                )

    def tensors(self, architecture: Architecture | None) -> dict[str, Stored]:
        self._require_files()
        stored = self._shards.indexed(self.path, self._weight_map)
        found = {unwrapped(name): tensor for name, tensor in stored.items()}
        if self.scheme and architecture:
            return compressed.decompress(found, architecture)
        return saved.read(found) if self.saved_format else found

    def close(self) -> None:
        self._shards.close()
