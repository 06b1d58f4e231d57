"""A transcript follows a reply as it settles, at a cost that is linear in the reply's length."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from engine.text.reader import HALF_CHARACTER, Passage, Reader
from engine.text.turn import Aside, TurnParser, in_order


class _Piece(NamedTuple):
    """A piece is text, reasoning or a call. It has all tokens since the piece before it."""

    stop: int  # the position after its last token
    content: str | Aside

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else ""


class Transcript:
    """A transcript finds stop strings, and the text that is safe to stream, in settled tokens.

    Each method takes the canvas and the number of its leading positions that will never change.
    A token's text depends on its neighbours, so each is decoded after the piece before it. A piece
    is the fewest tokens that end on a whole character.
    """

    def __init__(self, reader: Reader) -> None:
        self.picture, self._reader = reader.picture, reader
        self._position = 0  # of the next token to decode
        self._has_stopped, self._parser = False, reader.turn and TurnParser(reader.turn)
        self._parsed_characters = self._parsed_asides = 0
        self._is_silent: dict[int, bool] = {}  # by token: it adds no text wherever it stands
        self._context: list[int] = []  # the last piece
        self._context_text = ""  # as it decodes by itself
        self._partial: list[int] = []  # the tokens after it
        self._partial_text = ""  # their whole characters
        self._held: deque[_Piece] = deque()  # while their text may begin a stop string
        self._safe: list[_Piece] = []  # and then they are here
        self._safe_tokens = self._safe_characters = 0
        self._streamed_pieces = self._streamed_tokens = 0

    def has_stopped(self, canvas: Sequence[int], settled: int) -> bool:
        """Say whether the reply has ended, in a request with stop strings. The worker cannot."""
        if self._reader.stop_strings:
            self._advance(canvas, settled)
        return self._has_stopped

    def next_appends(self, canvas: Sequence[int], settled: int) -> list[Passage]:
        """Give the whole tokens, since the last call, that the answer is sure to contain.

        Each passage is only text, only reasoning, or one call.
        """
        self._advance(canvas, settled)
        passages = []
        for run in _runs(self._safe[self._streamed_pieces :]):
            ids = list(canvas[self._streamed_tokens : run[-1].stop])
            asides = [each.content for each in run if isinstance(each.content, Aside)]
            passages.append(Passage(ids, "".join(each.text for each in run), asides=asides))
            self._streamed_tokens = run[-1].stop
        self._streamed_pieces = len(self._safe)
        return passages

    def segments(self, canvas: Sequence[int], answer: Passage) -> list[dict[str, Any]] | None:
        """Give the order of an answer's parts, with the tokens that a stream gives for each."""
        if not answer.asides:
            return None
        count = len(answer.ids)
        self._advance(canvas, count)
        stops = [min(run[-1].stop, count) for run in _runs([*self._safe, *self._held])]
        runs = _runs([_Piece(0, each) for each in in_order(answer.text, answer.asides)])
        stops = [*stops, *[count] * len(runs)][: len(runs) - 1]
        return [
            {"type": _type_of(run[0]), "length": sum(map(_length_of, run)), "tokens": stop - start}
            for run, start, stop in zip(runs, [0, *stops], [*stops, count], strict=True)
        ]

    def answer(self, canvas: Sequence[int], settled: int) -> Passage:
        return self._reader.answer(canvas[:settled], least=self._safe_tokens)

    def _advance(self, canvas: Sequence[int], settled: int) -> None:
        reader = self._reader
        if self._has_stopped or self._position >= min(settled, reader.max_tokens):
            return
        for token in canvas[self._position : min(settled, reader.max_tokens)]:
            if token in reader.stop_ids:
                self._has_stopped = True
                return
            self._decode(token, canvas)
            self._position += 1
        text = "".join(piece.text for piece in self._held) + self._partial_text
        if reader.stop_at(text) is not None:
            # The whole text decides: SentencePiece garbles a run of bytes until all of it is valid.
            self._has_stopped = reader.stop_at(self._whole_text(canvas[:settled])) is not None
            return
        room = len(reader.without_open_end(text))
        while self._held and len(self._held[0].text) <= room:
            piece = self._held.popleft()
            self._safe.append(piece)
            self._safe_tokens = piece.stop
            self._safe_characters += len(piece.text)
            room -= len(piece.text)

    def _decode(self, token: int, canvas: Sequence[int]) -> None:
        decode, end = self._reader.marked, self._position + 1
        if token not in self._is_silent:  # twice, because a text's first space may be dropped
            self._is_silent[token] = not decode([token, token])
        if self._is_silent[token]:
            return
        self._partial.append(token)
        text = decode([*self._context, *self._partial])
        piece = text[len(self._context_text) :]
        if text.endswith(HALF_CHARACTER):
            self._partial_text = "" if self._parser else piece.rstrip(HALF_CHARACTER)
            return
        contents = self._parsed(piece)
        if not text.startswith(self._context_text):  # a stray byte has spoiled the bytes before it
            asides = [each.content for each in self._held if not each.text]
            asides += [each for each in contents if isinstance(each, Aside)]
            contents = [*asides, self._whole_text(canvas[:end])[self._safe_characters :]]
            self._held.clear()
        self._held += [_Piece(end, each) for each in contents if each]
        self._context, self._context_text = self._partial, decode(self._partial)
        self._partial, self._partial_text = [], ""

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
        return self._reader.read(ids[: self._reader.max_tokens])[0].rstrip(HALF_CHARACTER)


def _type_of(piece: _Piece) -> str:
    if isinstance(piece.content, str):
        return "text"
    return "call" if piece.content.call else "reasoning"


def _length_of(piece: _Piece) -> int:
    if isinstance(piece.content, str):
        return len(piece.content)
    return 1 if piece.content.call else len(piece.content.reasoning)


def _runs(pieces: Sequence[_Piece]) -> list[list[_Piece]]:
    """Group the neighbours of one type. Each call stays by itself."""
    runs: list[list[_Piece]] = []
    for piece in pieces:
        if runs and _type_of(runs[-1][0]) == _type_of(piece) != "call":
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs
