"""Content blocks, the form in which the Anthropic and Responses APIs both return a turn."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from api.http.framing import NAMED_EVENTS
from api.http.protocols.adapter import Adapter, logprobs_of
from api.http.protocols.validation import Json
from engine import Reply
from engine.frontend.requests.replies import Append, Event, split_into_appends


@dataclass
class ContentBlock:
    """A run of reasoning, a run of text, or one tool call (whose text is its arguments)."""

    kind: str  # reasoning, text or call
    index: int
    call: dict[str, str]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockAdapter(Adapter):
    """Splits a stream into content blocks. Subclasses format each block's events."""

    framing = NAMED_EVENTS

    def __init__(self, request: Any, model: str) -> None:
        super().__init__(request, model)
        self.blocks: list[ContentBlock] = []

    def full_response(self, replies: list[Reply]) -> Json:
        (reply,) = replies
        events: list[Event] = [*split_into_appends(reply), reply]
        for event in events:
            list(self.chunks(0, event))
        return self.final(reply)

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        if isinstance(event, Append):
            yield from self._append(event)
            return
        assert isinstance(event, Reply)
        if not self.blocks:  # clients expect some content
            yield from self._add("text", "")
        yield from self.closed(self.blocks[-1])
        yield from self.ended(event)

    def _append(self, append: Append) -> Iterator[Json]:
        if append.reasoning:
            yield from self._add("reasoning", append.reasoning)
        is_in_text = self.blocks and self.blocks[-1].kind == "text"
        has_only_tokens = append.tokens and not append.tool_calls and not append.reasoning
        if append.text or (has_only_tokens and is_in_text):
            yield from self._add("text", append.text, logprobs=logprobs_of(append))
        for call in append.tool_calls or ():
            yield from self._add("call", call["arguments"], call)

    def _add(
        self, kind: str, piece: str, call: Json | None = None, logprobs: Iterable[Json] = ()
    ) -> Iterator[Json]:
        if call or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from self.closed(self.blocks[-1])
            self.blocks.append(ContentBlock(kind, len(self.blocks), call or {}))
            yield from self.opened(self.blocks[-1])
        block = self.blocks[-1]
        logprobs = list(logprobs)
        block.pieces.append(piece)
        block.logprobs += logprobs
        yield from self.extended(block, piece, logprobs)

    def opened(self, block: ContentBlock) -> Iterable[Json]:
        raise NotImplementedError

    def extended(self, block: ContentBlock, piece: str, logprobs: list[Json]) -> Iterable[Json]:
        raise NotImplementedError

    def closed(self, block: ContentBlock) -> Iterable[Json]:
        raise NotImplementedError

    def ended(self, reply: Reply) -> Iterable[Json]:
        raise NotImplementedError

    def final(self, reply: Reply) -> Json:
        """Return the full response, once all of its blocks are built."""
        raise NotImplementedError
