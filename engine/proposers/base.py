"""What every proposer takes, gives and counts."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass

DEFAULT_STEPS = 4


@dataclass(frozen=True)
class BlockProposal:
    tokens: list[int]
    diffusion_steps: int = 0
    forward_passes: int = 0
    peak_activation_bytes: int = 0


@dataclass
class ProposerStats:
    total_blocks: int = 0
    total_diffusion_steps: int = 0
    total_forward_passes: int = 0
    peak_activation_bytes: int = 0
    weight_bytes: int = 0


class Proposer:
    """Any number of threads may share one."""

    vocabulary: str | None = None  # the fingerprint of its tokenizer, if it has one

    def __init__(self, weight_bytes: int = 0) -> None:
        self.stats = ProposerStats(weight_bytes=weight_bytes)
        self._counting = threading.Lock()

    def propose_block(
        self, committed_token_ids: Sequence[int], block_size: int, num_steps: int
    ) -> BlockProposal:
        """Exactly `block_size` tokens that may follow."""
        if not committed_token_ids:
            raise ValueError("committed_token_ids must not be empty")
        for name, value in (("block_size", block_size), ("num_steps", num_steps)):
            if value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")
        proposal = self._propose(list(committed_token_ids), block_size, num_steps)
        with self._counting:
            stats = self.stats
            stats.total_blocks += 1
            stats.total_diffusion_steps += proposal.diffusion_steps
            stats.total_forward_passes += proposal.forward_passes
            stats.peak_activation_bytes = max(
                stats.peak_activation_bytes, proposal.peak_activation_bytes
            )
        return proposal

    def _propose(self, prefix: list[int], size: int, steps: int) -> BlockProposal:
        raise NotImplementedError
