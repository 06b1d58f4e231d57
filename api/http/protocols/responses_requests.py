"""The request model for OpenAI's Responses API."""

from __future__ import annotations

import json
from typing import Annotated, Any

from pydantic import PrivateAttr
from werkzeug.exceptions import NotFound

from api.http.protocols import turns
from api.http.protocols.adapter import ConversationRequest
from api.http.protocols.client_tools import ClientTools, parse_call_item
from api.http.protocols.openai_requests import TOP_LOGPROBS, ResponseFormat
from api.http.protocols.spellings import TranslatedFields, require_neutral
from api.http.protocols.validation import Json, checked
from api.http.state import state_of
from engine import InvalidRequest
from engine.params.content import Content, content_of, newest_turn, placeholder, text_of
from engine.params.kinds import BOOLEAN, OBJECT, TEXT, Kind, choice, entries, list_of, refuse

_ROLE = choice("user", "assistant", "system", "developer")


def _read_item(name: str, item: Json, is_newest: bool = False, is_last: bool = False) -> Json:
    kind = TEXT.check(f"{name}.type", item.get("type") or "message")
    if kind == "message":
        role = _ROLE.check(f"{name}.role", item.get("role")).replace("developer", "system")
        is_new = is_newest and role != "assistant"
        content = content_of(f"{name}.content", role, item.get("content"), is_new)
        return {"role": role, "content": content}
    if kind == "reasoning":
        key = "content" if item.get("content") else "summary"
        return turns.reasoning(text_of(f"{name}.{key}", item.get(key) or ""))
    call_id = item.get("call_id") or item.get("id")
    if call := parse_call_item(item):
        return turns.call(name, call_id, *call)
    if kind.endswith("_call_output"):
        return turns.result(f"{name}.call_id", call_id, _output_of(name, item))
    if is_last:
        refuse(f"{name}.type", "a message, reasoning, a call or its output", kind)
    return {"role": "assistant", "content": placeholder(kind)}  # e.g. another server's web search


def _output_of(name: str, item: Json) -> Content:
    output = item.get("output")
    if output is None:
        return str(item.get("status") or "")
    is_parts = isinstance(output, list) and all(isinstance(p, dict) and "type" in p for p in output)
    if isinstance(output, dict) and "type" in output:  # a screenshot
        return content_of(f"{name}.output", "tool", [output])
    if not is_parts and not isinstance(output, str):  # e.g. a shell call's structured output
        output = json.dumps(output, ensure_ascii=False)
    return content_of(f"{name}.output", "tool", output)


def _check_input(name: str, value: Any) -> list[Json]:
    if isinstance(value, str):
        return [{"role": "user", "content": TEXT.check(name, value)}]
    return [item for _, item in entries(name, value, "item")]


_MESSAGE = {"properties": {"role": _ROLE.schema, "content": turns.CONTENT}}
_ITEM = {
    "type": "object",
    "anyOf": [_MESSAGE | {"required": ["role", "content"]}, {"required": ["type"]}],
}
_INPUT = Kind({"anyOf": [TEXT.schema, {"type": "array", "items": _ITEM}]}, _check_input)


class ResponsesRequest(ConversationRequest):
    """A request has the whole conversation, or goes on from a response that is stored."""

    input: Annotated[list[Json], checked(_INPUT)]
    previous_response_id: Annotated[str | None, checked(TEXT)] = None
    store: Annotated[bool, checked(BOOLEAN)] = True
    instructions: Annotated[str | None, checked(TEXT)] = None
    text: Annotated[Json | None, checked(OBJECT)] = None
    reasoning: Annotated[Json | None, checked(OBJECT)] = None
    metadata: Annotated[Json | None, checked(OBJECT)] = None
    include: Annotated[tuple[str, ...], checked(list_of(TEXT, most=64))] = ()
    top_logprobs: Annotated[int, checked(TOP_LOGPROBS)] = 0
    _history: list[Json] = PrivateAttr()

    @classmethod
    def translate(cls, body: TranslatedFields) -> None:
        require_neutral(body.fields, "prompt")  # it refers to a stored prompt template
        require_neutral(body.fields, "n", 1)
        text = OBJECT.check("text", body.fields.get("text", {}))
        body.set_verbosity("text.verbosity", text.get("verbosity"))
        ResponseFormat.apply(body, "text.format", text.get("format"))
        ResponseFormat.apply(body, "response_format", body.fields.get("response_format"))
        body.names["messages"] = "input"
        body.client_tools = ClientTools(body.fields)

    @property
    def history(self) -> list[Json]:
        """The conversation's items, with references resolved. Set by `conversation`."""
        return self._history

    def conversation(self) -> list[Json]:
        earlier = self._earlier_items()
        items = [
            _resolve_reference(f"input[{index}]", item) for index, item in enumerate(self.input)
        ]
        self._history = earlier + items
        if not self._history:
            refuse("input", "a list of at least one item", [])
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += [_read_item("previous_response_id", item) for item in earlier]
        newest = newest_turn(items)
        for index, item in enumerate(items):
            is_last = index == len(items) - 1
            messages.append(_read_item(f"input[{index}]", item, index >= newest, is_last))
        return turns.merge(messages)

    def _earlier_items(self) -> list[Json]:
        if not self.previous_response_id:
            return []
        try:
            return state_of().responses.items_up_to(self.previous_response_id)
        except NotFound as error:
            problem = f"previous_response_id {error.description}. Send the whole conversation"
            code = "previous_response_not_found"
            raise InvalidRequest(problem, "previous_response_id", code) from None

    def engine_fields(self) -> Json:
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        top_logprobs = self.top_logprobs if has_logprobs else None
        return super().engine_fields() | {"top_logprobs": top_logprobs}


def _resolve_reference(name: str, item: Json) -> Json:
    is_reference = item.get("type") == "item_reference" or item.keys() - {"type"} == {"id"}
    if not is_reference:
        return item
    try:
        return state_of().responses.item(TEXT.check(f"{name}.id", item.get("id")))
    except NotFound as error:
        problem = f"{name}: the item {error.description}. Send it whole, as with store: false"
        raise InvalidRequest(problem, "input", "item_not_found") from None
