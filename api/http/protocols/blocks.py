"""Anthropic's protocol and the Responses API both give a turn as a list of blocks."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from api.http.protocols.adapter import Adapter, logprobs_of
from api.http.protocols.validation import Json
from engine import Reply
from engine.frontend.requests.replies import Append, Event, appends_of


@dataclass
class Block:
    """A block is a run of reasoning, a run of text, or one call, whose text is its arguments."""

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
    """It cuts a stream into blocks. A subclass writes the events of each."""

    names_its_events = True

    def __init__(self, request: Any, model: str) -> None:
        super().__init__(request, model)
        self.blocks: list[Block] = []

    def whole(self, replies: list[Reply]) -> Json:
        (reply,) = replies
        events: list[Event] = [*appends_of(reply), reply]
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

    def _append(self, new: Append) -> Iterator[Json]:
        if new.reasoning:
            yield from self._add("reasoning", new.reasoning)
        is_in_text = self.blocks and self.blocks[-1].kind == "text"
        if new.text or (new.tokens and is_in_text and not new.tool_calls and not new.reasoning):
            yield from self._add("text", new.text, logprobs=logprobs_of(new))
        for call in new.tool_calls or ():
            yield from self._add("call", call["arguments"], call)

    def _add(
        self, kind: str, piece: str, call: Json | None = None, logprobs: Iterable[Json] = ()
    ) -> Iterator[Json]:
        if call or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from self.closed(self.blocks[-1])
            self.blocks.append(Block(kind, len(self.blocks), call or {}))
            yield from self.opened(self.blocks[-1])
        block, logprobs = self.blocks[-1], list(logprobs)
        block.pieces.append(piece)
        block.logprobs += logprobs
        yield from self.extended(block, piece, logprobs)

    def opened(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError

    def extended(self, block: Block, piece: str, logprobs: list[Json]) -> Iterable[Json]:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError

    def ended(self, reply: Reply) -> Iterable[Json]:
        raise NotImplementedError

    def final(self, reply: Reply) -> Json:
        """Give the whole reply, once all of its blocks are made."""
        raise NotImplementedError
