"""A checkpoint's vision tower: its tensors, and the settings of its image processor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from model.checkpoint.shards import read_json
from model.checkpoint.stored import FLOAT_TYPES, Stored
from model.errors import LoadError
from model.families.family import Vision

PROCESSOR_FILE = "processor_config.json"
OLD_PROCESSOR_FILE = "preprocessor_config.json"
_MAX_TOKENS = (70, 140, 280, 560)  # the processor's 1,120 would not fit in one chunk of prefill


@dataclass(frozen=True)
class StoredTower:
    vision: Vision
    tensors: Mapping[str, Stored]
    folder: Path

    @property
    def weights(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @property
    def is_quantized(self) -> bool:
        return any(tensor.format not in FLOAT_TYPES for tensor in self.tensors.values())

    @property
    def processor_settings(self) -> dict[str, Any]:
        settings = {"max_soft_tokens": self.vision.max_tokens}
        source = "vision_soft_tokens_per_image in config.json"
        for name in (OLD_PROCESSOR_FILE, PROCESSOR_FILE):
            if not (file := self.folder / name).exists():
                continue
            found = read_json(file)
            if name == PROCESSOR_FILE:
                found = found.get("image_processor", {})
            if "max_soft_tokens" in found:
                source = f"max_soft_tokens in {file}"
            settings |= found
        if settings["max_soft_tokens"] not in _MAX_TOKENS:
            raise LoadError(
                f"{source} is {settings['max_soft_tokens']!r}. Set it to one of "
                f"{', '.join(map(str, _MAX_TOKENS))}, or pass --images off"
            )
        sizes = {"patch_size": self.vision.patch_size, "pooling_kernel_size": self.vision.pooling}
        return settings | sizes

    @property
    def max_tokens(self) -> int:
        return self.processor_settings["max_soft_tokens"]

    @property
    def scratch_bytes(self) -> int:
        """A bound on the memory for reading one image: one layer's scores, in float32."""
        patches = self.max_tokens * self.vision.pooling**2
        return 4 * self.vision.heads * patches**2


def find_tower(
    vision: Vision | None, found: Mapping[str, Stored], folder: Path
) -> StoredTower | None:
    if not vision or vision.projection not in found:
        return None
    names = [vision.projection, *(name for name in found if name.startswith(vision.prefix))]
    return StoredTower(vision, {name: found[name] for name in names}, folder)
