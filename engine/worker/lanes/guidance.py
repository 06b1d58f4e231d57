"""Classifier-free guidance runs each span beside a twin in which the given tokens are masked."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from model.spans import Span


@dataclass(frozen=True)
class Guidance:
    scale: float
    given: Container[int]  # positions
    mask_id: int

    def pair(self, span: Span, pages: Sequence[int] = ()) -> list[Span]:
        """If the span has a page table, `pages` holds that and then its twin's."""
        numbered = enumerate(span.tokens, span.start)
        tokens = [self.mask_id if at in self.given else token for at, token in numbered]
        own = pages[span.keys : 2 * span.keys] if span.pages else None
        twin = replace(span, tokens=tokens, pages=own, logits_row=None)
        return [replace(span, cfg_scale=self.scale), twin]
