"""The engine's replies and events are written here as OpenAI's completions and chunks."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator

from api.http.protocols.conversation import Answer, Json
from api.http.protocols.openai_requests import ChatRequest, OpenAIRequest
from engine import Reply
from engine.frontend.requests.replies import Event


class Completion:
    """A completion answers one request, either whole or as a stream of chunks."""

    def __init__(self, request: OpenAIRequest, model: str) -> None:
        self.choices = request.choices()
        self._request, self._is_chat = request, isinstance(request, ChatRequest)
        prefix = "chatcmpl" if self._is_chat else "cmpl"
        self.id: str = request.request_id or f"{prefix}-{uuid.uuid4().hex}"
        self._created, self._model = int(time.time()), model
        self._include_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._begun: set[int] = set()
        self._replies: dict[int, Reply] = {}

    def whole(self, replies: list[Reply]) -> Json:
        self._replies = dict(enumerate(replies))
        choices = [self._choice(i, self._request.answer(r), r) for i, r in enumerate(replies)]
        return self._envelope(choices) | {"usage": self._usage()}

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        """Give the chunks for one event of the choice at `index`."""
        if not isinstance(event, Reply):
            if event.text:
                yield self._envelope([self._choice(index, Answer(event.text))])
            return
        self._replies[index] = event
        unsent = Answer("") if self.choices[index].stream else self._request.answer(event)
        yield self._envelope([self._choice(index, unsent, event)])
        if self._include_usage and len(self._replies) == len(self.choices):
            yield self._envelope([]) | {"usage": self._usage()}

    def _choice(self, index: int, answer: Answer, reply: Reply | None = None) -> Json:
        is_first, stream = index not in self._begun, self._request.stream
        self._begun.add(index)
        # OpenAI has no `abort`, and its clients refuse words that they do not know.
        reason = reply and ("stop" if reply.finish_reason == "stop" else "length")
        choice: Json = {"index": index, "logprobs": None, "finish_reason": reason}
        if not self._is_chat:
            echoed = self._request.echoed(index) if is_first else ""
            return choice | {"text": echoed + answer.text}
        message: Json
        if answer.calls:
            calls = [
                {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": vars(call)}
                | ({"index": number} if stream else {})
                for number, call in enumerate(answer.calls)
            ]
            message = {"role": "assistant", "content": answer.text or None, "tool_calls": calls}
            choice["finish_reason"] = "tool_calls"
        elif is_first:
            message = {"role": "assistant", "content": answer.text}
        else:
            message = {"content": answer.text} if answer.text else {}
        return choice | {"delta" if stream else "message": message}

    def _envelope(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._request.stream else "chat.completion"
        return {
            "id": self.id,
            "object": kind if self._is_chat else "text_completion",
            "created": self._created,
            "model": self._model,
            "choices": choices,
        } | ({"usage": None} if self._include_usage else {})

    def _usage(self) -> Json:
        one_per_prompt = [r for index, r in self._replies.items() if index % self._request.n == 0]
        prompt = sum(reply.usage["prompt_tokens"] for reply in one_per_prompt)
        completion = sum(reply.usage["completion_tokens"] for reply in self._replies.values())
        cached = sum(reply.cached_tokens for reply in one_per_prompt)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
