"""The one table of request parameters. Validation, defaults and OpenAPI all read it."""

from __future__ import annotations

import dataclasses
import difflib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine import kinds
from engine.errors import InvalidRequest
from engine.kinds import BOOLEAN, TEXT, Kind, choice, integer, list_of, matching, number, show
from engine.prompts import MESSAGES, PROMPT

COUNT = integer(1, 2**31 - 1)
REQUEST_ID = matching(
    r"[A-Za-z0-9_][A-Za-z0-9_.:@+=-]{0,127}", "up to 128 letters, digits or _.:@+=-"
)

DEFAULT_MAX_TOKENS = 128
OPEN_ENDED_WINDOW = 256
OPEN_ENDED_THRESHOLD = 0.9
# How many positions a step commits. A request follows one of these; `steps` yields to the rest.
RULES = ("steps", "threshold", "factor", "entropy_bound")


def _request(kind: Kind, about: str, fallback: Any = None) -> Any:
    """A field that says what to answer, or how to deliver it."""
    return kinds.column(kind, about, fallback=fallback, decoding=False)


def _decoding(kind: Kind, about: str, fallback: Any = None) -> Any:
    """A field that says how to decode. A server can give it a default, and a reply echoes it."""
    return kinds.column(kind, about, fallback=fallback, decoding=True)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The fields of `/generate`. None stands for the default, which is resolved at admission."""

    prompt: str | Sequence[int] | None = _request(PROMPT, "One user turn, or token ids.")
    messages: Sequence[Mapping[str, Any]] | None = _request(MESSAGES, "A chat, instead of prompt.")
    raw: bool | None = _request(BOOLEAN, "Tokenize prompt without the chat template.", False)
    model: str | None = _request(TEXT, "Accepted, whatever it says.")
    request_id: str | None = _request(REQUEST_ID, "A name by which to look up or abort it.")
    stream: bool | None = _request(BOOLEAN, "Give events while decoding.", False)
    stream_mode: str | None = _request(
        choice("denoise", "block_append"), "Snapshots of the canvas, or settled text.", "denoise"
    )
    open_ended: bool | None = _request(
        BOOLEAN, "Decode until the model stops; max_tokens is any number, and only cuts.", False
    )

    max_tokens: int | None = _decoding(COUNT, "Masks on the canvas.")
    block_length: int | None = _decoding(COUNT, "Positions decoded together.", 32)
    steps: int | None = _decoding(COUNT, "Steps for max_tokens tokens; by default one each.")
    threshold: float | None = _decoding(
        number(0, 1, above=True), "Commit every position at least this sure."
    )
    factor: float | None = _decoding(
        number(0, 1e6, above=True), "Commit n positions if all are 1 - factor / (n + 1) sure."
    )
    entropy_bound: float | None = _decoding(
        number(0, 1e6), "Commit while the entropies, less the largest, sum to at most this."
    )
    temperature: float | None = _decoding(number(0, 100), "0 is greedy.", 0.0)
    top_p: float | None = _decoding(number(0, 1), "Sample within this much of the mass.", 1.0)
    top_k: int | None = _decoding(integer(0, 2**31 - 1), "Sample among this many; 0 is all.", 0)
    seed: int | None = _decoding(integer(0, 2**63 - 1), "Fixes the noise; random by default.")
    remasking: str | None = _decoding(
        choice("low_confidence", "random"), "Which positions wait.", "low_confidence"
    )
    cache: str | None = _decoding(
        choice("dual", "prefix", "none"), "What a block's later steps reuse.", "dual"
    )
    suffix_window: int | None = _decoding(
        integer(0, 2**31 - 1), "Masks kept on the canvas after the current block."
    )
    max_nfe: int | None = _decoding(COUNT, "End after this many decoding steps.")
    ignore_eos: bool | None = _decoding(BOOLEAN, "Fill and return the whole canvas.", False)
    stop: str | Sequence[str] | None = _decoding(
        list_of(kinds.text(1, 256), most=64), "Strings before which the text ends.", ()
    )


FIELDS = {field.name: field.metadata for field in dataclasses.fields(SamplingParams)}
DECODING_FIELDS = [name for name, field in FIELDS.items() if field["decoding"]]


def check_fields(values: Mapping[str, Any], known: Sequence[str] = tuple(FIELDS)) -> dict[str, Any]:
    """The fields that are set, each checked by itself."""
    for name in values:
        if name not in known:
            nearest = difflib.get_close_matches(name[:100].strip().lower(), known, 1, cutoff=0.5)
            hint = f"did you mean {nearest[0]}?" if nearest else f"known: {', '.join(known)}"
            raise InvalidRequest(f"unknown field {show(name)}; {hint}", name[:100], "unknown_field")
    return {
        name: FIELDS[name]["kind"].check(name, value)
        for name, value in values.items()
        if value is not None
    }


def resolve(params: SamplingParams, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Every field's value: the request's, else from `defaults`, else the table's."""
    given = check_fields(vars(params))
    if any(rule in given for rule in RULES):
        defaults = {name: value for name, value in defaults.items() if name not in RULES}
    values = {name: field["fallback"] for name, field in FIELDS.items()} | dict(defaults) | given
    _check_prompt(values)
    _resolve_schedule(values)
    if values["seed"] is None:
        values["seed"] = secrets.randbits(32)  # small enough for JavaScript to send back
    return values


def validate_params(params: SamplingParams) -> str | None:
    """What is wrong with `params`, as far as can be told without a model, or None."""
    try:
        resolve(params, {})
    except InvalidRequest as error:
        return str(error)
    return None


def _check_prompt(values: dict[str, Any]) -> None:
    if (values["prompt"] is None) == (values["messages"] is None):
        both = values["prompt"] is not None
        problem = "give prompt or messages, not both" if both else "prompt or messages is required"
        raise InvalidRequest(problem, "prompt")
    if values["raw"] and values["messages"]:
        raise InvalidRequest("raw applies to prompt, not to messages", "raw")
    if isinstance(values["prompt"], str) and not values["raw"] and values["prompt"].isspace():
        raise InvalidRequest("prompt must not be empty: it holds only white space", "prompt")


def _resolve_schedule(values: dict[str, Any]) -> None:
    rules = [rule for rule in RULES if rule != "steps" and values[rule] is not None]
    if len(rules) > 1:
        raise InvalidRequest(f"give {rules[0]} or {rules[1]}, not both", rules[1])
    if rules:
        values["steps"] = None
    if rules == ["entropy_bound"] and values["remasking"] == "random":
        raise InvalidRequest(
            "entropy_bound orders by entropy, so remasking cannot be random", "remasking"
        )

    if values["open_ended"]:
        if values["suffix_window"] is None:
            values["suffix_window"] = OPEN_ENDED_WINDOW
        if not rules and values["steps"] is None:
            values["threshold"] = OPEN_ENDED_THRESHOLD
        return

    max_tokens = values["max_tokens"] = values["max_tokens"] or DEFAULT_MAX_TOKENS
    blocks, spare = divmod(max_tokens, values["block_length"])
    if spare:
        raise InvalidRequest(
            f"max_tokens ({max_tokens}) must be divisible by block_length "
            f"({values['block_length']})",
            "max_tokens",
        )
    if not rules:
        steps = values["steps"] = values["steps"] or max_tokens
        if steps % blocks:
            raise InvalidRequest(
                f"steps ({steps}) must be divisible by num_blocks ({blocks}) "
                "[max_tokens/block_length]",
                "steps",
            )
