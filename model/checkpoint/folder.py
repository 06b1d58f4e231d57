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


def has_file(folder: Path, repo: Repo | None, name: str) -> bool:
    return (folder / name).exists() or bool(repo and name in repo.files)


def has_weights(folder: Path, repo: Repo | None) -> bool:
    return any(has_file(folder, repo, name) for name in (_SINGLE_FILE, _INDEX))


class Folder:
    def __init__(self, path: Path, repo: Repo | None = None) -> None:
        self.path = path
        self._repo = repo
        self._shards = Shards()
        self.tokenizer: Path | Mapping[str, Any] = path
        self.config = read_json(path / "config.json")
        generation_file = path / "generation_config.json"
        self.generation = read_json(generation_file) if generation_file.exists() else {}
        self.saved_format = saved.format_of(self.config)
        scheme = self.config.get("quantization_config") or self.config.get("compression_config")
        self.scheme = compressed.Scheme(scheme) if scheme and not saved.owns(scheme) else None
        self.notice = self.scheme.notice if self.scheme else ""
        self._weight_map = self._find_weights()
        self._files = sorted(set(self._weight_map.values()))

    def _find_weights(self) -> dict[str, str]:
        """Return the weight map.

        As in transformers, a single file takes precedence over an index.
        """
        is_single = (
            has_file(self.path, self._repo, _SINGLE_FILE) or not (self.path / _INDEX).exists()
        )
        default_name = _SINGLE_FILE if is_single else _INDEX
        name = str(self.config.get("transformers_weights") or default_name)
        shards = {"": name}
        if name.endswith(".index.json") and Path(name).name == name:
            shards = read_json(self.path / name).get("weight_map", {})
        if not isinstance(shards, dict) or any(Path(str(f)).name != f for f in shards.values()):
            raise LoadError(f"{self.path / name} has no usable weight_map. {FETCH_AGAIN}")
        return shards

    @property
    def paths(self) -> list[Path]:
        return [self.path / name for name in ("config.json", *self._files)]

    @property
    def absent(self) -> list[str]:
        return [name for name in self._files if not (self.path / name).exists()]

    def download(self, report: Callable[[str], None]) -> None:
        if self._repo and self.absent:
            self._repo.download(self.absent, report)

    def tensors(self, architecture: Architecture | None) -> dict[str, Stored]:
        if self.absent:
            raise LoadError(
                f"{self.path} has no {self.absent[0]}. Download it; weights in other formats than "
                "safetensors and GGUF are not read, because loading a pickle can run code"
            )
        stored = self._shards.indexed(self.path, self._weight_map)
        found = {unwrapped(name): tensor for name, tensor in stored.items()}
        if self.scheme:
            return compressed.decompress(found)
        return saved.read(found) if self.saved_format else found

    def close(self) -> None:
        self._shards.close()
