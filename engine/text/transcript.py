"""Incremental detokenization of a reply as it settles, in time linear in the reply's length."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from engine.text.detokenizer import REPLACEMENT_CHARACTER, Detokenizer, Passage
from engine.text.turn import Aside, TurnParser, in_order


class _Piece(NamedTuple):
    """A span of text, reasoning or a tool call. It owns all tokens since the previous piece."""

    stop: int  # the position after its last token
    content: str | Aside

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else ""


class Transcript:
    """Detokenizes settled tokens to find stop strings and the text that is safe to stream.

    Each method takes the canvas and `settled`, the number of leading positions that will never
    change. A token's text depends on its neighbours, so each token is decoded with the previous
    piece as context. A piece is the fewest tokens that end on a whole character.
    """

    def __init__(self, detokenizer: Detokenizer) -> None:
        self.render_snapshot = detokenizer.render_snapshot
        self._detokenizer = detokenizer
        self._position = 0  # the position of the next token to decode
        self._has_stopped = False
        self._parser = detokenizer.turn and TurnParser(detokenizer.turn)
        self._parsed_characters = 0
        self._parsed_asides = 0
        self._is_silent: dict[int, bool] = {}  # token id -> whether it never adds any text
        self._context: list[int] = []  # the tokens of the last piece
        self._context_text = ""  # those tokens, decoded in isolation
        self._partial: list[int] = []  # later tokens, which end in a partial character
        self._partial_text = ""  # the complete characters among them
        self._held: deque[_Piece] = deque()  # held back, since they may start a stop string
        self._safe: list[_Piece] = []  # pieces that are safe to stream
        self._safe_tokens = 0
        self._safe_characters = 0
        self._streamed_pieces = 0
        self._streamed_tokens = 0

    def has_stopped(self, canvas: Sequence[int], settled: int) -> bool:
        """Return whether a reply with stop strings has ended. The worker cannot detect those."""
        if self._detokenizer.stop_strings:
            self._advance(canvas, settled)
        return self._has_stopped

    def next_appends(self, canvas: Sequence[int], settled: int) -> list[Passage]:
        """Return the whole tokens, since the last call, that the answer is sure to contain.

        Each passage is only text, only reasoning, or one call.
        """
        self._advance(canvas, settled)
        passages = []
        for run in _runs(self._safe[self._streamed_pieces :]):
            ids = list(canvas[self._streamed_tokens : run[-1].stop])
            asides = [piece.content for piece in run if isinstance(piece.content, Aside)]
            passages.append(Passage(ids, "".join(piece.text for piece in run), asides=asides))
            self._streamed_tokens = run[-1].stop
        self._streamed_pieces = len(self._safe)
        return passages

    def segments(self, canvas: Sequence[int], answer: Passage) -> list[dict[str, Any]] | None:
        """Return the order of an answer's parts, with the tokens that a stream gives for each."""
        if not answer.asides:
            return None
        count = len(answer.ids)
        self._advance(canvas, count)
        stops = [min(run[-1].stop, count) for run in _runs([*self._safe, *self._held])]
        runs = _runs([_Piece(0, content) for content in in_order(answer.text, answer.asides)])
        stops = [*stops, *[count] * len(runs)][: len(runs) - 1]
        return [
            {"type": _type_of(run[0]), "length": sum(map(_length_of, run)), "tokens": stop - start}
            for run, start, stop in zip(runs, [0, *stops], [*stops, count], strict=True)
        ]

    def answer(self, canvas: Sequence[int], settled: int) -> Passage:
        return self._detokenizer.answer(canvas[:settled], min_tokens=self._safe_tokens)

    def _advance(self, canvas: Sequence[int], settled: int) -> None:
        detokenizer = self._detokenizer
        if self._has_stopped or self._position >= min(settled, detokenizer.max_tokens):
            return
        for token in canvas[self._position : min(settled, detokenizer.max_tokens)]:
            if token in detokenizer.stop_ids:
                self._has_stopped = True
                return
            self._decode(token, canvas)
            self._position += 1
        text = "".join(piece.text for piece in self._held) + self._partial_text
        if detokenizer.stop_at(text) is not None:
            # Confirm on the whole text: SentencePiece garbles a run of byte tokens until all of it
            # is valid UTF-8.
            self._has_stopped = detokenizer.stop_at(self._whole_text(canvas[:settled])) is not None
            return
        safe_length = len(detokenizer.trim_partial_suffix(text))
        while self._held and len(self._held[0].text) <= safe_length:
            piece = self._held.popleft()
            self._safe.append(piece)
            self._safe_tokens = piece.stop
            self._safe_characters += len(piece.text)
            safe_length -= len(piece.text)

    def _decode(self, token: int, canvas: Sequence[int]) -> None:
        decode = self._detokenizer.marked
        end = self._position + 1
        # Decode the token twice over, because a text's leading space may be dropped.
        if token not in self._is_silent:
            self._is_silent[token] = not decode([token, token])
        if self._is_silent[token]:
            return
        self._partial.append(token)
        text = decode([*self._context, *self._partial])
        piece = text[len(self._context_text) :]
        if text.endswith(REPLACEMENT_CHARACTER):
            self._partial_text = "" if self._parser else piece.rstrip(REPLACEMENT_CHARACTER)
            return
        contents = self._parsed(piece)
        if not text.startswith(self._context_text):  # an invalid byte garbled the earlier bytes
            asides = [held.content for held in self._held if not held.text]
            asides += [content for content in contents if isinstance(content, Aside)]
            contents = [*asides, self._whole_text(canvas[:end])[self._safe_characters :]]
            self._held.clear()
        self._held += [_Piece(end, content) for content in contents if content]
        self._context = self._partial
        self._context_text = decode(self._partial)
        self._partial = []
        self._partial_text = ""

    def _parsed(self, text: str) -> list[str | Aside]:
        if not self._parser:
            return [text]
        shown = self._parser.feed(text)
        contents = in_order(
            shown, self._parser.asides[self._parsed_asides :], self._parsed_characters
        )
        self._parsed_asides = len(self._parser.asides)
        self._parsed_characters += len(shown)
        return contents

    def _whole_text(self, ids: Sequence[int]) -> str:
        return self._detokenizer.read(ids[: self._detokenizer.max_tokens])[0].rstrip(
            REPLACEMENT_CHARACTER
        )


def _type_of(piece: _Piece) -> str:
    if isinstance(piece.content, str):
        return "text"
    return "call" if piece.content.call else "reasoning"


def _length_of(piece: _Piece) -> int:
    if isinstance(piece.content, str):
        return len(piece.content)
    return 1 if piece.content.call else len(piece.content.reasoning)


def _runs(pieces: Sequence[_Piece]) -> list[list[_Piece]]:
    """Group consecutive pieces of the same type. Each tool call is a group of its own."""
    runs: list[list[_Piece]] = []
    for piece in pieces:
        if runs and _type_of(runs[-1][0]) == _type_of(piece) != "call":
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs
