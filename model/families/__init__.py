"""A family maps a checkpoint's config and tensor names onto the one transformer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from model.architecture import Architecture
from model.errors import LoadError
from model.families import llada
from model.families.config import Config

# By `architectures`, because `model_type` is shared by models that differ.
FAMILIES: dict[str, Callable[[Config], Architecture]] = {"LLaDAModelLM": llada.describe}


def describe(config: dict[str, Any]) -> Architecture:
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else None
    if name not in FAMILIES:
        raise LoadError(
            f"the architecture {name!r} in config.json is not supported. "
            f"Choose a model with one of these: {', '.join(FAMILIES)}"
        )
    return FAMILIES[name](Config(config))
