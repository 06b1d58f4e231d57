"""Resolve a request's defaults, and validate its fields against each other."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Mapping
from typing import Any

from engine.errors import InvalidRequest
from engine.messages import ModelInfo
from engine.params.content import images_before, without_images
from engine.params.fields import (
    DECODING_FIELDS,
    DEFAULT_MAX_TOKENS,
    FIELDS,
    FILL_FIELDS,
    SCORE_FIELDS,
    Decoding,
    Masking,
    SamplingParams,
    ScoreParams,
    check_fields,
    is_chat,
)
from engine.params.kinds import show
from engine.params.prompts import MAX_UNSIZED_GAP

OPEN_ENDED_WINDOW = 256
OPEN_ENDED_THRESHOLD = 0.9
# The rules that decide how many positions a step commits. A request uses one rule, and any of the
# parallel rules overrides `steps`.
_PARALLEL_RULES = ("threshold", "factor", "entropy_bound", "rule")
_RULES = ("steps", *_PARALLEL_RULES)
_STEP_ORDERS = ("entropy", "margin")  # these give no confidence for a parallel rule to test
_FALLBACKS = {name: field["fallback"] for name, field in FIELDS.items()}
# Each key of _EXCLUDED cannot be combined with the fields listed for it. A server default for such
# a field is ignored.
_ENDINGS = ("parts", "stop", "stop_token_ids", "min_tokens", "max_nfe", "ignore_eos")
_EXCLUDED = {
    "parts": ("max_tokens", "min_tokens", "suffix_window", "ignore_eos", "open_ended", "tools"),
    "suffix": ("messages", "images", "parts", "json_schema", "regex", "min_tokens", "ignore_eos"),
    "images": ("messages", "raw"),
    "json_schema": (*_ENDINGS, "regex", "continue_final_message"),
    "regex": (*_ENDINGS, "continue_final_message"),
}
_CHAT_ONLY = ("tools", "show_schema", "chat_template_kwargs", "continue_final_message")


def resolve(
    params: SamplingParams, defaults: Mapping[str, Any], model: ModelInfo | None = None
) -> tuple[SamplingParams, Decoding]:
    """Return the validated request and its resolved decoding parameters.

    Precedence, highest first: the request, the server's `defaults`, the model family's defaults,
    and the field table's.
    """
    requested = check_fields(vars(params))
    if "suffix" in requested:  # an editor's fill is never a chat, and ends when the model stops
        requested |= {"raw": True, "open_ended": True}
    unused = unused_fields(model)
    if model:
        _reject_unused(requested, model)
    ignored = {*unused, *_excluded(requested)}
    server = {name: defaults[name] for name in defaults.keys() - ignored}
    chosen = overlay(_with_preset(server, model), _with_preset(requested, model))

    family = dict(model.defaults) if model else {}
    if model and family.get("preset"):
        family |= model.presets[family["preset"]]
    if requested.get("open_ended"):
        family = {"suffix_window": OPEN_ENDED_WINDOW, "threshold": OPEN_ENDED_THRESHOLD} | family
    if model and overlay(family, chosen).keys() & _PARALLEL_RULES:
        family |= model.parallel_defaults
    values: dict[str, Any] = _FALLBACKS | overlay(family, chosen) | dict.fromkeys(unused)

    _resolve_fill(values)
    _resolve_images(values, model)
    _check_prompt(values, required=not values["parts"] and values["suffix"] is None)
    if model and not model.cache_tokens and values["cache"] != "none":
        raise InvalidRequest(f"cache must be none: {model.family} models have no cache", "cache")
    _resolve_rule(values)
    if model:
        _check_plugin_rule(values, model)
        _check_block_length(values["block_length"], model)
    if "confidence" not in unused and not values["confidence"]:
        values["confidence"] = _default_confidence(values, model)
    if not values["open_ended"] and not values["parts"]:
        _resolve_canvas(values, has_steps="steps" not in unused)
    values["seed"] = _seed(chosen)
    decoding = Decoding(**{name: values.pop(name) for name in DECODING_FIELDS})
    values["token_details"] = values["token_details"] or values["top_logprobs"] is not None
    return _checked_chat(SamplingParams(**values)), decoding


def resolve_score(params: ScoreParams, model: ModelInfo) -> tuple[ScoreParams, Masking]:
    """Return the validated scoring request and its masking settings."""
    requested = check_fields(vars(params), SCORE_FIELDS)
    if "continuations" not in model.method.fields:
        problem = f"{_unused_message('continuations', model)}, so they cannot score a text"
        raise InvalidRequest(problem, "continuations", "unsupported_value")
    _reject_unused(requested, model)
    values = {name: field["fallback"] for name, field in SCORE_FIELDS.items()} | requested
    _resolve_images(values, model)
    _check_prompt(values, required=not values["raw"])
    if not values["continuations"]:
        raise InvalidRequest("continuations is required", "continuations")
    masking = Masking(values.pop("samples"), _seed(requested))
    return ScoreParams(**values), masking


def default_values(defaults: Mapping[str, Any], model: ModelInfo) -> dict[str, Any]:
    """Return the default of each decoding field that the model uses."""
    try:
        _, decoding = resolve(SamplingParams(prompt=[0]), defaults, model)
    except InvalidRequest:  # the server's defaults suit open-ended requests only
        _, decoding = resolve(SamplingParams(prompt=[0]), {}, model)
    # Unless the server sets these two, each request gets its own.
    values = decoding.echo | {name: defaults.get(name) for name in ("seed", "confidence")}
    return {name: values[name] for name in DECODING_FIELDS if name not in unused_fields(model)}


def validate_params(params: SamplingParams) -> str | None:
    """Return why `params` is invalid, assuming LLaDA's defaults, or None if it is valid."""
    try:
        resolve(params, {})
    except InvalidRequest as error:
        return str(error)
    return None


def unused_fields(model: ModelInfo | None) -> tuple[str, ...]:
    """Return the fields that the model's decoding method does not use; none without a model."""
    return _unused_by_method(model.method.fields) if model else ()


@functools.cache
def _unused_by_method(accepted: frozenset[str]) -> tuple[str, ...]:
    return tuple(name for name, row in FIELDS.items() if row["by_method"] and name not in accepted)


def _reject_unused(requested: Mapping[str, Any], model: ModelInfo) -> None:
    unused = unused_fields(model)
    if "parts" in requested and "parts" in unused:
        raise InvalidRequest(
            f"{model.family} models cannot see text to the right of a gap, so they cannot fill "
            "one. Send prompt and suffix, or use a model with full attention, such as LLaDA",
            "parts",
            "unsupported_value",
        )
    for name, value in requested.items():
        if name in unused and value is not False:
            raise InvalidRequest(f"{_unused_message(name, model)}; leave it out", name)


def _unused_message(name: str, model: ModelInfo) -> str:
    return (
        f"{name} does not apply to {model.family} models, which {model.method.unsupported_reason}"
    )


def _check_block_length(block_length: int | None, model: ModelInfo) -> None:
    unit = model.method.block_unit
    if block_length and block_length % unit:
        problem = f"block_length must be a multiple of {unit} for {model.family} models"
        raise InvalidRequest(problem, "block_length")


def _check_plugin_rule(values: Mapping[str, Any], model: ModelInfo) -> None:
    name = values["rule"]
    rule_params = values["rule_params"] or {}
    if name is None:
        if rule_params:
            raise InvalidRequest("rule_params needs a rule", "rule_params")
        return
    if name not in model.rules:
        known = f"It has {', '.join(model.rules)}" if model.rules else "Start it with --plugin"
        raise InvalidRequest(f"this server has no rule named {show(name)}. {known}", "rule")
    rule = model.rules[name]
    for key in rule.required:
        if key not in rule_params:
            raise InvalidRequest(f"the rule {name} needs rule_params.{key}", "rule_params")
    for key in rule_params:
        if key not in rule.parameters and not rule.takes_any:
            known = ", ".join(rule.parameters) or "none"
            problem = f"the rule {name} has no parameter {show(key)}. It has {known}"
            raise InvalidRequest(problem, "rule_params")


def _with_preset(values: dict[str, Any], model: ModelInfo | None) -> dict[str, Any]:
    """Expand a preset. Values that are set explicitly override the preset's."""
    if model and "preset" in values:
        return overlay(model.presets[values["preset"]], values)
    return values


def _excluded(requested: Mapping[str, Any]) -> list[str]:
    """Return the fields that conflict with those in the request. Raise if it sets any."""
    pairs = [(name, other) for name in _EXCLUDED if name in requested for other in _EXCLUDED[name]]
    for name, other in pairs:
        if requested.get(other):
            raise InvalidRequest(f"{other} cannot be used with {name}; leave it out", other)
    return [other for _, other in pairs]


def _seed(chosen: Mapping[str, Any]) -> int:
    # A random seed has 32 bits, so that JavaScript can send it back without losing precision.
    return chosen["seed"] if "seed" in chosen else secrets.randbits(32)


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sets of values; `above` wins. A commit rule in it replaces any in `below`."""
    if above.keys() & _RULES or above.get("remasking") in _STEP_ORDERS:
        replaced = (*_RULES, "rule_params")
        below = {name: value for name, value in below.items() if name not in replaced}
    if above.keys() & _PARALLEL_RULES and below.get("remasking") in _STEP_ORDERS:
        below = {name: value for name, value in below.items() if name != "remasking"}
    return {**below, **above}


def _resolve_fill(values: dict[str, Any]) -> None:
    if values["suffix"] is None:
        for name in FILL_FIELDS:
            if values[name]:
                raise InvalidRequest(f"{name} needs a suffix", name)
        return
    if isinstance(values["prompt"], tuple):
        raise InvalidRequest("suffix needs a prompt of text, not of token ids", "suffix")
    limit = values["gap_tokens"] or MAX_UNSIZED_GAP
    values["max_tokens"] = min(values["max_tokens"] or limit, limit)


def _resolve_images(values: dict[str, Any], model: ModelInfo | None) -> None:
    """Make `images` part of a message, and deal with images that the model cannot see."""
    field = "messages"
    if images := values.pop("images", None):
        if isinstance(values["prompt"], tuple):
            raise InvalidRequest("images needs a prompt of text, not of token ids", "images")
        field = "images"
        content = images_before(values["prompt"] or "", images)
        values["messages"] = ({"role": "user", "content": content},)
        values["prompt"] = None
    if values["messages"] and not (model and model.vision):
        reason = (model or ModelInfo).no_vision_reason
        values["messages"] = without_images(values["messages"], field, reason)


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
        for name in _CHAT_ONLY:
            if getattr(params, name):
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
    orders: tuple[str, ...]
    if rules == ["rule"]:
        orders = ("low_confidence",)
    elif rules == ["entropy_bound"]:
        orders = ("low_confidence", "entropy")
    else:
        orders = ("low_confidence", "random")
    if values["remasking"] not in (None, *orders):
        raise InvalidRequest(
            f"with {rules[0]}, remasking must be {' or '.join(orders)}", "remasking"
        )
    values["steps"] = None


def _default_confidence(values: Mapping[str, Any], model: ModelInfo | None) -> str:
    """Follow the family's reference code, unless a parallel rule would then commit too much.

    A temperature below 1 inflates every position's confidence. So do top_p, top_k and min_p when
    sampling.
    """
    is_parallel = any(values[rule] is not None for rule in _PARALLEL_RULES)
    has_filter = values["top_p"] < 1 or values["top_k"] or values["min_p"]
    is_sharpened = values["temperature"] and (values["temperature"] < 1 or has_filter)
    if not model or not model.is_tempered or (is_parallel and is_sharpened):
        return "model"
    return "tempered"


def _resolve_canvas(values: dict[str, Any], has_steps: bool) -> None:
    block_length = values["block_length"]
    if not has_steps:  # max_tokens then need not be a multiple of block_length
        values["max_tokens"] = values["max_tokens"] or max(DEFAULT_MAX_TOKENS, block_length or 0)
        return
    max_tokens = values["max_tokens"] = values["max_tokens"] or DEFAULT_MAX_TOKENS
    blocks, remainder = divmod(max_tokens, block_length)
    if remainder:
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
