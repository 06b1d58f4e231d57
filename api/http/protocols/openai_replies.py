"""Formats the engine's replies and events as OpenAI's completions and chunks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from api.http.protocols.adapter import Adapter, as_append, logprobs_of
from api.http.protocols.validation import Json
from engine import Reply
from engine.frontend.requests.replies import Append, Event


class _Completion(Adapter):
    response_object: ClassVar[str]  # the `object` field of a non-streamed response
    chunk_object: ClassVar[str]

    def __init__(self, request: Any, model: str) -> None:
        super().__init__(request, model)
        self._include_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._has_logprobs = self.choices[0].top_logprobs is not None
        self._begun: set[int] = set()
        self._sent: Counter[int] = Counter()  # per choice: tool calls (chat) or characters (text)
        self._replies: dict[int, Reply] = {}

    def full_response(self, replies: list[Reply]) -> Json:
        self._replies = dict(enumerate(replies))
        choices = [self._choice(i, as_append(reply), reply) for i, reply in enumerate(replies)]
        return self._envelope(choices) | {"usage": self._usage()}

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        if isinstance(event, Append):
            if event.text or event.reasoning or event.tool_calls or event.tokens:
                yield self._envelope([self._choice(index, event)])
            return
        assert isinstance(event, Reply)
        self._replies[index] = event
        empty = Append(
            event.id, token_offset=0, text="", token_ids=[], nfe=event.nfe, finished=True
        )
        yield self._envelope([self._choice(index, empty, event)])
        if self._include_usage and len(self._replies) == len(self.choices):
            yield self._envelope([]) | {"usage": self._usage()}

    def _choice(self, index: int, append: Append, reply: Reply | None = None) -> Json:
        content = self._content(index, append, is_first=index not in self._begun)
        self._begun.add(index)
        reason = reply and _finish_reason(reply)
        return {"index": index, "logprobs": None, "finish_reason": reason} | content

    def _content(self, index: int, append: Append, is_first: bool) -> Json:
        raise NotImplementedError

    def _envelope(self, choices: list[Json]) -> Json:
        envelope: Json = {
            "id": self.id,
            "object": self.chunk_object if self.request.stream else self.response_object,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }
        if self._include_usage:
            envelope["usage"] = None
        return envelope

    def _usage(self) -> Json:
        one_per_prompt = [r for index, r in self._replies.items() if index % self.request.n == 0]
        prompt = sum(reply.usage["prompt_tokens"] for reply in one_per_prompt)
        completion = sum(reply.usage["completion_tokens"] for reply in self._replies.values())
        cached = sum(reply.cached_tokens for reply in one_per_prompt)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        if self.request.prediction is None:
            return usage
        names = ("accepted_prediction_tokens", "rejected_prediction_tokens")
        details = {name: sum(r.usage[name] for r in self._replies.values()) for name in names}
        return usage | {"completion_tokens_details": details}


def _finish_reason(reply: Reply) -> str:
    if reply.finish_reason != "stop":
        return "length"  # OpenAI has no `abort`, and its clients reject unknown finish reasons
    return "tool_calls" if reply.tool_calls else "stop"


class ChatCompletion(_Completion):
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, index: int, append: Append, is_first: bool) -> Json:
        stream = self.request.stream
        message: Json = {"content": append.text} if append.text else {}
        if is_first:
            message = {"role": "assistant", "content": None if append.tool_calls else ""} | message
        if append.reasoning:  # clients differ in which key they read
            message |= dict.fromkeys(("reasoning_content", "reasoning"), append.reasoning)
        if append.tool_calls:
            message["tool_calls"] = []
            for number, call in enumerate(append.tool_calls, self._sent[index]):
                entry = self.request.client_tools.to_chat_call(call)
                if stream:
                    entry["index"] = number
                message["tool_calls"].append(entry)
            self._sent[index] += len(append.tool_calls)
        content = {"delta" if stream else "message": message}
        if self._has_logprobs and append.tokens is not None:
            content["logprobs"] = {"content": logprobs_of(append), "refusal": None}
        return content


class TextCompletion(_Completion):
    id_prefix = "cmpl-"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def _content(self, index: int, append: Append, is_first: bool) -> Json:
        request = self.request
        echoed = request.prompt[index // request.n] if request.echo and is_first else ""
        if not self._has_logprobs or append.tokens is None:
            return {"text": echoed + append.text}
        tokens = append.tokens
        offsets = []
        for token in tokens:
            offsets.append(self._sent[index])
            self._sent[index] += len(token["text"])
        logprobs = {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": list(map(_top_logprobs_by_text, tokens)),
            "text_offset": offsets,
        }
        return {"text": append.text, "logprobs": logprobs}


def _top_logprobs_by_text(token: Json) -> dict[str, float]:
    """Return the top logprobs by token text, always including the chosen token.

    If two tokens have the same text, the likelier one is kept.
    """
    top_logprobs: dict[str, float] = {}
    for candidate in (*token["top_logprobs"], token):
        top_logprobs.setdefault(candidate["token"], candidate["logprob"])
    return top_logprobs
