"""Translates other servers' request fields to ours, and rejects those that we do not support.

This covers OpenAI, Anthropic, vLLM, SGLang, llama.cpp, LM Studio and Ollama. Any other unknown
field is ignored, since clients send many that have no effect.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from api.http.protocols.client_tools import ClientTools
from engine import InvalidRequest
from engine.params.fields import ALIASES, FIELDS
from engine.params.kinds import BOOLEAN, OBJECT, TEXT, choice, list_of

Json = dict[str, Any]

_ALWAYS_UNSUPPORTED = """
    audio web_search_options functions conversation container mcp_servers
    grammar guided_grammar ebnf structural_tag guided_whitespace_pattern stop_regex bad_words
    allowed_token_ids logits_processors custom_logit_processor samplers truncate_prompt_tokens
    prompt_embeds prompt_logprobs chat_template documents lora lora_path thinking_budget
    thinking_token_budget reasoning_budget image_data audio_data video_data multi_modal_data
""".split()
# Unsupported fields, each with the no-op values that are accepted. Empty values always are.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_ALWAYS_UNSUPPORTED, ()),
    **dict.fromkeys(
        ("best_of", "n_cmpl", "num_beams", "typical_p", "typ_p", "tfs_z", "length_penalty"), (1,)
    ),
    **dict.fromkeys(
        ("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a", "n_probs"),
        (0,),
    ),
    **dict.fromkeys(
        ("no_repeat_ngram_size", "n_indent", "top_n_sigma", "t_max_predict_ms"), (0, -1)
    ),
    **dict.fromkeys(
        ("use_beam_search", "include_stop_str_in_output", "no_stop_trim", "background"), (False,)
    ),
    **dict.fromkeys(("skip_special_tokens", "separate_reasoning", "include_reasoning"), (True,)),
    "function_call": ("auto", "none"),
    "modalities": (["text"],),
    "reasoning_format": ("auto", "deepseek"),
    "context_management": ({"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},),
}
_STRUCTURED = {"json": "json_schema", "regex": "regex"}  # the keys of vLLM's `structured_outputs`
_CHOICES = list_of(TEXT, most=4096)
_VERBOSITY = choice("low", "medium", "high")


def require_neutral(fields: Json, name: str, *neutral: Any, path: str = "") -> None:
    """Reject the field unless it is absent, empty, or one of the no-op values in `neutral`."""
    if fields.get(name) not in (None, "", [], {}, *neutral):
        problem = f"this value of {path}{name} is not supported; leave {name} out"
        raise InvalidRequest(problem, (path + name).partition(".")[0], "unsupported_value")


class TranslatedFields:
    """A request body's `fields` under our names. `names` maps our names to the client's."""

    def __init__(self, body: Json) -> None:
        fields = self.fields = {name: value for name, value in body.items() if value is not None}
        self.names: dict[str, str] = {}
        self.client_tools: ClientTools | None = None  # for Chat Completions and Responses only
        if fields.get("function_call") == "none":
            fields.pop("functions", None)
        for name in [name for name in fields if name in _UNSUPPORTED]:
            require_neutral(fields, name, *_UNSUPPORTED[name])
        for name in [name for name in (*_CONVERTERS, *ALIASES) if name in fields]:
            self.set(ALIASES.get(name, name), fields.pop(name), name)
        if fields.get("repetition_penalty", 1) != 1:
            require_neutral(fields, "repeat_last_n", -1)
        if choices := fields.get("guided_choice"):
            self.set("regex", _one_of("guided_choice", choices), "guided_choice")
        self._read_structured_outputs()
        self._read_thinking()
        self.set_verbosity("verbosity", fields.get("verbosity"))

    def set(self, name: str, value: Any, client_name: str) -> None:
        """Set our field `name` from the client's field. Raise if it has a conflicting value."""
        if convert := _CONVERTERS.get(name):
            value = convert(value)
        if value is None:
            return
        value = FIELDS[name]["kind"].check(client_name, value)
        if self.fields.setdefault(name, value) != value:
            other_name = self.names.get(name, name)
            problem = f"give {client_name} or {other_name}, not both"
            raise InvalidRequest(problem, other_name.partition(".")[0])
        self.names.setdefault(name, client_name)

    def set_template_kwargs(self, client_name: str, **variables: Any) -> None:
        """Add chat template variables. Those already in `chat_template_kwargs` take precedence."""
        existing = OBJECT.check("chat_template_kwargs", self.fields.get("chat_template_kwargs", {}))
        if not existing:
            self.names["chat_template_kwargs"] = client_name
        self.fields["chat_template_kwargs"] = variables | existing

    def set_verbosity(self, client_name: str, value: Any) -> None:
        if value is not None:
            self.set_template_kwargs(client_name, verbosity=_VERBOSITY.check(client_name, value))

    def _read_structured_outputs(self) -> None:
        outputs = OBJECT.check("structured_outputs", self.fields.get("structured_outputs", {}))
        for key, value in outputs.items():
            name = f"structured_outputs.{key[:100]}"
            if key in _STRUCTURED:
                self.set(_STRUCTURED[key], value, name)
            elif key == "choice" and value:
                self.set("regex", _one_of(name, value), name)
            elif key == "json_object" and value:
                self.set("json_schema", {"type": "object"}, name)
            else:
                require_neutral(outputs, key, False, path="structured_outputs.")

    def _read_thinking(self) -> None:
        fields = self.fields
        reasoning = OBJECT.check("reasoning", fields.get("reasoning", {}))
        thinking = OBJECT.check("thinking", fields.get("thinking", {}))
        output = OBJECT.check("output_config", fields.get("output_config", {}))
        switches = {
            "enable_thinking": fields.get("enable_thinking"),
            "think": fields.get("think"),
            "reasoning.enabled": reasoning.get("enabled"),
            "thinking.type": thinking.get("type") != "disabled" if thinking else None,
        }
        for name, is_on in switches.items():
            if is_on is not None:
                self.set_template_kwargs(name, enable_thinking=BOOLEAN.check(name, is_on))
        efforts = {
            "reasoning_effort": fields.get("reasoning_effort"),
            "reasoning.effort": reasoning.get("effort"),
        }
        for name, effort in efforts.items():
            if effort is not None:
                is_on = TEXT.check(name, effort) != "none"
                self.set_template_kwargs(name, enable_thinking=is_on, reasoning_effort=effort)
        # Anthropic's effort does not turn thinking on or off.
        if (effort := output.get("effort")) is not None:
            name = "output_config.effort"
            self.set_template_kwargs(name, reasoning_effort=TEXT.check(name, effort))


def _one_of(name: str, choices: Any) -> str:
    return "|".join(map(re.escape, _CHOICES.check(name, choices)))


def _schema(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value  # the field's validator will reject it


def _stops(value: Any) -> Any:
    listed = [value] if isinstance(value, str) else value
    return [stop for stop in listed if stop != ""] if isinstance(listed, list) else value


def _biases(value: Any) -> Any:
    """Accept llama.cpp's list of [token, bias] pairs, in which a bias of false bans the token."""
    if isinstance(value, list) and all(isinstance(p, list) and len(p) == 2 for p in value):
        value = {str(token): -100 if bias is False else bias for token, bias in value}
    return None if value == {} else value


# Convert other servers' values that `/generate` would reject. A result of None means the default.
_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "max_tokens": lambda count: None if count == -1 else count,
    "seed": lambda seed: seed % 2**63 if type(seed) is int and -(2**63) <= seed < 0 else seed,
    "top_k": lambda count: 0 if count == -1 else count,
    "stop": _stops,
    "logit_bias": _biases,
    "json_schema": _schema,
}
