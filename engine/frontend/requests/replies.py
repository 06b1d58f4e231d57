"""The objects that a caller receives. Over HTTP they are the JSON bodies, field for field."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar


@dataclass(frozen=True)
class Reply:
    event: ClassVar[str] = "final"

    id: str
    model: str
    text: str
    token_ids: list[int]
    full_text: str
    full_token_ids: list[int]
    nfe: int
    cached_tokens: int
    finish_reason: str  # stop, length or abort
    usage: dict[str, int]
    timings: dict[str, float]
    params: dict[str, Any]
    fills: list[str] | None = None  # with `parts`
    tokens: list[dict[str, Any]] | None = None  # with `token_details`
    speculation: dict[str, Any] | None = None  # with a drafter
    reasoning: str | None = None
    reasoning_tokens: int = 0  # included in completion_tokens
    tool_calls: list[dict[str, str]] | None = None  # each has an id, a name and arguments in JSON
    stop_reason: str | None = None  # the stop string, if one ended it
    # The order of the reply's parts, if it has reasoning or tool calls. Each has a `type`
    # (reasoning, text or call), a `length` in characters (1 for a call), and its number of
    # `tokens`.
    segments: list[dict[str, Any]] | None = None
    trajectory: list[dict[str, Any]] | None = None  # if it was asked for
    truncated: bool | None = None  # with `suffix`: whether some of the given text was cut to fit


@dataclass(frozen=True)
class Score:
    log_likelihood: float
    standard_error: float | None  # 0 if the score is exact; None if there is only one sample
    is_greedy: bool
    tokens: int


@dataclass(frozen=True)
class Scores:
    event: ClassVar[str] = "final"

    id: str
    model: str
    scores: list[Score]
    nfe: int
    finish_reason: str  # stop or abort
    usage: dict[str, int]
    params: dict[str, float]


@dataclass(frozen=True)
class Update:
    event: ClassVar[str]

    id: str
    token_offset: int
    text: str
    token_ids: list[int]
    nfe: int
    finished: bool


@dataclass(frozen=True)
class Append(Update):
    """Newly settled text, reasoning or one tool call. The appends concatenate to the reply."""

    event: ClassVar[str] = "append"

    reasoning: str | None = None  # these concatenate to the reply's reasoning
    tool_calls: list[dict[str, str]] | None = None
    tokens: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Snapshot(Update):
    """The canvas so far, with masks and unsettled tokens. It replaces the previous snapshot."""

    event: ClassVar[str] = "buffer_snapshot"

    absolute_start: int
    absolute_end: int
    tokens: list[dict[str, Any]] | None = None


Event = Update | Reply


@dataclass
class Sent:
    """Counts how much of a reply has been streamed in appends."""

    tokens: int = 0
    text: int = 0
    reasoning: int = 0
    call: int = 0

    def add(self, append: Append) -> None:
        self.tokens += len(append.token_ids)
        self.text += len(append.text)
        self.reasoning += len(append.reasoning or "")
        self.call += len(append.tool_calls or ())


def split_into_appends(reply: Reply, already: Sent | None = None) -> list[Append]:
    """Split a reply into one append per segment, leaving out what was `already` sent."""
    whole = {"type": "text", "length": len(reply.text), "tokens": len(reply.token_ids)}
    segments = reply.segments or [whole]
    sent = replace(already) if already else Sent()
    end = Sent()
    appends = []
    for number, segment in enumerate(segments, 1):
        end.tokens += segment["tokens"]
        setattr(end, segment["type"], getattr(end, segment["type"]) + segment["length"])
        tokens = slice(sent.tokens, end.tokens)
        append = Append(
            id=reply.id,
            token_offset=sent.tokens,
            text=reply.text[sent.text : end.text],
            token_ids=reply.token_ids[tokens],
            nfe=reply.nfe,
            finished=number == len(segments),
            reasoning=(reply.reasoning or "")[sent.reasoning : end.reasoning] or None,
            tool_calls=(reply.tool_calls or [])[sent.call : end.call] or None,
            tokens=None if reply.tokens is None else reply.tokens[tokens],
        )
        if append.finished or append.text or append.reasoning or append.tool_calls:
            appends.append(append)
            sent.add(append)
    return appends
