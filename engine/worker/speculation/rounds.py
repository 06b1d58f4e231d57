"""The first half of a round: every running request that can use a draft gets one."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Iterable

from engine.worker.lanes.base import Lane
from engine.worker.lanes.speculative import SpeculativeLane
from engine.worker.speculation.base import Draft, Drafter, DraftRequest

log = logging.getLogger("unmask.worker")


def hand_out_drafts(
    drafter: Drafter, running: Iterable[tuple[Lane, range | None]], length: int
) -> float:
    """Gives the seconds that it took."""
    if not length:
        drafter.sit_out()
        return 0.0
    began = time.perf_counter()
    asking = [
        (lane, wish)
        for lane, slots in running
        if isinstance(lane, SpeculativeLane) and slots and (wish := lane.wish(slots, length))
    ]
    drafts = _drafts(drafter, [wish for _, wish in asking if wish.length])
    seconds = time.perf_counter() - began
    for lane, wish in asking:
        draft = drafts.get(lane.key, Draft())
        lane.receive(draft._replace(tokens=draft.tokens[: wish.length]), seconds)
    return seconds


def _drafts(drafter: Drafter, wishes: list[DraftRequest]) -> dict[int, Draft]:
    if not wishes:
        drafter.sit_out()
        return {}
    try:
        return {w.key: draft for w, draft in zip(wishes, drafter.draft(wishes), strict=True)}
    except Exception as error:  # a reply never depends on a draft
        _warn(f"{type(error).__name__}: {error}")
        return {}


@functools.lru_cache(maxsize=16)  # so that a fault that repeats is logged once
def _warn(cause: str) -> None:
    log.warning(
        "the drafter failed (%s); decoding goes on without its drafts", cause, exc_info=True
    )
