"""A GGUF file brings its own config and tokenizer, which are put in the terms of a folder's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from model.checkpoint import choice
from model.checkpoint.gguf import config, names
from model.checkpoint.gguf.header import read_parts
from model.checkpoint.gguf.tokenizer import describe_tokenizer
from model.checkpoint.stored import Stored
from model.families.architecture import Architecture


class GgufFile:
    """It has the interface of `Folder`. `path` is the file, or any one of its parts."""

    saved_format, scheme, notice = "", None, ""

    def __init__(self, path: Path) -> None:
        self.path, (keys, self._tensors) = path, read_parts(path)
        self.absent: list[str] = []
        self._kind = keys.get("general.architecture", "")
        self.config, self.generation = config.describe(keys, self._tensors)
        self.tokenizer: Path | Mapping[str, Any] = describe_tokenizer(keys)

    @property
    def paths(self) -> list[Path]:
        return [self.path.with_name(name) for name in choice.parts_of(self.path.name)]

    def download(self, report: Callable[[str], None]) -> None:
        """It had to be here to be described."""

    def tensors(self, architecture: Architecture | None) -> dict[str, Stored]:
        assert architecture
        return names.rename(self._tensors, self._kind, architecture)

    def close(self) -> None:
        """Nothing stays mapped."""
