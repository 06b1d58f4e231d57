"""The formats in which models write tool calls and reasoning.

A marker is a delimiter such as `<tool_call>`. A marker that is a single token is represented by a
lone surrogate, called its mark. No text decodes to a surrogate, so text that merely spells a marker
cannot be mistaken for it. A mark encodes to a byte that never occurs in UTF-8.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

FIRST_MARK = 0xDCF8


def is_mark(marker: str) -> bool:
    return len(marker) == 1 and FIRST_MARK <= ord(marker) <= 0xDCFF


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class CallFormat(NamedTuple):
    """A call is an opener, the tool's name, its arguments and a closer."""

    opener: str
    closer: str
    padding: str = ""  # written after the opener and before the closer
    arguments_key: str = ""  # set if the call is a JSON object, with this key and "name"
    before_name: str = ""  # these two surround the name if the call is not a JSON object
    after_name: str = ""
    quote: str = '"'  # around each string
    has_parameters: bool = False  # whether each argument is an XML element
    is_numbered: bool = False  # whether the name ends in a colon and the call's number
    section_opener: str = ""  # these two surround all the calls of a turn
    section_closer: str = ""

    def head(self, name: str) -> str:
        """Return what lies between the opener's padding and the arguments."""
        if self.arguments_key:
            return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}":'
        number = ":0" if self.is_numbered else ""
        return self.before_name + name + number + self.after_name

    def write(self, name: str, arguments: str) -> str:
        """Return the text of a call. `arguments` must already be in this format's notation."""
        if self.arguments_key:
            arguments = f" {arguments}}}"
        inside = self.head(name) + arguments
        return self.opener + self.padding + inside + self.padding + self.closer


class ThoughtFormat(NamedTuple):
    opener: str
    closer: str
    label: str = ""  # follows the opener, but is not part of the reasoning


# Qwen's format, which is also the fallback for a template that has none.
TAGGED = CallFormat("<tool_call>", "</tool_call>", padding="\n", arguments_key="arguments")
# Llama 3's.
BARE = CallFormat("", "", arguments_key="parameters")
GEMMA = CallFormat("<|tool_call>", "<tool_call|>", before_name="call:", quote='<|"|>')
# Nemotron 3's and Qwen3-Coder's.
XML = CallFormat(
    "<tool_call>",
    "</tool_call>",
    padding="\n",
    before_name="<function=",
    after_name=">",
    has_parameters=True,
)
# Kimi K2's, which LLaDA2.2 has too.
KIMI = CallFormat(
    "<|tool_call_begin|>",
    "<|tool_call_end|>",
    before_name="functions.",
    after_name="<|tool_call_argument_begin|>",
    is_numbered=True,
    section_opener="<|tool_calls_section_begin|>",
    section_closer="<|tool_calls_section_end|>",
)
THINK = ThoughtFormat("<think>", "</think>")
CHANNEL = ThoughtFormat("<|channel>", "<channel|>", "thought")


def with_marks(format_: Any, marks: Mapping[str, str]) -> Any:
    """Return the format with each single-token marker replaced by its mark."""
    return type(format_)(*(marks.get(marker, marker) for marker in format_))


# Some vocabularies have these as tokens that are not special.
TAGS = [f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")]
TAGS += [GEMMA.opener, GEMMA.closer, GEMMA.quote, CHANNEL.opener, CHANNEL.closer]
TAGS += [KIMI.opener, KIMI.closer, KIMI.after_name, KIMI.section_opener, KIMI.section_closer]
