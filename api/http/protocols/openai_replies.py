"""The engine's replies and events are written here as OpenAI's completions and chunks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from api.http import errors
from api.http.protocols.adapter import Adapter, as_append, logprobs_of
from api.http.protocols.validation import Json
from engine import Reply
from engine.frontend.requests.replies import Append, Event


class _Completion(Adapter):
    objects: ClassVar[tuple[str, str]]  # the names of a whole reply and of a chunk

    def __init__(self, request: Any, model: str) -> None:
        super().__init__(request, model)
        self._include_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._has_logprobs = self.choices[0].top_logprobs is not None
        self._begun: set[int] = set()
        self._sent: Counter[int] = Counter()  # by choice: a chat's calls, or a text's characters
        self._replies: dict[int, Reply] = {}

    def whole(self, replies: list[Reply]) -> Json:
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
        nothing = Append(event.id, 0, "", [], event.nfe, True)
        unsent = nothing if self.choices[index].stream else as_append(event)
        yield self._envelope([self._choice(index, unsent, event)])
        if self._include_usage and len(self._replies) == len(self.choices):
            yield self._envelope([]) | {"usage": self._usage()}

    def failure(self, error: Exception) -> list[Json]:
        return [{"error": errors.describe(error)[1]}]

    def _choice(self, index: int, new: Append, reply: Reply | None = None) -> Json:
        content = self._content(index, new, is_first=index not in self._begun)
        self._begun.add(index)
        reason = reply and _finish_reason(reply)
        return {"index": index, "logprobs": None, "finish_reason": reason} | content

    def _content(self, index: int, new: Append, is_first: bool) -> Json:
        raise NotImplementedError

    def _envelope(self, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": self.objects[bool(self.request.stream)],
            "created": self.created,
            "model": self.model,
            "choices": choices,
        } | ({"usage": None} if self._include_usage else {})

    def _usage(self) -> Json:
        one_per_prompt = [r for index, r in self._replies.items() if index % self.request.n == 0]
        prompt = sum(reply.usage["prompt_tokens"] for reply in one_per_prompt)
        completion = sum(reply.usage["completion_tokens"] for reply in self._replies.values())
        cached = sum(reply.cached_tokens for reply in one_per_prompt)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _finish_reason(reply: Reply) -> str:
    if reply.finish_reason != "stop":
        return "length"  # OpenAI has no `abort`, and its clients refuse words that they do not know
    return "tool_calls" if reply.tool_calls else "stop"


class ChatCompletion(_Completion):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def _content(self, index: int, new: Append, is_first: bool) -> Json:
        stream = self.request.stream
        message: Json = {"content": new.text} if new.text else {}
        if is_first:
            message = {"role": "assistant", "content": None if new.tool_calls else ""} | message
        if new.reasoning:  # clients know it by one of these names
            message |= dict.fromkeys(("reasoning_content", "reasoning"), new.reasoning)
        if new.tool_calls:
            message["tool_calls"] = [
                self.request.client_tools.in_a_chat(call) | ({"index": number} if stream else {})
                for number, call in enumerate(new.tool_calls, self._sent[index])
            ]
            self._sent[index] += len(new.tool_calls)
        content = {"delta" if stream else "message": message}
        if self._has_logprobs and new.tokens is not None:
            content["logprobs"] = {"content": logprobs_of(new), "refusal": None}
        return content


class TextCompletion(_Completion):
    id_prefix, objects = "cmpl-", ("text_completion", "text_completion")

    def _content(self, index: int, new: Append, is_first: bool) -> Json:
        request = self.request
        echoed = request.prompt[index // request.n] if request.echo and is_first else ""
        if not self._has_logprobs or new.tokens is None:
            return {"text": echoed + new.text}
        tokens, offsets = [token for token in new.tokens if "logprob" in token], []
        for token in tokens:
            offsets.append(self._sent[index])
            self._sent[index] += len(token["text"])
        logprobs = {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": list(map(_by_text, tokens)),
            "text_offset": offsets,
        }
        return {"text": new.text, "logprobs": logprobs}


def _by_text(token: Json) -> dict[str, float]:
    """The token is always among its rivals. Of two with one spelling, the likelier is kept."""
    rivals: dict[str, float] = {}
    for each in (*token["top_logprobs"], token):
        rivals.setdefault(each["token"], each["logprob"])
    return rivals
