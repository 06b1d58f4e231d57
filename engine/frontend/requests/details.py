"""Build the per-token details of a reply: text, confidence, step and logprobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from engine.messages import TokenDetail
from engine.text.detokenizer import REPLACEMENT_CHARACTER, spell
from engine.text.prompter import Prompt
from engine.text.turn import TurnParser

Json = dict[str, Any]


class TokenDetailsBuilder:
    """Builds token details incrementally. Pass it a reply's tokens in order, in any chunks."""

    def __init__(self, prompt: Prompt, has_logprobs: bool, is_parsed: bool) -> None:
        """With `is_parsed`, each token's text excludes reasoning and tool calls."""
        self._prompt = prompt
        self._has_logprobs = has_logprobs
        self._parser = TurnParser(prompt.turn) if prompt.turn and is_parsed else None

    def build(
        self, canvas: Sequence[int], details: Sequence[TokenDetail | None], is_last: bool
    ) -> list[Json]:
        texts = spell(canvas, self._prompt.decode_more)
        marks = self._prompt.marks or {}
        entries: list[Json] = []
        for n, (token, text, detail) in enumerate(zip(canvas, texts, details, strict=False), 1):
            if self._parser:
                text = self._parser.feed(marks.get(token, text or ""), is_last and n == len(canvas))
            entry: Json = {"text": text, "confidence": None, "step": None}
            if detail:
                entry["confidence"] = detail.confidence
                entry["step"] = detail.step
            elif text is not None:
                entry["step"] = 0
            if self._has_logprobs and detail:
                entry |= self._logprob_entry(token, detail.logprob)
                entry["top_logprobs"] = [
                    self._logprob_entry(id_, logprob) for id_, logprob in detail.top_logprobs
                ]
            entries.append(entry)
        return entries

    def _logprob_entry(self, id_: int, logprob: float) -> Json:
        """Return a token's logprob entry.

        Its `token` is decoded in isolation, even if special, and may be only part of a character.
        """
        token = self._prompt.decode_more([id_], specials=True)
        token_bytes = self._prompt.bytes_of(id_) if REPLACEMENT_CHARACTER in token else b""
        return {
            "id": id_,
            "token": token,
            "bytes": list(token_bytes or token.encode()),
            "logprob": logprob,
        }
