"""The gRPC ProposerService, with health checking and reflection."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from engine import EngineError, EngineUnavailable, QueueFull
from engine.proposers.base import DraftRequest, Proposer, check_call
from engine.proposers.proposer_pb2 import ProposeBlockRequest, ProposeBlockResponse
from engine.proposers.remote import SERVICE, VOCABULARY_KEY

_THREADS = 256  # a call blocks its thread on an engine, and a slow call must not delay others
_STATUSES = {
    EngineUnavailable: grpc.StatusCode.UNAVAILABLE,
    QueueFull: grpc.StatusCode.RESOURCE_EXHAUSTED,
}


class ProposerServer:
    """Binds its port immediately. Calls return UNAVAILABLE until `serve` is called."""

    def __init__(self, host: str, port: int, max_block_size: int) -> None:
        self._proposers: Mapping[str, Proposer] = {}
        self._default = ""
        self._max_block_size = max_block_size
        # With SO_REUSEPORT, gRPC would silently share a port with another server.
        self._server = grpc.server(ThreadPoolExecutor(_THREADS), options=[("grpc.so_reuseport", 0)])
        method = grpc.unary_unary_rpc_method_handler(
            self._propose_block,
            ProposeBlockRequest.FromString,
            ProposeBlockResponse.SerializeToString,
        )
        handler = grpc.method_handlers_generic_handler(SERVICE, {"ProposeBlock": method})
        self._server.add_generic_rpc_handlers([handler])
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server)
        self.set_healthy(False)
        host = f"[{host.strip('[]')}]" if ":" in host else host
        try:
            bound_port = self._server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise EngineError(
                f"cannot listen on {host}, port {port}; it may be in use. Check --host and --port"
            ) from None
        self.address = f"{host}:{bound_port}"
        self._server.start()

    def serve(self, proposers: Mapping[str, Proposer], default: str | None = None) -> None:
        self._default = default or next(iter(proposers))
        self._proposers = proposers
        self.set_healthy(True)

    def set_healthy(self, healthy: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", SERVICE):
            self._health.set(service, statuses.SERVING if healthy else statuses.NOT_SERVING)

    def stop(self, grace: float = 0) -> None:
        self._server.stop(grace).wait()

    def _propose_block(
        self, request: ProposeBlockRequest, context: grpc.ServicerContext
    ) -> ProposeBlockResponse:
        proposer = self._choose(request.model_id, context)
        tokens = list(request.committed_token_ids)
        size = request.block_size
        try:
            check_call(tokens, size, request.num_steps)
            if request.block_size > self._max_block_size:
                raise ValueError(f"block_size must be at most {self._max_block_size}")
            draft_request = DraftRequest(key=0, tokens=tokens, length=size, steps=request.num_steps)
            (draft,) = proposer.propose([draft_request])
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except EngineError as error:
            context.abort(_STATUSES.get(type(error), grpc.StatusCode.INTERNAL), str(error))
        return ProposeBlockResponse(
            token_ids=draft.tokens or tokens[-1:] * size,  # the protocol has no empty draft
            diffusion_steps=draft.diffusion_steps,
            forward_passes=draft.forward_passes,
            peak_activation_bytes=draft.peak_activation_bytes,
        )

    def _choose(self, model_id: str, context: grpc.ServicerContext) -> Proposer:
        if not self._proposers:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the models are loading")
        if not (proposer := self._proposers.get(model_id or self._default)):
            served = ", ".join(self._proposers)
            context.abort(
                grpc.StatusCode.NOT_FOUND, f"no model {model_id[:100]!r}; served: {served}"
            )
        target_vocabulary = next(
            (value for key, value in context.invocation_metadata() if key == VOCABULARY_KEY), None
        )
        if target_vocabulary and proposer.vocabulary not in (None, target_vocabulary):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "its tokenizer is not the target's")
        return proposer
