"""The single table of request parameters. Validation, defaults and OpenAPI all read it."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.errors import InvalidRequest
from engine.params import kinds
from engine.params.content import IMAGES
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
from engine.params.prompts import CONTINUATIONS, FILES, GAP, PARTS, PREDICTION, PROMPT, TOKEN_ID

COUNT = integer(1, 2**31 - 1)
REQUEST_ID = matching(
    r"[A-Za-z0-9_][A-Za-z0-9_.:@+=-]{0,127}", "up to 128 letters, digits or _.:@+=-"
)

DEFAULT_MAX_TOKENS = 128
DEFAULT_BLOCK_LENGTH = 32


_BIAS = number(-100, 100)
_MAX_BIASES = 1024
# Other programs' names for our fields. /v1 accepts them, and /generate suggests ours in its error.
ALIASES = {
    **dict.fromkeys(
        ("max_output_tokens", "max_new_tokens", "n_predict", "num_predict", "gen_length"),
        "max_tokens",
    ),
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "sampling_seed": "seed",
    "stop_sequences": "stop",
    "guided_json": "json_schema",
    "guided_regex": "regex",
}


def _check_biases(name: str, value: Any) -> dict[str, float]:
    if len(kinds.OBJECT.check(name, value)) > _MAX_BIASES:
        kinds.refuse(name, f"at most {_MAX_BIASES} tokens", len(value))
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
_RULE_PARAMS = dataclasses.replace(kinds.JSON_OBJECT, parse=kinds.OBJECT.parse)


def _request(kind: Kind, about: str, fallback: Any = None, by_method: bool = False) -> Any:
    """Declare a field that says what to generate, or how to deliver it.

    A `by_method` field is accepted only by the decoding methods that list it.
    """
    return kinds.column(kind, about, fallback=fallback, by_method=by_method)


def _decoding(kind: Kind, about: str, fallback: Any = None, by_method: bool = False) -> Any:
    """Declare a field that says how to decode."""
    return kinds.column(kind, about, fallback, fallback=fallback, by_method=by_method)


def _optional(row: Mapping[str, Any]) -> Any:
    return dataclasses.field(default=None, metadata=row)


def _table(declared: Any) -> dict[str, Mapping[str, Any]]:
    return {field.name: field.metadata for field in dataclasses.fields(declared)}


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """A request's decoding parameters, with the defaults resolved.

    The job carries all of these fields, the server can set a default for each, and the reply echoes
    them. A field that the model's decoding method does not use is None.
    """

    max_tokens: int | None = _decoding(COUNT, "Maximum number of tokens to generate.")
    block_length: int | None = _decoding(
        COUNT,
        "Number of positions that are decoded together as a block.",
        DEFAULT_BLOCK_LENGTH,
        by_method=True,
    )
    steps: int | None = _decoding(
        COUNT,
        "Total denoising steps for max_tokens tokens; by default one per token.",
        by_method=True,
    )
    threshold: float | None = _decoding(
        number(0, 1, above=True),
        "In each step, commit every position with at least this confidence.",
        by_method=True,
    )
    factor: float | None = _decoding(
        number(0, 1e6, above=True),
        "In each step, commit n positions if each has a confidence of at least 1 - factor / (n "
        "+ 1).",
        by_method=True,
    )
    entropy_bound: float | None = _decoding(
        number(0, 1e6),
        "In each step, commit the lowest-entropy positions whose entropies, excluding the "
        "largest, sum to at most this.",
        by_method=True,
    )
    rule: str | None = _decoding(
        kinds.text(1, 128), "Name of a decoding rule registered by a --plugin.", by_method=True
    )
    rule_params: Mapping[str, Any] | None = _decoding(
        _RULE_PARAMS, "Keyword arguments for the plugin's rule.", by_method=True
    )
    temperature: float = _decoding(number(0, 100), "Sampling temperature; 0 is greedy.", 0.0)
    top_p: float = _decoding(
        number(0, 1),
        "Nucleus sampling: sample from the top tokens that make up this much probability.",
        1.0,
    )
    top_k: int = _decoding(
        integer(0, 2**31 - 1), "Sample from this many top tokens; 0 means all.", 0
    )
    seed: int = _decoding(
        integer(0, 2**63 - 1), "Seed for reproducible sampling; random by default.", 0
    )
    remasking: str | None = _decoding(
        choice("low_confidence", "random", "entropy", "margin"),
        "How to choose the positions that stay masked after a step.",
        "low_confidence",
        by_method=True,
    )
    confidence: str | None = _decoding(
        choice("model", "tempered"),
        "Measure confidence on the model's raw probabilities (model), or after temperature, "
        "top_k, top_p and min_p (tempered).",
        by_method=True,
    )
    cache: str | None = _decoding(
        choice("dual", "prefix", "none"),
        "KV cache mode: a block's later steps reuse the KV on both sides of it (dual), only "
        "before it (prefix), or not at all (none).",
        "dual",
        by_method=True,
    )
    suffix_window: int | None = _decoding(
        integer(0, 2**31 - 1),
        "Number of masks kept on the canvas after the current block.",
        by_method=True,
    )
    max_nfe: int | None = _decoding(COUNT, "Stop after this many decoding steps.")
    ignore_eos: bool = _decoding(
        BOOLEAN, "Ignore end-of-sequence tokens: fill and return the whole canvas.", False
    )
    stop: tuple[str, ...] = _decoding(
        list_of(kinds.text(1, 256), most=64),
        "Stop strings. The text ends before the first one.",
        (),
    )
    stop_token_ids: tuple[int, ...] = _decoding(
        list_of(TOKEN_ID, most=256), "Extra stop tokens. The text ends before the first one.", ()
    )
    min_tokens: int = _decoding(
        integer(0, 2**31 - 1), "Minimum number of tokens before a stop token is allowed.", 0
    )
    min_p: float = _decoding(
        number(0, 1),
        "Sample from the tokens with at least this fraction of the top token's probability.",
        0.0,
    )
    presence_penalty: float = _decoding(
        number(-2, 2), "Subtracted from the logit of any token that has been generated.", 0.0
    )
    frequency_penalty: float = _decoding(
        number(-2, 2), "Subtracted from a token's logit for each time it has been generated.", 0.0
    )
    repetition_penalty: float = _decoding(
        number(0.01, 100),
        "Penalizes tokens in the prompt or the reply: divides a positive logit and multiplies a "
        "negative one.",
        1.0,
    )
    logit_bias: Mapping[str, float] | None = _decoding(
        _BIASES, "Map from token id to a bias that is added to its logit."
    )
    cfg_scale: float | None = _decoding(
        number(0, 100),
        "Classifier-free guidance scale; 0 is off. Doubles the tokens computed per step.",
        by_method=True,
    )
    editing_threshold: float | None = _decoding(
        number(0, 1),
        "LLaDA2.1: replace a token when a different candidate's confidence exceeds this; 1 is off.",
        by_method=True,
    )
    preset: str | None = _decoding(
        choice("quality", "speed"),
        "LLaDA2.1: use the authors' values of threshold and editing_threshold.",
        by_method=True,
    )
    sub_block_length: int | None = _decoding(
        COUNT,
        "Fast-dLLM v2: fill each block left to right, in sub-blocks of this size.",
        by_method=True,
    )
    max_denoising_steps: int | None = _decoding(
        integer(1, 4096), "DiffusionGemma: maximum steps per canvas.", by_method=True
    )
    t_max: float | None = _decoding(
        number(0.01, 100),
        "DiffusionGemma: the temperature schedule's value at a canvas's first step.",
        by_method=True,
    )
    t_min: float | None = _decoding(
        number(0, 100),
        "DiffusionGemma: the value that the temperature schedule falls towards.",
        by_method=True,
    )
    stability_threshold: int | None = _decoding(
        integer(0, 4096),
        "DiffusionGemma: a canvas ends early after this many steps without a change, if it also "
        "meets confidence_threshold.",
        by_method=True,
    )
    confidence_threshold: float | None = _decoding(
        number(0, 100),
        "DiffusionGemma: a canvas ends early when its mean entropy is below this, if it also "
        "meets stability_threshold.",
        by_method=True,
    )

    @property
    def is_penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def is_adjusted(self) -> bool:
        """Whether a bias, a penalty or `min_tokens` may change the logits before sampling."""
        return bool(self.logit_bias or self.min_tokens or self.is_penalized)

    @property
    def echo(self) -> dict[str, Any]:
        """The fields as JSON values, for a reply's `params`."""
        return vars(self) | {"stop": list(self.stop), "stop_token_ids": list(self.stop_token_ids)}

    def steps_per_block(self, block_length: int, wanted: int) -> int:
        """Return one block's share of `steps`, which covers all `wanted` tokens.

        The division is exact on a fixed-length canvas.
        """
        return max(1, (self.steps or wanted) * block_length // wanted)

    @property
    def sequences(self) -> int:
        """The number of sequences. Classifier-free guidance runs and caches a second canvas."""
        return 2 if self.cfg_scale else 1


DECODING_FIELDS = _table(Decoding)


if TYPE_CHECKING:
    _DecodingFields = Decoding
else:  # the same fields, but each with None as its default
    _DecodingFields = dataclasses.make_dataclass(
        "_DecodingFields",
        [(name, Any, _optional(row)) for name, row in DECODING_FIELDS.items()],
        frozen=True,
        kw_only=True,
    )


@dataclass(frozen=True, kw_only=True)
class SamplingParams(_DecodingFields):
    """The fields of `/generate`. None means the default, which is resolved at admission."""

    prompt: str | Sequence[int] | None = _request(
        PROMPT, "The text of one user message, or token ids."
    )
    messages: Sequence[Mapping[str, Any]] | None = _request(
        MESSAGES, "Chat messages, instead of prompt."
    )
    images: Sequence[str] | None = _request(IMAGES, "Images in base64, shown before prompt.")
    suffix: str | None = _request(
        TEXT, "The text after the cursor. The reply is what belongs between prompt and this."
    )
    input_extra: Sequence[Mapping[str, str]] | None = _request(
        FILES, "With suffix: other files for the model to read, the most relevant last."
    )
    gap_tokens: int | None = _request(
        GAP, "With suffix: the exact size of the fill.", by_method=True
    )
    n_indent: int | None = _request(
        integer(0, 2**16), "With suffix: end the fill before a line that is indented less."
    )
    t_max_predict_ms: int | None = _request(
        integer(0, 2**31 - 1), "With suffix: this long after the first token, end at a line's end."
    )
    prediction: str | Mapping[str, Any] | None = _request(
        PREDICTION, "Text that the reply should resemble. It saves passes, and changes no token."
    )
    parts: Sequence[str | Mapping[str, int]] | None = _request(
        PARTS, "Text with gaps to fill.", by_method=True
    )
    json_schema: Mapping[str, Any] | None = _request(
        JSON_SCHEMA, "A JSON Schema that the reply must match."
    )
    regex: str | None = _request(kinds.text(1, 2**14), "A regex that the whole reply must match.")
    show_schema: bool | None = _request(BOOLEAN, "Put json_schema in the prompt.", False)
    tools: Sequence[Mapping[str, Any]] | None = _request(
        TOOLS, "Functions that the model may call."
    )
    tool_choice: str | Mapping[str, Any] | None = _request(
        TOOL_CHOICE,
        "Whether the model may, must or must not call a tool, or which tool it must call.",
        "auto",
    )
    parallel_tool_calls: bool | None = _request(
        BOOLEAN, "Allow several tool calls in one reply.", True
    )
    chat_template_kwargs: Mapping[str, Any] | None = _request(
        VARIABLES, "Variables of the chat template, such as enable_thinking."
    )
    continue_final_message: bool | None = _request(
        BOOLEAN, "Continue the final assistant message instead of starting a new one.", False
    )
    add_generation_prompt: bool | None = _request(
        BOOLEAN, "End the prompt with the tokens that start an assistant message.", True
    )
    raw: bool | None = _request(BOOLEAN, "Tokenize prompt without the chat template.", False)
    model: str | None = _request(TEXT, "Which model answers. On a server with one, any name does.")
    request_id: str | None = _request(REQUEST_ID, "An id for looking up or aborting the request.")
    stream: bool | None = _request(BOOLEAN, "Stream events while decoding.", False)
    stream_mode: str | None = _request(
        choice("denoise", "denoise_changes", "block_append"),
        "What to stream: snapshots of the canvas (denoise), snapshots from the first changed "
        "position on (denoise_changes), or text that is final (block_append).",
        "denoise",
    )
    token_details: bool | None = _request(
        BOOLEAN, "Return each token's text, confidence and step.", False
    )
    top_logprobs: int | None = _request(
        integer(0, 256), "Add each token's logprob and this many top logprobs to its details."
    )
    trajectory: bool | None = _request(
        BOOLEAN, "Return every denoising step, with all its candidates.", False, by_method=True
    )
    open_ended: bool | None = _request(
        BOOLEAN,
        "Decode until the model stops. max_tokens may then be any number, and only truncates.",
        False,
    )

    # These three properties assume validated parameters.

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
        """The parameter schema of each tool that `tool_choice` allows, by name."""
        if not self.tools or self.tool_choice == "none":
            return {}
        chosen = None
        if isinstance(self.tool_choice, Mapping):
            chosen = self.tool_choice["function"]["name"]
        schemas = {}
        for tool in self.tools:
            function = tool["function"]
            if chosen not in (None, function["name"]):
                continue
            schema = function.get("parameters") or {"properties": {}}
            if schema.get("properties") == {}:
                schema = {"additionalProperties": False} | schema
            schemas[function["name"]] = schema
        return schemas


FIELDS = _table(SamplingParams)
FILL_FIELDS = ("input_extra", "gap_tokens", "n_indent", "t_max_predict_ms")  # they need a suffix


@dataclass(frozen=True, kw_only=True)
class ScoreParams:
    """The fields of `/score`."""

    prompt: str | Sequence[int] | None = _optional(FIELDS["prompt"])
    messages: Sequence[Mapping[str, Any]] | None = _optional(FIELDS["messages"])
    raw: bool | None = _optional(FIELDS["raw"])
    model: str | None = _optional(FIELDS["model"])
    request_id: str | None = _optional(FIELDS["request_id"])
    seed: int | None = _optional(FIELDS["seed"])
    continuations: Sequence[str | Sequence[int]] | None = _request(
        CONTINUATIONS, "Texts to score.", by_method=True
    )
    samples: int | None = _request(
        integer(1, 4096), "Number of random maskings per continuation.", 128
    )
    cfg_scale: float | None = _optional(FIELDS["cfg_scale"])


SCORE_FIELDS = _table(ScoreParams)


def is_chat(params: SamplingParams | ScoreParams) -> bool:
    """Return whether the request's prompt goes through the chat template."""
    return bool(params.messages) or (isinstance(params.prompt, str) and not params.raw)


class Masking(NamedTuple):
    """The number of random maskings from which a score is estimated, and their seed."""

    samples: int
    seed: int


def check_fields(values: Mapping[str, Any], known: Mapping[str, Any] = FIELDS) -> dict[str, Any]:
    """Validate each field on its own and return those that are set. Reject unknown fields."""
    if not values.keys() <= known.keys():
        name = next(name for name in values if name not in known)
        nearest = difflib.get_close_matches(name[:100].strip().lower(), known, 1, cutoff=0.5)
        if ALIASES.get(name) in known:
            nearest = [ALIASES[name]]
        hint = f"did you mean {nearest[0]}?" if nearest else f"known: {', '.join(known)}"
        raise InvalidRequest(f"unknown field {show(name)}; {hint}", name[:100], "unknown_field")
    if values.get("suffix") is not None and values.get("prompt") == "":  # the start of a file
        values = {**values, "prompt": None}
    return {
        name: known[name]["kind"].check(name, value)
        for name, value in values.items()
        if value is not None
    }
