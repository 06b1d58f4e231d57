"""Formats the engine's replies and events as Ollama's, whose streams are JSON lines."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from api.http import errors
from api.http.framing import JSON_LINES
from api.http.protocols.adapter import Adapter, as_append, logprobs_of
from api.http.protocols.validation import Json
from engine import Reply
from engine.frontend.requests.replies import Append, Event

_NOTHING = Append("", token_offset=0, text="", token_ids=[], nfe=0, finished=False)


class OllamaAdapter(Adapter):
    id_prefix = "ollama-"
    framing = JSON_LINES

    def __init__(self, request: Any, model: str) -> None:
        super().__init__(request, name_as_asked(request.model, model))
        self._began_at = time.monotonic()
        self._sent_calls = 0

    @classmethod
    def without_text(cls, model: str, done_reason: str) -> Json:
        """Return the reply to a request that only loads or unloads a model."""
        return _head(model) | cls._content(_NOTHING, 0) | {"done": True, "done_reason": done_reason}

    def full_response(self, replies: list[Reply]) -> Json:
        return self._chunk(as_append(replies[0])) | self._ending(replies[0])

    def heartbeat(self) -> list[Json]:
        return [self._chunk(_NOTHING)]

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        if isinstance(event, Append):
            if event.text or event.reasoning or event.tool_calls or event.tokens:
                yield self._chunk(event)
            return
        assert isinstance(event, Reply)
        yield self._chunk(_NOTHING) | self._ending(event)

    def failure(self, error: Exception) -> list[Json]:
        return [{"error": errors.describe(error)[1]["message"]}]

    def _chunk(self, append: Append) -> Json:
        chunk = _head(self.model) | self._content(append, self._sent_calls) | {"done": False}
        self._sent_calls += len(append.tool_calls or ())
        if append.tokens:
            chunk["logprobs"] = logprobs_of(append)
        return chunk

    @staticmethod
    def _content(append: Append, first_call: int) -> Json:
        raise NotImplementedError

    def _ending(self, reply: Reply) -> Json:
        """Reading the prompt is not timed apart from decoding, so `eval_duration` holds both."""
        total = time.monotonic() - self._began_at
        generating = reply.timings["generate_s"]
        before_admission = max(0, total - generating - reply.timings["queue_s"])
        return {
            "done": True,
            "done_reason": "stop" if reply.finish_reason == "stop" else "length",
            "total_duration": _nanoseconds(total),
            "load_duration": _nanoseconds(before_admission),
            "prompt_eval_count": reply.usage["prompt_tokens"],
            "prompt_eval_duration": 0,
            "eval_count": reply.usage["completion_tokens"],
            "eval_duration": _nanoseconds(generating),
        }


class ChatReply(OllamaAdapter):
    @staticmethod
    def _content(append: Append, first_call: int) -> Json:
        message: Json = {"role": "assistant", "content": append.text}
        if append.reasoning:
            message["thinking"] = append.reasoning
        if append.tool_calls:
            numbered = enumerate(append.tool_calls, first_call)
            message["tool_calls"] = [_call(index, call) for index, call in numbered]
        return {"message": message}


class GenerateReply(OllamaAdapter):
    @staticmethod
    def _content(append: Append, first_call: int) -> Json:
        thinking = {"thinking": append.reasoning} if append.reasoning else {}
        return {"response": append.text} | thinking


def tagged(name: str) -> str:
    """Ollama lists every name with a tag, and some clients cannot find one that has none."""
    return name if ":" in name else f"{name}:latest"


def name_as_asked(asked: str | None, served: str) -> str:
    """Keep the client's tag, but never name a model that did not answer."""
    return asked if asked and asked == tagged(served) else served


def _head(model: str) -> Json:
    return {"model": model, "created_at": datetime.now(UTC).isoformat()}


def _call(index: int, call: dict[str, str]) -> Json:
    arguments = json.loads(call["arguments"])
    return {
        "id": call["id"],
        "function": {"index": index, "name": call["name"], "arguments": arguments},
    }


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
