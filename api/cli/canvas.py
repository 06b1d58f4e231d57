"""Draws a reply in the terminal while it is being denoised."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from api.cli.console import printable

MASK = "░░"
LOW_CONFIDENCE = 0.5
_PARTIAL_CHARACTER = "\ufffd"  # its other bytes are still masked


class Canvas:
    """Holds the latest snapshot's tokens, and draws them when the screen refreshes."""

    def __init__(self) -> None:
        self.tokens: Sequence[Mapping[str, Any]] = ()

    def text(self) -> Text:
        tokens = self.tokens
        text = Text()
        newest = max((token["step"] or 0 for token in tokens), default=0)
        for token in tokens:
            if token["text"] in (None, _PARTIAL_CHARACTER):
                text.append(MASK, "dim")
            elif token["step"] == newest:
                text.append(printable(token["text"]), "bold green")
            else:
                confidence = token["confidence"]
                is_unsure = confidence is not None and confidence < LOW_CONFIDENCE
                text.append(printable(token["text"]), "yellow" if is_unsure else "")
        return text if tokens else Text(MASK, "dim")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # Lines that scroll off the screen cannot be redrawn, so show only the end of a long reply.
        lines = self.text().wrap(console, options.max_width)
        height = max(1, console.height - 2)
        yield from lines[-height:]
