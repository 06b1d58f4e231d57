"""A conversation and its answer, in a form that belongs to no protocol."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from engine import Reply

Json = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json  # a JSON Schema


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class Answer:
    text: str
    calls: Sequence[ToolCall] = ()


@dataclass(frozen=True)
class Conversation:
    """A conversation holds the messages so far. If it has tools, the model must call one."""

    messages: Sequence[Json]
    tools: Sequence[Tool] = ()

    def engine_fields(self) -> Json:
        """Give the fields of the engine request that asks for the next turn."""
        if not self.tools:
            return {"messages": self.messages}
        # A call is sent whole, so there is nothing to stream.
        return {"messages": self._with_tools(), "json_schema": self._call_schema(), "stream": False}

    def answer(self, reply: Reply) -> Answer:
        """Read the engine's reply as text or as a call. A call that was cut short stays text."""
        if not self.tools or reply.finish_reason != "stop":
            return Answer(reply.text)
        if len(self.tools) == 1:
            return Answer("", [ToolCall(self.tools[0].name, reply.text)])
        call = json.loads(reply.text)
        arguments = json.dumps(call["arguments"], ensure_ascii=False)
        return Answer("", [ToolCall(call["name"], arguments)])

    def _with_tools(self) -> Sequence[Json]:
        """Give the messages with the tools described in the system message."""
        what = "its arguments" if len(self.tools) == 1 else "the name and arguments of one"
        tools = "\n".join(json.dumps(vars(tool), ensure_ascii=False) for tool in self.tools)
        text, messages = f"Call a function. Reply with {what}, as JSON.\n{tools}", self.messages
        if messages[0]["role"] == "system":
            text, messages = f"{messages[0]['content']}\n\n{text}", messages[1:]
        return ({"role": "system", "content": text}, *messages)

    def _call_schema(self) -> Json:
        """A call is the arguments of the only tool, or else a tool's name and its arguments."""
        if len(self.tools) == 1:
            return self.tools[0].parameters
        calls = []
        for index, tool in enumerate(self.tools):
            arguments = _rebased(tool.parameters, f"#/anyOf/{index}/properties/arguments")
            properties = {"name": {"const": tool.name}, "arguments": arguments}
            calls.append({"type": "object", "properties": properties, "required": list(properties)})
        return {"anyOf": calls}


def _rebased(schema: Any, pointer: str) -> Any:
    """Rewrite a schema's own `$ref`s, so that it can stand at `pointer` in a larger schema."""
    if isinstance(schema, list):
        return [_rebased(each, pointer) for each in schema]
    if not isinstance(schema, dict):
        return schema
    rebased = {key: _rebased(value, pointer) for key, value in schema.items()}
    if isinstance(ref := schema.get("$ref"), str) and ref.startswith("#"):
        rebased["$ref"] = pointer + ref[1:]
    return rebased
