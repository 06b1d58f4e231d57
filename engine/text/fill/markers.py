"""The markers with which code models are trained to fill in the middle (FIM)."""

from __future__ import annotations

import re
from typing import Any, NamedTuple


class Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str  # empty if the suffix comes first, and the model simply continues the prefix


FORMATS = (
    Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen and CodeGemma
    Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    Markers("<PRE> ", " <SUF>", " <MID>"),  # Code Llama
    Markers("[PREFIX]", "[SUFFIX]", ""),  # Codestral
)
FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_BETWEEN_FILES = re.compile("|".join(map(re.escape, FILE_SEPARATORS)))


def fields_of(prompt: str) -> dict[str, Any] | None:
    """If a whole prompt is a fill in any of the formats, return the same fill as request fields."""
    for markers in FORMATS:
        if not markers.middle:
            suffix, has_prefix, prefix = prompt.partition(markers.prefix)
            if has_prefix and suffix.startswith(markers.suffix):
                return {"prompt": prefix, "suffix": suffix.removeprefix(markers.suffix)}
        elif prompt.endswith(markers.middle):
            before, _, rest = prompt.removesuffix(markers.middle).partition(markers.prefix)
            prefix, has_suffix, suffix = rest.partition(markers.suffix)
            if has_suffix:
                return {"prompt": prefix, "suffix": suffix, "input_extra": _files(before)}
    return None


def _files(text: str) -> list[dict[str, str]]:
    """Read the other files that precede the markers. Each begins with a separator and its name."""
    first, *others = _BETWEEN_FILES.split(text)
    if not others:
        return [{"text": first}] if first.strip() else []
    named = (file.partition("\n") for file in others)  # `first` is the repository's name
    return [{"filename": name, "text": content} for name, _, content in named if content.strip()]
