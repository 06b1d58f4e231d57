"""This is the one table of request parameters. Validation, defaults and OpenAPI all read it."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.errors import InvalidRequest
from engine.params import kinds
from engine.params.conversation import JSON_SCHEMA, MESSAGES, TOOL_CHOICE, TOOLS, VARIABLES
from engine.params.kinds import (
    BOOLEAN,
    TEXT,
    Kind,
    choice,
    integer,
    list_of,
    matching,
    number,
    show,
)
from engine.params.prompts import CONTINUATIONS, PARTS, PROMPT, TOKEN_ID

COUNT = integer(1, 2**31 - 1)
REQUEST_ID = matching(
    r"[A-Za-z0-9_][A-Za-z0-9_.:@+=-]{0,127}", "up to 128 letters, digits or _.:@+=-"
)

DEFAULT_MAX_TOKENS, DEFAULT_BLOCK_LENGTH = 128, 32
# These are sets of decoding methods, as a family names them.
_UNMASKING = ("diffusion", "block_diffusion", "causal_diffusion")
_DIFFUSION = (*_UNMASKING, "renoising")
_ANY = (*_DIFFUSION, "causal")
_OWN: tuple[str, ...] = ()  # for a field that only the families with a default for it have


_BIAS, _MOST_BIASES = number(-100, 100), 1024
# Other programs' names for our fields, whose letters would suggest another.
_KNOWN_AS = dict.fromkeys(("gen_length", "max_new_tokens", "n_predict", "max_length"), "max_tokens")
_KNOWN_AS |= {"guided_json": "json_schema", "guided_regex": "regex", "logprobs": "top_logprobs"}


def _check_biases(name: str, value: Any) -> dict[str, float]:
    if len(kinds.OBJECT.check(name, value)) > _MOST_BIASES:
        kinds.refuse(name, f"at most {_MOST_BIASES} tokens", len(value))
    ids = (TOKEN_ID.check(f"{name}.<key>", TOKEN_ID.parse(str(key)[:20])) for key in value)
    return {
        str(id_): _BIAS.check(f"{name}.{id_}", bias)
        for id_, bias in zip(ids, value.values(), strict=True)
    }


_BIASES = Kind(
    {
        "type": "object",
        "propertyNames": {"pattern": "^(0|[1-9][0-9]{0,8})$"},
        "additionalProperties": _BIAS.schema,
    },
    _check_biases,
    kinds.OBJECT.parse,
)


def _request(kind: Kind, about: str, fallback: Any = None, only: tuple[str, ...] = _ANY) -> Any:
    """Declare a field that says what to answer, or how to deliver it."""
    return kinds.column(kind, about, fallback=fallback, methods=only)


def _decoding(kind: Kind, about: str, fallback: Any = None, only: tuple[str, ...] = _ANY) -> Any:
    """Declare a field that says how to decode, for the decoding methods in `only`."""
    return kinds.column(kind, about, fallback, fallback=fallback, methods=only)


def _optional(row: Mapping[str, Any]) -> Any:
    return dataclasses.field(default=None, metadata=row)


def _table(declared: Any) -> dict[str, Mapping[str, Any]]:
    return {field.name: field.metadata for field in dataclasses.fields(declared)}


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """A decoding says how a request is decoded, once its defaults are resolved.

    The job carries this whole, a server can give each field a default, and a reply echoes it.
    A field that the model's decoding method has no use for is None.
    """

    max_tokens: int | None = _decoding(COUNT, "Tokens to generate.")
    block_length: int | None = _decoding(
        COUNT, "Positions decoded together.", DEFAULT_BLOCK_LENGTH, _DIFFUSION
    )
    steps: int | None = _decoding(
        COUNT, "Steps for max_tokens tokens; by default one each.", only=_UNMASKING
    )
    threshold: float | None = _decoding(
        number(0, 1, above=True), "Commit every position at least this sure.", only=_UNMASKING
    )
    factor: float | None = _decoding(
        number(0, 1e6, above=True),
        "Commit n positions if all are 1 - factor / (n + 1) sure.",
        only=_UNMASKING,
    )
    entropy_bound: float | None = _decoding(
        number(0, 1e6),
        "Commit while the entropies, less the largest, sum to at most this.",
        only=_DIFFUSION,
    )
    temperature: float = _decoding(number(0, 100), "0 is greedy.", 0.0)
    top_p: float = _decoding(number(0, 1), "Sample within this much of the mass.", 1.0)
    top_k: int = _decoding(integer(0, 2**31 - 1), "Sample among this many; 0 is all.", 0)
    seed: int = _decoding(integer(0, 2**63 - 1), "Fixes the noise; random by default.", 0)
    remasking: str | None = _decoding(
        choice("low_confidence", "random", "entropy", "margin"),
        "Which positions wait.",
        "low_confidence",
        _UNMASKING,
    )
    confidence: str | None = _decoding(
        choice("model", "tempered"),
        "Whether a rule sees the model's own probabilities, or the tempered and filtered ones.",
        only=_UNMASKING,
    )
    cache: str | None = _decoding(
        choice("dual", "prefix", "none"),
        "What a block's later steps reuse.",
        "dual",
        ("diffusion", "block_diffusion"),
    )
    suffix_window: int | None = _decoding(
        integer(0, 2**31 - 1),
        "Masks kept on the canvas after the current block.",
        only=("diffusion",),
    )
    max_nfe: int | None = _decoding(COUNT, "End after this many decoding steps.")
    ignore_eos: bool = _decoding(BOOLEAN, "Fill and return the whole canvas.", False)
    stop: tuple[str, ...] = _decoding(
        list_of(kinds.text(1, 256), most=64), "Strings before which the text ends.", ()
    )
    stop_token_ids: tuple[int, ...] = _decoding(
        list_of(TOKEN_ID, most=256), "More tokens before which the text ends.", ()
    )
    min_tokens: int = _decoding(integer(0, 2**31 - 1), "No stop token comes before this many.", 0)
    min_p: float = _decoding(number(0, 1), "Sample among those this likely, beside the best.", 0.0)
    presence_penalty: float = _decoding(
        number(-2, 2), "Is taken from a token once it is written.", 0.0
    )
    frequency_penalty: float = _decoding(number(-2, 2), "Is taken from a token for each time.", 0.0)
    repetition_penalty: float = _decoding(
        number(0.01, 100), "Divides the logit of a token that is in the prompt or written.", 1.0
    )
    logit_bias: Mapping[str, float] | None = _decoding(_BIASES, "Is added to those tokens' logits.")
    cfg_scale: float | None = _decoding(
        number(0, 100),
        "Classifier-free guidance, which doubles a step's rows; 0 is off.",
        only=("diffusion",),
    )
    editing_threshold: float | None = _decoding(
        number(0, 1), "LLaDA2.1: replace a token by a rival surer than this; 1 is off.", only=_OWN
    )
    preset: str | None = _decoding(
        choice("quality", "speed"),
        "LLaDA2.1: its authors' threshold and editing_threshold.",
        only=_OWN,
    )
    sub_block_length: int | None = _decoding(
        COUNT, "Fast-dLLM v2: fill a block in parts of this size, from the left.", only=_OWN
    )
    max_denoising_steps: int | None = _decoding(
        integer(1, 4096), "DiffusionGemma: the most steps for one canvas.", only=_OWN
    )
    t_max: float | None = _decoding(
        number(0.01, 100), "DiffusionGemma: what a canvas's first logits are divided by.", only=_OWN
    )
    t_min: float | None = _decoding(
        number(0, 100), "DiffusionGemma: what that falls towards, step by step.", only=_OWN
    )
    stability_threshold: int | None = _decoding(
        integer(0, 4096),
        "DiffusionGemma: steps with no change, after which a canvas may end.",
        only=_OWN,
    )
    confidence_threshold: float | None = _decoding(
        number(0, 100), "DiffusionGemma: the mean entropy below which it then does.", only=_OWN
    )

    @property
    def is_penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def is_adjusted(self) -> bool:
        """Say whether anything may change the model's logits before they are sampled."""
        return bool(self.logit_bias or self.min_tokens or self.is_penalized)

    @property
    def echo(self) -> dict[str, Any]:
        """Give the fields as JSON has them."""
        return vars(self) | {"stop": list(self.stop), "stop_token_ids": list(self.stop_token_ids)}

    def steps_per_block(self, block_length: int, wanted: int) -> int:
        """`steps` is for all that is wanted. On a fixed canvas this division is exact."""
        return max(1, (self.steps or wanted) * block_length // wanted)

    @property
    def sequences(self) -> int:
        """Guidance runs, and caches, a second copy of the canvas."""
        return 2 if self.cfg_scale else 1


DECODING_FIELDS = _table(Decoding)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """These are the fields of `/generate`. None stands for a default, which admission resolves."""

    prompt: str | Sequence[int] | None = _request(PROMPT, "One user turn, or token ids.")
    messages: Sequence[Mapping[str, Any]] | None = _request(MESSAGES, "A chat, instead of prompt.")
    parts: Sequence[str | Mapping[str, int]] | None = _request(PARTS, "Text with gaps to fill.")
    json_schema: Mapping[str, Any] | None = _request(JSON_SCHEMA, "The reply is valid under this.")
    regex: str | None = _request(kinds.text(1, 2**14), "The whole reply matches this.")
    show_schema: bool | None = _request(BOOLEAN, "Put json_schema in the prompt.", False)
    tools: Sequence[Mapping[str, Any]] | None = _request(
        TOOLS, "Functions that the model may call."
    )
    tool_choice: str | Mapping[str, Any] | None = _request(TOOL_CHOICE, "Whether it must.", "auto")
    parallel_tool_calls: bool | None = _request(BOOLEAN, "Whether it may call several.", True)
    chat_template_kwargs: Mapping[str, Any] | None = _request(
        VARIABLES, "Variables of the chat template, such as enable_thinking."
    )
    continue_final_message: bool | None = _request(
        BOOLEAN, "Go on with the assistant's last turn.", False
    )
    add_generation_prompt: bool | None = _request(BOOLEAN, "Open the assistant's turn.", True)
    raw: bool | None = _request(BOOLEAN, "Tokenize prompt without the chat template.", False)
    model: str | None = _request(TEXT, "Accepted, whatever it says.")
    request_id: str | None = _request(REQUEST_ID, "A name by which to look up or abort it.")
    stream: bool | None = _request(BOOLEAN, "Give events while decoding.", False)
    stream_mode: str | None = _request(
        choice("denoise", "denoise_changes", "block_append"),
        "Snapshots of the canvas, snapshots from its first change on, or settled text.",
        "denoise",
    )
    token_details: bool | None = _request(
        BOOLEAN, "Give each token's text, confidence and step.", False
    )
    top_logprobs: int | None = _request(
        integer(0, 256), "Give each token's logprob and this many rivals, among its details."
    )
    open_ended: bool | None = _request(
        BOOLEAN, "Decode until the model stops; max_tokens is any number, and only cuts.", False
    )

    max_tokens: int | None = _optional(DECODING_FIELDS["max_tokens"])
    block_length: int | None = _optional(DECODING_FIELDS["block_length"])
    steps: int | None = _optional(DECODING_FIELDS["steps"])
    threshold: float | None = _optional(DECODING_FIELDS["threshold"])
    factor: float | None = _optional(DECODING_FIELDS["factor"])
    entropy_bound: float | None = _optional(DECODING_FIELDS["entropy_bound"])
    temperature: float | None = _optional(DECODING_FIELDS["temperature"])
    top_p: float | None = _optional(DECODING_FIELDS["top_p"])
    top_k: int | None = _optional(DECODING_FIELDS["top_k"])
    seed: int | None = _optional(DECODING_FIELDS["seed"])
    remasking: str | None = _optional(DECODING_FIELDS["remasking"])
    confidence: str | None = _optional(DECODING_FIELDS["confidence"])
    cache: str | None = _optional(DECODING_FIELDS["cache"])
    suffix_window: int | None = _optional(DECODING_FIELDS["suffix_window"])
    max_nfe: int | None = _optional(DECODING_FIELDS["max_nfe"])
    ignore_eos: bool | None = _optional(DECODING_FIELDS["ignore_eos"])
    stop: str | Sequence[str] | None = _optional(DECODING_FIELDS["stop"])
    stop_token_ids: Sequence[int] | None = _optional(DECODING_FIELDS["stop_token_ids"])
    min_tokens: int | None = _optional(DECODING_FIELDS["min_tokens"])
    min_p: float | None = _optional(DECODING_FIELDS["min_p"])
    presence_penalty: float | None = _optional(DECODING_FIELDS["presence_penalty"])
    frequency_penalty: float | None = _optional(DECODING_FIELDS["frequency_penalty"])
    repetition_penalty: float | None = _optional(DECODING_FIELDS["repetition_penalty"])
    logit_bias: Mapping[Any, float] | None = _optional(DECODING_FIELDS["logit_bias"])
    cfg_scale: float | None = _optional(DECODING_FIELDS["cfg_scale"])
    editing_threshold: float | None = _optional(DECODING_FIELDS["editing_threshold"])
    preset: str | None = _optional(DECODING_FIELDS["preset"])
    sub_block_length: int | None = _optional(DECODING_FIELDS["sub_block_length"])
    max_denoising_steps: int | None = _optional(DECODING_FIELDS["max_denoising_steps"])
    t_max: float | None = _optional(DECODING_FIELDS["t_max"])
    t_min: float | None = _optional(DECODING_FIELDS["t_min"])
    stability_threshold: int | None = _optional(DECODING_FIELDS["stability_threshold"])
    confidence_threshold: float | None = _optional(DECODING_FIELDS["confidence_threshold"])

    # These three are for parameters that have been checked.

    @property
    def constraint_field(self) -> str | None:
        if self.json_schema is not None:
            return "json_schema"
        return None if self.regex is None else "regex"

    @property
    def is_forced(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def callable_tools(self) -> dict[str, Mapping[str, Any]]:
        """Give the parameters of each tool that `tool_choice` allows."""
        if not self.tools or self.tool_choice == "none":
            return {}
        named = (
            self.tool_choice["function"]["name"] if isinstance(self.tool_choice, Mapping) else None
        )
        functions = [tool["function"] for tool in self.tools]
        schemas = {f["name"]: f.get("parameters") or {"properties": {}} for f in functions}
        return {
            name: {"additionalProperties": False} | schema
            if schema.get("properties") == {}
            else schema
            for name, schema in schemas.items()
            if named in (None, name)
        }


FIELDS = _table(SamplingParams)


@dataclass(frozen=True, kw_only=True)
class ScoreParams:
    """These are the fields of `/score`."""

    prompt: str | Sequence[int] | None = _optional(FIELDS["prompt"])
    messages: Sequence[Mapping[str, Any]] | None = _optional(FIELDS["messages"])
    raw: bool | None = _optional(FIELDS["raw"])
    model: str | None = _optional(FIELDS["model"])
    request_id: str | None = _optional(FIELDS["request_id"])
    seed: int | None = _optional(FIELDS["seed"])
    continuations: Sequence[str | Sequence[int]] | None = _request(
        CONTINUATIONS, "Texts to score.", only=(*_UNMASKING, "causal")
    )
    samples: int | None = _request(integer(1, 4096), "Random maskings of each.", 128)
    cfg_scale: float | None = _optional(FIELDS["cfg_scale"])


SCORE_FIELDS = _table(ScoreParams)


def is_chat(params: SamplingParams | ScoreParams) -> bool:
    """Say whether its prompt goes through the chat template."""
    return bool(params.messages) or (isinstance(params.prompt, str) and not params.raw)


class Masking(NamedTuple):
    """A score is estimated from this many random maskings, which are drawn from this seed."""

    samples: int
    seed: int


def check_fields(values: Mapping[str, Any], known: Mapping[str, Any] = FIELDS) -> dict[str, Any]:
    """Give the fields that are set, each checked by itself, and refuse unknown ones."""
    for name in () if values.keys() <= known.keys() else values:
        if name not in known:
            nearest = difflib.get_close_matches(name[:100].strip().lower(), known, 1, cutoff=0.5)
            nearest = [_KNOWN_AS[name]] if _KNOWN_AS.get(name) in known else nearest
            hint = f"did you mean {nearest[0]}?" if nearest else f"known: {', '.join(known)}"
            raise InvalidRequest(f"unknown field {show(name)}; {hint}", name[:100], "unknown_field")
    return {
        name: known[name]["kind"].check(name, value)
        for name, value in values.items()
        if value is not None
    }
