"""This module writes the details of a reply's tokens: their texts, confidences and logprobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from engine.messages import TokenDetail
from engine.text.prompter import Prompt
from engine.text.reader import HALF_CHARACTER, spell
from engine.text.turn import TurnParser

Json = dict[str, Any]


class Details:
    """One of these is given the tokens of a reply in order, in as many parts as suits."""

    def __init__(self, prompt: Prompt, has_logprobs: bool, is_parsed: bool) -> None:
        """If it `is_parsed`, a token's text has no part of a thought or a call."""
        self._prompt, self._has_logprobs = prompt, has_logprobs
        self._parser = TurnParser(prompt.turn) if prompt.turn and is_parsed else None

    def of(
        self, canvas: Sequence[int], details: Sequence[TokenDetail | None], is_last: bool
    ) -> list[Json]:
        texts, marks = spell(canvas, self._prompt.decode_more), self._prompt.marks or {}
        found: list[Json] = []
        for n, (token, text, detail) in enumerate(zip(canvas, texts, details, strict=False), 1):
            if self._parser:
                text = self._parser.feed(marks.get(token, text or ""), is_last and n == len(canvas))
            confidence, step = detail[:2] if detail else (None, None if text is None else 0)
            found.append({"text": text, "confidence": confidence, "step": step})
            if self._has_logprobs and detail:
                rivals = [self._weighed(*each) for each in detail.top_logprobs]
                found[-1] |= self._weighed(token, detail.logprob) | {"top_logprobs": rivals}
        return found

    def _weighed(self, id_: int, logprob: float) -> Json:
        """`token` is the token by itself, special or not, and may be only part of a character."""
        token = self._prompt.decode_more([id_], specials=True)
        spelling = self._prompt.bytes_of(id_) if HALF_CHARACTER in token else b""
        return {
            "id": id_,
            "token": token,
            "bytes": list(spelling or token.encode()),
            "logprob": logprob,
        }
