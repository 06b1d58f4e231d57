"""Classifier-free guidance: pair each span with a copy whose conditioning tokens are masked."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from model.spans import Span


@dataclass(frozen=True)
class Guidance:
    scale: float
    given: Container[int]  # positions of the conditioning tokens
    mask_id: int

    def pair(self, span: Span, pages: Sequence[int] = ()) -> list[Span]:
        """Return the span and its unconditional copy. `pages` holds the page tables of both."""
        numbered = enumerate(span.tokens, span.start)
        tokens = [self.mask_id if at in self.given else token for at, token in numbered]
        unconditional_pages = pages[span.keys : 2 * span.keys] if span.pages else None
        unconditional = replace(span, tokens=tokens, pages=unconditional_pages, with_logits=())
        return [replace(span, cfg_scale=self.scale), unconditional]
