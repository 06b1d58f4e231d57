"""A prompter turns a request's fields into the tokens that the worker gets."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from engine.constraints.admission import checked_schema, shortest_replies
from engine.constraints.grammar import Constraint
from engine.constraints.vocabulary import Vocabulary
from engine.errors import InvalidRequest
from engine.messages import PlacedPicture, VisionInfo
from engine.params.content import images_in
from engine.params.fields import Decoding, SamplingParams, ScoreParams, is_chat
from engine.text import formats
from engine.text.chat import Chat, Opening, as_messages
from engine.text.detokenizer import Decode
from engine.text.fill.prompt import Fill, FillPrompter
from engine.text.gallery import Gallery
from engine.text.infill import Template, lay_out
from engine.text.pictures import PictureReader
from engine.text.tokenizer import Tokenizer
from engine.text.turn import TurnFormat

log = logging.getLogger("unmask.engine")

NO_LIMIT = 2**31
_ROOM_TO_REPLY = 1024  # tokens that the images of a history must leave, if the context has them


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    decode: Decode  # decodes the reply from its start
    decode_more: Decode  # decodes tokens that follow others, keeping a leading space
    template: Template | None = None
    script: tuple[int, ...] = ()  # the mock's reply
    constraint: Constraint | None = None
    turn: TurnFormat | None = None  # set if the reply may contain reasoning or tool calls
    marks: Mapping[int, str] | None = None  # token id -> mark, for parsing `turn`
    stop_ids: tuple[int, ...] = ()  # a chat's end of turn, and special tokens in stop strings
    bytes_of: Callable[[int], bytes] = lambda _: b""  # for tokens that are partial characters
    fill: Fill | None = None
    prediction: tuple[int, ...] = ()
    pictures: tuple[PlacedPicture, ...] = ()


@dataclass(frozen=True)
class Candidates:
    """The tokenized continuations to score, with their prompt."""

    prompt: tuple[int, ...]
    continuations: tuple[tuple[int, ...], ...]
    closing: tuple[int, ...] = ()


class Prompter:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int = 0,
        is_toy: bool = False,
        has_gaps: bool = True,
        vision: VisionInfo | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self.has_chat_template = bool(tokenizer.template)
        self._chat = Chat(tokenizer, is_toy)
        self.has_reasoning = bool(self._chat.thought)
        self._vocabulary = Vocabulary(tokenizer.spelling, vocab_size)
        self._fills = FillPrompter(tokenizer, self._chat, has_gaps)
        self._pictures = PictureReader(vision) if vision else None

    def encode(self, params: SamplingParams, decoding: Decoding, limit: int = NO_LIMIT) -> Prompt:
        """Tokenize a request. A fill's text and a history's images are cut to fit in `limit`."""
        prompt = self._encode(params, decoding, limit)
        if not params.prediction:
            return prompt
        return replace(prompt, prediction=self._tokenizer.encode_start(str(params.prediction)))

    def _encode(self, params: SamplingParams, decoding: Decoding, limit: int) -> Prompt:
        """Tokenize the prompt, and check that some reply can satisfy its constraint."""
        tokenizer = self._tokenizer
        chat = self._chat
        stop_ids = tokenizer.specials_in(decoding.stop)
        make_prompt = functools.partial(
            Prompt, decode_more=tokenizer.decode_more, bytes_of=tokenizer.spelling
        )
        if params.parts:
            ids, template = self._infill(params)
            return make_prompt(ids, tokenizer.decode_more, template=template, stop_ids=stop_ids)
        if params.suffix is not None:
            fill = self._fills.encode(params, decoding, limit)
            stop_ids += fill.stop_ids
            return make_prompt(fill.ids, tokenizer.decode_more, fill=fill, stop_ids=stop_ids)
        if params.callable_tools and not params.is_forced and not chat.shows_tools:
            _warn_tools_ignored()
            params = replace(params, tools=None)
        constraint = constraint_of(params, chat.calls)
        opening = self._open(params, limit)
        markers = {*(opening.thought or ()), *(chat.calls if params.callable_tools else ())}
        marker_texts = {mark: text for text, mark in chat.marks.items() if mark in markers}
        marks = dict(zip(tokenizer.ids_of(list(marker_texts.values())), marker_texts, strict=True))
        if constraint:
            constraint = replace(
                after_opening(constraint, opening),
                is_parallel=constraint.is_parallel and chat.shows_tools,
                marks=marks,
                marker_texts=marker_texts,
            )
            self._check_stops(constraint, decoding)
            constraint = self._with_shortest(constraint, params, decoding.max_tokens)
        # The model's configs may not list the end-of-turn token as a stop token.
        if is_chat(params) and not decoding.ignore_eos:
            stop_ids += tokenizer.end_of_turn
        # A new, unconstrained turn may drop its leading space. Any other reply is decoded exactly.
        is_free = not constraint or constraint.is_free
        is_new_turn = is_chat(params) and is_free and not params.continue_final_message
        decode = tokenizer.decode if is_new_turn else tokenizer.decode_more
        prompt = make_prompt(
            opening.ids, decode, constraint=constraint, stop_ids=stop_ids, pictures=opening.pictures
        )
        if not (params.callable_tools or opening.thought):
            return prompt
        turn = TurnFormat(
            thought=opening.thought,
            is_thinking=opening.is_thinking,
            constraint=constraint,
            marker_texts=marker_texts,
        )
        return replace(prompt, turn=turn, marks=marks)

    def _check_stops(self, constraint: Constraint, decoding: Decoding) -> None:
        stops = {
            "stop_token_ids": decoding.stop_token_ids,
            "stop": self._tokenizer.specials_in(decoding.stop),
        }
        if not constraint.is_forced:
            return
        for name, tokens in stops.items():
            for token in tokens:
                is_known = token < self._vocabulary.size
                if is_known and self._vocabulary.spelling(token, constraint.marks):
                    problem = f"{name} has the token {token}, which would cut a forced call short"
                    raise InvalidRequest(problem, name)

    def _with_shortest(
        self, constraint: Constraint, params: SamplingParams, max_tokens: int | None
    ) -> Constraint:
        """Set `shortest` to a valid reply that fits max_tokens, or else the shortest one found."""
        field = params.constraint_field or "tools"
        if not self._tokenizer.has_exact_spellings:
            problem = f"{field} needs a byte-level or SentencePiece tokenizer"
            raise InvalidRequest(problem, field, "unsupported_value")
        if constraint.is_free:
            return constraint
        for _ in self._vocabulary.load():
            pass
        found = []
        for reply in shortest_replies(constraint, field):
            if (tokens := self._vocabulary.fewest_tokens(reply, constraint.marks)) is not None:
                found.append(tokens)
                if len(tokens) <= (max_tokens or len(tokens)):
                    break
        if not found:
            raise InvalidRequest(f"{field}: this model's tokens can spell no valid reply", field)
        return replace(constraint, shortest=min(found, key=len))

    def tokenize(self, params: SamplingParams, adds_specials: bool = True) -> tuple[int, ...]:
        if params.suffix is not None:
            raise InvalidRequest("a fill cannot be tokenized; leave suffix out", "suffix")
        if params.raw and not adds_specials:
            return self._tokenizer.encode(str(params.prompt), framed=False)
        return self._open(params).ids

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, specials=True)

    def _open(self, params: SamplingParams, limit: int = NO_LIMIT) -> Opening:
        if self._pictures and params.messages and images_in(params.messages):
            return self._open_with_images(params, Gallery(params.messages, self._pictures), limit)
        if is_chat(params):
            return self._chat.open(params)
        ids = (
            self._tokenizer.encode(params.prompt)
            if isinstance(params.prompt, str)
            else params.prompt
        )
        # Gemma's markers are special tokens, which decoding drops. Without a parser, its reasoning
        # would run into its text.
        has_special_markers = (
            self._chat.thought and self._chat.thought.label and not params.constraint_field
        )
        return Opening(tuple(ids or ()), self._chat.thought if has_special_markers else None)

    def _open_with_images(self, params: SamplingParams, gallery: Gallery, limit: int) -> Opening:
        room = limit - min(_ROOM_TO_REPLY, limit // 4)
        while True:
            marked = replace(params, messages=gallery.marked_messages())
            opening = self._chat.open(marked, gallery.with_parts)
            if not gallery.are_all_shown(opening.ids):
                gallery.hide_more()
                continue
            ids, pictures = gallery.place(opening.ids)
            if len(ids) <= room or not gallery.drop_oldest(1):
                return opening._replace(ids=ids, pictures=pictures)

    def _infill(self, params: SamplingParams) -> tuple[tuple[int, ...], Template]:
        ids, closing = self._open_prompt(params)
        starts_text = is_chat(params) or not params.prompt
        template = lay_out(
            params.parts or (),
            lambda text, before_gap, is_first: self._tokenizer.encode_part(
                text, before_gap=before_gap, starts_text=is_first and starts_text
            ),
            self._tokenizer.end_of_turn if is_chat(params) else closing,
        )
        return ids, template

    def encode_candidates(self, params: ScoreParams) -> Candidates:
        trailing_space = ""
        starts_text = is_chat(params) or not params.prompt
        if params.raw and isinstance(text := params.prompt, str):
            trailing_space = self._tokenizer.encode_part(text, before_gap=True)[1]
            params = replace(params, prompt=text.removesuffix(trailing_space))
        ids, closing = self._open_prompt(params)
        continuations = tuple(
            self._tokenizer.encode_part(trailing_space + continuation, starts_text=starts_text)[0]
            if isinstance(continuation, str)
            else tuple(continuation)
            for continuation in params.continuations or ()
        )
        return Candidates(ids, continuations, closing)

    def _open_prompt(
        self, params: SamplingParams | ScoreParams
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Encode a prompt that more text will follow. Also return the tokens to end that text."""
        if is_chat(params):
            if not isinstance(params, SamplingParams):
                params = SamplingParams(messages=as_messages(params))
            return self._chat.open(params).ids, ()
        if isinstance(params.prompt, tuple):
            return params.prompt, ()
        return self._tokenizer.encode_opening(str(params.prompt or ""))


def constraint_of(params: SamplingParams, calls: formats.CallFormat) -> Constraint | None:
    """Validate the request's schemas and return its constraint, if it has one.

    A forced tool call takes precedence over `json_schema` and `regex`.
    """
    if not (params.callable_tools or params.constraint_field):
        return None
    indices = {tool["function"]["name"]: n for n, tool in enumerate(params.tools or ())}
    tools = {
        name: checked_schema(schema, "tools", tool=f"tools[{indices[name]}] ({name[:100]})")
        for name, schema in params.callable_tools.items()
    }
    # Llama's format, which has no opener, allows only one call per turn.
    is_single_call = params.parallel_tool_calls is False or isinstance(params.tool_choice, Mapping)
    constraint = Constraint(
        tools=tools, calls=calls, is_parallel=bool(calls.opener) and not is_single_call
    )
    if params.is_forced:
        return replace(constraint, is_forced=True)
    if params.json_schema is not None:
        return replace(constraint, schema=checked_schema(params.json_schema, "json_schema"))
    return replace(constraint, regex=params.regex)


def after_opening(constraint: Constraint, opening: Opening) -> Constraint:
    return replace(
        constraint,
        thought=opening.thought,
        is_thinking=opening.is_thinking,
        empty_thought_tokens=opening.empty_thought_tokens,
        given=opening.given,
    )


@functools.cache
def _warn_tools_ignored() -> None:
    log.warning("a client offers tools, but this model is too small to be told of them")
