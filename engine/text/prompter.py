"""A prompter turns a request's fields into the tokens that the worker gets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

from engine.constraints.compiler import Compiler, constraint_field
from engine.params.fields import Decoding, SamplingParams, ScoreParams
from engine.text.infill import Template, lay_out
from engine.text.reader import Decode
from engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from engine.constraints.automaton import Automaton


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    decode: Decode  # for its reply
    decode_more: Decode  # for tokens that follow others
    template: Template | None = None
    script: tuple[int, ...] = ()  # the mock's reply
    automaton: Automaton | None = None


@dataclass(frozen=True)
class Candidates:
    """Candidates are the tokenized continuations to score, with their prompt."""

    prompt: tuple[int, ...]
    continuations: tuple[tuple[int, ...], ...]
    closing: tuple[int, ...] = ()


def as_messages(params: SamplingParams | ScoreParams) -> Sequence[Mapping[str, str]]:
    return params.messages or [{"role": "user", "content": str(params.prompt or "")}]


class Prompter:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int = 0) -> None:
        self._tokenizer, self.has_chat_template = tokenizer, tokenizer.has_chat_template
        self._compiler = Compiler(
            cache(lambda: tokenizer.spellings(vocab_size)), tokenizer.stop_ids
        )

    def encode(self, params: SamplingParams, decoding: Decoding) -> Prompt:
        """Tokenize the prompt and compile its constraint. Only the mock needs `decoding`."""
        prompt = self._encode_prompt(params)
        if not (field := constraint_field(params)):
            return prompt
        automaton = self._compiler.compile(field, getattr(params, field))
        return replace(prompt, decode=prompt.decode_more, automaton=automaton)  # byte for byte

    def _encode_prompt(self, params: SamplingParams) -> Prompt:
        more, is_chat = self._tokenizer.decode_more, _is_chat(params)
        if params.parts:
            ids, closing = self._open_prompt(params)
            closing = self._tokenizer.end_of_turn if is_chat else closing
            opens = is_chat or not params.prompt
            template = lay_out(
                params.parts,
                lambda text, before_gap, is_first: self._tokenizer.encode_part(
                    text, before_gap, is_first and opens
                ),
                closing,
            )
            return Prompt(ids, more, more, template)
        if is_chat:
            return Prompt(
                self._tokenizer.encode_chat(as_messages(params)), self._tokenizer.decode, more
            )
        if isinstance(params.prompt, str):
            return Prompt(self._tokenizer.encode(params.prompt), more, more)
        return Prompt(tuple(params.prompt or ()), more, more)

    def encode_candidates(self, params: ScoreParams) -> Candidates:
        lent, opens = "", _is_chat(params) or not params.prompt
        if params.raw and isinstance(text := params.prompt, str):
            lent = self._tokenizer.encode_part(text, before_gap=True)[1]
            params = replace(params, prompt=text.removesuffix(lent))
        ids, closing = self._open_prompt(params)
        continuations = tuple(
            self._tokenizer.encode_part(lent + each, opens=opens)[0]
            if isinstance(each, str)
            else tuple(each)
            for each in params.continuations or ()
        )
        return Candidates(ids, continuations, closing)

    def _open_prompt(
        self, params: SamplingParams | ScoreParams
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Encode a prompt that given text will follow, and the tokens that must close that text."""
        if _is_chat(params):
            return self._tokenizer.encode_chat(as_messages(params)), ()
        if isinstance(params.prompt, tuple):
            return params.prompt, ()
        return self._tokenizer.encode_opening(str(params.prompt or ""))


def _is_chat(params: SamplingParams | ScoreParams) -> bool:
    return bool(params.messages) or (isinstance(params.prompt, str) and not params.raw)
