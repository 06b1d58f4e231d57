"""Turn a fill into a prompt, in the best way that the model has.

A model with full attention gets a gap. Any other gets its own FIM markers if it has them, or else a
chat in which it has begun to write the file. A model with neither just continues the prefix.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from engine.params.fields import Decoding, SamplingParams
from engine.params.prompts import MAX_UNSIZED_GAP
from engine.text.chat import Chat
from engine.text.fill.ending import Ending
from engine.text.fill.fitting import File, Surroundings, fitted
from engine.text.fill.markers import FILE_SEPARATORS, FORMATS
from engine.text.infill import Template, lay_out
from engine.text.tokenizer import Tokenizer

_INSTRUCTION = "Write the whole file. It ends with this text:"
_INSTRUCTION_WITH_NO_SUFFIX = "Write the whole file."
_OTHER_FILE = "Another file of the project"
_OTHER_ENDINGS = ("<|endoftext|>", "<|fim_pad|>", "▁<EOT>", *FILE_SEPARATORS)
_MARKER_TEXTS = [*(m for markers in FORMATS for m in markers if m), *FILE_SEPARATORS]
_INSIDE_MARKER = re.compile("|".join(f"(?<=<)(?={re.escape(m[1:])})" for m in _MARKER_TEXTS))
_SLACK = 8  # tokens, since texts that are counted apart may take more once they are joined


class Fill(NamedTuple):
    ids: tuple[int, ...]  # the prompt, which ends at the cursor
    ending: Ending
    gap: Template | None = None  # the gap and the suffix, for a model with full attention
    stop_ids: tuple[int, ...] = ()
    is_truncated: bool = False  # whether some of the text was cut to fit


class FillPrompter:
    def __init__(self, tokenizer: Tokenizer, chat: Chat, has_gaps: bool) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self._has_gaps = has_gaps

    def encode(self, params: SamplingParams, decoding: Decoding, limit: int) -> Fill:
        """`limit` is the most tokens that the prompt and the fill may take together."""
        assert params.suffix is not None and decoding.max_tokens
        prefix = str(params.prompt or "")
        files = (File(f.get("filename", ""), _clean(f["text"])) for f in params.input_extra or ())
        whole = Surroundings(_clean(prefix), _clean(params.suffix), tuple(files))
        # The room does not depend on max_tokens, so that a request that only warms the cache has
        # the same prompt as the real one.
        reserved = params.gap_tokens or min(MAX_UNSIZED_GAP, limit // 4)
        overhead = len(self._encode(Surroundings("", ".", ()), params, 1, limit).ids) + _SLACK
        room = max(0, limit - reserved - overhead)
        kept = fitted(whole, room, lambda text: len(self._tokenizer.encode_part(text)[0]))
        fill = self._encode(kept, params, decoding.max_tokens, limit)
        ending = fill.ending._replace(
            newline="\r\n" if "\r\n" in prefix or "\r\n" in params.suffix else "\n",
            min_indent=params.n_indent or 0,
            seconds=params.t_max_predict_ms / 1000 if params.t_max_predict_ms else None,
        )
        return fill._replace(ending=ending, is_truncated=kept != whole)

    def _encode(self, text: Surroundings, params: SamplingParams, size: int, limit: int) -> Fill:
        if self._has_gaps:
            return self._as_gap(text, size, bool(params.gap_tokens), limit)
        if self._markers:
            return self._with_markers(text, *self._markers)
        if self._tokenizer.template:
            return self._as_chat(text)
        opening, _ = self._tokenizer.encode_opening("")
        ids, lent = self._up_to_cursor(_files_as_text(text.files) + text.prefix)
        return Fill(opening + ids, Ending(lent).before_echo(text.prefix, text.suffix))

    def _as_gap(self, text: Surroundings, size: int, is_exact: bool, limit: int) -> Fill:
        tokenizer = self._tokenizer
        opening, closing = tokenizer.encode_opening("")
        before = _files_as_text(text.files) + text.prefix
        ids, lent = tokenizer.encode_part(before, before_gap=True, starts_text=True)
        after = tokenizer.encode_part(text.suffix)[0] + closing
        room = max(1, limit - len(opening) - len(ids) - len(after))
        gap = {"tokens": size} if is_exact else {"max_tokens": min(size, room)}
        return Fill(opening + ids, Ending(lent), lay_out([gap], lambda *_: ((), ""), after))

    @cached_property
    def _markers(self) -> tuple[int, ...]:
        """The ids of the model's markers for the prefix, the suffix and any middle, or nothing."""
        for markers in FORMATS:
            # SentencePiece spells a marker's space as a sign before it.
            names = [m if m == m.strip() else f"▁{m.strip()}" for m in markers if m]
            if all(map(self._tokenizer.is_added, names)):
                return self._tokenizer.ids_of(names)
        return ()

    def _with_markers(self, text: Surroundings, prefix: int, suffix: int, *middle: int) -> Fill:
        tokenizer = self._tokenizer
        opening = tokenizer.encode("")
        separator = tokenizer.ids_of([*filter(tokenizer.is_added, FILE_SEPARATORS)][:1])
        for file in text.files:
            opening += separator + self._as_text(f"{file.name}\n{file.text}\n")
        before = (prefix, *self._as_text(text.prefix))
        after = (suffix, *self._as_text(text.suffix))
        ids = opening + (before + after + middle if middle else after + before)
        endings = tokenizer.ids_of([*filter(tokenizer.is_added, _OTHER_ENDINGS)])
        return Fill(ids, Ending(), stop_ids=(*self._markers, *endings))

    def _as_text(self, text: str) -> tuple[int, ...]:
        """Encode a file. A marker in it is split, since some tokenizers parse markers anywhere."""
        pieces = _INSIDE_MARKER.split(text)
        return tuple(token for piece in pieces for token in self._tokenizer.encode_part(piece)[0])

    def _as_chat(self, text: Surroundings) -> Fill:
        """The user quotes the suffix, and the model's turn already holds the prefix.

        So the model cannot echo the prefix, and a keystroke only adds tokens at the prompt's end.
        """
        texts = [text.prefix, text.suffix, *(file.text for file in text.files)]
        fence = "`" * max(3, *(len(run) + 1 for run in ["", *re.findall("`+", " ".join(texts))]))
        paragraphs = [
            f"{_OTHER_FILE}: {file.name}\n{fence}\n{file.text}\n{fence}" for file in text.files
        ]
        if text.suffix.strip():
            paragraphs.append(f"{_INSTRUCTION}\n{fence}\n{text.suffix}\n{fence}")
        else:
            paragraphs.append(_INSTRUCTION_WITH_NO_SUFFIX)
        opening = self._chat.open_without_thinking("\n\n".join(paragraphs))
        ids, lent = self._up_to_cursor(f"{fence}\n{text.prefix}")
        ending = Ending(lent).before_echo(text.prefix, text.suffix, fence)
        return Fill(opening + ids, ending, stop_ids=self._tokenizer.end_of_turn)

    def _up_to_cursor(self, text: str) -> tuple[tuple[int, ...], str]:
        """Encode a text without the last white space, if that would merge with the next token."""
        tokenizer = self._tokenizer
        ids, lent = tokenizer.encode_part(text, before_gap=True)
        last = tokenizer.decode_more(ids[-1:])
        is_line_start = text.endswith("\n") and last.isspace()
        if is_line_start and tokenizer.encode_part(f"a{last}    a")[0][1] != ids[-1]:
            return ids[:-1], last
        return ids, lent


def _clean(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _files_as_text(files: Sequence[File]) -> str:
    return "".join(f"{file.text}\n\n" for file in files)
