"""This module asks a question, and reads its answer, in each of the server's protocols."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.timing import Json


class Answer(NamedTuple):
    text: str = ""
    ending: str | None = None


class Protocol(NamedTuple):
    ask: Callable[[str], Json]
    whole: Callable[[Json], Answer]
    piece: Callable[[Json], Answer]  # of one event
    aborted: str  # its ending after an abort
    says_done: bool = True


def _chat(prompt: str) -> Json:
    return {"messages": [{"role": "user", "content": prompt}]}


def _native(event: Json) -> Answer:
    return Answer(event["text"] * (event.get("event") != "final"), event.get("finish_reason"))


def _openai(event: Json) -> Answer:
    (choice,) = event["choices"]
    message = choice.get("message") or choice.get("delta") or {}
    return Answer(choice.get("text") or message.get("content") or "", choice["finish_reason"])


def _response_event(event: Json) -> Answer:
    kind = event["type"].removeprefix("response.")
    ending = kind if kind in ("completed", "incomplete") else None
    return Answer(event["delta"] if kind == "output_text.delta" else "", ending)


def _message_event(event: Json) -> Answer:
    delta = event.get("delta", {})
    return Answer(delta.get("text", ""), delta.get("stop_reason"))


def _ollama(event: Json) -> Answer:
    text = event["message"]["content"] if "message" in event else event["response"]
    return Answer(text, event.get("done_reason"))


PROTOCOLS = {
    "/generate": Protocol(
        lambda prompt: {"prompt": prompt, "stream_mode": "block_append"}, _native, _native, "abort"
    ),
    "/v1/chat/completions": Protocol(_chat, _openai, _openai, "length"),
    "/v1/completions": Protocol(lambda prompt: {"prompt": prompt}, _openai, _openai, "length"),
    "/v1/responses": Protocol(
        lambda prompt: {"input": prompt},
        lambda reply: Answer(reply["output"][0]["content"][0]["text"], reply["status"]),
        _response_event,
        "incomplete",
        says_done=False,
    ),
    "/v1/messages": Protocol(
        _chat,
        lambda reply: Answer(reply["content"][0]["text"], reply["stop_reason"]),
        _message_event,
        "max_tokens",
        says_done=False,
    ),
    "/api/chat": Protocol(_chat, _ollama, _ollama, "length", says_done=False),
    "/api/generate": Protocol(
        lambda prompt: {"prompt": prompt}, _ollama, _ollama, "length", says_done=False
    ),
}
