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
from typing import Any

from engine.errors import EngineError, InvalidRequest
from engine.text.formats import TAGS
from engine.text.spellings import Speller

_PIECE = 2**15  # characters
_WORTH_KEEPING = 2**12  # characters
_USUAL_CHARACTERS_IN_A_TOKEN = 5


class TemplateError(InvalidRequest):
    """The chat template has raised."""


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
    ) -> None:
        """`source` is a folder, or the settings from a GGUF file with the tokenizer `serialized`.

        A token is an id or a spelling. A stop token that this tokenizer lacks is passed over.
        A long text that is far past the `context` is refused before all of it is tokenized.
        """
        self._context = context
        self._needs_bos = needs_bos
        self._templates, self._template_options = _load(source), template_options or {}
        if chat_template:
            self._use_template(chat_template)
        self._backend = self._templates.backend_tokenizer
        self._encode_and_keep = lru_cache(maxsize=8)(partial(_encode, self._backend))
        self._backend.no_truncation()
        self._backend.no_padding()
        self.mask_id = self._id_of(
            (self._templates.mask_token or mask) if isinstance(mask, str) else mask
        )
        if mask is not None and self.mask_id is None:
            raise EngineError(f"the model's tokenizer has no {mask}. Download its files again")
        stops = map(self._id_of, [*stop_tokens, self._templates.eos_token])
        self.stop_ids = tuple(sorted({id_ for id_ in stops if id_ is not None}))
        # The tokenizer's own files may not know these as special.
        ours = (id_ for id_ in (self.mask_id, *self.stop_ids) if id_ is not None)
        known = self._backend.get_added_tokens_decoder()
        ours = (id_ for id_ in ours if id_ not in known or not known[id_].special)
        self._backend.add_special_tokens(list(filter(None, map(self._backend.id_to_token, ours))))
        added = self._backend.get_added_tokens_decoder()
        self._added = {token.content: id_ for id_, token in added.items()}
        specials = [token.content for token in added.values() if token.special]
        # In a message these stay text. An assistant's own may have tags, as it wrote them.
        self._special = _any_of(specials)
        self._guarded = _any_of([*specials, *filter(self.is_added, TAGS)])

    def _use_template(self, template: str) -> None:
        self._templates.chat_template = template
        try:
            self.render([{"role": "user", "content": "a"}])
        except InvalidRequest as error:
            if line := getattr(error.__cause__, "lineno", None):  # which a syntax error has
                raise EngineError(f"--chat-template, line {line}: {error.__cause__}") from error

    def save(self, folder: Path) -> None:
        self._templates.save_pretrained(folder)

    def ids(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def ids_of(self, spellings: Sequence[str]) -> tuple[int, ...]:
        """Give the ids of all those tokens, or none if the tokenizer lacks any."""
        ids = tuple(id_ for id_ in map(self._id_of, spellings) if id_ is not None)
        return ids if len(ids) == len(spellings) else ()

    def fingerprint(self) -> str:
        """Hash the ordinary tokens alone, since a drafter adds a mask to its target's."""
        added = self._backend.get_added_tokens_decoder()
        tokens = sorted((id_, token) for token, id_ in self.ids().items() if id_ not in added)
        return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:32]

    def decode(self, ids: Sequence[int], specials: bool = False) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=not specials)

    @property
    def template(self) -> str:
        return str(self._templates.chat_template or "")

    def is_added(self, spelling: str) -> bool:
        return spelling in self._added

    def specials_in(self, texts: Iterable[str]) -> tuple[int, ...]:
        """Give the first special token of each text that has one."""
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
        """Encode a whole text, in which the spelling of a special token is that token."""
        self._require_short(text)
        ids = _encode(self._backend, text, framed)
        return self._with_one_bos(ids) if framed else ids

    def _with_one_bos(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        """A text may spell the token that the tokenizer also adds, or lack one that is needed."""
        bos = self._id_of(self._templates.bos_token)
        if ids[:2] == (bos, bos) and _encode(self._backend, "", framed=True)[:1] == (bos,):
            return ids[1:]
        is_missing = self._needs_bos and bos is not None and ids[:1] != (bos,)
        return (bos, *ids) if is_missing else ids  # type: ignore[arg-type]

    def encode_opening(self, text: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Encode the start of a text, and give the tokens that must come after its end."""
        self._require_short(text)
        framed = self.encode("a")
        at = framed.index(self._anchor[0])
        ids = self._with_one_bos((*framed[:at], *_encode(self._backend, text)))
        if not ids:  # some models predict a position from the one before it
            first = self._id_of(self._templates.bos_token)
            ids = self.stop_ids[:1] if first is None else (first,)
        return ids, framed[at + len(self._anchor) :]

    def encode_part(
        self, text: str, before_gap: bool = False, opens: bool = False
    ) -> tuple[tuple[int, ...], str]:
        """Encode part of a text, and give back a last space that belongs to the next token.

        SentencePiece puts a space before it, which is right only if it `opens` the text.
        """
        self._require_short(text)
        if opens and not text:
            return (), self.decode_more(self._anchor).removesuffix("a")
        if before_gap and text.endswith(" "):
            # Unless the space joins what is before it, as some tokenizers' ", " does.
            joined = self.encode_part(text + "0", opens=opens)[0][:-1]
            if self.decode_more(joined) == text and self.decode(joined[-1:]).strip():
                return joined, ""
            return self.encode_part(text[:-1], opens=opens)[0], " "
        ids = _encode(self._literal, text)
        if self.decode_more(ids) == " " + text and not opens:
            line, after = _encode(self._literal, "\n"), _encode(self._literal, "\n" + text)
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
        """Decode tokens that follow others, keeping the first space that `decode` may drop."""
        return self.decode([*self._anchor, *ids], specials)[self._anchor_length :]

    @cached_property
    def _anchor(self) -> tuple[int, ...]:
        return _encode(self._backend, "a")

    @cached_property
    def _anchor_length(self) -> int:
        return len(self.decode(self._anchor))

    def _id_of(self, token: int | str | None) -> int | None:
        return self._backend.token_to_id(token) if isinstance(token, str) else token

    def encode_after_marker(self, marker: str, text: str) -> tuple[int, ...]:
        if not self.is_added(marker):
            return self.encode_part(marker + text)[0]
        return (self._added[marker], *self.encode_part(text)[0])

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any] | None = None,
        mend: Callable[[str], str] = str,
    ) -> tuple[int, ...]:
        """Encode a chat. Special tokens count in the template, and are text in what it gets.

        `mend` may change what the template has written.
        """
        options = options or {}
        if not self.template:
            text = "\n".join(f"{message['role']}: {message['content']}" for message in messages)
            text += "\nassistant:" * options.get("add_generation_prompt", True)
            self._require_short(text)
            return _encode(self._literal, text, framed=True)

        # Break their spellings with a marker that no user can guess, find the template's own
        # tokens, and take the markers out of the text between them.
        marker = secrets.token_hex(16)

        def broken(value: Any, tokens: re.Pattern[str] = self._guarded) -> Any:
            return substituted(value, tokens, lambda hit: hit[0][0] + marker + hit[0][1:])

        safe = [dict(each) for each in broken(list(messages))]
        for own, message in zip(safe, messages, strict=True):
            if message["role"] == "assistant":
                own["content"] = broken(message["content"], self._special)
        rendered = mend(self.render(safe, **broken(options)))
        self._require_short(rendered.replace(marker, ""))
        if marker not in rendered:
            return self._encode_rendered(rendered)
        ids: list[int] = []
        for index, piece in enumerate(self._guarded.split(rendered)):
            ids += (
                [self._added[piece]]
                if index % 2
                else _encode(self._plain, piece.replace(marker, ""))
            )
        return tuple(ids)

    def _encode_rendered(self, chat: str) -> tuple[int, ...]:
        """An agent's first turn, which holds its tools, is the same in each of its requests."""
        cut = chat.find(self._turn_boundary) if self._turn_boundary else 0
        if cut < _WORTH_KEEPING:
            return _encode(self._backend, chat)
        return self._encode_and_keep(chat[:cut]) + _encode(self._backend, chat[cut:])

    @cached_property
    def _turn_boundary(self) -> str:
        """The end of a turn, if the text before it is sure to be tokenized by itself."""
        added = self._backend.get_added_tokens_decoder()
        tokens = [added[id_] for id_ in self.end_of_turn]
        plain = (t for t in tokens if not (t.lstrip or t.single_word or t.normalized))
        return next((token.content for token in plain), "")

    def _require_short(self, text: str) -> None:
        """Count piece by piece, since the tokenizer takes over 100 bytes for each character.

        The factor of two leaves room for the cuts, and lets a client count a prompt that is over.
        """
        if len(text) < _USUAL_CHARACTERS_IN_A_TOKEN * self._context:
            return
        count = 0
        for start in range(0, len(text) - _PIECE, _PIECE):
            count += len(_encode(self._backend, text[start : start + _PIECE]))
            if count > 2 * self._context:
                problem = f"the prompt's {len(text)} characters are far past the model's context"
                raise InvalidRequest(
                    f"{problem} ({self._context} tokens)", "prompt", "context_length_exceeded"
                )

    def render(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        options = {"add_generation_prompt": True, **self._template_options, **options}
        try:
            return self._templates.apply_chat_template(list(messages), tokenize=False, **options)
        except Exception as error:  # a template can raise anything
            raise TemplateError(
                f"the chat template refused messages: {error}", "messages"
            ) from error

    @cached_property
    def _literal(self) -> Any:
        """This copy reads special spellings as text. One tokenizer with a switch would race."""
        literal = type(self._backend).from_str(self._backend.to_str())
        literal.encode_special_tokens = True
        return literal

    @cached_property
    def _plain(self) -> Any:
        """This copy reads the tags of thoughts and calls as text too."""
        tags = [tag for tag in TAGS if self.is_added(tag) and not self._special.fullmatch(tag)]
        if not tags:
            return self._literal
        plain = type(self._backend).from_str(self._backend.to_str())
        plain.add_special_tokens(tags)
        plain.encode_special_tokens = True
        return plain


def substituted(value: Any, pattern: re.Pattern[str], by: Callable[[re.Match[str]], str]) -> Any:
    """Replace a pattern in every string and key of some JSON."""
    # A pickle holds each string verbatim, and is made many times faster than the copy below.
    if not pattern.search(pickle.dumps(value).decode(errors="replace")):
        return value
    return _with_strings(value, partial(pattern.sub, by))


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [_with_strings(each, change) for each in value]
    if isinstance(value, Mapping):
        return {change(key): _with_strings(each, change) for key, each in value.items()}
    return value


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """A spelling of one character cannot be broken, and no supported model has one."""
    longest_first = sorted((each for each in spellings if len(each) > 1), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _load(folder: Path | Mapping[str, Any]) -> Any:
    # AutoTokenizer would import torch, and would look for remote code.
    import tokenizers
    import transformers

    if isinstance(folder, Mapping):
        settings = dict(folder)
        backend = tokenizers.Tokenizer.from_str(settings.pop("serialized"))
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
    try:
        if (folder / "tokenizer.json").exists():
            return transformers.PreTrainedTokenizerFast.from_pretrained(
                folder, local_files_only=True
            )
        if not (folder / "merges.txt").exists():
            raise FileNotFoundError("there is no tokenizer.json, as the base model would have")
        named = json.loads((folder / "tokenizer_config.json").read_bytes()).get("tokenizer_class")
        # Dream's class is remote code, but it is Qwen2's BPE under another name.
        named = str(named).removesuffix("Fast").replace("Dream", "Qwen2")
        if named not in ("Qwen2Tokenizer", "GPT2Tokenizer"):
            raise FileNotFoundError(f"there is no tokenizer.json, which {named} needs here")
        return getattr(transformers, named).from_pretrained(folder, local_files_only=True)
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise EngineError(
            f"cannot read the tokenizer in {folder}: {error}. Download its files again"
        ) from error


def _encode(backend: Any, text: str, framed: bool = False) -> tuple[int, ...]:
    # The batch call lets other threads run meanwhile.
    return tuple(backend.encode_batch_fast([text], add_special_tokens=framed)[0].ids)
