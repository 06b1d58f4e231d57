"""The mock's prompter scripts each reply. A token is a word, in a vocabulary for each request."""

from __future__ import annotations

import re
from collections.abc import Sequence

from engine.canvas import OPEN
from engine.constraints.compiler import Compiler, constraint_field
from engine.params.fields import DEFAULT_MAX_TOKENS, Decoding, SamplingParams, ScoreParams
from engine.text.infill import lay_out
from engine.text.prompter import Candidates, Prompt, as_messages

CONTEXT, VOCAB_SIZE = 4096, 126464  # LLaDA's, so that the same requests are refused
END_ID, MASK_ID, _ANY_WORD = 0, 1, 2
_SPECIALS = ["<|endoftext|>", "<|mdm_mask|>"]


class MockPrompter:
    has_chat_template = True

    def __init__(self) -> None:
        self._compiler = Compiler(lambda: None, ())

    def encode(self, params: SamplingParams, decoding: Decoding) -> Prompt:
        vocabulary = list(_SPECIALS)

        def learn(words: Sequence[str]) -> tuple[int, ...]:
            vocabulary.extend(words)
            return tuple(range(len(vocabulary) - len(words), len(vocabulary)))

        def decode(ids: Sequence[int], specials: bool = False) -> str:
            return "".join(vocabulary[id_] for id_ in ids if specials or id_ >= len(_SPECIALS))

        ids, echoed = _read_prompt(params)
        if params.parts:
            template = lay_out(params.parts, lambda text, *_: (learn(_words(text)), ""))
            script = [END_ID if token == OPEN else token for token in template.ids]
            for gap in template.gaps:
                (script[gap.at.start],) = learn(["mock"])
            return Prompt(ids, decode, decode, template, tuple(script))
        field = constraint_field(params)
        words = _words(
            self._compiler.compile(field, getattr(params, field))
            if field
            else f"Mock response for: '{echoed}'"
        )
        if field or not params.open_ended:  # the whole text, however short the canvas is
            last = (decoding.max_tokens or DEFAULT_MAX_TOKENS) - 1
            words[last:] = ["".join(words[last:])] if words[last:] else []
        return Prompt(ids, decode, decode, script=learn(words))

    def encode_candidates(self, params: ScoreParams) -> Candidates:
        continuations = (
            (_ANY_WORD,) * len(_words(each)) if isinstance(each, str) else tuple(each)
            for each in params.continuations or ()
        )
        return Candidates(_read_prompt(params)[0], tuple(continuations))


def _read_prompt(params: SamplingParams | ScoreParams) -> tuple[tuple[int, ...], str]:
    """Give the prompt's tokens, and the text that the reply echoes."""
    if isinstance(params.prompt, tuple):
        return params.prompt, str(list(params.prompt))
    messages = as_messages(params)
    ids = (_ANY_WORD,) * sum(len(_words(m["content"])) + 1 for m in messages)
    return ids, next((m["content"] for m in reversed(messages) if m["role"] == "user"), "")


def _words(text: str) -> list[str]:
    return re.findall(r"\s{0,16}\S{1,16}|\s{1,16}", text)
