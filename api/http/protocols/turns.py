"""Both protocols of blocks spread one turn over several entries, which are joined here."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from api.http.protocols.validation import Json
from engine.params.conversation import old_text
from engine.params.kinds import TEXT, array_of, object_of

_PART = object_of(type={"enum": ["text", "input_text", "output_text"]}, text=TEXT.schema)
TEXT_OR_PARTS = {"anyOf": [TEXT.schema, array_of(_PART)]}


def call(name: str, id_: Any, tool: Any, arguments: Any) -> Json:
    """Give the assistant's message that makes a call."""
    made = {"id": old_text(f"{name}.id", id_), "name": old_text(f"{name}.name", tool)}
    return {"role": "assistant", "content": "", "tool_calls": [made | {"arguments": arguments}]}


def result(name: str, id_: Any, text: str) -> Json:
    return {"role": "tool", "content": text, "tool_call_id": old_text(name, id_)}


def thought(text: str) -> Json:
    return {"role": "assistant", "content": "", "reasoning_content": text}


def joined(messages: Iterable[Json]) -> list[Json]:
    """Make one message of each run that has one role. Each result of a tool stays by itself."""
    turns: list[Json] = []
    for message in messages:
        if not turns or turns[-1]["role"] != message["role"] or message["role"] == "tool":
            turns.append(message | {"content": [], "reasoning_content": [], "tool_calls": []})
        for key in ("content", "reasoning_content"):
            turns[-1][key] += filter(None, [message.get(key)])
        turns[-1]["tool_calls"] += message.get("tool_calls", ())
    return [
        turn | {key: "\n".join(turn[key]) for key in ("content", "reasoning_content")}
        for turn in turns
    ]
