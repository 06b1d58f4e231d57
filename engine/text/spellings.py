"""A token's spelling is the bytes that it adds to a text."""

from __future__ import annotations

import re
from typing import Any

# Byte-level BPE writes these bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Speller:
    def __init__(self, tokenizer: Any) -> None:
        decoder = str(tokenizer.decoder)
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._is_byte_level = "ByteLevel" in decoder
        self._has_byte_tokens = "ByteFallback" in decoder
        self.is_exact = self._is_byte_level or "\u2581" in decoder  # U+2581 means SentencePiece

    def spelling(self, id_: int) -> bytes:
        """Return the token's bytes. Special tokens and vocabulary padding have none."""
        token = self._tokenizer.id_to_token(id_)
        if token is None or (id_ in self._added and self._added[id_].special):
            return b""
        if not self._is_byte_level:
            if self._has_byte_tokens and re.fullmatch("<0x[0-9A-F]{2}>", token):
                return bytes.fromhex(token[3:5])
            return token.replace("\u2581", " ").encode()
        try:
            return bytes(map(_BYTES.__getitem__, token))
        except KeyError:  # an added token, which the decoder passes through unchanged
            return token.encode()
