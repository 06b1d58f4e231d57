"""This is what every proposer is asked and gives, in the worker and behind the gRPC service."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.params.fields import Decoding

DEFAULT_STEPS = 4


class DraftRequest(NamedTuple):
    key: int
    tokens: list[int]  # all that is committed; for one key, it is only ever appended to
    length: int
    steps: int = DEFAULT_STEPS  # for a diffusion model
    decoding: Decoding = Decoding()  # the target's
    pages: Sequence[int] = ()  # the request's in the target's cache, with room for the draft


class Draft(NamedTuple):
    tokens: Sequence[int] = ()  # at most the request's length
    lookahead_reused: int = 0
    lookahead_dropped: int = 0
    diffusion_steps: int = 0
    forward_passes: int = 0
    peak_activation_bytes: int = 0


@dataclass(frozen=True)
class BlockProposal:
    """This is the gRPC service's reply, as `RemoteProposer` gives it."""

    tokens: list[int]
    diffusion_steps: int = 0
    forward_passes: int = 0
    peak_activation_bytes: int = 0


class Proposer:
    vocabulary: str | None = None  # the fingerprint of its tokenizer, for the service to check
    branches = 0  # blocks that are being drafted ahead

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        """Give a draft for each request. One that it cannot draft for gets an empty draft."""
        raise NotImplementedError

    def sit_out(self) -> None:
        """Note that this round has no drafts."""

    def forget(self, key: int) -> None:
        """Note that this request has ended."""


def check_call(committed_token_ids: Sequence[int], block_size: int, num_steps: int) -> None:
    if not committed_token_ids:
        raise ValueError("committed_token_ids must not be empty")
    for name, value in (("block_size", block_size), ("num_steps", num_steps)):
        if value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
