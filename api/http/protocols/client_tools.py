"""Presents a client's non-function tools (shell, apply_patch, custom) to the model as functions.

Hosted tools, such as web search, are dropped, because this server does not run tools.
"""

from __future__ import annotations

import json
from typing import Any

from engine import InvalidRequest
from engine.params.conversation import NAME
from engine.params.kinds import OBJECT, TEXT, array_of, entries, object_of, refuse

Json = dict[str, Any]

_STRING = {"type": "string"}
_INTEGER = {"type": "integer"}


def _function(description: str, *optional: str, **properties: Any) -> Json:
    parameters = object_of(*optional, **properties) | {"additionalProperties": False}
    return {"description": description, "parameters": parameters}


_EDITING = {
    "file_text": _STRING,
    "old_str": _STRING,
    "new_str": _STRING,
    "insert_line": _INTEGER,
    "insert_text": _STRING,
    "view_range": array_of(_INTEGER, minItems=2, maxItems=2),
}
# Keyed by the tool's type, without its version suffix.
ANTHROPIC_TOOLS = {
    "bash": _function("Run a command in a shell that stays open.", command=_STRING),
    "text_editor": _function(
        "View a file or a folder, create a file, replace text that occurs once, or insert lines.",
        *_EDITING,
        command={"type": "string", "enum": ["view", "create", "str_replace", "insert"]},
        path=_STRING,
        **_EDITING,
    ),
}

_PATCH = object_of(
    "diff",
    type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
    path=_STRING,
    diff=_STRING,
)
# OpenAI's built-in tools, by type: (the call item's key for the arguments, the function).
_BUILT_IN = {
    "shell": ("action", _function("Run shell commands.", commands=array_of(_STRING))),
    "local_shell": (
        "action",
        _function("Run a program and its arguments.", command=array_of(_STRING)),
    ),
    "apply_patch": (
        "operation",
        {
            "description": "Create, update or delete a file. Each line of diff begins with "
            "'+', '-' or a space, and each hunk of an update with '@@'.",
            "parameters": _PATCH
            | {
                "anyOf": [
                    {"required": ["diff"]},
                    {"properties": {"type": {"const": "delete_file"}}},
                ]
            },
        },
    ),
}
_HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "tool_search",
)
_NAMESPACE_SEPARATOR = "__"


class ClientTools:
    """Translates a body's `tools` and `tool_choice` to functions, and the model's calls back."""

    def __init__(self, fields: Json) -> None:
        self.shown: list[Json] = []  # the tools that the model gets, as the client gave them
        self.choice = fields.get("tool_choice", "auto")
        self._functions: list[Json] = []
        # The client's type, name and namespace for each translated tool, by function name.
        self._originals: dict[str, Json] = {}
        for path, tool in entries("tools", fields.get("tools", []), "tool"):
            self._add(path, tool)
        if "tools" in fields:
            fields["tools"] = self._functions
        if isinstance(self.choice, dict):
            self._translate_choice(fields, self.choice)

    def _add(self, path: str, tool: Json, namespace: str = "") -> None:
        kind = TEXT.check(f"{path}.type", tool.get("type") or "function")
        if kind.startswith(_HOSTED):
            return
        if not namespace:
            self.shown.append(tool | {"strict": True} if kind == "function" else tool)
        if kind == "namespace" and not namespace:
            for inner_path, inner in entries(f"{path}.tools", tool.get("tools"), "tool"):
                inner_namespace = NAME.check(f"{path}.name", tool.get("name"))
                self._add(inner_path, inner, inner_namespace)
            return
        if kind == "function" and not namespace:
            self._functions.append(tool)
            return
        # Chat Completions nests the definition under the name of its type.
        definition = OBJECT.check(f"{path}.{kind}", tool.get(kind, tool))
        if kind in _BUILT_IN:
            function = {"name": kind} | _BUILT_IN[kind][1]
        elif kind in ("custom", "function"):
            function = _from_custom(path, definition) if kind == "custom" else definition
        else:
            refuse(f"{path}.type", f"one of function, custom, {', '.join(_BUILT_IN)}", kind)
        name = NAME.check(f"{path}.name", function.get("name"))
        full_name = _qualified_name(namespace, name)
        self._functions.append(function | {"type": "function", "name": full_name})
        self._originals[full_name] = {"type": kind, "name": name, "namespace": namespace}

    def _translate_choice(self, fields: Json, choice: Json) -> None:
        kind = choice.get("type")
        if kind == "allowed_tools":
            settings = OBJECT.check("tool_choice.allowed_tools", choice.get(kind, choice))
            tools = entries("tool_choice", settings.get("tools"), "tool")
            allowed = [_tool_name(tool) for _, tool in tools]
            fields["tools"] = [tool for tool in self._functions if _tool_name(tool) in allowed]
            fields["tool_choice"] = settings.get("mode", "auto")
        elif isinstance(kind, str) and kind.startswith(_HOSTED):
            problem = f"tool_choice names {kind[:40]}, but this server runs no tools itself"
            raise InvalidRequest(problem, "tool_choice", "unsupported_value")
        elif kind == "custom" or kind in tuple(_BUILT_IN):
            fields["tool_choice"] = {"name": _tool_name(choice)}

    def to_chat_call(self, call: Json) -> Json:
        name = call["name"]
        if self._originals.get(name, {}).get("type") == "custom":
            return {
                "id": call["id"],
                "type": "custom",
                "custom": {"name": name, "input": _input(call)},
            }
        function = {"name": name, "arguments": call["arguments"]}
        return {"id": call["id"], "type": "function", "function": function}

    def to_response_item(self, call: Json, is_complete: bool) -> Json:
        """Return a call as a Responses API item. Streamed input is empty until `is_complete`."""
        original = self._originals.get(call["name"], {"type": "function", "name": call["name"]})
        kind = original["type"]
        item = {"call_id": call["id"]}
        if kind in _BUILT_IN:
            fixed = {"type": "exec", "env": {}} if kind == "local_shell" else {}
            arguments = fixed | json.loads(call["arguments"])
            return item | {"type": f"{kind}_call", _BUILT_IN[kind][0]: arguments}
        item |= {key: original[key] for key in ("name", "namespace") if original.get(key)}
        if kind == "custom":
            return item | {"type": "custom_tool_call", "input": _input(call) if is_complete else ""}
        return item | {
            "type": "function_call",
            "arguments": call["arguments"] if is_complete else "",
        }


def parse_call_item(item: Json) -> tuple[Any, Any] | None:
    """Return the function name and arguments, or None if the item is not a client tool call."""
    kind = str(item.get("type")).removesuffix("_call")
    if kind in _BUILT_IN:
        return kind, item.get(_BUILT_IN[kind][0])
    name = item.get("name")
    if isinstance(name, str):
        name = _qualified_name(str(item.get("namespace") or ""), name)
    if kind == "custom_tool":
        return name, {"input": item.get("input")}
    return (name, item.get("arguments")) if kind == "function" else None


def with_custom_calls_as_functions(message: Any) -> Any:
    def as_a_function(call: Any) -> Any:
        if not isinstance(call, dict) or not isinstance(custom := call.get("custom"), dict):
            return call
        arguments = {"input": custom.get("input")}
        return {"id": call.get("id"), "name": custom.get("name"), "arguments": arguments}

    if not isinstance(message, dict) or not isinstance(message.get("tool_calls"), list):
        return message
    return message | {"tool_calls": list(map(as_a_function, message["tool_calls"]))}


def _qualified_name(namespace: str, name: str) -> str:
    if not namespace:
        return name
    return namespace.removesuffix(_NAMESPACE_SEPARATOR) + _NAMESPACE_SEPARATOR + name


def _from_custom(path: str, tool: Json) -> Json:
    """Convert a custom tool, whose input is free text, to a function.

    A regex grammar is enforced. A Lark grammar is only shown to the model, in the description.
    """
    format_ = OBJECT.check(f"{path}.format", tool.get("format") or {})
    grammar = OBJECT.check(f"{path}.format.grammar", format_.get("grammar", format_))
    definition = TEXT.check(f"{path}.format.definition", grammar.get("definition", ""))
    text = dict(_STRING)
    if definition:
        text["description"] = f"Text that follows this grammar:\n{definition}"
    if definition and grammar.get("syntax") == "regex":
        text["pattern"] = f"^(?:{definition})$"
    return _function(tool.get("description") or "", input=text) | {"name": tool.get("name")}


def _tool_name(tool: Json) -> Any:
    kind = str(tool.get("type"))
    nested = tool.get(kind)
    return (nested if isinstance(nested, dict) else tool).get("name", kind)


def _input(call: Json) -> str:
    return json.loads(call["arguments"])["input"]
