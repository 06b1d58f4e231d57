"""Convert between a model's tokens and the bytes that they decode to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from engine.text.formats import FIRST_MARK, as_bytes

_TOKENS_BETWEEN_PAUSES = 500
_MAX_TOKEN_BYTES = 24  # longer tokens are not used to tokenize an ending


class Vocabulary:
    def __init__(self, spell: Callable[[int], bytes], size: int) -> None:
        """`spell` returns a token's bytes, which are empty for a special token."""
        self.size = size
        self._spell = spell
        # Only steering and endings need these tables, so `load` fills them on first use.
        self._ids: dict[bytes, int] = {}
        self.first_bytes = bytearray(size)  # 0 for a token with no bytes
        self._loaded = 0

    def spelling(self, token: int, marks: Mapping[int, str]) -> bytes:
        if token in marks:
            return as_bytes(marks[token])
        spelling = self._spell(token)
        return b"" if max(spelling, default=0) >= FIRST_MARK % 256 else spelling

    def load(self) -> Iterator[None]:
        """Fill the lookup tables, yielding wherever the caller may pause."""
        while (first := self._loaded) < self.size:
            stop = min(first + _TOKENS_BETWEEN_PAUSES, self.size)
            for token in range(first, stop):
                if spelling := self.spelling(token, {}):
                    self.first_bytes[token] = spelling[0]
                    # The last id wins, to avoid SentencePiece byte tokens.
                    self._ids[spelling] = token
            self._loaded = stop
            yield

    def prefixes_of(self, spelling: bytes) -> list[int]:
        """Return the non-blank tokens that are proper prefixes of `spelling`, longest first."""
        prefixes = (spelling[:length] for length in range(len(spelling) - 1, 0, -1))
        return [self._ids[prefix] for prefix in prefixes if prefix.strip() and prefix in self._ids]

    def fewest_tokens(self, text: bytes, marks: Mapping[int, str]) -> tuple[int, ...] | None:
        """Tokenize `text` into the fewest tokens, or return None. `load` must have finished."""
        marked = {as_bytes(mark): token for token, mark in marks.items()}
        # Maps a prefix length to (token count, start of the last token, last token).
        best = {0: (0, 0, 0)}
        for start in range(len(text)):
            if start not in best:
                continue
            count = best[start][0] + 1
            for stop in range(start + 1, min(start + _MAX_TOKEN_BYTES, len(text)) + 1):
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
