"""Builds chat messages for the Anthropic and Responses APIs, which split a turn into entries."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from api.http.protocols.validation import Json
from engine.params.content import Content, history_text, joined
from engine.params.kinds import TEXT, array_of, object_of

_PART = object_of(type={"enum": ["text", "input_text", "output_text"]}, text=TEXT.schema)
TEXT_OR_PARTS = {"anyOf": [TEXT.schema, array_of(_PART)]}
CONTENT = {"anyOf": [TEXT_OR_PARTS, array_of(object_of(type=TEXT.schema))]}  # also images and calls


def call(name: str, id_: Any, tool: Any, arguments: Any) -> Json:
    """Return an assistant message with one tool call."""
    tool_call = {"id": history_text(f"{name}.id", id_), "name": history_text(f"{name}.name", tool)}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [tool_call | {"arguments": arguments}],
    }


def result(name: str, id_: Any, content: Content) -> Json:
    return {"role": "tool", "content": content, "tool_call_id": history_text(name, id_)}


def reasoning(text: str) -> Json:
    return {"role": "assistant", "content": "", "reasoning_content": text}


def merge(messages: Iterable[Json]) -> list[Json]:
    """Merge consecutive messages that have the same role. Tool results stay separate."""
    turns: list[Json] = []
    for message in messages:
        if not turns or turns[-1]["role"] != message["role"] or message["role"] == "tool":
            turns.append(message | {"content": [], "reasoning_content": [], "tool_calls": []})
        for key in ("content", "reasoning_content"):
            if text := message.get(key):
                turns[-1][key].append(text)
        turns[-1]["tool_calls"] += message.get("tool_calls", ())
    return [
        turn | {key: joined(turn[key]) for key in ("content", "reasoning_content")}
        for turn in turns
    ]
