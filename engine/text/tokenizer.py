"""The tokenizer turns text into token ids and back, without torch."""

from __future__ import annotations

import hashlib
import json
import math
import pickle
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import EngineError, InvalidRequest
from engine.text.formats import TAGS
from engine.text.spellings import Speller

_CHUNK_CHARACTERS = 2**15
_MIN_CACHED_CHARACTERS = 2**12
_TYPICAL_CHARACTERS_PER_TOKEN = 5


class TemplateError(InvalidRequest):
    """The chat template raised an exception."""


class ParsedTokenizer(NamedTuple):
    """What transformers made of a tokenizer's files. With this, it need not be imported again."""

    serialized: str
    special_tokens: Mapping[str, str | None]  # mask, eos and bos


class Tokenizer:
    def __init__(
        self,
        source: Path | Mapping[str, Any],
        mask: int | str | None = None,
        stop_tokens: Iterable[int | str] = (),
        template_options: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        context: float = math.inf,
        needs_bos: bool = False,
        parsed: ParsedTokenizer | None = None,
    ) -> None:
        """Load a tokenizer from `source`: a folder, or the settings from a GGUF file.

        GGUF settings hold the tokenizer itself under the key `serialized`. `mask` and `stop_tokens`
        are token ids or token strings; a stop token that the tokenizer lacks is ignored. A text
        that is far longer than `context` is rejected before all of it is tokenized.
        """
        self._context = context
        self._needs_bos = needs_bos
        self._source = source
        self._template_options = template_options or {}
        self._chat_template = chat_template
        if parsed:
            import tokenizers

            self._backend = tokenizers.Tokenizer.from_str(parsed.serialized)
            self._special_tokens = parsed.special_tokens
        else:
            self._backend = self._hf_tokenizer.backend_tokenizer
            self._special_tokens = {
                name: getattr(self._hf_tokenizer, f"{name}_token")
                for name in ("mask", "eos", "bos")
            }
            if chat_template:
                self._check_template()
        self._encode_cached = lru_cache(maxsize=8)(partial(_encode, self._backend))
        self._backend.no_truncation()
        self._backend.no_padding()
        self.mask_id = self._id_of(
            (self._special_tokens["mask"] or mask) if isinstance(mask, str) else mask
        )
        if mask is not None and self.mask_id is None:
            raise EngineError(f"the model's tokenizer has no {mask}. Download its files again")
        stops = map(self._id_of, [*stop_tokens, self._special_tokens["eos"]])
        self.stop_ids = tuple(sorted({id_ for id_ in stops if id_ is not None}))
        # The tokenizer's own files may not mark the mask and stop tokens as special.
        special_ids = (id_ for id_ in (self.mask_id, *self.stop_ids) if id_ is not None)
        known = self._backend.get_added_tokens_decoder()
        special_ids = (id_ for id_ in special_ids if id_ not in known or not known[id_].special)
        self._backend.add_special_tokens(
            list(filter(None, map(self._backend.id_to_token, special_ids)))
        )
        added = self._backend.get_added_tokens_decoder()
        self._added = {token.content: id_ for id_, token in added.items()}
        specials = [token.content for token in added.values() if token.special]
        # Inside a message, these tokens are encoded as text. Assistant messages keep their
        # reasoning and tool call tags as tokens, as the model wrote them.
        self._special = _any_of(specials)
        self._special_or_tag = _any_of([*specials, *filter(self.is_added, TAGS)])

    @cached_property
    def _hf_tokenizer(self) -> Any:
        tokenizer = _load(self._source)
        if self._chat_template:
            tokenizer.chat_template = self._chat_template
        return tokenizer

    def parsed(self) -> ParsedTokenizer:
        return ParsedTokenizer(self._backend.to_str(), self._special_tokens)

    def _check_template(self) -> None:
        try:
            self.render([{"role": "user", "content": "a"}])
        except InvalidRequest as error:
            if line := getattr(error.__cause__, "lineno", None):  # set for a syntax error
                raise EngineError(f"--chat-template, line {line}: {error.__cause__}") from error

    def save(self, folder: Path) -> None:
        self._hf_tokenizer.save_pretrained(folder)

    def ids(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def ids_of(self, spellings: Sequence[str]) -> tuple[int, ...]:
        """Return the ids of these tokens, or an empty tuple if the tokenizer lacks any of them."""
        ids = tuple(id_ for id_ in map(self._id_of, spellings) if id_ is not None)
        return ids if len(ids) == len(spellings) else ()

    def fingerprint(self) -> str:
        """Hash the vocabulary without added tokens, since a drafter adds a mask to its target's."""
        added = self._backend.get_added_tokens_decoder()
        tokens = sorted((id_, token) for token, id_ in self.ids().items() if id_ not in added)
        return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:32]

    def decode(self, ids: Sequence[int], specials: bool = False) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=not specials)

    @property
    def template(self) -> str:
        return str(self._hf_tokenizer.chat_template or "")

    def is_added(self, spelling: str) -> bool:
        return spelling in self._added

    def specials_in(self, texts: Iterable[str]) -> tuple[int, ...]:
        """Return the first special token of each text that has one."""
        return tuple(self._added[hit[0]] for hit in filter(None, map(self._special.search, texts)))

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self._backend)

    @property
    def has_exact_spellings(self) -> bool:
        return self._speller.is_exact

    def spelling(self, token: int) -> bytes:
        return self._speller.spelling(token)

    def encode(self, text: str, framed: bool = True) -> tuple[int, ...]:
        """Encode a whole text, parsing any special tokens in it.

        With `framed`, also add the special tokens that surround a text, such as BOS.
        """
        self._check_length(text)
        ids = _encode(self._backend, text, framed)
        return self._with_one_bos(ids) if framed else ids

    def _with_one_bos(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        """Drop a BOS that both the text and the tokenizer supplied, or add a required one."""
        bos = self._id_of(self._special_tokens["bos"])
        if ids[:2] == (bos, bos) and _encode(self._backend, "", framed=True)[:1] == (bos,):
            return ids[1:]
        is_missing = self._needs_bos and bos is not None and ids[:1] != (bos,)
        return (bos, *ids) if is_missing else ids  # type: ignore[arg-type]

    def encode_opening(self, text: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Encode the start of a text. Also return the special tokens that must end the text."""
        self._check_length(text)
        framed = self.encode("a")
        at = framed.index(self._anchor[0])
        ids = self._with_one_bos((*framed[:at], *_encode(self._backend, text)))
        if not ids:  # some models predict a position from the one before it
            first = self._id_of(self._special_tokens["bos"])
            ids = self.stop_ids[:1] if first is None else (first,)
        return ids, framed[at + len(self._anchor) :]

    def encode_start(self, text: str) -> tuple[int, ...]:
        """Encode as much of a text as could fit in the context, and never refuse it."""
        characters = min(len(text), _TYPICAL_CHARACTERS_PER_TOKEN * self._context)
        return _encode(self._literal, text[: int(characters)])

    def encode_part(
        self, text: str, before_gap: bool = False, starts_text: bool = False
    ) -> tuple[tuple[int, ...], str]:
        """Encode part of a text. Return its ids and any trailing space left for the next token.

        SentencePiece prepends a space, which is kept only if the part `starts_text`.
        """
        self._check_length(text)
        if starts_text and not text:
            return (), self.decode_more(self._anchor).removesuffix("a")
        if before_gap and text.endswith((" ", "\t")):
            # Keep the space if it merges with the text before it. Some tokenizers have a token for
            # a comma and a space.
            joined = self.encode_part(text + "0", starts_text=starts_text)[0][:-1]
            if self.decode_more(joined) == text and self.decode(joined[-1:]).strip():
                return joined, ""
            # Some have tokens for indentation, after which a word takes no space.
            joined = self.encode_part(text + "a", starts_text=starts_text)[0][:-1]
            if text.endswith(("  ", "\t")) and self.decode_more(joined) == text:
                return joined, ""
            return self.encode_part(text[:-1], starts_text=starts_text)[0], text[-1]
        ids = _encode(self._literal, text)
        if self.decode_more(ids) == " " + text and not starts_text:
            line = _encode(self._literal, "\n")
            after = _encode(self._literal, "\n" + text)
            ids = after[len(line) :] if after[: len(line)] == line else ids
        return ids, ""

    @cached_property
    def end_of_turn(self) -> tuple[int, ...]:
        """The token with which the template ends the model's turn, if it has one."""
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "<reply>"}]
        try:
            rendered = self.render(chat, add_generation_prompt=False)
        except TemplateError:
            return ()
        after = _encode(self._backend, rendered.rpartition("<reply>")[2].lstrip())
        return tuple(token for token in after[:1] if token in self._added.values())

    def decode_more(self, ids: Sequence[int], specials: bool = False) -> str:
        """Decode tokens that follow others, keeping the leading space that `decode` may drop."""
        return self.decode([*self._anchor, *ids], specials)[self._anchor_length :]

    @cached_property
    def _anchor(self) -> tuple[int, ...]:
        return _encode(self._backend, "a")

    @cached_property
    def _anchor_length(self) -> int:
        return len(self.decode(self._anchor))

    def _id_of(self, token: int | str | None) -> int | None:
        return self._backend.token_to_id(token) if isinstance(token, str) else token

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any] | None = None,
        patch: Callable[[str], str] = str,
    ) -> tuple[int, ...]:
        """Encode a chat. Special tokens are parsed in the template, but stay text in its inputs.

        `patch` may edit the rendered prompt before it is tokenized.
        """
        options = options or {}
        if not self.template:
            text = "\n".join(f"{message['role']}: {message['content']}" for message in messages)
            if options.get("add_generation_prompt", True):
                text += "\nassistant:"
            self._check_length(text)
            return _encode(self._literal, text, framed=True)

        # Split each special token in the inputs with an unguessable marker. After rendering, the
        # intact special tokens are the template's own. Remove the markers from the text between
        # them.
        marker = secrets.token_hex(16)

        def escape(value: Any, tokens: re.Pattern[str] = self._special_or_tag) -> Any:
            return replace_in_json(value, tokens, lambda hit: hit[0][0] + marker + hit[0][1:])

        safe = [dict(message) for message in escape(list(messages))]
        for safe_message, message in zip(safe, messages, strict=True):
            if message["role"] == "assistant":
                safe_message["content"] = escape(message["content"], self._special)
        rendered = patch(self.render(safe, **escape(options)))
        self._check_length(rendered.replace(marker, ""))
        if marker not in rendered:
            return self._encode_rendered(rendered)
        ids: list[int] = []
        for index, piece in enumerate(self._special_or_tag.split(rendered)):
            if index % 2:  # `split` puts the matched tokens at odd indices
                ids.append(self._added[piece])
            else:
                ids += _encode(self._plain, piece.replace(marker, ""))
        return tuple(ids)

    def _encode_rendered(self, chat: str) -> tuple[int, ...]:
        """Encode a rendered chat, caching the tokens of a long first turn.

        An agent's first turn holds its tools, and is the same in each of its requests.
        """
        cut = chat.find(self._turn_boundary) if self._turn_boundary else 0
        if cut < _MIN_CACHED_CHARACTERS:
            return _encode(self._backend, chat)
        return self._encode_cached(chat[:cut]) + _encode(self._backend, chat[cut:])

    @cached_property
    def _turn_boundary(self) -> str:
        """The end-of-turn token's text, if splitting before it cannot change the tokenization."""
        added = self._backend.get_added_tokens_decoder()
        tokens = [added[id_] for id_ in self.end_of_turn]
        plain = (t for t in tokens if not (t.lstrip or t.single_word or t.normalized))
        return next((token.content for token in plain), "")

    def _check_length(self, text: str) -> None:
        """Reject a text that is far longer than the context.

        Tokens are counted in chunks, since the tokenizer uses over 100 bytes of memory per
        character. The limit is twice the context. That allows for miscounts at chunk boundaries,
        and lets a client count the tokens of a prompt that is somewhat too long.
        """
        if len(text) < _TYPICAL_CHARACTERS_PER_TOKEN * self._context:
            return
        count = 0
        for start in range(0, len(text) - _CHUNK_CHARACTERS, _CHUNK_CHARACTERS):
            count += len(_encode(self._backend, text[start : start + _CHUNK_CHARACTERS]))
            if count > 2 * self._context:
                problem = f"the prompt's {len(text)} characters are far past the model's context"
                raise InvalidRequest(
                    f"{problem} ({self._context} tokens)", "prompt", "context_length_exceeded"
                )

    def render(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        options = {"add_generation_prompt": True, **self._template_options, **options}
        try:
            return self._hf_tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
        except Exception as error:  # a template can raise anything
            raise TemplateError(
                f"the chat template refused messages: {error}", "messages"
            ) from error

    @cached_property
    def _literal(self) -> Any:
        """A copy that encodes special tokens as text. Toggling one tokenizer would be a race."""
        literal = type(self._backend).from_str(self._backend.to_str())
        literal.encode_special_tokens = True
        return literal

    @cached_property
    def _plain(self) -> Any:
        """A copy that also encodes reasoning and tool call tags as text."""
        tags = [tag for tag in TAGS if self.is_added(tag) and not self._special.fullmatch(tag)]
        if not tags:
            return self._literal
        plain = type(self._backend).from_str(self._backend.to_str())
        plain.add_special_tokens(tags)
        plain.encode_special_tokens = True
        return plain


def replace_in_json(
    value: Any, pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], str]
) -> Any:
    """Replace a pattern in every string and key of some JSON."""
    # Fast path: a pickle holds each string verbatim, and is much faster to make than the copy
    # below.
    if not pattern.search(pickle.dumps(value).decode(errors="replace")):
        return value
    return _map_strings(value, partial(pattern.sub, replacement))


def _map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return transform(value)
    if isinstance(value, list | tuple):
        return [_map_strings(item, transform) for item in value]
    if isinstance(value, Mapping):
        return {transform(key): _map_strings(item, transform) for key, item in value.items()}
    return value


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of these tokens, longest first.

    One-character tokens are left out, since a marker cannot split them. No supported model has one.
    """
    longest_first = sorted((token for token in spellings if len(token) > 1), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _load(source: Path | Mapping[str, Any]) -> Any:
    # AutoTokenizer would import torch, and would look for remote code.
    import tokenizers
    import transformers

    if isinstance(source, Mapping):
        settings = dict(source)
        backend = tokenizers.Tokenizer.from_str(settings.pop("serialized"))
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
    try:
        if (source / "tokenizer.json").exists():
            return transformers.PreTrainedTokenizerFast.from_pretrained(
                source, local_files_only=True
            )
        if not (source / "merges.txt").exists():
            raise FileNotFoundError("there is no tokenizer.json, as the base model would have")
        class_name = json.loads((source / "tokenizer_config.json").read_bytes()).get(
            "tokenizer_class"
        )
        # Dream's class is remote code, but it is Qwen2's BPE under another name.
        class_name = str(class_name).removesuffix("Fast").replace("Dream", "Qwen2")
        if class_name not in ("Qwen2Tokenizer", "GPT2Tokenizer"):
            raise FileNotFoundError(f"there is no tokenizer.json, which {class_name} needs here")
        return getattr(transformers, class_name).from_pretrained(source, local_files_only=True)
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise EngineError(
            f"cannot read the tokenizer in {source}: {error}. Download its files again"
        ) from error


def _encode(backend: Any, text: str, framed: bool = False) -> tuple[int, ...]:
    # Unlike `encode`, the batch call releases the GIL.
    return tuple(backend.encode_batch_fast([text], add_special_tokens=framed)[0].ids)
