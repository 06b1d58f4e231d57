"""Clients run other kinds of tools beside functions. The model sees each of those as a function.

A tool that the provider would run, such as a web search, is left out: nobody here would run it.
"""

from __future__ import annotations

import json
from typing import Any

from engine import InvalidRequest
from engine.params.conversation import NAME, entries
from engine.params.kinds import OBJECT, TEXT, array_of, object_of, refuse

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
# By the start of their type, which ends in a version.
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
# OpenAI's, by type. Each has the key of its call's item under which the arguments go.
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
_NAMESPACE_JOINT = "__"


class ClientTools:
    """This respells the `tools` and `tool_choice` of a body, and later the model's calls."""

    def __init__(self, fields: Json) -> None:
        self.shown: list[Json] = []  # the tools that the model gets, as the client gave them
        self.choice = fields.get("tool_choice", "auto")
        self._functions: list[Json] = []
        self._originals: dict[
            str, Json
        ] = {}  # the type, name and namespace, by the function's name
        for path, tool in entries("tools", fields.get("tools", []), "tool"):
            self._add(path, tool)
        if "tools" in fields:
            fields["tools"] = self._functions
        if isinstance(self.choice, dict):
            self._respell_choice(fields, self.choice)

    def _add(self, path: str, tool: Json, namespace: str = "") -> None:
        kind = TEXT.check(f"{path}.type", tool.get("type") or "function")
        if kind.startswith(_HOSTED):
            return
        if not namespace:
            self.shown.append(tool | {"strict": True} if kind == "function" else tool)
        if kind == "namespace" and not namespace:
            for inner in entries(f"{path}.tools", tool.get("tools"), "tool"):
                self._add(*inner, namespace=NAME.check(f"{path}.name", tool.get("name")))
            return
        if kind == "function" and not namespace:
            self._functions.append(tool)
            return
        own = OBJECT.check(f"{path}.{kind}", tool.get(kind, tool))  # a chat wraps it
        if kind in _BUILT_IN:
            function = {"name": kind} | _BUILT_IN[kind][1]
        elif kind in ("custom", "function"):
            function = _from_custom(path, own) if kind == "custom" else own
        else:
            refuse(f"{path}.type", f"one of function, custom, {', '.join(_BUILT_IN)}", kind)
        name = NAME.check(f"{path}.name", function.get("name"))
        self._functions.append(function | {"type": "function", "name": joined(namespace, name)})
        self._originals[joined(namespace, name)] = {
            "type": kind,
            "name": name,
            "namespace": namespace,
        }

    def _respell_choice(self, fields: Json, choice: Json) -> None:
        kind = choice.get("type")
        if kind == "allowed_tools":
            own = OBJECT.check("tool_choice.allowed_tools", choice.get(kind, choice))
            allowed = [
                _name_in(each) for _, each in entries("tool_choice", own.get("tools"), "tool")
            ]
            fields["tools"] = [each for each in self._functions if _name_in(each) in allowed]
            fields["tool_choice"] = own.get("mode", "auto")
        elif isinstance(kind, str) and kind.startswith(_HOSTED):
            problem = f"tool_choice names {kind[:40]}, but this server runs no tools itself"
            raise InvalidRequest(problem, "tool_choice", "unsupported_value")
        elif kind == "custom" or kind in tuple(_BUILT_IN):
            fields["tool_choice"] = {"name": _name_in(choice)}

    def in_a_chat(self, call: Json) -> Json:
        name = call["name"]
        if self._originals.get(name, {}).get("type") == "custom":
            return {
                "id": call["id"],
                "type": "custom",
                "custom": {"name": name, "input": _input(call)},
            }
        function = {"name": name, "arguments": call["arguments"]}
        return {"id": call["id"], "type": "function", "function": function}

    def as_an_item(self, call: Json, is_whole: bool) -> Json:
        """An item that is not whole has no input yet, if its type streams that."""
        original = self._originals.get(call["name"], {"type": "function", "name": call["name"]})
        kind = original["type"]
        item = {"call_id": call["id"]}
        if kind in _BUILT_IN:
            fixed = {"type": "exec", "env": {}} if kind == "local_shell" else {}
            arguments = fixed | json.loads(call["arguments"])
            return item | {"type": f"{kind}_call", _BUILT_IN[kind][0]: arguments}
        item |= {key: original[key] for key in ("name", "namespace") if original.get(key)}
        if kind == "custom":
            return item | {"type": "custom_tool_call", "input": _input(call) if is_whole else ""}
        return item | {"type": "function_call", "arguments": call["arguments"] if is_whole else ""}


def call_in_an_item(item: Json) -> tuple[Any, Any] | None:
    """Return the function's name and arguments, if the item is the call of a client's tool."""
    kind = str(item.get("type")).removesuffix("_call")
    if kind in _BUILT_IN:
        return kind, item.get(_BUILT_IN[kind][0])
    name = item.get("name")
    if isinstance(name, str):
        name = joined(str(item.get("namespace") or ""), name)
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


def joined(namespace: str, name: str) -> str:
    return namespace.removesuffix(_NAMESPACE_JOINT) + _NAMESPACE_JOINT + name if namespace else name


def _from_custom(path: str, tool: Json) -> Json:
    """Its input is free text. A regex for that is held, and a Lark grammar is shown."""
    format_ = OBJECT.check(f"{path}.format", tool.get("format") or {})
    grammar = OBJECT.check(f"{path}.format.grammar", format_.get("grammar", format_))
    definition = TEXT.check(f"{path}.format.definition", grammar.get("definition", ""))
    text = dict(_STRING)
    if definition:
        text["description"] = f"Text that follows this grammar:\n{definition}"
    if definition and grammar.get("syntax") == "regex":
        text["pattern"] = f"^(?:{definition})$"
    return _function(tool.get("description") or "", input=text) | {"name": tool.get("name")}


def _name_in(tool: Json) -> Any:
    kind = str(tool.get("type"))
    own = tool.get(kind)
    return (own if isinstance(own, dict) else tool).get("name", kind)


def _input(call: Json) -> str:
    return json.loads(call["arguments"])["input"]
