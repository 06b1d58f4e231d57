"""How a stream's payloads are written: as server-sent events, or as lines of JSON."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]


class Framing(NamedTuple):
    content_type: str
    encode: Callable[[Json], str]
    filler: str = ""  # keeps a silent connection open
    ending: str = ""


def _line(payload: Json) -> str:
    # ASCII only, because some clients also split lines at U+0085 and U+2028.
    return json.dumps(payload, ensure_ascii=True) + "\n"


def _event(payload: Json) -> str:
    return f"data: {_line(payload)}\n"


def _named_event(payload: Json) -> str:
    return f"event: {payload['type']}\n{_event(payload)}"


EVENTS = Framing(
    "text/event-stream; charset=utf-8", _event, filler=": keep-alive\n\n", ending="data: [DONE]\n\n"
)
NAMED_EVENTS = EVENTS._replace(encode=_named_event, ending="")
JSON_LINES = Framing("application/x-ndjson", _line)
