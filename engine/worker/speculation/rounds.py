"""In the first half of a round, every running request that can use a draft gets one."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Iterable

from engine.proposers.base import Draft, DraftRequest, Proposer
from engine.worker.lanes.base import Lane
from engine.worker.lanes.causal import CausalLane
from engine.worker.lanes.constrained import ConstrainedLane

log = logging.getLogger("unmask.worker")


def hand_out_drafts(proposer: Proposer, running: Iterable[Lane], length: int) -> float:
    """Give each lane its draft, and return the seconds that this took."""
    if not length:
        proposer.sit_out()
        return 0.0
    began = time.perf_counter()
    decoding = (lane.ready_lane if isinstance(lane, ConstrainedLane) else lane for lane in running)
    asking = [
        (lane, request)
        for lane in decoding
        if isinstance(lane, CausalLane) and (request := lane.draft_request(length))
    ]
    drafts = _drafts(proposer, [request for _, request in asking if request.length])
    seconds = time.perf_counter() - began
    for lane, request in asking:
        draft = drafts.get(lane.key, Draft())
        lane.receive(draft._replace(tokens=draft.tokens[: request.length]), seconds)
    return seconds


def _drafts(proposer: Proposer, requests: list[DraftRequest]) -> dict[int, Draft]:
    if not requests:
        proposer.sit_out()
        return {}
    try:
        return dict(zip((each.key for each in requests), proposer.propose(requests), strict=True))
    except Exception as error:  # a reply never depends on a draft
        _warn(f"{type(error).__name__}: {error}")
        return {}


@functools.lru_cache(maxsize=16)  # so that a fault that repeats is logged once
def _warn(cause: str) -> None:
    log.warning(
        "the drafter failed (%s); decoding goes on without its drafts", cause, exc_info=True
    )
