"""Read a GGUF file, and present its config, tokenizer and tensors as a model folder would."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from model.checkpoint import choice
from model.checkpoint.gguf import config, names
from model.checkpoint.gguf.header import read_parts, values_of
from model.checkpoint.gguf.tokenizer import describe_tokenizer
from model.checkpoint.hub import Repo
from model.checkpoint.stored import Stored
from model.families.architecture import Architecture


class GgufFile:
    """A GGUF model with the interface of `Folder`. `path` is the file, or any one of its parts."""

    saved_format = ""
    scheme = None
    notice = ""

    def __init__(self, path: Path, repo: Repo | None = None) -> None:
        self.path = path
        self._repo = repo
        keys, self._tensors = read_parts(path, repo)
        self._kind = keys.get("general.architecture", "")
        frequencies = self._tensors.get("rope_freqs.weight")
        divisors = values_of(frequencies, repo) if frequencies else []
        self.config, self.generation = config.describe(keys, self._tensors, divisors)
        self.tokenizer: Path | Mapping[str, Any] = describe_tokenizer(keys)

    @property
    def paths(self) -> list[Path]:
        return [self.path.with_name(name) for name in choice.parts_of(self.path.name)]

    @property
    def absent(self) -> list[str]:
        return [part.name for part in self.paths if not part.exists()]

    def download(self, report: Callable[[str], None]) -> None:
        if self._repo:
            self._repo.download_weights(self.paths, report)

    def tensors(self, architecture: Architecture | None) -> dict[str, Stored]:
        assert architecture
        return names.rename(self._tensors, self._kind, architecture)

    def close(self) -> None:
        """Do nothing: the file is mapped only during each read."""
