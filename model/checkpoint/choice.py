"""Pick one GGUF model from the files in a folder or a repository."""

from __future__ import annotations

import re
from collections.abc import Iterable

from model.errors import LoadError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_DEFAULT_TAG = "Q4_K_M"  # as in llama.cpp and Ollama


def parts_of(name: str) -> list[str]:
    if not (part := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{n + 1:05}-of-{part[2]}", name) for n in range(max(1, int(part[2])))]


def models_in(files: Iterable[str]) -> dict[str, str]:
    """Map each model's name to its first file. Skip mmproj files, which are vision projectors."""
    models = (f for f in sorted(files) if f.lower().endswith(".gguf") and "mmproj" not in f.lower())
    return {_PART.sub("", file)[:-5]: parts_of(file)[0] for file in models}


def choose(source: str, files: Iterable[str], tag: str | None) -> str:
    """Return the first file of the model whose name ends in `tag`, such as Q8_0."""
    models = models_in(files)
    if len(models) == 1 and not tag:
        return next(iter(models.values()))
    ending = re.escape(re.sub(r"(?i)\.gguf$", "", _PART.sub("", tag or _DEFAULT_TAG)))
    found = [name for name in models if re.search(rf"(?i)(^|[-._/]){ending}$", name)]
    if len(found) == 1:
        return models[found[0]]
    if not models:
        raise LoadError(f"{source} has no GGUF file, or none is cached. Leave out :{tag}")
    raise LoadError(
        f"{source} has {'several files' if found else 'no file'} for {tag or _DEFAULT_TAG}. "
        f"After a colon, give the end of one of these names: {', '.join(found or models)}"
    )
