"""This module draws a reply in the terminal while it is being denoised."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from api.cli.console import printable

MASK = "░░"
UNSURE = 0.5
_HALF_CHARACTER = "\ufffd"  # its other bytes are still masked


class Canvas:
    """A canvas holds the newest snapshot's tokens, and draws them when the screen refreshes."""

    def __init__(self) -> None:
        self.tokens: Sequence[Mapping[str, Any]] = ()

    def text(self) -> Text:
        tokens, text = self.tokens, Text()
        newest = max((token["step"] or 0 for token in tokens), default=0)
        for token in tokens:
            if token["text"] in (None, _HALF_CHARACTER):
                text.append(MASK, "dim")
            elif token["step"] == newest:
                text.append(printable(token["text"]), "bold green")
            else:
                is_unsure = token["confidence"] is not None and token["confidence"] < UNSURE
                text.append(printable(token["text"]), "yellow" if is_unsure else "")
        return text if tokens else Text(MASK, "dim")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # What has scrolled off the screen cannot be redrawn, so a long reply shows its end.
        yield from self.text().wrap(console, options.max_width)[-max(1, console.height - 2) :]
