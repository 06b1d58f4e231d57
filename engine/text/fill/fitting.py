"""Cut a long file around the cursor, so that it fits the model's context."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.errors import InvalidRequest

# Few texts have more characters per token, so nothing further from the cursor is tokenized.
_MAX_CHARACTERS_PER_TOKEN = 8
_MAX_TOKENS_PER_CHARACTER = 4
_TOKENS_PER_FILE = 12  # for what separates one file from the next


class File(NamedTuple):
    name: str
    text: str


class Surroundings(NamedTuple):
    prefix: str
    suffix: str
    files: tuple[File, ...]  # other files, the most relevant last


def fitted(whole: Surroundings, room: int, count: Callable[[str], int]) -> Surroundings:
    """Return what fits in `room` tokens, which `count` counts. All is kept if it fits.

    Otherwise the other files get up to half, the suffix a quarter, and the prefix the rest. Typing
    then changes neither the files nor the suffix, and seldom the prefix's start, so that the next
    keystroke finds them in the prefix cache.
    """

    def size(text: str) -> int:
        try:
            return count(text) if len(text) <= _MAX_CHARACTERS_PER_TOKEN * room else room + 1
        except InvalidRequest:  # the tokenizer refuses a text that is far past the context
            return room + 1

    def file_size(file: File) -> int:
        return size(file.name) + size(file.text) + _TOKENS_PER_FILE

    files = _last_files(whole.files, room, file_size)
    is_whole = len(files) == len(whole.files)
    if is_whole and size(whole.prefix) + size(whole.suffix) + sum(map(file_size, files)) <= room:
        return whole
    files = _last_files(files, room // 2, file_size)
    suffix = _start_of(whole.suffix, room // 4, size)
    left = room - count(suffix) - sum(map(file_size, files))
    return Surroundings(_end_of(whole.prefix, left, size), suffix, files)


def _last_files(files: Sequence[File], room: int, size: Callable[[File], int]) -> tuple[File, ...]:
    kept: list[File] = []
    for file in reversed(files):
        if (tokens := size(file)) <= room:
            kept.append(file)
            room -= tokens
    return tuple(reversed(kept))


def _start_of(text: str, room: int, count: Callable[[str], int]) -> str:
    """Return the start of a text that fits, in whole lines if possible."""
    stride = max(1, room // _MAX_TOKENS_PER_CHARACTER)
    stops = range(min(len(text), _MAX_CHARACTERS_PER_TOKEN * room), 0, -stride)
    index = bisect_left(stops, True, key=lambda stop: count(text[:stop]) <= room)
    kept = text[: stops[index]] if index < len(stops) else ""
    return kept if kept == text or "\n" not in kept else kept[: kept.rindex("\n") + 1]


def _end_of(text: str, room: int, count: Callable[[str], int]) -> str:
    """Return the end of a text that fits. The cut moves in strides from the text's start."""
    stride = max(1, room // _MAX_TOKENS_PER_CHARACTER)
    earliest = max(0, len(text) - _MAX_CHARACTERS_PER_TOKEN * room) // stride * stride
    starts = range(earliest, len(text), stride)

    def from_line(start: int) -> str:
        line_start = text.find("\n", start, start + stride) + 1 if start else 0
        return text[line_start or start :]

    index = bisect_left(starts, True, key=lambda start: count(from_line(start)) <= room)
    return from_line(starts[index]) if index < len(starts) else ""
