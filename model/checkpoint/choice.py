"""Pick one GGUF model from the files in a folder or a repository."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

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


def tag_of(name: str, names: Collection[str]) -> str:
    """Return the shortest ending that tells this model's name from the others, such as Q8_0."""
    starts = [0, *(separator.end() for separator in re.finditer("[-./]", name))]
    endings = (name[start:] for start in reversed(starts))
    return next((tag for tag in endings if _ending_in(tag, names) == [name]), name)


def _ending_in(tag: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if re.search(rf"(?i)(^|[-._/]){re.escape(tag)}$", name)]


def choose(source: str, files: Iterable[str], tag: str | None) -> str:
    """Return the first file of the model whose name ends in `tag`, such as Q8_0."""
    models = models_in(files)
    if len(models) == 1 and not tag:
        return next(iter(models.values()))
    ending = re.sub(r"(?i)\.gguf$", "", _PART.sub("", tag or _DEFAULT_TAG))
    found = [ending] if ending in models else _ending_in(ending, models)
    if len(found) == 1:
        return models[found[0]]
    if not models:
        raise LoadError(f"{source} has no GGUF file. Leave out :{tag}")
    raise LoadError(
        f"{source} has {'several files' if found else 'no file'} for {tag or _DEFAULT_TAG}. "
        f"After a colon, give the end of one of these names: {', '.join(found or models)}"
    )
