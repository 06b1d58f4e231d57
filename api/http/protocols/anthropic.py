"""Anthropic's Messages API: the request models and the reply adapter."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from api.http import errors
from api.http.protocols import turns
from api.http.protocols.adapter import ConversationRequest
from api.http.protocols.blocks import BlockAdapter, ContentBlock
from api.http.protocols.client_tools import ANTHROPIC_TOOLS
from api.http.protocols.openai_requests import ResponseFormat
from api.http.protocols.spellings import TranslatedFields, require_neutral
from api.http.protocols.validation import Json, checked
from engine import Reply
from engine.params.content import (
    content_of,
    history_text,
    joined,
    newest_turn,
    part_content,
    text_of,
)
from engine.params.conversation import JSON_SCHEMA, NAME, TOOLS
from engine.params.fields import COUNT
from engine.params.kinds import (
    BOOLEAN,
    OBJECT,
    TEXT,
    Kind,
    array_of,
    choice,
    entries,
    object_of,
    refuse,
)

_ROLE = choice("user", "assistant", "system")
_CHOICE_TYPE = choice("auto", "any", "tool", "none")
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search_tool", "advisor")


def _read_block(name: str, block: Json, role: str, is_new: bool) -> Json:
    kind = block.get("type")
    if kind == "tool_use":
        return turns.call(name, block.get("id"), block.get("name"), block.get("input"))
    if kind == "tool_result":
        result = content_of(f"{name}.content", "tool", block.get("content") or "")
        if block.get("is_error"):  # chat templates have no error flag
            result = f"Error: {result}" if isinstance(result, str) else joined(["Error:", result])
        return turns.result(f"{name}.tool_use_id", block.get("tool_use_id"), result)
    if kind in ("thinking", "redacted_thinking"):  # redacted thinking is opaque to us
        return turns.reasoning(history_text(f"{name}.thinking", block.get("thinking", "")))
    return {"role": role, "content": part_content(name, role, block, is_new)}


def _check_messages(name: str, value: Any) -> list[Json]:
    messages = []
    listed = entries(name, value, "message", least=1)
    newest = newest_turn(message for _, message in listed)
    for index, (path, message) in enumerate(listed):
        role = _ROLE.check(f"{path}.role", message.get("role"))
        content = message.get("content")
        is_new = index >= newest and role == "user"
        if isinstance(content, str) or content == []:
            messages.append({"role": role, "content": text_of(f"{path}.content", content, is_new)})
        else:
            blocks = entries(f"{path}.content", content, "block")
            parts = [_read_block(where, block, role, is_new) for where, block in blocks]
            # Tool results go first, so that they directly follow their calls.
            messages += sorted(parts, key=lambda part: part["role"] != "tool")
    return messages


def _check_system(name: str, value: Any) -> str:
    """Return the system prompt, without Claude Code's leading billing header.

    That header changes on every turn, and would defeat the prefix cache.
    """
    if isinstance(value, list):
        blocks = [text_of(name, [block], is_new=True) for block in value]
    else:
        blocks = [text_of(name, value, is_new=True)]
    if blocks:
        first = _BILLING_HEADER.sub("", blocks[0])
        blocks[:1] = [first] if first else []
    return "\n".join(blocks)


def _check_tools(name: str, value: Any) -> tuple[Json, ...]:
    functions = []
    for path, tool in entries(name, value, "tool"):
        kind = TEXT.check(f"{path}.type", tool.get("type") or "custom")
        if kind == "custom":
            schema = JSON_SCHEMA.check(f"{path}.input_schema", tool.get("input_schema"))
            definition = {"description": tool.get("description"), "parameters": schema}
            functions.append({"name": tool.get("name")} | definition)
        elif built_in := ANTHROPIC_TOOLS.get(kind.rpartition("_")[0]):
            functions.append(built_in | {"name": tool.get("name")})
        elif not kind.startswith(_HOSTED):  # hosted tools are dropped: we do not run them
            refuse(f"{path}.type", f"custom, or a version of {', '.join(ANTHROPIC_TOOLS)}", kind)
    return TOOLS.check(name, functions)


def _check_tool_choice(name: str, value: Any) -> str | Json:
    kind = _CHOICE_TYPE.check(f"{name}.type", OBJECT.check(name, value).get("type"))
    if kind == "tool":
        return {"name": NAME.check(f"{name}.name", value.get("name"))}
    return "required" if kind == "any" else kind


_MESSAGES = Kind(
    array_of(object_of(role=_ROLE.schema, content=turns.CONTENT)) | {"minItems": 1}, _check_messages
)
_TOOLS = Kind(array_of(object_of(name=NAME.schema, input_schema=JSON_SCHEMA.schema)), _check_tools)
_TOOL_CHOICE = Kind(object_of(type=_CHOICE_TYPE.schema), _check_tool_choice)


class CountRequest(ConversationRequest):
    """This is a request whose tokens are to be counted."""

    messages: Annotated[list[Json], checked(_MESSAGES)]
    system: Annotated[str, checked(Kind(turns.TEXT_OR_PARTS, _check_system))] = ""
    tools: Annotated[Any, checked(_TOOLS)] = None
    tool_choice: Annotated[Any, checked(_TOOL_CHOICE)] = None
    thinking: Annotated[Json | None, checked(OBJECT)] = None
    output_config: Annotated[Json | None, checked(OBJECT)] = None
    continues_assistant: ClassVar[bool] = True

    @classmethod
    def translate(cls, body: TranslatedFields) -> None:
        fields = body.fields
        for name in ("logprobs", "top_logprobs"):
            require_neutral(fields, name, False)
        require_neutral(fields, "n", 1)
        require_neutral(fields, "previous_response_id")
        body.set_template_kwargs("thinking", enable_thinking=False)  # Anthropic's default
        format_ = fields.get("output_config", {}).get("format")
        ResponseFormat.apply(body, "output_config.format", format_)
        for name in ("output_format", "response_format"):
            ResponseFormat.apply(body, name, fields.get(name))
        tool_choice = OBJECT.check("tool_choice", fields.get("tool_choice", {}))
        if (disable_parallel := tool_choice.get("disable_parallel_tool_use")) is not None:
            name = "tool_choice.disable_parallel_tool_use"
            body.set("parallel_tool_calls", not BOOLEAN.check(name, disable_parallel), name)

    def conversation(self) -> list[Json]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return turns.merge([*system, *self.messages])


class MessagesRequest(CountRequest):
    """This request asks for the next message."""

    max_tokens: Annotated[int, checked(COUNT)]


# For each kind of block: its type, the type of its deltas, and the key of their text.
_NAMES = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "text": ("text", "text_delta", "text"),
    "call": ("tool_use", "input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients send back only thinking blocks that have a signature


class Message(BlockAdapter):
    id_prefix = "msg_"

    def heartbeat(self) -> list[Json]:
        return [{"type": "ping"}]

    def started(self, prompt_tokens: int) -> Iterator[Json]:
        """Count all prompt tokens as uncached, since cache hits are known only at the end."""
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        ending = dict.fromkeys(("stop_reason", "stop_sequence"))
        yield {"type": "message_start", "message": self._message(ending, usage)}

    def opened(self, block: ContentBlock) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def extended(self, block: ContentBlock, piece: str, logprobs: list[Json]) -> Iterator[Json]:
        _, kind, key = _NAMES[block.kind]
        yield _delta(block, {"type": kind, key: piece})

    def closed(self, block: ContentBlock) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, reply: Reply) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)}
        yield {"type": "message_stop"}

    def failure(self, error: Exception) -> list[Json]:
        return [errors.as_anthropic(*errors.describe(error))]

    def final(self, reply: Reply) -> Json:
        return self._message(_ending(reply), _usage(reply))

    def _message(self, ending: Json, usage: Json) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": list(map(_content, self.blocks)), **ending, "usage": usage}


def _delta(block: ContentBlock, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: ContentBlock) -> Json:
    kind, _, key = _NAMES[block.kind]
    if call := block.call:
        arguments = json.loads(block.text or "{}")
        return {"type": kind, "id": call["id"], "name": call["name"], "input": arguments}
    content = {"type": kind, key: block.text}
    if kind == "thinking":
        content["signature"] = _SIGNATURE if block.pieces else ""
    return content


def _ending(reply: Reply) -> Json:
    if reply.finish_reason != "stop":
        reason = "max_tokens"
    elif reply.tool_calls:
        reason = "tool_use"
    else:
        reason = "stop_sequence" if reply.stop_reason else "end_turn"
    sequence = reply.stop_reason if reason == "stop_sequence" else None
    return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.usage["prompt_tokens"] - reply.cached_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.usage["completion_tokens"],
    }
