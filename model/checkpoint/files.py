"""This module finds a checkpoint, and checks its files against its config."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from model import families
from model.checkpoint import hub
from model.errors import LoadError
from model.families.architecture import Architecture
from model.families.config import Config

_DEMO = Path(__file__).parents[1] / "demo"
BUNDLED = {
    "demo": _DEMO / "llada",
    "demo-causal": _DEMO / "causal",
    "demo-dflash": _DEMO / "dflash",
}
_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_FLOAT_TYPES = ("BF16", "F16", "F32")
_FETCH_AGAIN = "Delete it and download it again (in a git clone, run `git lfs pull`)"


class Checkpoint:
    """A checkpoint is a folder with a config. Its weights may still be on the hub, in `repo`."""

    def __init__(
        self, folder: Path, repo: str | None = None, name: str = "", attention: str = "auto"
    ) -> None:
        self.folder, self.repo = folder, repo
        advice = folder / "generation_config.json"
        self.config = Config(
            _read_json(folder / "config.json"),
            _read_json(advice) if advice.exists() else None,
            name or folder.name,
            attention,
        )
        self.family = families.describe(self.config)
        self._index = _read_json(folder / _INDEX) if (folder / _INDEX).exists() else None

    @classmethod
    def locate(
        cls, source: str, revision: str | None = None, name: str = "", attention: str = "auto"
    ) -> Checkpoint:
        """`source` is a bundled model, a folder or a hub id. `name` is what the user called it."""
        path = BUNDLED.get(source) or Path(source).expanduser()
        if path.is_dir():
            return cls(path.resolve(), None, os.path.abspath(name or source), attention)
        if path.exists():
            raise LoadError(f"{source} is a file. Give --model the folder that holds config.json")
        if source.startswith((".", "/", "~")):
            raise LoadError(f"the folder {source} does not exist. Check --model")
        return cls(hub.download_description(source, revision), source, source, attention)

    @property
    def architecture(self) -> Architecture:
        assert self.family.architecture, "a masked LM has none"
        return self.family.architecture

    @property
    def files(self) -> list[str]:
        if self._index is None:
            return [_SINGLE_FILE]
        shards = self._index.get("weight_map")
        if not isinstance(shards, dict) or any(Path(str(f)).name != f for f in shards.values()):
            raise LoadError(f"{self.folder / _INDEX} has no usable weight_map. {_FETCH_AGAIN}")
        return sorted(set(shards.values()))

    @property
    def is_16_bit(self) -> bool:
        """Before the weights are downloaded, this is the config's word for their type."""
        if not self._absent():
            return all(kind != "F32" for _, size, kind in self.headers().values() if len(size) == 2)
        # LLaDA-8B-Base names no type.
        return (self.config.get("dtype") or self.config.get("torch_dtype")) != "float32"

    def download(self, report: Callable[[str], None]) -> None:
        if self.repo and (absent := self._absent()):
            size = hub.remote_bytes(self.repo, self.folder, absent)
            report(f"downloading {size / 1e9:.1f} GB of weights")
            hub.download_weights(self.repo, self.folder, absent, size)

    def verify(self) -> dict[str, Path]:
        """Check that the tensors are just those of the config, and give the file of each."""
        found, expected = self.headers(), self.architecture.tensors()
        for name, shape in expected.items():
            if name not in found:
                raise LoadError(
                    f"the tensor {name} is missing from {self.folder}. Download the model again"
                )
            file, found_shape, dtype = found[name]
            if found_shape != shape:
                raise LoadError(
                    f"{name} in {file} has the shape {list(found_shape)}, but config.json implies "
                    f"{list(shape)}. Use the config.json that came with these weights"
                )
            if dtype not in _FLOAT_TYPES:
                raise LoadError(
                    f"{name} in {file} is stored as {dtype}. Use the unquantized checkpoint, "
                    "with --quantize if memory is short"
                )
        extra = found.keys() - expected.keys()
        if unused := sorted(name for name in extra if not self.architecture.is_redundant(name)):
            raise LoadError(
                f"config.json has no use for the tensor {unused[0]}, so the result would be "
                "wrong. Use the config.json that came with these weights"
            )
        return {name: file for name, (file, _, _) in found.items()}

    def _absent(self) -> list[str]:
        return [name for name in self.files if not (self.folder / name).exists()]

    def headers(self) -> dict[str, tuple[Path, tuple[int, ...], str]]:
        """Give each tensor's file, shape and type. An absent or truncated file is an error."""
        if absent := self._absent():
            raise LoadError(
                f"{self.folder} has no {absent[0]}. Download it; weights in other formats than "
                "safetensors are not read, because loading a pickle can run code"
            )
        headers = {}
        for file in (self.folder / name for name in self.files):
            try:
                with safe_open(file, "numpy") as tensors:
                    for name in tensors.keys():  # noqa: SIM118 (not a dict)
                        view = tensors.get_slice(name)
                        headers[name] = (file, tuple(view.get_shape()), view.get_dtype())
            except (SafetensorError, OSError) as error:
                raise LoadError(
                    f"{file} is truncated or damaged ({error}). {_FETCH_AGAIN}"
                ) from error
        return headers


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise LoadError(
            f"cannot read {file}: {error.strerror}. Give --model a checkpoint's folder or hub id"
        ) from error
    except ValueError as error:
        raise LoadError(f"{file} is not valid JSON ({error}). {_FETCH_AGAIN}") from error
    if not isinstance(content, dict):
        raise LoadError(f"{file} does not hold a JSON object. {_FETCH_AGAIN}")
    return content
