"""The mock's tokenizer. A token is a word, and each request brings its own vocabulary."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from engine.params import DEFAULT_MAX_TOKENS
from engine.tokenizer import Prompt, as_messages

CONTEXT, VOCAB_SIZE = 4096, 126464  # LLaDA's, so that the same requests are refused
END_ID, MASK_ID = 0, 1
_SPECIALS = ["<|endoftext|>", "<|mdm_mask|>"]


class MockTokenizer:
    def encode(self, params: Mapping[str, Any]) -> Prompt:
        if isinstance(params["prompt"], tuple):
            ids, echoed = params["prompt"], str(list(params["prompt"]))
        else:
            messages = as_messages(params)
            ids = (len(_SPECIALS),) * sum(len(_words(m["content"])) + 1 for m in messages)
            echoed = next((m["content"] for m in reversed(messages) if m["role"] == "user"), "")

        words = _words(f"Mock response for: '{echoed}'")
        if not params["open_ended"]:  # a fixed canvas holds the whole text, however short it is
            last = (params["max_tokens"] or DEFAULT_MAX_TOKENS) - 1
            words[last:] = ["".join(words[last:])] if words[last:] else []
        vocabulary = _SPECIALS + words

        def decode(ids: Sequence[int], specials: bool = False) -> str:
            return "".join(vocabulary[id_] for id_ in ids if specials or id_ >= len(_SPECIALS))

        return Prompt(ids, decode, tuple(range(len(_SPECIALS), len(vocabulary))))


def _words(text: str) -> list[str]:
    return re.findall(r"\s{0,16}\S{1,16}|\s{1,16}", text)
