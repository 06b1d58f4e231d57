"""The drafting half of a speculative round: get a draft for each request that can use one."""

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


def distribute_drafts(proposer: Proposer, running: Iterable[Lane], length: int) -> float:
    """Fetch a draft for each lane that can use one, and return the elapsed seconds."""
    if not length:
        proposer.skip_round()
        return 0.0
    began = time.perf_counter()
    decoding = (lane.ready_lane if isinstance(lane, ConstrainedLane) else lane for lane in running)
    pending = [
        (lane, request)
        for lane in decoding
        if isinstance(lane, CausalLane) and (request := lane.draft_request(length))
    ]
    drafts = _drafts(proposer, [request for _, request in pending if request.length])
    seconds = time.perf_counter() - began
    for lane, request in pending:
        draft = drafts.get(lane.key, Draft())
        lane.receive(draft._replace(tokens=draft.tokens[: request.length]), seconds)
    return seconds


def _drafts(proposer: Proposer, requests: list[DraftRequest]) -> dict[int, Draft]:
    if not requests:
        proposer.skip_round()
        return {}
    try:
        keys = [request.key for request in requests]
        return dict(zip(keys, proposer.propose(requests), strict=True))
    except Exception as error:  # drafts are optional, so a failure must not fail the request
        _warn(f"{type(error).__name__}: {error}")
        return {}


@functools.lru_cache(maxsize=16)  # log a repeated error only once
def _warn(cause: str) -> None:
    log.warning(
        "the drafter failed (%s); decoding goes on without its drafts", cause, exc_info=True
    )
