"""A remote proposer that prefetches drafts. Decoding continues if the remote is slow or fails."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from engine.errors import RemoteProposerError
from engine.proposers.base import Draft, DraftRequest, Proposer
from engine.proposers.remote import PendingProposal, RemoteProposer

log = logging.getLogger("unmask.worker")

# Bounds on the timeout for a round's drafts, in seconds.
MIN_TIMEOUT = 0.15
MAX_TIMEOUT = 5.0
# Bounds on the exponential backoff between probes of a failed proposer, in seconds.
MIN_BACKOFF = 0.1
MAX_BACKOFF = 5.0
TRIAL_BRANCHES = 4  # lookaheads that a request gets before they can be turned off as wasteful


@dataclass
class _Lookahead:
    """A request's next block, drafted on the assumption that all of its current one is accepted."""

    call: PendingProposal | None = None
    assumed: Sequence[int] = ()  # the current block
    start: int = 0  # the position of the current block
    size: int = 0
    branches: int = 0
    balance: int = 0  # tokens reused minus tokens dropped

    @property
    def is_off(self) -> bool:
        return self.branches >= TRIAL_BRANCHES and self.balance < 0


class PipelinedProposer(Proposer):
    def __init__(self, remote: RemoteProposer, steps: int, lookahead: bool) -> None:
        self.remote = remote
        self.steps = steps
        self.lookahead = lookahead
        self._ahead: dict[int, _Lookahead] = {}
        self._refused: set[int] = set()  # requests that are too long for the remote to draft for
        self._backoff = 0.0  # seconds; 0 while the remote is healthy
        self._probe_at = 0.0
        self._probe: PendingProposal | None = None
        self._pass_seconds = 0.0
        self._returned_at = time.monotonic()
        self._was_drafting = False

    @property
    def branches(self) -> int:  # type: ignore[override]
        return sum(ahead.call is not None for ahead in self._ahead.values())

    def skip_round(self) -> None:
        self._time_pass()
        self._returned_at = time.monotonic()
        self._was_drafting = False

    def forget(self, key: int) -> None:
        self._refused.discard(key)
        if (ahead := self._ahead.pop(key, None)) and ahead.call:
            ahead.call.future.cancel()

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        timeout = self._timeout(requests)
        drafts = {}
        if not self._backoff or self._has_recovered(requests[0], timeout):
            eligible = [request for request in requests if request.key not in self._refused]
            drafts = self._fetch(eligible, time.monotonic() + timeout)
        self._returned_at = time.monotonic()
        self._was_drafting = True
        return [drafts.get(request.key, Draft()) for request in requests]

    def _timeout(self, requests: Sequence[DraftRequest]) -> float:
        """Return the time that the target needs to decode the draft. A later draft is useless."""
        last_pass = self._time_pass()
        break_even = self._pass_seconds * (1 + max(request.length for request in requests))
        if any(request.key not in self._ahead for request in requests):
            break_even += last_pass  # that pass was a prefill, which the proposer must now do too
        return min(max(break_even, MIN_TIMEOUT), MAX_TIMEOUT)

    def _time_pass(self) -> float:
        """Return the duration of the target's last pass, and update the estimate.

        Idle time looks like a long pass, so the estimate may only rise slowly.
        """
        seconds = time.monotonic() - self._returned_at
        self._pass_seconds = min(seconds, 2 * self._pass_seconds + 0.01)
        return seconds

    def _fetch(self, requests: Sequence[DraftRequest], deadline: float) -> dict[int, Draft]:
        drafts = {request.key: self._resolve_lookahead(request, deadline) for request in requests}
        missing = [request for request in requests if not drafts[request.key].tokens]
        calls = [(request, self._call(request.tokens, request.length)) for request in missing]
        for request, call in calls:
            tokens = self._await(request, call, deadline)
            drafts[request.key] = drafts[request.key]._replace(tokens=tokens)
        # Skip the lookahead in an isolated drafting round, which is only a trial by the controller.
        is_worthwhile = self.lookahead and self._was_drafting and not self._backoff
        for request in requests:
            ahead = self._ahead[request.key]
            block = drafts[request.key].tokens
            if is_worthwhile and block and not ahead.is_off:
                # Ask for one extra token, because the target's bonus token takes the first
                # position.
                ahead.assumed = block
                ahead.start = len(request.tokens)
                ahead.size = request.length + 1
                ahead.call = self._call([*request.tokens, *block], ahead.size)
        return drafts

    def _resolve_lookahead(self, request: DraftRequest, deadline: float) -> Draft:
        ahead = self._ahead.setdefault(request.key, _Lookahead())
        call = ahead.call
        ahead.call = None
        if not call:
            return Draft()
        *accepted, bonus = request.tokens[ahead.start :]
        block = self._await(None, call, deadline) if accepted == ahead.assumed else []
        call.future.cancel()
        reused = block[1 : 1 + request.length] if block[:1] == [bonus] else []
        dropped = 0 if reused else ahead.size
        draft = Draft(reused, lookahead_reused=len(reused), lookahead_dropped=dropped)
        ahead.branches += 1
        ahead.balance += draft.lookahead_reused - draft.lookahead_dropped
        return draft

    def _call(self, prefix: Sequence[int], size: int) -> PendingProposal:
        return PendingProposal(self.remote, prefix, size, self.steps)

    def _await(
        self, request: DraftRequest | None, call: PendingProposal, deadline: float
    ) -> list[int]:
        try:
            return call.result(max(0.0, deadline - time.monotonic())).tokens
        except RemoteProposerError as error:
            if error.code == "INVALID_ARGUMENT":
                if request:
                    log.info("%s; that request goes on without drafts", error)
                    self._refused.add(request.key)
            elif not self._backoff:
                log.warning("%s; decoding goes on without drafts", error)
                self._backoff = MIN_BACKOFF
                self._probe_at = time.monotonic() + MIN_BACKOFF
            return []

    def _has_recovered(self, request: DraftRequest, timeout: float) -> bool:
        """Probe a failed remote without blocking. A reply within `timeout` means it is back."""
        now = time.monotonic()
        if not self._probe:
            if now >= self._probe_at:
                self._probe = PendingProposal(
                    self.remote, request.tokens, request.length, self.steps, timeout
                )
            return False
        if not self._probe.future.done():
            return False
        probe = self._probe
        self._probe = None
        try:
            probe.result()
        except RemoteProposerError as error:
            if error.code != "INVALID_ARGUMENT":
                self._backoff = min(2 * self._backoff, MAX_BACKOFF)
                self._probe_at = now + self._backoff
                return False
        log.info("the proposer at %s is drafting again", self.remote.address)
        self._backoff = 0.0
        return True
