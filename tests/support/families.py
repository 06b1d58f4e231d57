"""Parrots with small chat templates that write calls and thoughts as each family does."""

import functools
import json

import pytest

from tests.support.fixtures import CONFIGS
from tests.support.instances import in_gemmas_notation
from tests.support.parrot import Parrot, tokenizer_with


def template(call, thought=""):
    """Return a small template that shows the tools, and writes a call as a family does."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|start_header_id|>{{ m.role }}\n"
        "{{ m.content }}{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        + call
        + "{% endfor %}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant\n"
        "{% if enable_thinking is false %}" + thought + "{% endif %}{% endif %}"
    )


QWEN_TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
GEMMA_TOKENS = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]
KIMI_TAGS = [f"<|tool_call_{name}|>" for name in ("begin", "argument_begin", "end")]
KIMI_TAGS += ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"]
NAMED = '{"name": "{{ f.name }}", "%s": {{ f.arguments | tojson }}}'
FAMILIES = {
    "plain": {},
    "qwen": {
        "template": template(
            f"<tool_call>\n{NAMED % 'arguments'}\n</tool_call>", "<think>\n\n</think>\n\n"
        ),
        "tags": QWEN_TAGS,
    },
    "nemotron": {
        "template": template(
            "<tool_call>\n<function={{ f.name }}>\n</function>\n</tool_call>", "<think></think>"
        ),
        "tags": QWEN_TAGS,
    },
    "kimi": {
        "template": template(
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}"
            "<|tool_call_end|>"
        ).replace("tools | tojson", "tools_ts_str"),
        "tags": KIMI_TAGS,
    },
    "llama": {"template": template(NAMED % "parameters")},
    "gemma": {
        "template": template("<|tool_call>call:{{ f.name }}{}<tool_call|>"),
        "specials": GEMMA_TOKENS,
    },
}


@functools.cache
def parrot(family):
    return Parrot(tokenizer_with(**FAMILIES[family]))


_CHATML = ["<|im_start|>", "<|im_end|>"]
_GEMMAS = [*GEMMA_TOKENS, "<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>"]
# By the name of the template: its family, its special tokens, and its other tokens.
PUBLISHED = {
    "qwen2_5": ("qwen", _CHATML, QWEN_TAGS[:2]),
    "qwen3": ("qwen", _CHATML, QWEN_TAGS),
    "nemotron3_nano": ("nemotron", _CHATML, QWEN_TAGS),
    "llama3_1": ("llama", ["<|python_tag|>"], []),
    "diffusion_gemma": ("gemma", _GEMMAS, []),
    "gemma4_31b_early": ("gemma", _GEMMAS, []),
}


@functools.cache
def published(name):
    if not CONFIGS.exists():
        pytest.skip("needs the published templates")
    source = (CONFIGS / "templates" / f"{name}.jinja").read_text()
    return Parrot(tokenizer_with(source, *PUBLISHED[name][1:]))


def written(family, name, arguments):
    """Write a call. `arguments` is an object, or a text in the family's own notation."""
    text = arguments if isinstance(arguments, str) else _in_notation(family, arguments)
    if family == "gemma":
        return f"<|tool_call>call:{name}{text}<tool_call|>"
    if family == "nemotron":
        return f"<tool_call>\n<function={name}>\n{text}</function>\n</tool_call>"
    if family == "kimi":
        begin, argument_begin, end, section_begin, section_end = KIMI_TAGS
        return f"{section_begin}{begin}functions.{name}:12{argument_begin}{text}{end}{section_end}"
    if family == "llama":
        return f'{{"name": "{name}", "parameters": {text}}}'
    return f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>'


def _in_notation(family, arguments):
    if family == "gemma":
        return in_gemmas_notation(arguments)
    if family != "nemotron":
        return json.dumps(arguments, ensure_ascii=False)
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in arguments.items()}
    return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
