"""Rebuild the original Hugging Face tokenizer from a GGUF file's vocabulary."""

from __future__ import annotations

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from model.checkpoint.gguf.header import Keys
from model.checkpoint.shards import FETCH_AGAIN
from model.errors import LoadError

_KEY = "tokenizer.ggml."
_SPACE = "\u2581"
_SPECIALS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "mask": "mask"}
# A file names one or two stop tokens. llama.cpp knows the others by their spellings.
_STOPS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<eos>")


class _PreTokenizer(NamedTuple):
    """The pre-tokenizer settings of a byte-level BPE tokenizer."""

    pattern: str | None  # None means GPT-2's regex
    uses_nfc: bool = False  # whether it first normalizes to NFC
    ignores_merges: bool = False  # whether a word that is already a token skips the merges
    splits_digits: bool = False


def _pattern(digits: str = r"\p{N}", breaks: str = r"[\r\n]+") -> str:
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*{breaks}|\s+(?!\S)|\s+"


_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer(None),
    "smollm": _PreTokenizer(None, splits_digits=True),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _PreTokenizer(_pattern(), uses_nfc=True)),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3"],
        _PreTokenizer(_pattern(r"\p{N}{1,3}"), ignores_merges=True),
    ),
    **dict.fromkeys(
        ["bailingmoe", "bailingmoe2", "llada-moe"],
        _PreTokenizer(_pattern(breaks=r"[\r\n]"), uses_nfc=True),
    ),
}


def stop_ids(keys: Keys) -> list[int]:
    ids = [keys.get(f"{_KEY}{name}_token_id") for name in ("eos", "eot", "eom")]
    tokens = keys.get(_KEY + "tokens")
    kinds = keys.get(_KEY + "token_type")
    if isinstance(tokens, list) and isinstance(kinds, list):
        pairs = enumerate(zip(tokens, kinds, strict=False))
        ids += [n for n, (token, kind) in pairs if kind == TokenType.CONTROL and token in _STOPS]
    return list(dict.fromkeys(id_ for id_ in ids if id_ is not None))


def describe_tokenizer(keys: Keys) -> dict[str, Any]:
    """Return the settings of tokenizer_config.json, plus tokenizer.json under `serialized`."""
    try:
        return _describe(keys)
    except LoadError:
        raise
    except Exception as error:  # the tokenizers library raises a bare Exception
        keys.refuse(f"has a damaged tokenizer ({error!r})", FETCH_AGAIN)


def _describe(keys: Keys) -> dict[str, Any]:
    if (kind := keys.get(_KEY + "model")) not in ("gpt2", "gemma4", "llama"):
        keys.refuse(f"has a tokenizer of the kind {kind!r}, which is not implemented")
    tokens = keys.values[_KEY + "tokens"]
    kinds = keys.get(_KEY + "token_type", [TokenType.NORMAL] * len(tokens))
    # The converter makes up a token for each padding row of the embedding.
    vocabulary = {
        token: n
        for n, token in reversed(list(enumerate(tokens)))
        if (kinds[n], token) != (TokenType.UNUSED, f"[PAD{n}]")
    }
    ids = {
        hf_name: keys.get(f"{_KEY}{gguf_name}_token_id") for hf_name, gguf_name in _SPECIALS.items()
    }
    special_tokens = {
        name: tokens[id_] for name, id_ in ids.items() if id_ is not None and id_ < len(tokens)
    }
    if kind == "gpt2":
        tokenizer = _byte_level(keys, vocabulary)
    else:
        tokenizer = _sentencepiece(keys, vocabulary, special_tokens.get("unk"))
    # Gemma's converter marks tool and reasoning tokens as non-special, so that they are printed.
    special_types = {TokenType.CONTROL, TokenType.UNKNOWN}
    gemma_special_ids = {
        n for n, t in enumerate(tokens) if kind == "gemma4" and t[:1] == "<" and "|" in t
    }
    tokenizer.add_tokens(
        [
            AddedToken(
                token, normalized=False, special=kinds[n] in special_types or n in gemma_special_ids
            )
            for n, token in enumerate(tokens)
            if kinds[n] in special_types or kinds[n] == TokenType.USER_DEFINED
        ]
    )
    adds_bos = keys.get(_KEY + "add_bos_token", kind == "llama" or tokenizer.model.ignore_merges)
    if adds_bos and "bos" in special_tokens:
        bos = {"id": "bos", "ids": [ids["bos"]], "tokens": [special_tokens["bos"]]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[bos])
    settings = {f"{name}_token": token for name, token in special_tokens.items()}
    template = keys.get("tokenizer.chat_template")
    if tool_template := keys.get("tokenizer.chat_template.tool_use"):
        template = {"default": template, "tool_use": tool_template}
    return settings | {"serialized": tokenizer.to_str(), "chat_template": template}


def _merges(keys: Keys) -> list[tuple[str, str]]:
    return [tuple(merge.split(" ")) for merge in keys.values[_KEY + "merges"]]


def _byte_level(keys: Keys, vocabulary: dict[str, int]) -> Tokenizer:
    name = keys.get(_KEY + "pre")
    split = _PRE_TOKENIZERS.get(name)
    if not split:
        known = ", ".join(_PRE_TOKENIZERS)
        keys.refuse(f"has the pre-tokenizer {name!r}, but only {known} are known")
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(keys), ignore_merges=split.ignores_merges))
    steps: list[Any] = []
    if split.splits_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if split.pattern:
        steps.append(pre_tokenizers.Split(Regex(split.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split.pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if split.uses_nfc:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(keys: Keys, vocabulary: dict[str, int], unknown: str | None) -> Tokenizer:
    is_gemma = keys.get(_KEY + "model") == "gemma4"
    if is_gemma:
        merges = _merges(keys)
    else:  # derive the merges: any two tokens that form a third, highest score first
        scores = keys.values[_KEY + "scores"]
        ranked = sorted(
            vocabulary, key=lambda token: (-scores[vocabulary[token]], vocabulary[token])
        )
        cuts = ((token[:at], token[at:]) for token in ranked for at in range(1, len(token)))
        merges = [cut for cut in cuts if cut[0] in vocabulary and cut[1] in vocabulary]
    model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    normalizer_steps: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoder_steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get(_KEY + "add_space_prefix", not is_gemma):
        normalizer_steps.insert(0, normalizers.Prepend(_SPACE))
        decoder_steps.append(decoders.Strip(" ", 1))
    tokenizer.normalizer = normalizers.Sequence(normalizer_steps)
    tokenizer.decoder = decoders.Sequence(decoder_steps)
    return tokenizer
