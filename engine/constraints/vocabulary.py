"""A vocabulary goes from a model's tokens to the bytes that they spell, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from engine.text.formats import FIRST_MARK, as_bytes

_TOKENS_AT_ONCE = 500
_LONGEST_USED = 24  # bytes of a token in an ending


class Vocabulary:
    def __init__(self, spell: Callable[[int], bytes], size: int) -> None:
        """`spell` gives no bytes for a special token."""
        self.size = size
        self._spell = spell
        # Only steering and endings need these, so they are filled when that first happens.
        self._ids: dict[bytes, int] = {}
        self.first_bytes = bytearray(size)  # 0 where a token spells nothing
        self._loaded = 0

    def spelling(self, token: int, marks: Mapping[int, str]) -> bytes:
        if token in marks:
            return as_bytes(marks[token])
        spelling = self._spell(token)
        return b"" if max(spelling, default=0) >= FIRST_MARK % 256 else spelling

    def load(self) -> Iterator[None]:
        """Fill the tables. Each item is a point at which the caller may pause."""
        while (first := self._loaded) < self.size:
            stop = min(first + _TOKENS_AT_ONCE, self.size)
            for token in range(first, stop):
                if spelling := self.spelling(token, {}):
                    self.first_bytes[token] = spelling[0]
                    self._ids[spelling] = token  # the last, so not a SentencePiece byte token
            self._loaded = stop
            yield

    def starts_of(self, spelling: bytes) -> list[int]:
        """Return the tokens that spell more than blanks but not all of it, the longest first."""
        starts = (spelling[:length] for length in range(len(spelling) - 1, 0, -1))
        return [self._ids[start] for start in starts if start.strip() and start in self._ids]

    def fewest_tokens(self, text: bytes, marks: Mapping[int, str]) -> tuple[int, ...] | None:
        """Spell a text, or return None if no tokens can. The tables must be loaded."""
        marked = {as_bytes(mark): token for token, mark in marks.items()}
        # For each length of a start of the text: the fewest tokens, and where the last begins.
        best = {0: (0, 0, 0)}
        for start in range(len(text)):
            if start not in best:
                continue
            count = best[start][0] + 1
            for stop in range(start + 1, min(start + _LONGEST_USED, len(text)) + 1):
                token = self._ids.get(text[start:stop])
                if token is None or token in marks:
                    token = marked.get(text[start:stop])
                if token is not None and (stop not in best or count < best[stop][0]):
                    best[stop] = count, start, token
        if (stop := len(text)) not in best:
            return None
        tokens = []
        while stop:
            _, stop, token = best[stop]
            tokens.append(token)
        return tuple(reversed(tokens))
