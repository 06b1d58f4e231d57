"""Resolution gives every field of a request its value, and checks the fields against each other."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Mapping
from typing import Any

from engine.errors import InvalidRequest
from engine.messages import ModelInfo
from engine.params.fields import (
    DECODING_FIELDS,
    DEFAULT_MAX_TOKENS,
    FIELDS,
    SCORE_FIELDS,
    Decoding,
    Masking,
    SamplingParams,
    ScoreParams,
    check_fields,
    is_chat,
)

OPEN_ENDED_WINDOW = 256
OPEN_ENDED_THRESHOLD = 0.9
# How many positions a step commits. A request follows one rule; `steps` yields to the others.
_PARALLEL_RULES = ("threshold", "factor", "entropy_bound")
_RULES = ("steps", *_PARALLEL_RULES)
_STEP_ORDERS = ("entropy", "margin")  # which give no confidence for a parallel rule to test
_FALLBACKS = {name: field["fallback"] for name, field in FIELDS.items()}
_HABITS = {  # of each decoding method, for which some fields make no sense
    "diffusion": "see the whole canvas at every step",
    "block_diffusion": "see nothing after the block that they are writing",
    "causal_diffusion": "read all before their block left to right, and see nothing after it",
    "renoising": "have no masks, and redraw a whole canvas until it stops changing",
    "causal": "write one token after another",
}
# What a request cannot have beside these. A server's default for one is passed over.
_ENDINGS = ("parts", "stop", "stop_token_ids", "min_tokens", "max_nfe", "ignore_eos")
_EXCLUDED = {
    "parts": ("max_tokens", "min_tokens", "suffix_window", "ignore_eos", "open_ended", "tools"),
    "json_schema": (*_ENDINGS, "regex", "continue_final_message"),
    "regex": (*_ENDINGS, "continue_final_message"),
}
_FOR_A_CHAT = ("tools", "show_schema", "chat_template_kwargs", "continue_final_message")


def resolve(
    params: SamplingParams, defaults: Mapping[str, Any], model: ModelInfo | None = None
) -> tuple[SamplingParams, Decoding]:
    """Give what the request asks for, checked, and how it is to be decoded.

    The request's value wins, then the server's `defaults`, the family's, and the table's.
    """
    given = check_fields(vars(params))
    unused = unused_fields(model)
    if model and (name := next((name for name in given if name in unused), None)):
        raise InvalidRequest(f"{_why_not(name, FIELDS, model)}; leave it out", name)
    passed_over = {*unused, *_excluded(given, model)}
    server = {name: defaults[name] for name in defaults.keys() - passed_over}
    chosen = overlay(_with_preset(server, model), _with_preset(given, model))

    family = dict(model.defaults) if model else {}
    if model and family.get("preset"):
        family |= model.presets[family["preset"]]
    if given.get("open_ended"):
        family = {"suffix_window": OPEN_ENDED_WINDOW, "threshold": OPEN_ENDED_THRESHOLD} | family
    if model and overlay(family, chosen).keys() & _PARALLEL_RULES:
        family |= model.parallel_defaults
    values: dict[str, Any] = _FALLBACKS | overlay(family, chosen) | dict.fromkeys(unused)

    _check_prompt(values, required=not values["parts"])
    if model and not model.cache_tokens and values["cache"] != "none":
        raise InvalidRequest(f"cache must be none: {model.family} models have no cache", "cache")
    _resolve_rule(values)
    if "confidence" not in unused and not values["confidence"]:
        values["confidence"] = _usual_confidence(values, model)
    if not values["open_ended"] and not values["parts"]:
        _resolve_canvas(values, has_steps="steps" not in unused)
    values["seed"] = _seed(chosen)
    decoding = Decoding(**{name: values.pop(name) for name in DECODING_FIELDS})
    values["token_details"] |= values["top_logprobs"] is not None
    return _checked_chat(SamplingParams(**values)), decoding


def resolve_score(params: ScoreParams, model: ModelInfo) -> tuple[ScoreParams, Masking]:
    """Give what the request asks to have scored, checked, and how it is to be masked."""
    given = check_fields(vars(params), SCORE_FIELDS)
    if model.method not in SCORE_FIELDS["continuations"]["methods"]:
        problem = f"{_why_not('continuations', SCORE_FIELDS, model)}, so they cannot score a text"
        raise InvalidRequest(problem, "continuations", "unsupported_value")
    if "cfg_scale" in given and "cfg_scale" in unused_fields(model):
        raise InvalidRequest(f"{_why_not('cfg_scale', FIELDS, model)}; leave it out", "cfg_scale")
    values = {name: field["fallback"] for name, field in SCORE_FIELDS.items()} | given
    _check_prompt(values, required=not values["raw"])
    if not values["continuations"]:
        raise InvalidRequest("continuations is required", "continuations")
    masking = Masking(values.pop("samples"), _seed(given))
    return ScoreParams(**values), masking


def default_values(defaults: Mapping[str, Any], model: ModelInfo) -> dict[str, Any]:
    """Give the default of each decoding field that the model has a use for."""
    try:
        _, decoding = resolve(SamplingParams(prompt=[0]), defaults, model)
    except InvalidRequest:  # the server's defaults suit open-ended requests only
        _, decoding = resolve(SamplingParams(prompt=[0]), {}, model)
    # Unless the server sets these two, each request gets its own.
    values = decoding.echo | {name: defaults.get(name) for name in ("seed", "confidence")}
    return {name: values[name] for name in DECODING_FIELDS if name not in unused_fields(model)}


def validate_params(params: SamplingParams) -> str | None:
    """Say what is wrong with `params`, as far as LLaDA's defaults can tell, or give None."""
    try:
        resolve(params, {})
    except InvalidRequest as error:
        return str(error)
    return None


def unused_fields(model: ModelInfo | None) -> tuple[str, ...]:
    """With no model yet, a field that only some families have may still find its use."""
    return _unused_by(model.method, tuple(model.defaults)) if model else ()


@functools.cache
def _unused_by(method: str, own: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        n for n, field in FIELDS.items() if method not in field["methods"] and n not in own
    )


def _why_not(name: str, table: Mapping[str, Any], model: ModelInfo) -> str:
    reason = f", which {_HABITS[model.method]}"
    if not table[name]["methods"]:  # then its description begins with the family that has it
        reason = f": it is for {table[name]['about'].partition(':')[0]}"
    return f"{name} does not apply to {model.family} models{reason}"


def _with_preset(values: dict[str, Any], model: ModelInfo | None) -> dict[str, Any]:
    """A preset's values yield to those that are given beside it."""
    return (
        overlay(model.presets[values["preset"]], values) if model and "preset" in values else values
    )


def _excluded(given: Mapping[str, Any], model: ModelInfo | None) -> list[str]:
    if "parts" in given and model and model.method != "diffusion":
        raise InvalidRequest(
            f"{model.family} models cannot see text to the right of a gap, so they cannot fill "
            "one. Use a model with full attention, such as LLaDA, Dream or ModernBERT",
            "parts",
            "unsupported_value",
        )
    pairs = [(name, other) for name in _EXCLUDED if name in given for other in _EXCLUDED[name]]
    for name, other in pairs:
        if given.get(other):
            raise InvalidRequest(f"{other} cannot be used with {name}; leave it out", other)
    return [other for _, other in pairs]


def _seed(chosen: Mapping[str, Any]) -> int:
    # A random one is small enough for JavaScript to send back.
    return chosen["seed"] if "seed" in chosen else secrets.randbits(32)


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Lay one set of values over another. A commit rule above replaces any rule below."""
    if above.keys() & _RULES or above.get("remasking") in _STEP_ORDERS:
        below = {name: value for name, value in below.items() if name not in _RULES}
    if above.keys() & _PARALLEL_RULES and below.get("remasking") in _STEP_ORDERS:
        below = {name: value for name, value in below.items() if name != "remasking"}
    return {**below, **above}


def _check_prompt(values: dict[str, Any], required: bool) -> None:
    if values["prompt"] and values["messages"]:
        raise InvalidRequest("give prompt or messages, not both", "prompt")
    if required and not values["prompt"] and not values["messages"]:
        raise InvalidRequest("prompt or messages is required", "prompt")
    if values["raw"] and values["messages"]:
        raise InvalidRequest("raw applies to prompt, not to messages", "raw")
    if isinstance(values["prompt"], str) and not values["raw"] and values["prompt"].isspace():
        raise InvalidRequest("prompt must not be empty: it holds only white space", "prompt")


def _checked_chat(params: SamplingParams) -> SamplingParams:
    if not is_chat(params):
        for name in (name for name in _FOR_A_CHAT if getattr(params, name)):
            raise InvalidRequest(f"{name} needs a chat, and this prompt has no template", name)
    if params.is_forced and not params.callable_tools:
        problem = (
            "names a function that is not in tools"
            if params.tools
            else "forces a call, but there are no tools"
        )
        raise InvalidRequest(f"tool_choice {problem}", "tool_choice")
    if params.continue_final_message:
        last = params.messages[-1] if params.messages else {}
        if last.get("role") != "assistant" or last.get("tool_calls") or params.is_forced:
            problem = "needs a last message of the assistant's text, and no forced call"
            raise InvalidRequest(f"continue_final_message {problem}", "continue_final_message")
    return params


def _resolve_rule(values: dict[str, Any]) -> None:
    rules = [rule for rule in _PARALLEL_RULES if values[rule] is not None]
    if not rules:
        return
    if len(rules) > 1:
        raise InvalidRequest(f"give {rules[0]} or {rules[1]}, not both", rules[1])
    orders = ("low_confidence", "entropy" if rules == ["entropy_bound"] else "random")
    if values["remasking"] not in (None, *orders):
        raise InvalidRequest(
            f"with {rules[0]}, remasking must be {' or '.join(orders)}", "remasking"
        )
    values["steps"] = None


def _usual_confidence(values: Mapping[str, Any], model: ModelInfo | None) -> str:
    """Follow the family's own code, unless that would make a parallel rule commit too much.

    A temperature below 1 makes every position look sure, and so does a filter when sampling.
    """
    is_parallel = any(values[rule] is not None for rule in _PARALLEL_RULES)
    has_filter = values["top_p"] < 1 or values["top_k"] or values["min_p"]
    is_sharpened = values["temperature"] and (values["temperature"] < 1 or has_filter)
    if not model or not model.is_tempered or (is_parallel and is_sharpened):
        return "model"
    return "tempered"


def _resolve_canvas(values: dict[str, Any], has_steps: bool) -> None:
    block_length = values["block_length"]
    if not has_steps:  # so any length will do
        values["max_tokens"] = values["max_tokens"] or max(DEFAULT_MAX_TOKENS, block_length or 0)
        return
    max_tokens = values["max_tokens"] = values["max_tokens"] or DEFAULT_MAX_TOKENS
    blocks, spare = divmod(max_tokens, block_length)
    if spare:
        nearest = [str(count * block_length) for count in (blocks, blocks + 1) if count]
        raise InvalidRequest(
            f"max_tokens ({max_tokens}) must be divisible by block_length ({block_length}). "
            f"Use {' or '.join(nearest)}, or set open_ended to true, which takes any number",
            "max_tokens",
        )
    if all(values[rule] is None for rule in _PARALLEL_RULES):
        steps = values["steps"] = values["steps"] or max_tokens
        if steps % blocks:
            raise InvalidRequest(
                f"steps ({steps}) must be divisible by num_blocks ({blocks}) "
                "[max_tokens/block_length]",
                "steps",
            )
