"""`response_format` and forced tool calls, as one JSON Schema for the reply."""

from __future__ import annotations

import functools
import json
import logging
import uuid
from dataclasses import dataclass
from typing import Any

from engine import InvalidRequest
from engine.params.fields import JSON_SCHEMA
from engine.params.kinds import OBJECT, TEXT, choice, refuse

log = logging.getLogger("unmask.api")

Json = dict[str, Any]

_FORMAT = choice("text", "json_object", "json_schema")
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def response_schema(body: Json) -> Json | None:
    if not (given := OBJECT.check("response_format", body.get("response_format", {}))):
        return None
    kind = _FORMAT.check("response_format.type", given.get("type"))
    if kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    named = OBJECT.check("response_format.json_schema", given.get("json_schema"))
    return JSON_SCHEMA.check("response_format.json_schema.schema", named.get("schema"))


@dataclass(frozen=True)
class ForcedTools:
    """The reply is the arguments of the one function, or else a name and its arguments."""

    functions: list[Json]

    @property
    def schema(self) -> Json:
        if len(self.functions) == 1:
            return self.functions[0]["parameters"]
        options = []
        for index, function in enumerate(self.functions):
            arguments = _moved(function["parameters"], f"#/anyOf/{index}/properties/arguments")
            properties = {"name": {"const": function["name"]}, "arguments": arguments}
            options.append(
                {"type": "object", "properties": properties, "required": list(properties)}
            )
        return {"anyOf": options}

    def explained(self, messages: tuple[Json, ...]) -> tuple[Json, ...]:
        """With a system message that tells the model what it is calling."""
        what = "its arguments" if len(self.functions) == 1 else "the name and arguments of one"
        functions = "\n".join(json.dumps(each, ensure_ascii=False) for each in self.functions)
        text = f"Call a function. Reply with {what}, as JSON.\n{functions}"
        if messages[0]["role"] == "system":
            text, messages = f"{messages[0]['content']}\n\n{text}", messages[1:]
        return ({"role": "system", "content": text}, *messages)

    def call(self, text: str) -> Json:
        function = {"name": self.functions[0]["name"], "arguments": text}
        if len(self.functions) > 1:
            chosen = json.loads(text)
            function = chosen | {"arguments": json.dumps(chosen["arguments"], ensure_ascii=False)}
        return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def forced_tools(body: Json) -> ForcedTools | None:
    wanted, tools = body.get("tool_choice", "auto"), body.get("tools", [])
    if wanted in ("auto", "none"):
        if tools or body.get("functions"):
            _warn_of_tools()
        return None
    if wanted != "required" and not isinstance(wanted, dict):
        refuse("tool_choice", "auto, none, required or a function", wanted)
    if not isinstance(tools, list) or not tools:
        raise InvalidRequest("tool_choice forces a call, but there are no tools", "tool_choice")
    functions = [_function(f"tools[{index}]", tool) for index, tool in enumerate(tools)]
    if wanted != "required":
        name = _function("tool_choice", wanted)["name"]
        if not (functions := [each for each in functions if each["name"] == name][:1]):
            refuse("tool_choice.function.name", "the name of one of tools", name)
    return ForcedTools(functions)


def _function(name: str, tool: Any) -> Json:
    function = OBJECT.check(f"{name}.function", OBJECT.check(name, tool).get("function"))
    parameters = JSON_SCHEMA.check(
        f"{name}.function.parameters", function.get("parameters") or _NO_ARGUMENTS
    )
    if parameters.get("properties") == {}:
        parameters = {"additionalProperties": False} | parameters
    return {
        "name": TEXT.check(f"{name}.function.name", function.get("name")),
        "description": TEXT.check(
            f"{name}.function.description", function.get("description") or ""
        ),
        "parameters": {"type": "object"} | parameters,
    }


def _moved(schema: Any, place: str) -> Any:
    """As it must read from that place in a larger schema."""
    if isinstance(schema, list):
        return [_moved(each, place) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    if isinstance(ref := schema.get("$ref"), str) and ref.startswith("#"):
        moved["$ref"] = place + ref[1:]
    return moved


@functools.cache
def _warn_of_tools() -> None:
    log.warning("a client offers tools. Unless tool_choice forces a call, it gets text answers")
