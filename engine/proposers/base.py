"""The proposer interface, used both in the worker and behind the gRPC service."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.params.fields import Decoding

DEFAULT_STEPS = 4


class DraftRequest(NamedTuple):
    key: int
    tokens: list[int]  # all committed tokens; append-only for a given key
    length: int
    steps: int = DEFAULT_STEPS  # for a diffusion model
    decoding: Decoding = Decoding()  # the target model's decoding parameters
    pages: Sequence[int] = ()  # its pages in the target's KV cache, with room for the draft


class Draft(NamedTuple):
    tokens: Sequence[int] = ()  # at most the request's length
    lookahead_reused: int = 0
    lookahead_dropped: int = 0
    diffusion_steps: int = 0
    forward_passes: int = 0
    peak_activation_bytes: int = 0


@dataclass(frozen=True)
class BlockProposal:
    """The gRPC service's response, as returned by `RemoteProposer`."""

    tokens: list[int]
    diffusion_steps: int = 0
    forward_passes: int = 0
    peak_activation_bytes: int = 0


class Proposer:
    vocabulary: str | None = None  # the fingerprint of its tokenizer, for the service to check
    branches = 0  # the number of lookahead blocks being drafted

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        """Return one draft per request. The draft is empty if nothing can be proposed."""
        raise NotImplementedError

    def skip_round(self) -> None:
        """Called in place of `propose` when a round drafts nothing."""

    def forget(self, key: int) -> None:
        """Drop any state for a request that has ended."""


def check_call(committed_token_ids: Sequence[int], block_size: int, num_steps: int) -> None:
    if not committed_token_ids:
        raise ValueError("committed_token_ids must not be empty")
    for name, value in (("block_size", block_size), ("num_steps", num_steps)):
        if value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
