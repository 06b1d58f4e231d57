"""The gRPC client for ProposerService."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from engine.errors import RemoteProposerError
from engine.proposers.base import BlockProposal, check_call
from engine.proposers.proposer_pb2 import DESCRIPTOR, ProposeBlockRequest, ProposeBlockResponse

SERVICE = DESCRIPTOR.services_by_name["ProposerService"].full_name
# Optional metadata: the caller's tokenizer fingerprint, so that the server can report a mismatch.
VOCABULARY_KEY = "unmask-vocabulary"
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # send prompts only to the given address, never via a proxy
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),  # gRPC's default backoff grows to two minutes
    ("grpc.keepalive_time_ms", 300_000),
]


@dataclass
class ProposerStats:
    total_blocks: int = 0
    total_diffusion_steps: int = 0
    total_forward_passes: int = 0
    peak_activation_bytes: int = 0
    weight_bytes: int = 0


class RemoteProposer:
    """A thread-safe client for a proposer server.

    `address` is HOST:PORT. An empty `model_id` selects the server's default model.
    """

    vocabulary: str | None = None  # the fingerprint of the caller's tokenizer

    def __init__(self, address: str, model_id: str = "", timeout_s: float = 60) -> None:
        self.stats = ProposerStats()
        self._stats_lock = threading.Lock()
        self.address = address
        self.model_id = model_id
        self.timeout_s = timeout_s
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._method: Any = self._channel.unary_unary(
            f"/{SERVICE}/ProposeBlock",
            ProposeBlockRequest.SerializeToString,
            ProposeBlockResponse.FromString,
        )

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> RemoteProposer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def propose_block(
        self, committed_token_ids: Sequence[int], block_size: int, num_steps: int
    ) -> BlockProposal:
        """Return a draft of exactly `block_size` tokens to follow `committed_token_ids`."""
        check_call(committed_token_ids, block_size, num_steps)
        proposal = PendingProposal(self, list(committed_token_ids), block_size, num_steps).result()
        with self._stats_lock:
            stats = self.stats
            stats.total_blocks += 1
            stats.total_diffusion_steps += proposal.diffusion_steps
            stats.total_forward_passes += proposal.forward_passes
            stats.peak_activation_bytes = max(
                stats.peak_activation_bytes, proposal.peak_activation_bytes
            )
        return proposal


class PendingProposal:
    """An in-flight ProposeBlock call."""

    def __init__(
        self,
        remote: RemoteProposer,
        prefix: Sequence[int],
        size: int,
        steps: int,
        timeout: float | None = None,
    ) -> None:
        request = ProposeBlockRequest(
            committed_token_ids=prefix, block_size=size, num_steps=steps, model_id=remote.model_id
        )
        metadata = [(VOCABULARY_KEY, remote.vocabulary)] if remote.vocabulary else None
        self._address = remote.address
        self._size = size
        self.future = remote._method.future(request, timeout or remote.timeout_s, metadata)

    def result(self, timeout: float | None = None) -> BlockProposal:
        try:
            reply = self.future.result(timeout)
        except grpc.FutureTimeoutError:
            self.future.cancel()
            raise self._error("too slow an answer", "DEADLINE_EXCEEDED") from None
        except grpc.RpcError as error:
            raise self._error(error.details() or "no details", error.code().name) from None
        if reply is None or len(reply.token_ids) != self._size:
            count = len(reply.token_ids) if reply else "no"
            raise self._error(f"{count} tokens for a block of {self._size}", "WRONG_LENGTH")
        return BlockProposal(
            tokens=list(reply.token_ids),
            diffusion_steps=reply.diffusion_steps,
            forward_passes=reply.forward_passes,
            peak_activation_bytes=reply.peak_activation_bytes,
        )

    def _error(self, problem: str, code: str) -> RemoteProposerError:
        return RemoteProposerError(
            f"the proposer at {self._address} gave {code}: {problem[:500]}", code=code
        )
