"""This is the client of ProposerService."""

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
# Optional metadata: the caller's tokenizer, so that a server with another can say so.
VOCABULARY_KEY = "unmask-vocabulary"
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # prompts go to the address that was given, and nowhere else
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),  # gRPC's own grows to two minutes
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
    """`address` is HOST:PORT, and an empty `model_id` asks for the server's default.

    Any number of threads may share a client.
    """

    vocabulary: str | None = None  # the fingerprint of the caller's tokenizer

    def __init__(self, address: str, model_id: str = "", timeout_s: float = 60) -> None:
        self.stats, self._counting = ProposerStats(), threading.Lock()
        self.address, self.model_id, self.timeout_s = address, model_id, timeout_s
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
        """Give exactly `block_size` tokens that may follow."""
        check_call(committed_token_ids, block_size, num_steps)
        proposal = Call(self, list(committed_token_ids), block_size, num_steps).result()
        with self._counting:
            stats = self.stats
            stats.total_blocks += 1
            stats.total_diffusion_steps += proposal.diffusion_steps
            stats.total_forward_passes += proposal.forward_passes
            stats.peak_activation_bytes = max(
                stats.peak_activation_bytes, proposal.peak_activation_bytes
            )
        return proposal


class Call:
    """A call is a proposal on its way."""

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
        self._address, self._size = remote.address, size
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
        counts = reply.diffusion_steps, reply.forward_passes, reply.peak_activation_bytes
        return BlockProposal(list(reply.token_ids), *counts)

    def _error(self, problem: str, code: str) -> RemoteProposerError:
        return RemoteProposerError(
            f"the proposer at {self._address} gave {code}: {problem[:500]}", code=code
        )
