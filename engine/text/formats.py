"""These are the ways in which models write a tool call, and a thought.

A marker that is one token is written as a lone surrogate, its mark. No text decodes to one, so
nothing that only spells a marker can pass for it. As a byte, it is one that UTF-8 never has.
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
    padding: str = ""  # that templates write inside those two
    arguments_key: str = ""  # if the call is a JSON object, which has this key and "name"
    before_name: str = ""  # these are for any other
    after_name: str = ""
    quote: str = '"'  # around each string
    has_parameters: bool = False  # whether each argument is an XML element

    def head(self, name: str) -> str:
        """Return what lies between the opener's padding and the arguments."""
        if self.arguments_key:
            return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}":'
        return self.before_name + name + self.after_name

    def write(self, name: str, arguments: str) -> str:
        """`arguments` are in this format's own notation."""
        inside = self.head(name) + (f" {arguments}}}" if self.arguments_key else arguments)
        return self.opener + self.padding + inside + self.padding + self.closer


class ThoughtFormat(NamedTuple):
    opener: str
    closer: str
    label: str = ""  # what follows the opener, and is no part of the thought


# Qwen's, which is also ours for a template that has none.
TAGGED = CallFormat("<tool_call>", "</tool_call>", padding="\n", arguments_key="arguments")
# Llama 3's.
BARE = CallFormat("", "", arguments_key="parameters")
GEMMA = CallFormat("<|tool_call>", "<tool_call|>", before_name="call:", quote='<|"|>')
# Nemotron 3's and Qwen3-Coder's.
XML = CallFormat(
    "<tool_call>",
    "</tool_call>",
    "\n",
    before_name="<function=",
    after_name=">",
    has_parameters=True,
)
THINK = ThoughtFormat("<think>", "</think>")
CHANNEL = ThoughtFormat("<|channel>", "<channel|>", "thought")


def with_marks(format_: Any, marks: Mapping[str, str]) -> Any:
    """Put marks in the place of those markers that are tokens."""
    return type(format_)(*(marks.get(each, each) for each in format_))


# Some vocabularies have these as tokens that are not special.
TAGS = [f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")]
TAGS += [GEMMA.opener, GEMMA.closer, GEMMA.quote, CHANNEL.opener, CHANNEL.closer]
