"""Other servers' fields are respelled here as ours, or refused if we cannot honour them.

They are those of OpenAI, Anthropic, vLLM, SGLang, llama.cpp, LM Studio and Ollama. Any other
unknown field is ignored, since clients send many that change nothing.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from api.http.protocols.client_tools import ClientTools
from engine import InvalidRequest
from engine.params.fields import FIELDS
from engine.params.kinds import BOOLEAN, OBJECT, TEXT, choice, list_of

Json = dict[str, Any]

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
_NEVER = """
    audio web_search_options functions conversation container mcp_servers
    grammar guided_grammar ebnf structural_tag guided_whitespace_pattern stop_regex bad_words
    allowed_token_ids logits_processors custom_logit_processor samplers truncate_prompt_tokens
    prompt_embeds prompt_logprobs chat_template documents lora lora_path thinking_budget
    thinking_token_budget reasoning_budget
""".split()
# What we cannot honour, with the values that ask for nothing. An empty one never does.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_NEVER, ()),
    **dict.fromkeys(
        ("best_of", "num_beams", "typical_p", "typ_p", "tfs_z", "length_penalty"), (1,)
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
_CHOICES, _VERBOSITY = list_of(TEXT, most=4096), choice("low", "medium", "high")


def require_neutral(fields: Json, name: str, *neutral: Any, path: str = "") -> None:
    if fields.get(name) not in (None, "", [], {}, *neutral):
        problem = f"this value of {path}{name} is not supported; leave {name} out"
        raise InvalidRequest(problem, (path + name).partition(".")[0], "unsupported_value")


class Respelled:
    """`fields` are a body's, as we spell them. `names` has the client's name for each of ours."""

    def __init__(self, body: Json) -> None:
        fields = self.fields = {name: each for name, each in body.items() if each is not None}
        self.names: dict[str, str] = {}
        self.client_tools: ClientTools | None = None  # in OpenAI's two chat protocols
        if fields.get("function_call") == "none":
            fields.pop("functions", None)
        for name in [name for name in fields if name in _UNSUPPORTED]:
            require_neutral(fields, name, *_UNSUPPORTED[name])
        for name in [name for name in (*_RESPELLED, *ALIASES) if name in fields]:
            self.set(ALIASES.get(name, name), fields.pop(name), name)
        if fields.get("repetition_penalty", 1) != 1:
            require_neutral(fields, "repeat_last_n", -1)
        if choices := fields.get("guided_choice"):
            self.set("regex", _one_of("guided_choice", choices), "guided_choice")
        self._read_structured_outputs()
        self._read_thinking()
        self.set_verbosity("verbosity", fields.get("verbosity"))

    def set(self, ours: str, value: Any, theirs: str) -> None:
        """Give our field a value that the client's field asks for. The two may not disagree."""
        if (value := _RESPELLED.get(ours, lambda same: same)(value)) is None:
            return
        value = FIELDS[ours]["kind"].check(theirs, value)
        if self.fields.setdefault(ours, value) != value:
            problem = f"give {theirs} or {self.names.get(ours, ours)}, not both"
            raise InvalidRequest(problem, self.names.get(ours, ours).partition(".")[0])
        self.names.setdefault(ours, theirs)

    def set_variables(self, theirs: str, **variables: Any) -> None:
        """Give the chat template variables that the request does not set by their own names."""
        own = OBJECT.check("chat_template_kwargs", self.fields.get("chat_template_kwargs", {}))
        if not own:
            self.names["chat_template_kwargs"] = theirs
        self.fields["chat_template_kwargs"] = variables | own

    def set_verbosity(self, theirs: str, value: Any) -> None:
        if value is not None:
            self.set_variables(theirs, verbosity=_VERBOSITY.check(theirs, value))

    def _read_structured_outputs(self) -> None:
        asked = OBJECT.check("structured_outputs", self.fields.get("structured_outputs", {}))
        for key, value in asked.items():
            name = f"structured_outputs.{key[:100]}"
            if key in _STRUCTURED:
                self.set(_STRUCTURED[key], value, name)
            elif key == "choice" and value:
                self.set("regex", _one_of(name, value), name)
            elif key == "json_object" and value:
                self.set("json_schema", {"type": "object"}, name)
            else:
                require_neutral(asked, key, False, path="structured_outputs.")

    def _read_thinking(self) -> None:
        fields = self.fields
        reasoning, thinking, output = (
            OBJECT.check(name, fields.get(name, {}))
            for name in ("reasoning", "thinking", "output_config")
        )
        switches = {
            "enable_thinking": fields.get("enable_thinking"),
            "think": fields.get("think"),
            "reasoning.enabled": reasoning.get("enabled"),
            "thinking.type": thinking.get("type") != "disabled" if thinking else None,
        }
        for name, is_on in switches.items():
            if is_on is not None:
                self.set_variables(name, enable_thinking=BOOLEAN.check(name, is_on))
        for name, effort in {
            "reasoning_effort": fields.get("reasoning_effort"),
            "reasoning.effort": reasoning.get("effort"),
        }.items():
            if effort is not None:
                is_on = TEXT.check(name, effort) != "none"
                self.set_variables(name, enable_thinking=is_on, reasoning_effort=effort)
        if (effort := output.get("effort")) is not None:  # Anthropic's, which is no switch
            name = "output_config.effort"
            self.set_variables(name, reasoning_effort=TEXT.check(name, effort))


def _one_of(name: str, choices: Any) -> str:
    return "|".join(map(re.escape, _CHOICES.check(name, choices)))


def _schema(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value  # which its kind refuses


def _stops(value: Any) -> Any:
    listed = [value] if isinstance(value, str) else value
    return [each for each in listed if each != ""] if isinstance(listed, list) else value


def _biases(value: Any) -> Any:
    """llama.cpp takes pairs, in which false bars a token."""
    if isinstance(value, list) and all(isinstance(p, list) and len(p) == 2 for p in value):
        value = {str(token): -100 if bias is False else bias for token, bias in value}
    return None if value == {} else value


# These turn the values that `/generate` would refuse into ours. None asks for the default.
_RESPELLED: dict[str, Callable[[Any], Any]] = {
    "max_tokens": lambda count: None if count == -1 else count,
    "seed": lambda seed: seed % 2**63 if type(seed) is int and -(2**63) <= seed < 0 else seed,
    "top_k": lambda count: 0 if count == -1 else count,
    "stop": _stops,
    "logit_bias": _biases,
    "json_schema": _schema,
}
