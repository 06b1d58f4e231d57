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
_NO_SUFFIX = "<|endoftext|>"  # what Continue sends at the end of a file
_BETWEEN_FILES = re.compile("|".join(map(re.escape, FILE_SEPARATORS)))


def fields_of(prompt: str, suffix: str | None = None) -> dict[str, Any] | None:
    """Return the request fields of a fill, if there is a suffix or the prompt has FIM markers."""
    if not suffix:
        for markers in FORMATS:
            if fields := _read(prompt, markers):
                return fields
    if suffix is None:
        return None
    return {"prompt": prompt, "suffix": "" if suffix == _NO_SUFFIX else suffix}


def _read(prompt: str, markers: Markers) -> dict[str, Any] | None:
    """Read a whole prompt as a fill, with either the prefix or the suffix first."""
    body, has_middle, begun = prompt, "", ""
    if markers.middle:
        body, has_middle, begun = prompt.rpartition(markers.middle)
    if body.startswith(markers.suffix):
        before = ""
        suffix, is_fill, prefix = body.removeprefix(markers.suffix).partition(markers.prefix)
    elif has_middle:
        before, _, rest = body.partition(markers.prefix)
        prefix, is_fill, suffix = rest.partition(markers.suffix)
    else:
        return None
    if not is_fill or (before and begun.strip()):  # text on both sides only mentions the markers
        return None
    if begun.strip("\r\n"):  # the fill has begun; a lone line break just ends a template's file
        prefix += begun
    return {"prompt": prefix, "suffix": suffix, "input_extra": _files(before)}


def _files(text: str) -> list[dict[str, str]]:
    """Read the other files that precede the markers. Each begins with a separator and its name."""
    first, *others = _BETWEEN_FILES.split(text)
    if not others:
        return [{"text": first}] if first.strip() else []
    named = (file.partition("\n") for file in others)  # `first` is the repository's name
    return [{"filename": name, "text": content} for name, _, content in named if content.strip()]
