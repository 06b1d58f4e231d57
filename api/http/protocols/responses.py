"""Formats the engine's replies and events for OpenAI's Responses API."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Iterator
from typing import Any

from api.http import errors
from api.http.protocols.blocks import BlockAdapter, ContentBlock
from api.http.protocols.responses_requests import ResponsesRequest
from api.http.protocols.validation import Json
from api.http.state import state_of
from engine import Reply

# For each kind of block: its id prefix, and the name of its events.
_NAMES = {
    "reasoning": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "call": ("fc", ""),
}
# For each type of call that streams its input: the name of its events, and the key of that input.
_CALL_EVENTS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class Response(BlockAdapter):
    id_prefix = "resp_"

    def __init__(self, request: ResponsesRequest, model: str) -> None:
        super().__init__(request, model)
        self._sequence_numbers = itertools.count()

        self._store = state_of().responses
        self._is_stored = self._store.is_enabled and request.store
        if self._is_stored:  # anyone with the id can read the response, so it must be random
            self.id = self.id_prefix + uuid.uuid4().hex
            self.request_id = request.request_id or self.id

    def started(self, prompt_tokens: int) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def heartbeat(self) -> list[Json]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def opened(self, block: ContentBlock) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block))
        if not block.call:
            yield self._event("content_part.added", block, part=_part(block))

    def extended(self, block: ContentBlock, piece: str, logprobs: list[Json]) -> Iterator[Json]:
        item = self._item(block) if block.call else {}
        if not block.call:
            extra = {"logprobs": logprobs} if block.kind == "text" else {}
            yield self._event(f"{_NAMES[block.kind][1]}.delta", block, delta=piece, **extra)
        elif item["type"] in _CALL_EVENTS:
            name, key = _CALL_EVENTS[item["type"]]
            yield self._event(f"{name}.delta", block, delta=item[key])

    def closed(self, block: ContentBlock) -> Iterator[Json]:
        item = self._item(block)
        if not block.call:
            extra = {"logprobs": block.logprobs} if block.kind == "text" else {}
            yield self._event(f"{_NAMES[block.kind][1]}.done", block, text=block.text, **extra)
            yield self._event("content_part.done", block, part=_part(block))
        elif item["type"] in _CALL_EVENTS:
            name, key = _CALL_EVENTS[item["type"]]
            yield self._event(f"{name}.done", block, **{"name": item["name"], key: item[key]})
        yield self._event("output_item.done", output_index=block.index, item=item)

    def ended(self, reply: Reply) -> Iterator[Json]:
        response = self.final(reply)
        yield self._event(response["status"], response=response)

    def failure(self, error: Exception) -> Iterator[Json]:
        """Yield two events: the `openai` client raises on `error`, and others await `failed`."""
        body = errors.describe(error)[1]
        yield body | {
            "type": "error",
            "sequence_number": next(self._sequence_numbers),
            "error": body,
        }
        cause = {"code": "server_error", "message": body["message"]}
        yield self._event("failed", response=self._response("failed") | {"error": cause})

    def final(self, reply: Reply) -> Json:
        is_complete = reply.finish_reason == "stop"
        response = self._response("completed" if is_complete else "incomplete")
        if not is_complete:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
            if not self.blocks[-1].call:  # a tool call is always complete
                response["output"][-1]["status"] = "incomplete"
        response["usage"] = {
            "input_tokens": reply.usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.usage["total_tokens"],
        }
        response |= {name: reply.params[name] for name in ("temperature", "top_p")}
        if self._is_stored:
            self._store.add(response, self.request.history)
        return response

    def _response(self, status: str) -> Json:
        request = self.request
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.model,
            "output": list(map(self._item, self.blocks)),
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "previous_response_id": request.previous_response_id,
            "instructions": request.instructions,
            "max_output_tokens": request.max_tokens,
            "tools": request.client_tools.shown,
            "tool_choice": request.client_tools.choice,
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "text": {"format": {"type": "text"}} | (request.text or {}),
            "reasoning": request.reasoning,
            "metadata": request.metadata or {},
            "store": self._is_stored,
        }

    def _item(self, block: ContentBlock) -> Json:
        """Return a block's output item: empty when the block opens, and full once it has text."""
        item = {"id": _id(block), "status": "completed" if block.pieces else "in_progress"}
        if block.call:
            tools = self.request.client_tools
            return item | tools.to_response_item(block.call, is_complete=bool(block.pieces))
        content = {"content": [_part(block)] if block.pieces else []}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"} | content
        return item | {"type": "reasoning", "summary": []} | content

    def _event(self, kind: str, block: ContentBlock | None = None, /, **fields: Any) -> Json:
        if block:
            location = {"item_id": _id(block), "output_index": block.index}
            if not block.call:
                location["content_index"] = 0
            fields = location | fields
        return {
            "type": f"response.{kind}",
            "sequence_number": next(self._sequence_numbers),
            **fields,
        }


def _id(block: ContentBlock) -> str:
    return f"{_NAMES[block.kind][0]}_{block.id}"


def _part(block: ContentBlock) -> Json:
    extra = {"annotations": [], "logprobs": list(block.logprobs)} if block.kind == "text" else {}
    return {"type": _NAMES[block.kind][1], "text": block.text, **extra}
