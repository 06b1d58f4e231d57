"""The prompter for --mock, which scripts each reply. Tokens are words, numbered per request."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from dataclasses import replace

from engine.canvas import OPEN
from engine.constraints.admission import shortest_replies
from engine.constraints.grammar import Constraint
from engine.messages import GapSize
from engine.params.fields import DEFAULT_MAX_TOKENS, Decoding, SamplingParams, ScoreParams
from engine.text.chat import Opening, as_messages
from engine.text.fill.ending import Ending
from engine.text.fill.prompt import Fill
from engine.text.formats import FIRST_MARK, TAGGED, THINK
from engine.text.infill import lay_out
from engine.text.prompter import Candidates, Prompt, after_opening, constraint_of
from engine.text.turn import TurnFormat

# LLaDA's limits, so that the mock rejects the same requests.
CONTEXT = 4096
VOCAB_SIZE = 126464
END_ID = 0
MASK_ID = 1
_ANY_WORD = 2
_SPECIALS = ["<|endoftext|>", "<|mdm_mask|>"]
# The markers are single tokens, so that an echoed prompt cannot be mistaken for one.
_MARKERS = (TAGGED.opener, TAGGED.closer, THINK.opener, THINK.closer)
_MARKS = {marker: chr(FIRST_MARK + n) for n, marker in enumerate(_MARKERS)}
_CALLS = TAGGED._replace(opener=_MARKS[TAGGED.opener], closer=_MARKS[TAGGED.closer])
_THOUGHT = THINK._replace(opener=_MARKS[THINK.opener], closer=_MARKS[THINK.closer])


class MockPrompter:
    has_chat_template = has_reasoning = True

    def __init__(self) -> None:
        self._words_by_id = dict(enumerate(_SPECIALS))

    def encode(self, params: SamplingParams, decoding: Decoding, limit: int = CONTEXT) -> Prompt:
        vocabulary = list(_SPECIALS)
        marks = dict[int, str]()
        spellings = {mark: marker for marker, mark in _MARKS.items()}

        def add_words(words: Sequence[str]) -> tuple[int, ...]:
            marks.update((n, w) for n, w in enumerate(words, len(vocabulary)) if w in spellings)
            vocabulary.extend(spellings.get(word, word) for word in words)
            return tuple(range(len(vocabulary) - len(words), len(vocabulary)))

        def decode(ids: Sequence[int], specials: bool = False) -> str:
            return "".join(vocabulary[id_] for id_ in ids if specials or id_ >= len(_SPECIALS))

        ids, echoed = _read_prompt(params)
        if params.parts:
            template = lay_out(params.parts, lambda text, *_: (add_words(_words(text)), ""))
            template = template.resized([GapSize(1)] * len(template.unsized))
            script = [END_ID if token == OPEN else token for token in template.ids]
            for gap in template.gaps:
                (script[gap.at.start],) = add_words(["mock"])
            return Prompt(ids, decode, decode, template=template, script=tuple(script))
        if params.suffix is not None:
            fill = Fill(ids[-limit // 2 :], Ending())
            return Prompt(fill.ids, decode, decode, script=add_words(["mock"]), fill=fill)
        thinks = (params.chat_template_kwargs or {}).get("enable_thinking")
        opening = Opening(ids, _THOUGHT if thinks else None)
        constraint = constraint_of(params, _CALLS)
        thought = [_THOUGHT.opener, *_words("Mock reasoning."), _THOUGHT.closer] if thinks else []
        words = self._calls(params, constraint, echoed) if constraint else []
        if constraint and params.constraint_field and not words:
            answer_constraint = Constraint(constraint.schema, constraint.regex)
            words = _words(
                next(shortest_replies(answer_constraint, params.constraint_field)).decode()
            )
        elif not words:
            words = _words(f"Mock response for: '{echoed}'")
        if params.constraint_field or params.is_forced or not params.open_ended:
            words = _fit_words(words, (decoding.max_tokens or DEFAULT_MAX_TOKENS) - len(thought))
        predicted = (_ANY_WORD,) * len(_words(str(params.prediction or "")))
        prompt = Prompt(
            ids, decode, decode, script=add_words([*thought, *words]), prediction=predicted
        )
        if not (params.callable_tools or thinks):
            return prompt
        constraint = constraint and after_opening(constraint, opening)
        turn = TurnFormat(
            thought=opening.thought,
            is_thinking=False,
            constraint=constraint,
            marker_texts=spellings,
        )
        return replace(prompt, turn=turn, marks=marks)

    def _calls(self, params: SamplingParams, constraint: Constraint, user_text: str) -> list[str]:
        """Call each tool that the user's last message names, with its shortest arguments."""
        is_answered = as_messages(params)[-1]["role"] == "tool"
        names = [
            name for name in constraint.tools if _mentions_tool(user_text, name) and not is_answered
        ]
        if constraint.is_forced and not names:
            names = list(constraint.tools)[:1]
        words = []
        for name in names if constraint.is_parallel else names[:1]:
            prefill = TAGGED.opener + TAGGED.head(name)
            one_tool = Constraint(
                tools={name: constraint.tools[name]}, is_forced=True, given=prefill
            )
            call = _CALLS.write(name, next(shortest_replies(one_tool, "tools")).decode())
            words += [call[0], *_words(call[1:-1]), call[-1]]
        return words

    def encode_candidates(self, params: ScoreParams) -> Candidates:
        continuations = (
            (_ANY_WORD,) * len(_words(continuation))
            if isinstance(continuation, str)
            else tuple(continuation)
            for continuation in params.continuations or ()
        )
        return Candidates(_read_prompt(params)[0], tuple(continuations))

    def tokenize(self, params: SamplingParams, adds_specials: bool = True) -> tuple[int, ...]:
        """Use each word's hash as its id, and remember the word for `detokenize`."""
        words = [
            word for message in as_messages(params) for word in (*_words(message["content"]), "\n")
        ]
        ids = tuple(_ANY_WORD + zlib.crc32(w.encode()) % (VOCAB_SIZE - _ANY_WORD) for w in words)
        self._words_by_id.update(zip(ids, words, strict=True))
        return ids[:-1] if params.raw else ids

    def detokenize(self, ids: Sequence[int]) -> str:
        return "".join(self._words_by_id.get(id_, "") for id_ in ids)


def _mentions_tool(text: str, tool: str) -> bool:
    """Return whether the text has the tool's name, or a word of it with four or more letters."""
    words = [tool, *re.findall("[A-Za-z][a-z]{3,}", tool)]
    return any(re.search(rf"\b{re.escape(word)}\b", text, re.IGNORECASE) for word in words)


def _fit_words(words: list[str], room: int) -> list[str]:
    """Fit the text in `room` tokens by merging its tail into one. A last call needs no closer."""
    if len(words) <= room:
        return words
    min_room = 2 if words[0] == _CALLS.opener else 1
    if room < min_room:
        return words
    rest = words[room - 1 :]
    if _CALLS.closer in rest:
        rest = rest[: rest.index(_CALLS.closer)]
    return [*words[: room - 1], "".join(word for word in rest if word != _CALLS.opener)]


def _read_prompt(params: SamplingParams | ScoreParams) -> tuple[tuple[int, ...], str]:
    """Return the prompt's tokens, and the text that the reply echoes."""
    if isinstance(params.prompt, tuple):
        return params.prompt, str(list(params.prompt))
    messages = as_messages(params)
    ids = (_ANY_WORD,) * sum(len(_words(m["content"])) + 1 for m in messages)
    contents = (m["content"] for m in reversed(messages) if m["role"] in ("user", "tool"))
    return ids, next(contents, "")


def _words(text: str) -> list[str]:
    return re.findall(r"\s{0,16}\S{1,16}|\s{1,16}", text)
