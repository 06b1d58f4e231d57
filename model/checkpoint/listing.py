"""Find the models in Hugging Face's cache that can be served without a download."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from model.checkpoint import choice
from model.checkpoint.files import Checkpoint
from model.checkpoint.hub import MAIN, Cache, cached_names
from model.checkpoint.locate import Locator
from model.errors import LoadError
from model.quant.groups import base_format


class CachedModel(NamedTuple):
    model: str  # the value for --model
    revision: str  # the value for --revision
    family: str
    format: str  # that of most of its weights
    bytes: int


def cached_models() -> Iterator[CachedModel]:
    for name in cached_names():
        with suppress(LoadError):
            yield from _models_in(Cache(name))


def _models_in(cache: Cache) -> Iterator[CachedModel]:
    """Yield each model once, under the first revision that leads to its files."""
    seen = set[tuple[Path, ...]]()
    for revision in dict.fromkeys([MAIN, *cache.refs, *cache.commits]):
        for source in _sources(cache, revision):
            with suppress(LoadError):
                checkpoint = Locator(asks_hub="never").checkpoint(source, revision)
                if (files := tuple(path.resolve() for path in checkpoint.paths)) not in seen:
                    seen.add(files)
                    checkpoint.preview()
                    size = sum(file.stat().st_size for file in files)
                    family = checkpoint.family.name
                    yield CachedModel(source, revision, family, _main_format(checkpoint), size)


def _sources(cache: Cache, revision: str) -> list[str]:
    """Return the values for --model that may name a cached model. A GGUF file gets its tag."""
    sources = []
    for repo in cache.snapshots(revision):
        models = choice.models_in(repo.files)
        cached = (name for name, file in models.items() if (repo.folder / file).exists())
        sources += [f"{cache.name}:{choice.tag_of(name, models)}" for name in cached]
    return list(dict.fromkeys([*sources, cache.name]))


def _main_format(checkpoint: Checkpoint) -> str:
    weights = Counter[str]()
    for tensor in (checkpoint.tensors or checkpoint.files.tensors(None)).values():
        weights[base_format(tensor.format).lower()] += math.prod(tensor.shape)
    return max(weights, key=weights.__getitem__, default="")
