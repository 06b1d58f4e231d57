"""What a drafter is asked, and what it gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from engine.proposers.ngram import look_up
from model.spans import Sampling


class DraftRequest(NamedTuple):
    key: int
    tokens: list[int]  # all that is committed; only ever appended to
    slots: range  # the request's in the target's pool, with room for the draft
    length: int
    sampling: Sampling


class Draft(NamedTuple):
    tokens: Sequence[int] = ()  # at most the wish's length
    lookahead_reused: int = 0
    lookahead_dropped: int = 0


class Drafter:
    branches = 0  # blocks that are being drafted ahead

    def draft(self, wishes: Sequence[DraftRequest]) -> list[Draft]:
        raise NotImplementedError

    def sit_out(self) -> None:
        """This round has no drafts."""

    def forget(self, key: int) -> None:
        """That request has ended."""


class NgramDrafter(Drafter):
    def draft(self, wishes: Sequence[DraftRequest]) -> list[Draft]:
        return [Draft(look_up(wish.tokens, wish.length)) for wish in wishes]
